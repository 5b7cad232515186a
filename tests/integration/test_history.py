"""What a real job leaves in its history, and the commands that read it."""

import contextlib
import json
import os
import shutil
import sqlite3
import stat
import zlib

import psutil
import pytest

from mesh_api.v1 import history_pb2 as records
from mesh_client.cli.main import main
from mesh_client.doctor import diagnose
from mesh_server.history import bounds
from mesh_server.history.reader import History, list_jobs
from support import MESH, eventually

SECRET = "s3cr3t-6f1d"

ENDS_BADLY = """
    from mesh_client import Restart

    class Worker(Actor):
        def __init__(self, key):
            self.key = key

        @endpoint
        def echo(self, value):
            say("hello from", current_rank().rank)
            return value + os.environ["TOKEN"]

        @endpoint
        def invert(self):
            return 1 / current_rank().rank

        @endpoint
        def die(self):
            die()

    def bootstrap(secret=sys.argv[1]):
        error = OSError("no data")
        error.secret = secret
        raise error

    broken = this_host().spawn_procs(name="broken", bootstrap=bootstrap, on_failure=lambda _: True)
    broken.initialized.exception()
    restart = Restart(scope="mesh")
    procs = this_host().spawn_procs({"gpus": 2}, name="pool", restart=restart)
    workers = procs.spawn("workers", Worker, sys.argv[1]).get()
    workers.slice(gpus=1).die.call_one().exception()
    for _ in range(3):
        workers.echo.call(sys.argv[1]).get()
    workers.invert.call().get()
"""


@pytest.fixture
def mesh(run, state_home, capsys, monkeypatch):
    monkeypatch.setenv("MESH_RUNTIME_DIR", str(run._sockets))

    def mesh(*words, status=0):
        capsys.readouterr()
        assert main(list(words)) == status
        printed = capsys.readouterr()
        return printed.out or printed.err

    return mesh


def all_bytes(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        samples = [zlib.decompress(data) for (data,) in db.execute("SELECT data FROM samples")]
    return b"".join([path.read_bytes(), *samples])


def recorded(read):
    """Wait until `read(history)` of the last job is true, and return it."""
    return eventually(lambda: list_jobs() and read(History.last()))


def test_an_ended_job_is_read_by_each_command_and_keeps_no_secret(run, mesh, state_home):
    assert "no job has a history" in mesh("logs", "--last", status=1)
    assert run(ENDS_BADLY, SECRET, env={"TOKEN": SECRET}).wait() == 1
    [job] = json.loads(mesh("jobs", "--all", "--json"))
    assert (job["outcome"], job["script"]["exit_status"], job["failures"]) == ("failed", 1, 2)
    assert mesh("jobs", "--all").splitlines()[1].split()[:3] == [job["job"], "failed", "(1)"]
    assert mesh("jobs") == "no job is running on this machine\n"

    assert mesh("logs", "workers", "--last", "--ranks", "1") == "[pool 1] hello from 1\n" * 3
    assert len(mesh("logs", "pool", "--job", job["job"], "--json", "-f").splitlines()) == 6
    assert "it has broken, pool, workers" in mesh("logs", "nothing", "--last", status=1)
    assert "nor has it a history" in mesh("logs", "--job", "0000", status=1)
    assert "nor has it a history" in mesh("events", "--job", "../x", status=1)
    events = [json.loads(line) for line in mesh("events", "pool", "--last", "--json").splitlines()]
    kinds = [event["kind"] for event in events if event["kind"] != "ready"]
    assert kinds == ["created", "failed", "restarting", "stopped"]
    assert "was killed by SIGKILL" in mesh("events", "--last")
    status = mesh("status", "--last")
    assert status.startswith(f"job {job['job']} (main.py) failed with status 1")
    assert "actor workers[1]" in status and "no data" in status and "restarts: 1" in status

    history = History.last()
    first = [proc.failure for proc in history.procs() if proc.id.mesh > 3 and not proc.restarts]
    assert first == ["", "was killed by SIGKILL"]
    timings = {
        (actor.rank, each.endpoint): (each.calls, each.errors)
        for actor in history.actors()
        for each in actor.timings
    }
    assert timings[0, "echo"] == timings[1, "echo"] == (3, 0) and timings[0, "invert"] == (1, 1)
    found = diagnose(history)
    assert [finding.kind for finding in found] == ["failure", "failure", "script"]
    assert "ZeroDivisionError" in str(found[2].evidence)

    assert list(state_home.iterdir()) == [history.path]
    assert stat.S_IMODE(state_home.stat().st_mode) == 0o700
    assert stat.S_IMODE(history.path.stat().st_mode) == 0o600
    assert SECRET.encode() not in all_bytes(history.path)


def test_a_job_that_is_killed_whole_keeps_its_output_and_what_it_was_doing(run, mesh, state_home):
    old = state_home / "00000000.sqlite"
    state_home.mkdir()
    old.touch()
    os.utime(old, (0, 0))
    script = run("start_runners(2).run.broadcast(hang, 'last words'); hang()")
    recorded(lambda history: len(list(history.output(containing="LAST WORDS"))) == 2)
    recorded(lambda history: sum(bool(actor.frames) for actor in history.actors()) == 2)
    recorded(lambda history: all(proc.last.HasField("cpu_percent") for proc in history.procs()))
    assert "running" in mesh("jobs", "--all")
    assert mesh("doctor").endswith("Nothing wrong was found.\n")
    assert "idle" not in mesh("status", "--last")
    eventually(lambda: not old.exists())
    os.utime(History.last().path, (0, 0))
    bounds.prune(state_home)  # It spares a live job, however old its file seems.
    [directory] = run._sockets.iterdir()
    for process in [*script.children(recursive=True), psutil.Process(script.process.pid)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    recorded(lambda history: history.job().outcome == records.JOB_OUTCOME_KILLED)
    shutil.rmtree(directory, ignore_errors=True)
    assert mesh("logs", "--last").count("last words") == 2
    assert mesh("status", "--last").count("run() for") == 2
    assert "the script was killed" in mesh("doctor", status=1)


@pytest.mark.parametrize("kind", ["unwritable", "full", "hung", "off"])
def test_a_home_that_takes_no_history_does_not_trouble_the_job(run, mesh, tmp_path, kind):
    (tmp_path / "file").touch()
    env, prepare = {}, ""
    if kind == "unwritable":
        env = {"XDG_STATE_HOME": str(tmp_path / "file")}
    elif kind == "off":
        env = {"MESH_HISTORY": " Off "}
    elif kind == "full":
        prepare = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))"
    else:  # Opening a FIFO blocks for ever, as a dead NFS server would.
        prepare = (
            "from mesh_server.history import files; files.directory().mkdir(); "
            "os.mkfifo(files.path_of('0' * 8)); real = os.urandom; "
            "os.urandom = lambda count: bytes(4) if count == 4 else real(count)"
        )
    source = f"{prepare}\nsay(start_runners().run.call_one(abs, -7).get()); input()"
    script = run(source, env=env)
    script.expect("7")
    if kind != "hung":
        reason = {"unwritable": "Not a directory", "full": "disk", "off": "MESH_HISTORY is off"}
        eventually(lambda: reason[kind] in mesh("doctor", status=1))
    script.enter()
    assert script.succeed() == ["7"]


