"""A stop drains, stops what is owned, cleans up and confirms, and nothing can hold it up."""

import asyncio
import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading

import cloudpickle
import psutil
import pytest

from mesh_client import (
    Actor,
    StoppedError,
    concurrent_endpoint,
    endpoint,
    this_host,
    this_proc,
)
from support import WAIT, AsyncRunner, Runner, eventually, is_alive, values

# Otherwise each of the many procs here would spend most of its life importing pytest.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Journal:
    """A list of lines that any process can add to."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self, line):
        with self.path.open("a") as file:
            file.write(f"{line}\n")

    def read(self):
        return self.path.read_text().splitlines()


class Link(Runner):
    """Owns a chain with the names after its own."""

    def __init__(self, journal, name, *rest):
        self.journal, self.name = journal, name
        if rest:
            this_proc().spawn(rest[0], Link, journal, *rest).initialized.get(WAIT)

    def __cleanup__(self, error):
        self.journal.add(f"{self.name}: {error!r}")


class Finisher(Runner):
    def __init__(self, last_act, *args):
        self.last_act, self.args = last_act, args

    def __cleanup__(self, error):
        self.last_act(*self.args)


class Waiter(Actor):
    def __init__(self, journal):
        self.journal = journal

    @concurrent_endpoint
    async def wait(self):
        try:
            self.journal.add("waiting")
            await asyncio.Event().wait()
        finally:
            self.journal.add("cancelled")

    async def __cleanup__(self, error):
        await asyncio.sleep(0)
        self.journal.add(f"cleaned: {error!r}")


class Dispatcher(Actor):
    def __init__(self, procs):
        self.worker = procs.spawn("worker", Runner)

    @endpoint
    def pass_on(self, function, *args):
        self.worker.run.broadcast(function, *args)


def hang(journal):
    journal.add("stuck")
    threading.Event().wait()


def hold_the_gil(journal):
    journal.add("stuck")
    ctypes.PyDLL(None).pause()


def freeze(journal):
    journal.add("stuck")
    os.kill(os.getpid(), signal.SIGSTOP)


def ignore_signals_and_spin(journal):
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    journal.add("stuck")
    while True:
        pass


def start_children():
    """One child stays in the proc's session, and one leaves it."""
    start_children.kept = [
        subprocess.Popen(["sleep", "600"], start_new_session=leaves) for leaves in (False, True)
    ]
    return [child.pid for child in start_children.kept]


def start_procs():
    runner = this_host().spawn_procs().spawn("inner", Runner)
    return runner, runner.run.call_one(os.getpid).get(WAIT)


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.fixture(scope="module")
def proc(job):
    with this_host().spawn_procs() as proc:
        yield proc


def test_stop_of_procs_ends_when_they_are_gone_and_can_be_repeated(new_procs):
    procs = new_procs({"gpus": 2})
    pids = values(procs.spawn("runners", Runner).run.call(os.getpid))
    first, second = procs.stop(), procs.stop()
    second.get(WAIT)
    assert list(filter(psutil.pid_exists, pids)) == []
    assert first.get(WAIT) is procs.stop().get(WAIT) is None


def test_procs_can_be_stopped_before_they_are_up(new_procs, journal):
    procs = new_procs({"gpus": 2}, bootstrap=lambda: threading.Event().wait())
    call = procs.spawn("link", Link, journal, "link").run.call(os.getpid)
    procs.stop("changed my mind", timeout=0.2).get(WAIT)
    with pytest.raises(StoppedError, match="changed my mind"):
        call.get(WAIT)
    assert journal.read() == []


@pytest.mark.parametrize("whole_proc", [False, True], ids=["actor", "proc"])
def test_stop_comes_after_every_earlier_message(new_procs, journal, whole_proc):
    procs = new_procs()
    link = procs.spawn("link", Link, journal, "link")
    for number in range(200):
        link.run.broadcast(journal.add, number)
    last = link.run.call_one(len, bytes(4 << 20))
    (procs if whole_proc else link).stop().get(WAIT)
    assert journal.read() == [*map(str, range(200)), "link: None"]
    assert last.get(WAIT) == 4 << 20


