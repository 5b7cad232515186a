"""What a proc is started with: its command, surroundings, cores and threads."""

import asyncio
import importlib
import multiprocessing
import operator
import os
import random
import signal
import subprocess
import sys
import threading
import venv

import pytest
import torch

from mesh_client import BootstrapCommand, default_bootstrap_cmd, this_host
from support import WAIT, AsyncRunner, Runner, eventually, values

CPUS = sorted(os.sched_getaffinity(0))
FORKS = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

SPAWNS_A_POOL = """
import multiprocessing, os
from mesh_client import this_host
from support import WAIT, Runner

if __name__ == "__main__":
    runner = this_host().spawn_procs().spawn("runner", Runner)
    before = runner.run.call_one(os.getpid).get(WAIT)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(abs, [-1, -2]))
    print(runner.run.call_one(os.getpid).get(WAIT) == before)
"""


@pytest.fixture(autouse=True)
def _no_thread_settings(monkeypatch):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


def ask(procs, function, *args):
    return values(procs.spawn("runners", Runner).run.call(function, *args))


def test_with_env_adds_variables_and_leaves_the_original_command(new_procs):
    plain = default_bootstrap_cmd()
    command = plain.with_env({"FIRST": "old", "SECOND": "a=b 'c' $HOME\n"}).with_env({"FIRST": "é"})
    seen = ask(new_procs(bootstrap_command=command), lambda: dict(os.environ))[0]
    assert (seen["FIRST"], seen["SECOND"]) == ("é", "a=b 'c' $HOME\n")
    assert seen["PATH"] == os.environ["PATH"]
    assert plain == default_bootstrap_cmd() and "FIRST" not in os.environ


def test_a_function_gives_each_point_its_command(new_procs):
    def command(point):
        return default_bootstrap_cmd().with_env({"SLOT": f"{point['y']}/{point['x']}"})

    procs = new_procs({"y": 1, "x": 2}, bootstrap_command=command)
    assert ask(procs, os.getenv, "SLOT") == ["0/0", "0/1"]


def test_a_command_may_wrap_the_worker(new_procs):
    script = 'WRAPPED="$0" exec "$@"'
    args = ["-c", script, "by a shell", sys.executable, *default_bootstrap_cmd().args]
    command = BootstrapCommand("/bin/sh", args).with_env({"GIVEN": "too"})
    seen = ask(new_procs(bootstrap_command=command), lambda: dict(os.environ))[0]
    assert (seen["WRAPPED"], seen["GIVEN"]) == ("by a shell", "too")


def test_with_python_executable_starts_procs_in_another_environment(job, tmp_path):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(sys.path))
    (packages / "only_there.py").write_text("WORD = 'found'")

    def describe():
        return sys.prefix, importlib.import_module("only_there").WORD

    with this_host().with_python_executable(tmp_path / "bin/python").spawn_procs() as procs:
        assert ask(procs, describe) == [(str(tmp_path), "found")]


def test_a_program_that_does_not_exist_is_named(new_procs, faults, tmp_path):
    procs = new_procs(bootstrap_command=BootstrapCommand(str(tmp_path / "no-python")))
    with pytest.raises(RuntimeError, match="no-python"):
        procs.initialized.get(WAIT)
    eventually(lambda: faults)


def test_bad_commands_and_bindings_are_named_at_once(job):
    with pytest.raises(TypeError, match="'RANK': 3"):
        default_bootstrap_cmd().with_env({"RANK": 3})
    with pytest.raises(ValueError, match="A=B"):
        default_bootstrap_cmd().with_env({"A=B": "c"})
    with pytest.raises(TypeError, match="'python'"):
        this_host().spawn_procs(bootstrap_command=lambda point: "python")
    with pytest.raises(ValueError, match="1 entries for 2 procs"):
        this_host().spawn_procs({"n": 2}, proc_bind=[{"cpus": "0"}])
    with pytest.raises(ValueError, match="'cores'"):
        this_host().spawn_procs(proc_bind=[{"cores": "0"}])


def test_proc_bind_holds_every_thread_of_each_proc(new_procs):
    def cpus_of_all_threads():
        threads = map(int, os.listdir("/proc/self/task"))
        return set().union(*map(os.sched_getaffinity, threads))

    binds = [{"cpus": str(CPUS[-1])}, {"cpus": str(CPUS[0])}, {}]
    seen = ask(new_procs({"n": 3}, proc_bind=binds), cpus_of_all_threads)
    assert seen == [{CPUS[-1]}, {CPUS[0]}, set(CPUS)]


def test_a_cpu_that_the_machine_lacks_is_named(new_procs, faults):
    with pytest.raises(RuntimeError, match="cpus=99999"):
        new_procs(proc_bind=[{"cpus": "99999"}]).initialized.get(WAIT)
    eventually(lambda: faults)


