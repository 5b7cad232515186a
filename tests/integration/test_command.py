"""The `mesh` command, against scripts that run as real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from mesh_client.cli.main import main
from mesh_client.cli.status import _fit
from support import MESH, WAIT, eventually, is_alive

WORKERS = """
import asyncio, ctypes, time

def sleep_here():
    time.sleep(600)

def hold_the_gil():
    ctypes.PyDLL(None).system(b"echo holding; sleep 600")

class Worker(Actor):
    @endpoint
    def echo(self, *args, **kwargs):
        return [args, kwargs]

    @endpoint
    def invert(self):
        return 1 / current_rank().rank

    @endpoint
    def work(self, odd=None):
        if current_rank().rank == odd:
            hold_the_gil()
        say("working")
        sleep_here()

    def __cleanup__(self, error):
        say("cleaned up")

class Waiter(Actor):
    @endpoint
    async def wait(self):
        await self.wait_here()

    async def wait_here(self):
        say("waiting")
        await asyncio.Event().wait()

def start_workers(count):
    procs = this_host().spawn_procs({"gpus": count}, name="pool")
    return procs, procs.spawn("workers", Worker).get()
"""


@pytest.fixture
def start(run, monkeypatch):
    """Starts a script, and waits until it says "ready". Commands then see only this test's jobs."""
    monkeypatch.setenv("MESH_RUNTIME_DIR", str(run._sockets))

    def start(source, **options):
        script = run(WORKERS + textwrap.dedent(source), **options)
        script.expect("ready")
        return script

    yield start
    for script in run.scripts:
        script.process.kill()


@pytest.fixture
def mesh(capsys):
    def mesh(*words, status=0):
        assert main(list(map(str, words))) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    mesh.json = lambda *words: json.loads(mesh(*words, "--json"))
    return mesh


@pytest.fixture
def follow():
    """Starts a command that goes on, as a process whose stdout is read line by line."""
    processes = []

    def follow(*words):
        command = [*MESH, *words]
        processes.append(subprocess.Popen(command, stdout=-1, stderr=-1, text=True))
        return processes[-1]

    yield follow
    for process in processes:
        process.kill()
        process.communicate()


def procs_of(status, name):
    return [proc for host in status["hosts"] for proc in host["procs"] if proc["name"] == name]


def settled_procs(mesh, name, *states):
    """The procs of a mesh once they are in these states: a loaded machine makes any seem silent."""

    def look():
        procs = procs_of(mesh.json("status"), name)
        is_measured = all(proc["memory_bytes"] or proc["state"] == "failed" for proc in procs)
        return is_measured and tuple(proc["state"] for proc in procs) == states and procs

    return eventually(look)


def groups_of(mesh, *words, count):
    def look():
        groups = mesh.json("stacks", *words)
        return len(groups) == count and groups

    return [
        SimpleNamespace(
            **{**group, "ranks": [place["rank"] for place in group["ranks"]]},
            functions=[frame["function"] for frame in group["frames"]],
        )
        for group in eventually(look)
    ]


def test_commands_find_the_job_or_say_how_to_choose(start, mesh):
    assert mesh.json("jobs") == []
    assert "no job is running" in mesh("status", status=1)
    first = start("start_workers(2); hang('ready')")
    (job,) = mesh.json("jobs")
    assert (job["pid"], job["procs"], job["actors"]) == (first.process.pid, 2, ["workers"])
    assert job["command"][-1] == "main.py"
    assert mesh.json("status")["job"] == job["job"]

    start("this_host(); hang('ready')")
    assert len(mesh("jobs").splitlines()) == 3
    assert "several jobs" in mesh("status", status=1)
    assert "no job nope" in mesh("status", "--job", "nope", status=1)
    assert "workers[1]" in mesh("status", "--job", job["job"])


def test_status_shows_work_queues_and_failures(start, mesh):
    script = start("""
        def spin():
            say("spinning")
            while True:
                pass

        mesh_client.unhandled_fault_hook = lambda failure: None
        procs, workers = start_workers(3)
        first = workers.slice(gpus=0)
        calls = [first.work.call(), first.echo.call(), first.echo.call()]
        procs.slice(gpus=1).spawn("spinner", Runner).run.broadcast(spin)
        procs.spawn("victims", Runner).slice(gpus=2).run.broadcast(die)
        hang("ready")
    """)
    script.expect("working")
    script.expect("spinning")
    busy, spinning, dead = settled_procs(mesh, "pool", "running", "running", "failed")
    worker = busy["actors"][0]
    assert (worker["state"], worker["queued"]) == ("running", 2)
    assert worker["running"][0]["endpoint"] == "work"
    assert 0 < worker["running"][0]["seconds"] < WAIT
    assert spinning["actors"][0]["state"] == "idle"
    assert spinning["actors"][1]["rank"] == 0
    assert busy["memory_bytes"] > 1 << 20
    eventually(lambda: (procs_of(mesh.json("status"), "pool")[1]["cpu_percent"] or 0) > 10)
    assert "SIGKILL" in dead["detail"]
    eventually(lambda: "work() for" in mesh("status"))
    assert "rank 2 of proc mesh 'pool'" in mesh("events", "pool")