def test_what_an_actor_passes_on_while_it_drains_is_done_too(proc, new_procs, journal):
    dispatcher = proc.spawn("dispatcher", Dispatcher, new_procs())
    for number in range(50):
        dispatcher.pass_on.broadcast(journal.add, number)
    dispatcher.stop().get(WAIT)
    assert journal.read() == list(map(str, range(50)))


def test_stopped_actor_refuses_with_the_reason_and_its_neighbour_lives(proc):
    stopped, neighbour = proc.spawn("stopped", Runner), proc.spawn("neighbour", Runner)
    stopped.stop("the epoch is over").get(WAIT)
    with pytest.raises(StoppedError, match="'stopped' was stopped: the epoch is over"):
        stopped.run.call_one(os.getpid).get(WAIT)
    with pytest.raises(StoppedError, match="the epoch is over"):
        stopped.run.broadcast(os.getpid)
    ask = neighbour.run.call_one(lambda: stopped.run.call_one(os.getpid).exception(WAIT))
    assert "the epoch is over" in str(ask.get(WAIT))


def test_stopped_procs_refuse_with_the_reason(new_procs):
    procs = new_procs()
    runner = procs.spawn("runner", Runner)
    procs.stop("the epoch is over").get(WAIT)
    with pytest.raises(StoppedError, match="the epoch is over"):
        runner.run.call_one(os.getpid).get(WAIT)
    with pytest.raises(RuntimeError, match="the epoch is over"):
        procs.spawn("late", Runner)


def test_cleanups_run_from_the_innermost_actor_outwards(proc, journal):
    proc.spawn("outer", Link, journal, "outer", "middle", "inner").stop().get(WAIT)
    assert journal.read() == ["inner: None", "middle: None", "outer: None"]


def test_only_the_actor_that_failed_is_given_the_error(proc, journal, faults):
    outer = proc.spawn("outer", Link, journal, "outer", "inner")
    outer.run.broadcast({}.pop, "lr")
    eventually(lambda: faults)
    assert journal.read() == ["inner: None", "outer: KeyError('lr')"]


def test_stop_of_procs_cleans_up_the_newest_actor_first(new_procs, journal):
    procs = new_procs()
    store = procs.spawn("store", Link, journal, "store")
    procs.spawn("user", Finisher, lambda: store.run.call_one(journal.add, "saved").get(WAIT))
    procs.stop().get(WAIT)
    assert journal.read() == ["saved", "store: None"]


def test_stop_of_an_actor_ends_the_procs_that_it_spawned(proc):
    owner = proc.spawn("owner", Runner)
    inner, pid = owner.run.call_one(start_procs).get(WAIT)
    owner.stop().get(WAIT)
    assert not psutil.pid_exists(pid)
    with pytest.raises(StoppedError):
        inner.run.call_one(os.getpid).get(WAIT)


def test_death_of_an_actor_ends_the_procs_that_it_spawned(new_procs, faults):
    owner = new_procs().spawn("owner", Runner)
    _, pid = owner.run.call_one(start_procs).get(WAIT)
    os.kill(owner.run.call_one(os.getpid).get(WAIT), signal.SIGKILL)
    eventually(lambda: faults and not is_alive(pid))
    assert [failure.mesh_name for failure in faults] == ["owner"]


@pytest.mark.parametrize("ending", [None, signal.SIGKILL, signal.SIGTERM], ids=str)
def test_children_end_with_their_proc(new_procs, faults, ending):
    procs = new_procs()
    runner = procs.spawn("runner", Runner)
    children = runner.run.call_one(start_children).get(WAIT)
    assert all(map(is_alive, children))
    if ending:
        runner.run.broadcast(signal.raise_signal, ending)
        eventually(lambda: faults)
    else:
        procs.stop().get(WAIT)
    eventually(lambda: not any(map(is_alive, children)))


