"""`mesh run` treats a script as torchrun does, and `mesh exec` runs a command on each host."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from support import WAIT

PAIR = '[hosts.pair]\nkind = "process"\nhosts = 2\n'

_PRELUDE = """\
import atexit, os, signal, sys, threading, time
rank = int(os.environ["RANK"])

def say(*words, to=1):
    os.write(to, " ".join(map(str, words)).encode() + b"\\n")

def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)
"""


@pytest.fixture
def project(tmp_path):
    (directory := tmp_path / "project").mkdir()
    (directory / "mesh.toml").write_text(PAIR)
    return directory


@pytest.fixture
def mesh(run, project):
    """Runs the command in `project`, which holds `source` as train.py."""

    def mesh(*arguments, source="", env=()):
        (project / "train.py").write_text(_PRELUDE + textwrap.dedent(source))
        launcher = """
            os.chdir(sys.argv[1])
            os.execv(sys.executable, [sys.executable, "-m", "mesh_client.cli", *sys.argv[2:]])
        """
        return run(launcher, project, *arguments, env=env)

    return mesh


_SURVEY = """
import json, logging, os, sys
names = [name for name in os.environ if "RANK" in name or "WORLD" in name or name[:5] == "ROLE_"]
names += [f"TORCHELASTIC_{name}" for name in ("RUN_ID", "RESTART_COUNT", "MAX_RESTARTS")]
names += ["TORCHELASTIC_USE_AGENT_STORE", "TORCH_NCCL_ASYNC_ERROR_HANDLING", "CUDA_VISIBLE_DEVICES"]
facts = {name: os.environ.get(name) for name in names} | {
    "argv": sys.argv,
    "path": sys.path,
    "file": __file__,
    "globals": sorted(globals()),
    "spec": __spec__ and __spec__.name,
    "is_main": vars(sys.modules["__main__"]) is globals(),
    "logging": logging.root.level,
    "signals": [str(__import__("signal").getsignal(number)) for number in (2, 15)],
}
os.write(1, f"{json.dumps(facts, sort_keys=True)}\\n".encode())
"""


@pytest.mark.parametrize("program", ["./tools/survey.py", "--virtual_local_rank -m tools.survey"])
def test_a_rank_finds_what_it_finds_under_torchrun(mesh, project, program):
    (project / "tools").mkdir()
    (project / "tools" / "survey.py").write_text(_SURVEY)
    words = "--nproc_per_node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --rdzv-id seven"
    words = f"{words} --local-addr 127.0.0.1 --role rank {program} -m ${{local_rank}}".split()
    env = {"PET_MAX_RESTARTS": "2", "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}
    ours = mesh("run", *words, env=env)
    theirs = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *words],
        cwd=project,
        env=os.environ | env | {"TMPDIR": str(project)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
        timeout=2 * WAIT,
    )
    expected = list(map(json.loads, sorted(theirs.stdout.splitlines())))
    assert len(expected) == 2, theirs.stderr
    assert list(map(json.loads, sorted(ours.succeed()))) == expected


def test_ranks_may_end_in_any_order_and_way(mesh):
    source = """
        if rank == 1:
            atexit.register(lambda: open("atexit", "w").close())
            main = threading.main_thread()
            threading.Thread(target=lambda: (main.join(), open("thread", "w").close())).start()
            unflushed = open("unflushed", "w")
            unflushed.write("kept")
            sys.exit(0)
        import psutil, torch.distributed as dist
        store, *_ = next(dist.rendezvous("env://", world_size=2))
        if rank == 0:
            store.set("pid", str(os.getpid()))
            store.get("pid")
            os._exit(0)
        while psutil.pid_exists(int(store.get("pid"))):
            time.sleep(0.01)
        wait_for("atexit"), wait_for("thread")
        while open("unflushed").read() != "kept":
            time.sleep(0.01)
        print("last", store.add("count", 1))
    """
    script = mesh("run", "--nproc-per-node=3", "train.py", source=source)
    assert (script.wait(2 * WAIT), script.stdout) == (0, "last 1\n")


def test_the_meshes_that_a_rank_has_spawned_finish_their_work(mesh):
    source = """
        from mesh_client import Actor, endpoint, this_host

        class Writer(Actor):
            @endpoint
            def write(self):
                print("written")

        this_host().spawn_procs().spawn("writer", Writer).write.broadcast()
    """
    assert mesh("run", "train.py", source=source).succeed() == ["[writer 0] written"]


def test_a_failure_restarts_all_ranks_once_the_survivors_have_saved(mesh):
    source = """
        life = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if rank == 0:
            signal.signal(signal.SIGTERM, lambda *_: (say("saved", life), sys.exit(9)))
            open(f"up{life}", "w").close()
            while True:
                time.sleep(0.01)
        wait_for(f"up{life}")
        os._exit(3) if life else sys.exit("out of data")
    """
    script = mesh("run", "--nproc-per-node=2", "--max-restarts=1", "train.py", source=source)
    assert script.wait() == 3
    assert script.stdout.splitlines() == ["saved 0", "saved 1"]
    assert "restarting the ranks (1 of 1): rank 1" in script.stderr
    assert "exited with code 3" in script.stderr


def test_a_rank_that_ignores_the_signal_is_killed_and_not_restarted(mesh):
    source = """
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        say("up")
        threading.Event().wait()
    """
    flags = "--signals-to-handle=SIGUSR1", "--shutdown-timeout=0", "--max-restarts=3"
    script = mesh("run", *flags, "train.py", source=source)
    script.expect("up")
    script.process.send_signal(signal.SIGUSR1)
    assert (script.wait(), script.stdout) == (128 + signal.SIGUSR1, "up\n")


def test_any_program_gets_the_variables_the_input_and_the_signals(mesh):
    shell = 'trap "echo saved; exit" TERM; read line; echo $RANK $line; while :; do sleep 1; done'
    script = mesh("run", "--no-python", "sh", "-c", shell)
    script.enter("typed")
    script.expect("0 typed")
    script.process.send_signal(signal.SIGTERM)
    assert (script.wait(), script.stdout) == (128 + signal.SIGTERM, "0 typed\nsaved\n")


def test_output_goes_where_the_flags_say(mesh, project):
    source = "say('out', rank); say('err', rank, to=2)"
    flags = "--log-dir logs --rdzv-id one --role rank -t 1 -r 0:2 --local-ranks-filter 0,1"
    script = mesh("run", "--nproc-per-node=3", *flags.split(), "train.py", source=source)
    assert (script.wait(), script.complaints) == (0, "err 1\n")
    assert sorted(script.stdout.splitlines()) == ["[rank0]:out 0", "[rank1]:out 1"]
    files = project.glob("logs/one_*/attempt_0/*/*.log")
    assert {f"{each.parent.name}/{each.name}": each.read_text() for each in files} == {
        "0/stderr.log": "err 0\n",
        **{f"{rank}/stdout.log": f"out {rank}\n" for rank in range(3)},
    }


def test_a_port_that_is_taken_is_named(mesh):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        script = mesh("run", f"--master_port={port}", "train.py", source="print('ran')")
        assert (script.wait(), script.stdout) == (1, "")
    assert script.stderr.startswith(f"mesh: cannot listen on port {port} ")


def test_on_other_hosts_rank_0_reads_the_input_and_a_draining_host_lets_all_save(mesh):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: (say("saved", rank), sys.exit()))
        say("read", rank, repr(sys.stdin.read()))
        while True:
            time.sleep(0.01)
    """
    script = mesh("run", "--hosts=pair", "--nnodes=2", "train.py", source=source)
    script.enter("typed")
    script.process.stdin.close()
    script.expect("read 0 'typed\\n'")
    script.expect("read 1 ''")
    next(each for each in script.children() if "--listen" in each.cmdline()).terminate()
    assert script.wait() == 128 + signal.SIGTERM
    assert {"saved 0", "saved 1"} <= set(script.stdout.splitlines())