def test_stacks_show_awaits_and_the_users_threads_but_not_the_runtimes(start, mesh):
    script = start("""
        procs, workers = start_workers(2)
        waiting = procs.spawn("waiters", Waiter).wait.call()
        workers.slice(gpus=1).work.broadcast()
        say("ready")
        waiting.get()
    """)
    script.expect("waiting", 2)
    script.expect("working")
    script_itself, *workers, waiters = groups_of(mesh, count=4)
    assert (script_itself.name, script_itself.functions) == ("controller", ["<module>", "get"])
    assert [(group.ranks, group.functions) for group in workers] == [
        ([0], []),
        ([1], ["work", "sleep_here"]),
    ]
    assert workers[1].frames[-1]["code"] == "time.sleep(600)"
    assert (waiters.ranks, waiters.endpoint) == ([0, 1], "wait")
    assert waiters.functions[:2] == ["wait", "wait_here"]
    assert [group.name for group in groups_of(mesh, "waiters", count=1)] == ["waiters"]
    assert "'waiters', 'workers'" in mesh("stacks", "nope", status=1)


def test_procs_inside_the_script_are_told_apart(start, mesh):
    script = start("""
        workers = mesh_client.local_proc_mesh(gpus=3).spawn("workers", Worker).get()
        workers.slice(gpus=1).work.broadcast()
        hang("ready")
    """)
    script.expect("working")
    script_itself, idle, busy = groups_of(mesh, count=3)
    assert "hang" in script_itself.functions
    assert (idle.ranks, busy.ranks, busy.functions) == ([0, 2], [1], ["work", "sleep_here"])