def test_proc_runs_its_exit_handlers_and_flushes_its_files(new_procs, journal, tmp_path):
    def leave_things_undone():
        atexit.register(journal.add, "at exit")
        os.log = (tmp_path / "log").open("w")
        os.log.write("buffered")
        threading.Thread(target=threading.Event().wait, daemon=True).start()

    procs = new_procs()
    procs.spawn("runner", Runner).run.call_one(leave_things_undone).get(WAIT)
    procs.stop().get(WAIT)
    assert (journal.read(), (tmp_path / "log").read_text()) == (["at exit"], "buffered")


@pytest.mark.parametrize("get_stuck", [hang, hold_the_gil, freeze, ignore_signals_and_spin])
def test_proc_that_ignores_the_stop_is_killed(new_procs, journal, get_stuck):
    procs = new_procs()
    runner = procs.spawn("runner", Runner)
    pid = runner.run.call_one(os.getpid).get(WAIT)
    calls = [runner.run.call_one(get_stuck, journal), runner.run.call_one(os.getpid)]
    eventually(journal.read)
    procs.stop("out of time", timeout=0.1).get(WAIT)
    assert not psutil.pid_exists(pid)
    for call in calls:
        with pytest.raises(StoppedError, match="out of time"):
            call.get(WAIT)


def test_stuck_actor_can_be_stopped_without_its_proc(new_procs, journal):
    procs = new_procs()
    stuck, neighbour = procs.spawn("stuck", Runner), procs.spawn("neighbour", Runner)
    call = stuck.run.call_one(hang, journal)
    eventually(journal.read)
    stuck.stop(timeout=0.1).get(WAIT)
    assert isinstance(call.exception(WAIT), StoppedError)
    assert neighbour.run.call_one(len, "abc").get(WAIT) == 3


def test_async_call_that_outlasts_the_stop_is_cancelled_before_the_cleanup(proc, journal):
    waiter = proc.spawn("waiter", Waiter, journal)
    call = waiter.wait.call_one()
    eventually(journal.read)
    waiter.stop(timeout=0.5).get(WAIT)
    assert journal.read() == ["waiting", "cancelled", "cleaned: None"]
    assert isinstance(call.exception(WAIT), StoppedError)


def test_tasks_that_an_async_actor_started_end_with_it(proc, journal):
    async def start_task():
        asyncio.get_running_loop().kept = asyncio.create_task(Waiter(journal).wait())

    runner = proc.spawn("runner", AsyncRunner)
    runner.run.call_one(start_task).get(WAIT)
    runner.stop().get(WAIT)
    assert journal.read() == ["waiting", "cancelled"]


def test_cleanup_has_a_time_limit(new_procs, journal):
    procs = new_procs()
    pid = procs.spawn("slow", Finisher, hang, journal).run.call_one(os.getpid).get(WAIT)
    procs.stop(timeout=0.5).get(WAIT)
    assert journal.read() == ["stuck"]
    assert not psutil.pid_exists(pid)


def test_error_in_a_cleanup_lets_the_stop_go_on_and_fails_the_script(run):
    script = run("""
        class Clumsy(Runner):
            def __cleanup__(self, error):
                raise OSError("disk full")

        this_host().spawn_procs().spawn("clumsy", Clumsy).stop().get()
        say("stopped")
    """)
    assert (script.wait(), script.stdout) == (1, "stopped\n")
    assert "cleanup of rank 0 of 'clumsy'" in script.stderr
    assert "OSError: disk full" in script.stderr


def test_with_block_stops_the_procs_and_lets_an_error_through(job):
    with pytest.raises(KeyError), this_host().spawn_procs() as procs:
        pid = procs.spawn("runner", Runner).run.call_one(os.getpid).get(WAIT)
        raise KeyError
    assert not psutil.pid_exists(pid)


def test_wrong_stops_are_refused_and_stop_nothing(new_procs):
    procs = new_procs({"gpus": 2})
    runners = procs.spawn("runners", Runner)
    for mesh in (procs, runners):
        with pytest.raises(RuntimeError, match="not a slice"):
            mesh.slice(gpus=0).stop()
        with pytest.raises(ValueError, match="-1"):
            mesh.stop(timeout=-1)
    with pytest.raises(RuntimeError, match="shutdown_context"):
        this_proc().stop()
    assert values(runners.run.call(len, "abc")) == [3, 3]