@pytest.mark.parametrize("count", [1, 3])
def test_procs_share_the_cores_between_their_torch_threads(new_procs, count):
    share = max(1, len(CPUS) // count)
    assert ask(new_procs({"n": count}), lambda: torch.get_num_threads()) == [share] * count


def test_the_user_may_choose_the_thread_count(new_procs):
    command = default_bootstrap_cmd().with_env({"OMP_NUM_THREADS": "2"})
    by_command = new_procs({"n": 2}, bootstrap_command=command)
    by_bootstrap = new_procs({"n": 2}, lambda: os.environ.update(OMP_NUM_THREADS="2"))
    for procs in (by_command, by_bootstrap):
        assert ask(procs, lambda: torch.get_num_threads()) == [2, 2]


def test_a_later_actor_has_the_same_share_as_the_first(new_procs):
    def threads_in_use():
        torch.ones(1 << 20).sum()
        return torch.get_num_threads()

    procs = new_procs({"n": 2})
    assert ask(procs, threads_in_use) == ask(procs, threads_in_use) == [max(1, len(CPUS) // 2)] * 2


@pytest.mark.parametrize("kind", [Runner, AsyncRunner])
@pytest.mark.parametrize("bootstrap", [None, os.getpid], ids=["plain", "bootstrapped"])
def test_the_first_actor_has_the_main_thread_and_can_handle_signals(new_procs, kind, bootstrap):
    async def catch_a_signal():
        caught = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, caught.set)
        os.kill(os.getpid(), signal.SIGUSR1)
        return await caught.wait()

    procs = new_procs(bootstrap=bootstrap)
    first = procs.spawn("first", kind)
    assert ask(procs, lambda: threading.current_thread() is threading.main_thread()) == [False]
    assert first.run.call_one(catch_a_signal).get(WAIT)


def test_a_proc_has_the_surroundings_of_its_spawner_at_that_time(new_procs, tmp_path, monkeypatch):
    def describe():
        word = importlib.import_module("written_late").WORD
        return os.getcwd(), os.getenv("ADDED"), os.getenv("REMOVED"), word

    monkeypatch.setenv("REMOVED", "soon")
    assert ask(new_procs(), os.getenv, "REMOVED") == ["soon"]
    (tmp_path / "library").mkdir()
    (tmp_path / "library/written_late.py").write_text("WORD = 'found'")
    with monkeypatch.context() as patch:
        patch.delenv("REMOVED")
        patch.setenv("ADDED", "now")
        patch.chdir(tmp_path)
        patch.syspath_prepend(tmp_path / "library")
        procs = new_procs()
    assert ask(procs, describe) == [(str(tmp_path), "now", None, "found")]


def test_an_actor_hands_down_its_surroundings_but_not_its_thread_share(new_procs, tmp_path):
    def describe():
        return os.getcwd(), os.getenv("HANDED_DOWN"), sys.path[0], torch.get_num_threads()

    def spawn_from_here():
        os.chdir(tmp_path)
        os.environ["HANDED_DOWN"] = "yes"
        sys.path.insert(0, str(tmp_path))
        return ask(this_host().spawn_procs(), describe)

    seen = ask(new_procs({"n": 2}).slice(n=0), spawn_from_here)
    assert seen == [[(str(tmp_path), "yes", str(tmp_path), len(CPUS))]]


def test_procs_start_with_torch_loaded_and_with_seeds_of_their_own(new_procs):
    procs = new_procs({"n": 2})
    assert ask(procs, lambda: "torch" in sys.modules) == [True, True]
    first, second = ask(procs, lambda: (random.random(), torch.rand(4).tolist()))
    assert all(map(operator.ne, first, second))


def load_with_a_worker():
    loader = torch.utils.data.DataLoader(range(6), batch_size=3, num_workers=1, timeout=WAIT)
    return [batch.tolist() for batch in loader]


def map_in_a_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.map_async(abs, [-1, -2]).get(WAIT)


def test_an_actor_uses_a_data_loader_and_multiprocessing(new_procs):
    runner = new_procs().spawn("runner", Runner)
    assert runner.run.call_one(load_with_a_worker).get(WAIT) == [[0, 1, 2], [3, 4, 5]]
    for method in ("fork", "spawn"):
        assert runner.run.call_one(map_in_a_pool, method).get(WAIT) == [1, 2]


@FORKS
def test_the_controller_forks_and_keeps_its_meshes(new_procs):
    runner = new_procs().spawn("runner", Runner)
    pid = runner.run.call_one(os.getpid).get(WAIT)
    assert load_with_a_worker() == [[0, 1, 2], [3, 4, 5]]
    assert map_in_a_pool("fork") == [1, 2]
    assert runner.run.call_one(os.getpid).get(WAIT) == pid


@FORKS
def test_a_forked_child_is_told_that_it_cannot_use_meshes(job):
    host = this_host()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply_async(host.spawn_procs)
        with pytest.raises(RuntimeError, match="forked child"):
            result.get(WAIT)


def test_the_controller_spawns_a_pool_and_keeps_its_meshes(job, tmp_path):
    # A process of its own, because multiprocessing's resource tracker lives as long as its parent.
    (tmp_path / "script.py").write_text(SPAWNS_A_POOL)
    command = [sys.executable, tmp_path / "script.py"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=WAIT)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "[1, 2]\nTrue\n", "")
