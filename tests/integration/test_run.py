"""`mesh run`, on torchrun scripts and on Monarch programs."""

import importlib.util
import signal
import textwrap

import pytest

from mesh_client.cli.main import main
from support.loopback_agents import Agent

_RANKS = """
    import os, signal, socket, sys

    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Only the main thread may.
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK"
    print(__name__, *map(os.environ.get, names), sys.argv[1:], os.path.exists("train.py"))
    if os.environ["RANK"] == "0":
        socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])).close()
    sys.exit(0)
"""


@pytest.fixture
def mesh_run(run, tmp_path):
    """Runs the command in a directory that holds `source` as train.py."""

    def mesh_run(source, *arguments):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        launcher = """
            os.chdir(sys.argv[1])
            os.execv(sys.executable, [sys.executable, "-m", "mesh_client.cli", *sys.argv[2:]])
        """
        return run(launcher, tmp_path, "run", *arguments)

    return mesh_run


def printed(script):
    return sorted(line[line.index("__main__") :] for line in script.succeed())


def test_a_module_gets_torchruns_variables_and_its_own_arguments(mesh_run):
    script = mesh_run(_RANKS, "--nproc_per_node=2", "-m", "train", "--hosts", "a b", "--", "-m")
    assert printed(script) == [
        f"__main__ {rank} 2 {rank} 0 ['--hosts', 'a b', '--', '-m'] True" for rank in range(2)
    ]


def test_a_script_runs_on_the_hosts_of_the_config(mesh_run, tmp_path):
    (tmp_path / "mesh.toml").write_text('[hosts.pair]\nkind = "process"\nhosts = 2\n')
    script = mesh_run(_RANKS, "--hosts", "pair", "--nproc-per-node", "2", "train.py")
    assert printed(script) == [f"__main__ {r} 4 {r % 2} {r // 2} [] True" for r in range(4)]


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("sys.exit(7)", 7, ["rank 1", "exited with code 7"]),
        ("{}['lost']", 1, ["rank 1", 'train.py", line', "KeyError: 'lost'"]),
        ("os.kill(os.getpid(), 9)", 1, ["rank 1", "SIGKILL"]),
    ],
)
def test_one_failed_rank_ends_the_stuck_others(mesh_run, ending, status, words):
    source = f"""
        import os, sys, threading
        if os.environ["RANK"] == "1":
            {ending}
        threading.Event().wait()
    """
    script = mesh_run(source, "--nproc-per-node", "2", "train.py")
    assert script.wait() == status
    assert [word for word in words if word not in script.stderr] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "there is no script 'absent.py'"),
        (["--nproc-per-node", "0", __file__], "at least 1, not 0"),
        (["--monarch", "--hosts", "a", __file__], "starts its own procs"),
    ],
)
def test_a_mistake_is_named(arguments, message, capsys):
    assert main(["run", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_monarchs_imports_work_in_remote_nested_and_respawned_procs(mesh_run):
    source = """
        import sys
        import monarch.actor
        from monarch.actor import Actor, attach_to_workers, endpoint, this_host

        class Importer(Actor):
            @endpoint
            def names(self, depth):
                import monarch.rdma, monarch.spmd
                from monarch import actor, job
                if depth:
                    inner = this_host().spawn_procs().spawn("inner", Importer)
                    return inner.names.call_one(depth - 1).get()
                found = actor.Actor, monarch.rdma.RDMABuffer, monarch.spmd.SPMDActor, job.LocalJob
                return [each.__module__.partition(".")[0] for each in found]

        procs = attach_to_workers(workers=[sys.argv[1]]).spawn_procs()
        importer = procs.spawn("importer", Importer)
        print(*importer.names.call_one(1).get())
        procs.respawn(all=True).get()
        print(*importer.names.call_one(0).get())
        print(monarch.actor is sys.modules["mesh_client"], "torch" in sys.modules)
        try:
            import monarch.actor.port
        except ModuleNotFoundError as error:
            print(error)
        sys.exit(5)
    """
    with Agent() as agent:
        script = mesh_run(source, "--monarch", "train.py", agent.address)
        assert (script.wait(), script.complaints) == (5, "")
    *lines, refusal = script.stdout.splitlines()
    names = "mesh_client mesh_client mesh_client mesh_client"
    assert lines == [names, names, "True False"]
    assert "provides monarch, monarch.actor" in refusal
    assert importlib.util.find_spec("monarch") is None


def test_monarchs_top_level_is_the_tensor_package(mesh_run):
    source = """
        from monarch import fetch_shard
        print(fetch_shard.__module__, flush=True)
        raise ValueError("its own")
    """
    script = mesh_run(source, "--monarch", "train.py")
    assert (script.wait(), script.stdout) == (1, "mesh_client.tensor.fetching\n")
    assert 'train.py", line 4' in script.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
def test_ranks_get_the_launchers_signals_and_time_to_save(mesh_run, number):
    source = f"""
        import os, signal, sys, threading, time

        def save(*_):
            time.sleep(int(os.environ["RANK"]))
            print("saved", os.environ["RANK"])
            sys.exit(1)

        signal.signal(signal.SIGUSR1, lambda *_: print("warned"))
        signal.signal({number:d}, save)
        print("up", os.environ["RANK"])
        threading.Event().wait()
    """
    script = mesh_run(source, "--nproc-per-node", "2", "train.py")
    script.expect("up", times=2)
    script.process.send_signal(signal.SIGUSR1)
    script.expect("warned")
    script.process.send_signal(number)
    assert script.wait() == 128 + number
    assert "saved 0" in script.stdout
    assert "saved 1" in script.stdout