def test_a_script_that_the_hosts_cannot_see_is_mirrored(run, project, tmp_path):
    (project / "helper.py").write_text("WORD = 'mirrored'")
    (project / "train.py").write_text("import helper, os; print(helper.WORD, os.getcwd())")
    launcher = """
        # Only the launcher has this descriptor, and so the path.
        os.dup2(os.open(sys.argv[1], os.O_RDONLY), 200)
        os.chdir(os.path.dirname(sys.argv[1]))
        os.rename("project/mesh.toml", "mesh.toml")
        words = "run", "--hosts=pair", "--nnodes=1", "/dev/fd/200/train.py"
        os.execv(sys.executable, [sys.executable, "-m", "mesh_client.cli", *words])
    """
    script = run(launcher, project, env={"WORKSPACE_DIR": str(tmp_path / "far")})
    assert (script.wait(), script.stdout) == (0, f"mirrored {tmp_path}/far/200\n")


def test_exec_folds_equal_results_and_gives_the_worst_status(mesh, project):
    (project / "mesh.toml").write_text(PAIR.replace("2", "3"))
    shell = "if mkdir first 2>/dev/null; then echo odd >&2; exit 5; fi; printf '%s' \"$0\""
    script = mesh("exec", "--hosts", "pair", "--", "sh", "-c", shell, "a $b")
    assert (script.wait(), script.stdout) == (5, "a $b\n")
    assert script.stderr.count("== hosts ") == script.stderr.count("== host ") == 1
    assert "exited with code 5\nodd\n" in script.stderr


def test_exec_on_this_machine_names_a_command_that_is_missing(mesh):
    script = mesh("exec", "--", "./absent")
    assert script.wait() == 127
    assert script.stderr == "cannot run './absent': No such file or directory\n"


def test_a_rank_that_uses_nccl_may_save_after_another_has_failed(mesh):
    source = """
        import types
        signal.signal(signal.SIGTERM, lambda *_: open("told", "w").close())
        sys.modules["torch.distributed.distributed_c10d"] = types.SimpleNamespace(
            is_initialized=lambda: True,
            get_backend_config=lambda: "cuda:nccl",
            _abort_process_group=lambda: say("aborted"),
        )
        if rank == 1:
            wait_for("ready")
            sys.exit(7)
        open("ready", "w").close()
        wait_for("told")
        say("saved")
    """
    done = mesh("run", "--nproc-per-node=2", "train.py", source=source)
    assert (done.wait(), done.stdout) == (7, "saved\n")
