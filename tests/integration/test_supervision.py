"""A failure is named to its callers, and climbs the owners until one handles it."""

import asyncio
import ctypes
import os
import queue
import resource
import signal
import socket
import sys
import threading

import cloudpickle
import psutil
import pytest
import torch.distributed as dist

from mesh_client import (
    Actor,
    ActorError,
    Channel,
    MeshFailure,
    Restart,
    current_rank,
    endpoint,
    get_or_spawn_controller,
    this_host,
    this_proc,
)
from support import WAIT, Runner, die, eventually, failure_of, generation, values

# Otherwise each of the many procs here would spend most of its life importing pytest.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def throw(text):
    raise OSError(text)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def on_rank(rank, function, *args):
    if current_rank().rank == rank:
        function(*args)


def join_group(store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rank, size = current_rank().rank, current_rank().extent["gpus"]
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    dist.barrier()
    return os.getpid()


def leave_the_others_waiting(rank, function, *args):
    on_rank(rank, function, *args)
    dist.barrier()


class Starter(Runner):
    def __init__(self, function, *args):
        function(*args)


class Owner(Actor):
    """Owns one worker of the given class, and answers each failure with `decide(self)`."""

    def __init__(self, decide, procs, *worker):
        self.decide, self.failures = decide, []
        self.worker = procs.spawn("worker", *(worker or [Runner]))

    def __supervise__(self, failure):
        self.failures.append(failure)
        return self.decide(self)

    @endpoint
    def run(self, function, *args):
        return function(self, *args)


class AsyncOwner(Actor):
    def __init__(self, procs, *worker):
        self.failures = asyncio.Queue()
        self.worker = procs.spawn("middle", *worker)

    async def __supervise__(self, failure):
        await self.failures.put(failure)
        return True

    @endpoint
    async def next_failure_after(self, function, *args):
        self.worker.run.broadcast(function, *args)
        return await self.failures.get()


def break_worker(owner):
    owner.worker.run.broadcast(throw, "disk full")


def heard_by(owner):
    return eventually(lambda: owner.run.call_one(lambda self: self.failures).get(WAIT))


@pytest.fixture
def unhandled(faults):
    """`unhandled(count)` gives the hook's failures. A later failure shows that no more are due."""

    def unhandled(count):
        eventually(lambda: len(faults) >= count)
        marker = this_proc().spawn("marker", Starter, throw, "the last failure")
        eventually(lambda: faults and faults[-1].mesh_name == "marker")
        marker.stop().get(WAIT)
        faults.pop()
        assert len(faults) == count, [failure.report() for failure in faults]
        return faults.copy()

    return unhandled


@pytest.mark.parametrize(
    "end, causes",
    [
        pytest.param(die, ["was killed by SIGKILL"], id="killed"),
        pytest.param(segfault, ["was killed by SIGSEGV", "in segfault"], id="segfault"),
        pytest.param(lambda: os._exit(43), ["exited with code 43"], id="exit 43"),
        pytest.param(lambda: os._exit(0), ["exited with code 0"], id="exit 0"),
    ],
)
def test_death_is_reported_once_with_its_place_cause_and_last_words(
    new_procs, unhandled, end, causes
):
    def complain_and_end():
        os.write(2, b"out of file handles\n")
        end()

    runners = new_procs({"gpus": 2}, name="pool").spawn("runners", Runner)
    pid = values(runners.run.call(os.getpid))[1]
    failure = failure_of(runners.run.call(on_rank, 1, complain_and_end))
    assert (failure.mesh_name, failure.ranks) == ("pool", [1])
    place = ["rank 1", "gpus=1", socket.gethostname(), f"pid {pid}", "'runners'"]
    for fact in [*place, *causes, "out of file handles"]:
        assert fact in failure.report()
    assert unhandled(1)[0] is failure


def test_death_fails_queued_and_later_calls_but_spares_other_ranks(new_procs, unhandled):
    runners = new_procs({"gpus": 2}).spawn("runners", Runner)
    dead = runners.slice(gpus=1)
    pid = dead.run.call_one(os.getpid).get(WAIT)
    running, queued = dead.run.call_one(signal.pause), dead.run.call_one(os.getpid)
    os.kill(pid, signal.SIGKILL)
    (failure,) = unhandled(1)
    assert isinstance(failure, MeshFailure) and "runners" in failure.mesh_name
    for call in (running, queued, dead.run.call_one(os.getpid), runners.run.call(os.getpid)):
        assert failure_of(call) is failure
    with pytest.raises(RuntimeError, match="SIGKILL"):
        runners.run.broadcast(os.getpid)
    assert runners.slice(gpus=0).run.call_one(len, "abc").get(WAIT) == 3
    answer, error = values(runners.run.call_settled(len, "abc"))
    assert answer == 3 and error.failure is failure


def test_death_is_seen_although_a_child_holds_the_procs_sockets(new_procs, unhandled):
    def fork_and_die():
        if ctypes.PyDLL(None).fork():
            die()
        signal.pause()

    failure = failure_of(new_procs().spawn("runner", Runner).run.call_one(fork_and_die))
    assert unhandled(1) == [failure]


def test_error_is_named_while_its_peers_wait_in_a_barrier_and_the_group_stops(new_procs, tmp_path):
    procs = new_procs({"gpus": 3})
    runners = procs.spawn("runners", Runner)
    pids = values(runners.run.call(join_group, str(tmp_path / "store")))
    with pytest.raises(ActorError, match=r"(?s)rank 2.*OSError: disk full"):
        runners.run.call(leave_the_others_waiting, 2, throw, "disk full").get(WAIT)
    runners.slice(gpus=2).run.call_one(lambda: dist.barrier()).get(WAIT)
    procs.stop().get(WAIT)
    assert list(filter(psutil.pid_exists, pids)) == []


def test_death_leads_the_report_when_it_breaks_a_collective(new_procs, unhandled, tmp_path):
    runners = new_procs({"gpus": 3}).spawn("runners", Runner)
    runners.run.call(join_group, str(tmp_path / "store")).get(WAIT)
    failure = failure_of(runners.run.call(leave_the_others_waiting, 2, die))
    headline = failure.report().splitlines()[0]
    assert headline.startswith("rank 2") and "SIGKILL" in headline
    assert unhandled(1) == [failure]


def test_failed_constructor_is_a_fault_that_every_call_repeats(new_procs, unhandled):
    starters = new_procs({"gpus": 2}).spawn("starters", Starter, on_rank, 1, throw, "no vocabulary")
    early = starters.run.call(os.getpid)
    (failure,) = unhandled(1)
    assert (failure.mesh_name, failure.ranks) == ("starters", [1])
    for fact in ("rank 1", "constructor", "OSError: no vocabulary", "in throw"):
        assert fact in failure.report()
    later = [mesh.run.call(os.getpid) for mesh in (starters, starters, starters.slice(gpus=1))]
    for future in (early, starters.initialized, *later):
        assert failure_of(future) is failure
    assert starters.slice(gpus=0).run.call_one(len, "abc").get(WAIT) == 3


def test_identical_failures_fold_into_one(new_procs, unhandled, tmp_path):
    class Lingerer(Runner):
        def __cleanup__(self, error):  # The report goes out soon after the first cleanup.
            (tmp_path / str(current_rank().rank)).touch()
            eventually(lambda: len(list(tmp_path.iterdir())) == 3)

    runners = new_procs({"gpus": 3}).spawn("runners", Lingerer)
    runners.initialized.get(WAIT)
    runners.run.broadcast(float, "eleven")
    (failure,) = unhandled(1)
    assert failure.ranks == [0, 1, 2]
    assert "ranks 0-2" in failure.report() and failure.report().count("Traceback") == 1


def test_error_with_no_caller_ends_that_actor_alone(new_procs, unhandled):
    procs = new_procs({"gpus": 2})
    broken, neighbours = procs.spawn("broken", Runner), procs.spawn("neighbours", Runner)
    broken.run.broadcast(on_rank, 1, throw, "disk full")
    (failure,) = unhandled(1)
    assert (failure.mesh_name, failure.ranks) == ("broken", [1])
    assert "OSError: disk full" in failure.report()
    for mesh in (broken, broken.slice(gpus=1)):
        assert failure_of(mesh.run.call(os.getpid)) is failure
    assert broken.slice(gpus=0).run.call_one(len, "abc").get(WAIT) == 3
    assert values(neighbours.run.call(len, "abc")) == [3, 3]


def test_truthy_supervise_handles_the_failure(new_procs, unhandled):
    def replace_worker(owner, procs):
        owner.worker = procs.spawn("replacement", Runner)
        return owner.worker.run.call_one(len, "abc").get(WAIT)

    procs = new_procs()
    owner = procs.spawn("owner", Owner, lambda _: "handled", procs)
    owner.run.call_one(break_worker).get(WAIT)
    (failure,) = heard_by(owner)
    assert failure.mesh_name == "worker" and "disk full" in failure.report()
    assert owner.run.call_one(replace_worker, new_procs()).get(WAIT) == 3
    unhandled(0)


@pytest.mark.parametrize(
    "decide, last_cause",
    [
        pytest.param(lambda _: None, "did not handle", id="None"),
        pytest.param(lambda _: 0, "did not handle", id="zero"),
        pytest.param(lambda _: throw("no spare disk"), "no spare disk", id="raises"),
    ],
)
def test_owner_that_does_not_handle_it_fails_in_turn(new_procs, unhandled, decide, last_cause):
    procs = new_procs()
    owner = procs.spawn("owner", Owner, decide, procs)
    owner.run.broadcast(break_worker)
    (failure,) = unhandled(1)
    assert (failure.mesh_name, failure.cause.mesh_name) == ("owner", "worker")
    assert failure.report().index("disk full") < failure.report().index(last_cause)
    assert failure_of(owner.run.call_one(id)) is failure


def test_owner_with_no_supervise_fails_in_turn(new_procs, unhandled):
    owner = new_procs().spawn("owner", Runner)
    owner.run.broadcast(lambda: this_proc().spawn("worker", Starter, throw, "disk full"))
    (failure,) = unhandled(1)
    assert (failure.mesh_name, failure.cause.mesh_name) == ("owner", "worker")


def test_failure_stops_at_the_first_owner_that_handles_it(new_procs, unhandled):
    procs = new_procs()
    top = procs.spawn("top", AsyncOwner, procs, Owner, lambda _: False, procs)
    failure = top.next_failure_after.call_one(break_worker).get(WAIT)
    assert (failure.mesh_name, failure.cause.mesh_name) == ("middle", "worker")
    assert "disk full" in failure.report().splitlines()[0]
    unhandled(0)


def test_supervise_runs_on_the_owners_thread_inside_a_blocked_get(new_procs, unhandled):
    def answer(owner):
        owner.port.send(threading.get_ident())
        return True

    def wait_for_supervise(owner):
        owner.port, receiver = Channel.open()
        break_worker(owner)
        return receiver.recv().get(WAIT) == threading.get_ident()

    procs = new_procs()
    assert procs.spawn("owner", Owner, answer, procs).run.call_one(wait_for_supervise).get(WAIT)
    unhandled(0)


def test_supervise_can_wait_for_a_respawn(new_procs, unhandled):
    def own_procs(owner):
        owner.procs = this_host().spawn_procs()
        owner.worker = owner.procs.spawn("mortal", Runner)
        owner.worker.run.broadcast(die)

    def respawn(owner):
        owner.procs.respawn().get(WAIT)
        return True

    procs = new_procs()
    owner = procs.spawn("owner", Owner, respawn, procs)
    owner.run.call_one(own_procs).get(WAIT)
    assert len(heard_by(owner)) == 1
    ask = owner.run.call_one(lambda self: self.worker.run.call_one(generation).get(WAIT))
    assert ask.get(WAIT) == 1
    unhandled(0)


@pytest.mark.parametrize("handles", [True, False])
def test_on_failure_is_asked_before_the_hook(new_procs, unhandled, handles):
    asked = queue.SimpleQueue()
    procs = new_procs(on_failure=lambda failure: asked.put(failure) or handles)
    failure = failure_of(procs.spawn("runner", Runner).run.call_one(die))
    assert asked.get(timeout=WAIT) is failure
    assert unhandled(0 if handles else 1) == ([] if handles else [failure])
    assert asked.empty()


def test_respawn_mends_existing_handles_and_spares_live_ranks(new_procs, unhandled):
    procs = new_procs({"gpus": 2})
    runners = procs.spawn("runners", Runner)
    first, second = runners.slice(gpus=0), runners.slice(gpus=1)

    def ask_second():
        return second.run.call_one(generation).get(WAIT)

    assert first.run.call_one(ask_second).get(WAIT) == 0
    failure_of(second.run.call_one(die))
    procs.respawn().get(WAIT)
    assert values(runners.run.call(generation)) == [0, 1]
    assert first.run.call_one(ask_second).get(WAIT) == 1
    unhandled(1)


def test_restart_policy_handles_failures_until_its_budget_is_spent(new_procs, unhandled):
    runner = new_procs(restart=Restart(max_restarts=2)).spawn("runner", Runner)
    for life in range(3):
        assert runner.run.call_one(generation).get(WAIT) == life
        last = failure_of(runner.run.call_one(die))
    assert unhandled(1) == [last]


def test_failure_of_a_shared_controller_goes_to_its_askers_alone(unhandled):
    for _ in range(2):
        failure = failure_of(get_or_spawn_controller("registry", Starter, throw, "disk full"))
        assert "disk full" in failure.report()
    unhandled(0)


def test_monitor_tells_of_a_death_and_ends_with_the_stop(new_procs, unhandled):
    async def watch(procs):
        runner = await procs.spawn("runner", Runner)
        events = await procs.monitor()
        runner.run.broadcast(die)
        first = await anext(events)
        await procs.stop()
        return [first, *[event async for event in events]]

    first, *_, last = asyncio.run(asyncio.wait_for(watch(new_procs()), WAIT))
    assert (first.kind, first.ranks, last.kind, last.of_procs) == ("failed", (0,), "stopped", True)
    assert unhandled(1) == [first.failure]


def test_silence_is_not_death(new_procs, unhandled, tmp_path, start_clock):
    def hold_the_gil(seconds):
        (tmp_path / "holding").touch()
        while seconds:
            seconds = ctypes.PyDLL(None).sleep(seconds)

    runners = new_procs({"gpus": 3}).spawn("runners", Runner)
    pids = values(runners.run.call(os.getpid))
    frozen = psutil.Process(pids[1])
    frozen.suspend()
    eventually(lambda: frozen.status() == psutil.STATUS_STOPPED)
    hasty = runners.slice(gpus=slice(0, 2)).run.options(timeout=0.05).call(os.getpid)
    start_clock(silent=1)
    with pytest.raises(TimeoutError, match="rank 1"):
        hasty.get(WAIT)
    runners.slice(gpus=0).run.broadcast(hold_the_gil, 3)
    patient = runners.run.call(os.getpid)
    eventually((tmp_path / "holding").exists)
    hold_the_gil(3)
    frozen.resume()
    assert values(patient) == pids
    unhandled(0)
    assert failure_of(runners.run.call(on_rank, 2, die)).ranks == [2]
    unhandled(1)