@pytest.fixture
def without_py_spy(tmp_path):
    """An environment in which py-spy fails, as it does where ptrace is forbidden."""
    (tmp_path / "py-spy").write_text("#!/bin/sh\necho Permission Denied >&2\nexit 1\n")
    (tmp_path / "py-spy").chmod(0o755)
    return {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.parametrize("tool", ["py-spy", "faulthandler"])
def test_stacks_find_the_rank_that_holds_the_gil(start, mesh, without_py_spy, tool):
    script = start(
        """
        procs, workers = start_workers(3)
        procs.spawn("bystanders", Runner).get()
        input("ready")
        workers.work.call(odd=1).get()
        """,
        env=without_py_spy if tool == "faulthandler" else {},
    )
    pid = settled_procs(mesh, "pool", "running", "running", "running")[1]["pid"]
    if tool == "py-spy":
        program = shutil.which("py-spy", path=os.path.dirname(sys.executable)) or "false"
        if subprocess.run([program, "dump", "--pid", str(pid)], capture_output=True).returncode:
            pytest.skip("py-spy is missing, or may not read other processes here")
    script.enter()
    script.expect("holding")
    script.expect("working", 2)
    settled_procs(mesh, "pool", "running", "silent", "running")
    usual, odd = groups_of(mesh, "workers", count=2)
    assert (usual.ranks, usual.functions) == ([0, 2], ["work", "sleep_here"])
    assert (odd.ranks, odd.functions, odd.tool) == ([1], ["work", "hold_the_gil"], tool)
    assert all(group.frames == [] for group in groups_of(mesh, "bystanders", count=2))
    assert is_alive(pid)
    assert script.stderr == ""


def test_no_signal_goes_to_a_frozen_proc_or_to_one_that_it_would_kill(start, mesh, without_py_spy):
    script = start(
        """
        def drop_handler():
            signal.signal(signal.SIGRTMIN + 8, signal.SIG_DFL)
            hold_the_gil()

        runners = start_runners(2).get()
        runners.slice(gpus=0).run.broadcast(drop_handler)
        hang("ready")
        """,
        env=without_py_spy,
    )
    script.expect("holding")
    pids = [proc["pid"] for proc in settled_procs(mesh, "runners", "silent", "running")]
    os.kill(pids[1], signal.SIGSTOP)
    settled_procs(mesh, "runners", "silent", "frozen")
    deaf, frozen = groups_of(mesh, "runners", count=2)
    assert "py-spy: Permission Denied; faulthandler: the process has no handler" in deaf.detail
    assert "a frozen process cannot" in frozen.detail
    assert all(map(is_alive, pids))


def test_a_rank_that_skips_a_barrier_on_another_host_stands_out(start, mesh):
    pytest.importorskip("torch")
    script = start("""
        from mesh_client.job import ProcessJob
        from mesh_client.spmd import setup_torch_elastic_env

        class Trainer(Actor):
            @endpoint
            def step(self):
                import torch.distributed as dist
                dist.init_process_group("gloo")
                say("joined")
                if dist.get_rank() != 2:
                    dist.barrier()

        job = ProcessJob({"hosts": 2})
        procs = job.state().hosts.spawn_procs({"gpus": 2})
        trainers = procs.spawn("trainers", Trainer)
        setup_torch_elastic_env(procs)
        say("ready")
        trainers.step.call().get()
    """)
    script.expect("joined", 4)

    def states():
        return [proc["actors"][0]["state"] for proc in procs_of(mesh.json("status"), "trainers")]

    eventually(lambda: states() == ["running", "running", "idle", "running"])
    assert [len(host["procs"]) for host in mesh.json("status")["hosts"]] == [1, 2, 2]
    text = eventually(lambda: "ranks 0-1, 3: running step()" in (t := mesh("stacks")) and t)
    assert "dist.barrier()" in text
    (odd,) = [line for line in text.splitlines() if "differs from most" in line]
    assert "rank 2 (hosts=1, gpus=0" in odd
    mesh("stop")
    assert script.wait() == 1


def test_call_passes_json_and_folds_the_answers(start, mesh):
    start("start_workers(3); hang('ready')")
    assert mesh("call", "workers", "echo", '[1, "é"]') == 'ranks 0-2: [[1, "é"], {}]\n'
    assert mesh("call", "workers", "echo", "0.5", "--at", "gpus=1") == "rank 1: [[0.5], {}]\n"
    assert mesh.json("call", "workers", "echo", '{"a": null}', "--at", "gpus=2") == [
        {"rank": 2, "value": [[], {"a": None}]}
    ]
    assert "ZeroDivisionError" in mesh("call", "workers", "invert", status=1)
    for words, complaint in [
        (["workers", "nope"], "has no endpoint 'nope'"),
        (["nope", "echo"], "no actor mesh is named 'nope'"),
        (["workers", "echo", "text"], "not JSON"),
        (["workers", "echo", 2**53 + 1], "does not fit"),
        (["workers", "echo", "--at", "gpus=9"], "out of range"),
        (["workers", "work", "--timeout", "0.1"], "before the deadline"),
    ]:
        assert complaint in mesh("call", *words, status=1)


def test_an_answer_is_shown_on_a_terminal_that_lacks_its_characters(start, follow, monkeypatch):
    start("start_workers(1); hang('ready')")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    call = follow("call", "workers", "echo", '"é"')
    assert call.communicate(timeout=WAIT) == ('rank 0: [["?"], {}]\n', "")


def test_events_and_status_follow_a_job_to_its_end(start, mesh, follow):
    script = start("start_workers(1); input('ready')")
    past = [json.loads(line) for line in mesh("events", "workers", "--json").splitlines()]
    assert [event["kind"] for event in past] == ["created", "ready"]
    assert "no events of a mesh named 'nope'" in mesh("events", "nope", status=1)
    events = follow("events", "--follow", "workers")
    status = follow("status", "--watch", "--interval", "0.05", "--json")
    assert "created" in events.stdout.readline()
    assert all(procs_of(json.loads(status.stdout.readline()), "pool") for _ in range(2))
    script.enter()
    assert "stopped     actors 'workers'" in events.stdout.read()
    assert "has ended" in status.communicate(timeout=WAIT)[1]
    assert (events.wait(WAIT), status.returncode) == (0, 0)


@pytest.mark.parametrize("command", ["logs", "events"])
def test_ctrl_c_ends_a_follower_and_never_lands_inside_grpcs_wait(start, mesh, command):
    start("start_workers(1)[1].work.broadcast(); hang('ready')")
    eventually(lambda: "working" in mesh("logs"))
    functions = set()

    def press_after_some_output(frame, event, function):
        functions.add((frame.f_globals["__name__"], frame.f_code.co_name))
        if event == "c_return" and function is print:
            raise KeyboardInterrupt

    sys.setprofile(press_after_some_output)
    try:
        assert mesh(command, "--follow", status=130) == ""
    finally:
        sys.setprofile(None)
    assert ("grpc._channel", "__call__") in functions
    assert ("grpc._channel", "__next__") not in functions


def test_watch_fits_a_terminal_on_which_its_lines_wrap(start, mesh, monkeypatch):
    start("start_workers(3); hang('ready')")
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("LINES", "12")
    lines = _fit(mesh("status")).splitlines()
    assert lines[0].startswith("JOB") and lines[-1].endswith("more lines")
    assert sum(len(range(0, len(line), 40)) for line in lines) in (10, 11)


def test_stop_ends_one_mesh_and_leaves_the_rest(start, mesh):
    script = start("""
        procs, workers = start_workers(1)
        others = start_runners().get()
        say("ready")
        try:
            workers.work.call().get()
        except mesh_client.StoppedError as error:
            hang(error)
    """)
    script.expect("working")
    pid = procs_of(mesh.json("status"), "runners")[0]["pid"]
    assert mesh("stop", "workers", "--timeout", "0.05") == "stopped actors 'workers'\n"
    script.expect("`mesh stop` was run on it")
    assert mesh("stop", "runners") == "stopped procs 'runners'\n"
    assert not is_alive(pid)
    assert "whole job" in mesh("stop", "controller", status=1)
    assert "no mesh is named ''" in mesh("stop", "", status=1)
    assert mesh.json("jobs")[0]["procs"] == 1


@pytest.mark.parametrize(
    ("wait", "were_idle"), [("time.sleep(600)", True), ("workers.work.call(odd=0).get()", False)]
)
def test_stop_ends_the_script_and_leaves_nothing(start, run, mesh, wait, were_idle):
    script = start(f"procs, workers = start_workers(2); say('ready'); {wait}")
    for words in () if were_idle else ("holding", "working"):
        script.expect(words)
    assert mesh("stop", "--timeout", WAIT if were_idle else 0.1).startswith("stopped job")
    assert mesh.json("jobs") == []
    assert script.wait() == 1
    assert "`mesh stop` ended the job" in script.stderr
    assert ("[pool 0] cleaned up" in script.stdout) == were_idle  # Or else it holds the GIL.
    assert ("dropped" in script.stderr) != were_idle
    run.check_for_leaks()


def test_stop_through_an_agent_ends_a_job_whose_script_goes_on(start, mesh, follow):
    agent = follow("host", "--listen", "127.0.0.1:0")
    address = agent.stdout.readline().split()[-1]
    script = start(f"""
        mesh_client.unhandled_fault_hook = say
        hosts = mesh_client.attach_to_workers(workers=[{address!r}])
        hosts.spawn_procs().spawn("workers", Worker).get()
        hang("ready")
    """)
    pid = procs_of(mesh.json("status", "--address", address), "workers")[0]["pid"]
    assert mesh.json("jobs", "--address", address)[0]["hosts"] == 2
    mesh("stop", "--address", address)
    script.expect("`mesh stop` ended the job")
    assert not is_alive(pid)
    eventually(lambda: mesh.json("jobs") == [])
    assert script.process.poll() is None
    agent.terminate()
    agent.wait(WAIT)


def test_stop_ends_a_simulation_and_spares_a_script_that_goes_on(start, mesh):
    script = start("""
        mesh_client.unhandled_fault_hook = say
        mesh_client.sim_proc_mesh(hosts=2, gpus=1).spawn("workers", Worker).get()
        input("ready")
    """)
    assert [job["pid"] for job in mesh.json("jobs")] == [script.process.pid]
    assert mesh("stop").startswith("stopped job")
    script.expect("`mesh stop` ended the job")
    assert mesh.json("jobs") == []
    script.enter()
    assert sum("cleaned up" in line for line in script.succeed()) == 2


def test_an_actor_in_the_debugger_shows_as_paused(start, mesh):
    script = start("""
        def pause_one():
            if current_rank().rank:
                breakpoint()
            hang("working")

        start_runners(2).run.broadcast(pause_one)
        hang("ready")
    """)

    def states():
        return [proc["actors"][0]["state"] for proc in procs_of(mesh.json("status"), "runners")]

    script.expect("working")
    eventually(lambda: states() == ["running", "paused"])
    eventually(lambda: ": paused run()" in mesh("stacks", "runners"))