@pytest.mark.parametrize(
    ("ending", "outcome", "status", "finding"),
    [
        ("", records.JOB_OUTCOME_FINISHED, 0, None),
        ("raise KeyboardInterrupt", records.JOB_OUTCOME_FAILED, 130, None),
        (
            "os.kill(os.getpid(), signal.SIGTERM); hang()",
            records.JOB_OUTCOME_FAILED,
            143,
            "SIGTERM",
        ),
        ("die()", records.JOB_OUTCOME_KILLED, 0, "was killed"),
    ],
)
def test_how_the_script_ended_is_recorded(run, state_home, ending, outcome, status, finding):
    run(f"start_runners().get()\n{ending}").wait()
    recorded(lambda history: history.job().outcome != records.JOB_OUTCOME_RUNNING)
    job, found = History.last().job(), diagnose(History.last())
    assert (job.outcome, job.script.exit_status, job.failures) == (outcome, status, 0)
    assert [finding in each.summary for each in found] == [True] * bool(finding)


def test_mesh_run_records_its_script_and_its_status(run, state_home, tmp_path):
    (program := tmp_path / "train.py").write_text("raise SystemExit(7)")
    command = [*MESH, "run", str(program), "--key", SECRET]
    assert run(f"os.execv(sys.executable, {command})").wait() == 7
    script = History.last().job().script
    assert (script.program, script.exit_status) == (f"mesh run {program}", 7)
    assert SECRET.encode() not in all_bytes(History.last().path)


def test_a_simulation_has_a_history(run, state_home):
    source = """
        from mesh_client import sim_proc_mesh
        sim_proc_mesh(hosts=4, gpus=8).spawn("runners", Runner).run.call(abs, -1).get()
    """
    run(source).succeed()
    history = History.last()
    job = history.job()
    assert (job.is_simulated, job.procs, job.outcome) == (True, 32, records.JOB_OUTCOME_FINISHED)
    assert [actor.timings[0].calls for actor in history.actors()] == [1] * 32
    assert diagnose(history) == []


def test_a_bad_setting_is_refused(run):
    script = run("this_host()", env={"MESH_HISTORY": "maybe"})
    assert script.wait() == 1 and "MESH_HISTORY is 'maybe'" in script.stderr
