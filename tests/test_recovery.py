"""Replacing procs, by hand and by policy, and the events that tell of it."""

import asyncio
import os
import queue
import signal
import sys
import threading
from pathlib import Path

import cloudpickle
import grpc
import pytest

from mesh_api.v1 import supervision_pb2, supervision_pb2_grpc
from mesh_client import (
    Actor,
    ActorError,
    Channel,
    Restart,
    StoppedError,
    SupervisionError,
    context,
    endpoint,
    this_host,
    this_proc,
)
from support import WAIT, eventually, is_alive, values

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Worker(Actor):
    def __init__(self, setup=None):
        self.notes = []
        if setup:
            setup(self)

    @endpoint
    def run(self, function, *args):
        return function(self, *args)


def life(_=None):
    return context().actor_instance.generation


def pid(_):
    return os.getpid()


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def throw(_):
    raise OSError("disk full")


def hang(_):
    threading.Event().wait()


def note(worker, *words):
    worker.notes += words
    return worker.notes


def ask(actor, function, *args):
    return actor.run.call_one(function, *args).get(WAIT)


def failure_of(future):
    with pytest.raises(SupervisionError) as caught:
        future.get(WAIT)
    return caught.value.failure


def kill(actor):
    return failure_of(actor.run.call_one(die))


@pytest.fixture
def heard():
    return queue.SimpleQueue()


@pytest.fixture
def start(new_procs, heard):
    """Gives procs and their workers. Failures that reach the owner are handled, into `heard`."""

    def start(count=1, setup=None, **options):
        procs = new_procs({"gpus": count}, on_failure=lambda f: heard.put(f) or True, **options)
        return procs, procs.spawn("workers", Worker, setup)

    return start


def reports(procs, heard):
    """Return all that the owner was told. A later failure shows that no more is due."""
    procs.slice(gpus=0).spawn("marker", Worker, throw)
    failures = []
    while (failure := heard.get(timeout=WAIT)).mesh_name != "marker":
        failures.append(failure)
    return failures


def test_respawn_of_a_slice_leaves_other_dead_ranks_dead(start, heard):
    procs, workers = start(3)
    deaths = [kill(workers.slice(gpus=rank)) for rank in (1, 2)]
    procs.slice(gpus=slice(0, 2)).respawn().get(WAIT)
    first, second, third = values(workers.run.call_settled(life))
    assert (first, second) == (0, 1) and third.failure is deaths[1]
    procs.respawn().get(WAIT)
    assert values(workers.run.call(life)) == [0, 1, 1]
    assert reports(procs, heard) == deaths


def test_respawn_with_nothing_dead_changes_nothing(start):
    procs, workers = start(2)
    pids = values(workers.run.call(pid))
    assert procs.respawn().get(WAIT) is None
    assert values(workers.run.call(pid)) == pids


def test_respawn_all_replaces_stuck_procs_and_is_no_failure(start, heard):
    procs, workers = start(3)
    pids = values(workers.run.call(pid))
    os.kill(pids[2], signal.SIGSTOP)
    stuck = workers.slice(gpus=slice(1, 3)).run.call(hang)
    procs.slice(gpus=slice(1, 3)).respawn(all=True).get(WAIT)
    assert "was replaced by respawn(all=True)" in failure_of(stuck).report()
    assert list(map(is_alive, pids)) == [True, False, False]
    assert values(workers.run.call(life)) == [0, 1, 1]
    assert reports(procs, heard) == []


def test_bootstrap_and_constructors_run_again_in_order_but_not_stopped_ones(start, tmp_path):
    def write(word):
        with (tmp_path / "journal").open("a") as journal:
            print(word, life(), file=journal)

    procs, workers = start(setup=lambda _: write("first"), bootstrap=lambda: write("bootstrap"))
    stopped = procs.spawn("stopped", Worker, lambda _: write("stopped")).get(WAIT)
    stopped.stop().get(WAIT)
    workers.get(WAIT)
    (tmp_path / "journal").unlink()
    for _ in range(2):
        procs.respawn(all=True).get(WAIT)
    lines = (tmp_path / "journal").read_text().splitlines()
    assert lines == ["bootstrap 1", "first 1", "bootstrap 2", "first 2"]
    with pytest.raises(StoppedError):
        ask(stopped, life)


def test_constructor_gets_its_arguments_as_they_were_and_variables_are_lost(start):
    words = ["as spawned", bytes(3 << 20)]
    procs, workers = start(setup=lambda worker: note(worker, *words))
    words[0] = "changed"
    ask(workers, lambda _: os.environ.update(SET_LATER="1"))
    procs.respawn(all=True).get(WAIT)
    assert ask(workers, note) == ["as spawned", words[1]]
    assert ask(workers, lambda _: os.getenv("SET_LATER")) is None


def test_every_handle_in_another_proc_reaches_the_new_actor_at_once(start):
    procs, workers = start()
    _, holder = start()
    ask(holder, note, workers)
    for count in range(1, 6):
        failure = ask(holder, lambda self: failure_of(self.notes[0].run.call_one(die)))
        assert "SIGKILL" in failure.report()
        procs.respawn().get(WAIT)
        assert ask(holder, lambda self: ask(self.notes[0], life)) == count


def test_proc_that_does_not_own_the_mesh_can_respawn_it(start):
    procs, workers = start()
    _, other = start()
    kill(workers)
    ask(other, lambda _: procs.respawn().get(WAIT))
    assert ask(workers, life) == 1


def test_no_message_for_the_old_actor_runs_on_the_new_one(start):
    procs, workers = start()
    _, other = start()
    frozen = ask(workers, pid)
    ask(other, lambda _: ask(workers, life))
    os.kill(frozen, signal.SIGSTOP)
    for _ in range(200):  # More than a socket holds, so that some wait in the sender.
        workers.run.broadcast(note, bytes(20_000))
    ask(other, lambda _: workers.run.broadcast(note, "from another proc"))
    queued = workers.run.call_one(note, "queued")
    os.kill(frozen, signal.SIGKILL)
    failure = failure_of(queued)
    assert failure_of(workers.run.call_one(note, "while dead")) is failure
    procs.respawn().get(WAIT)
    assert ask(other, lambda _: ask(workers, note)) == []
    assert ask(workers, note, "new") == ["new"]


def test_what_a_replaced_actor_owned_has_stopped_before_its_successor_starts(start, tmp_path):
    class Child(Worker):
        def __cleanup__(self, error):
            (tmp_path / "cleaned").touch()

    def adopt(worker):
        if life():
            earlier = Path("/proc", (tmp_path / "pid").read_text())
            note(worker, (tmp_path / "cleaned").exists(), earlier.exists())
        worker.child = this_host().spawn_procs().spawn("child", Child)
        (tmp_path / "pid").write_text(str(ask(worker.child, pid)))

    procs, workers = start(setup=adopt)
    child = ask(workers, lambda self: self.child)
    procs.respawn(all=True).get(WAIT)
    assert ask(workers, note) == [True, False]
    with pytest.raises(StoppedError):
        ask(child, life)
    assert ask(workers, lambda self: ask(self.child, life)) == 0


def test_actor_that_a_replaced_actor_put_on_its_own_proc_is_not_built_twice(start, tmp_path):
    def adopt(worker):
        def sign(_):
            (tmp_path / f"{os.getpid()}-{context().actor_instance.actor_id}").touch()

        worker.child = this_proc().spawn("child", Worker, sign)

    procs, workers = start(setup=adopt)
    ask(workers, lambda self: ask(self.child, life))
    procs.respawn(all=True).get(WAIT)
    new = ask(workers, lambda self: ask(self.child, pid))
    assert len(list(tmp_path.glob(f"{new}-*"))) == 1


def test_respawn_mends_an_actor_that_failed_in_a_live_proc(start, heard):
    procs, workers = start(2)
    workers.slice(gpus=1).run.broadcast(throw)
    assert heard.get(timeout=WAIT).ranks == [1]
    procs.respawn().get(WAIT)
    assert values(workers.run.call(life)) == [0, 1]


def test_respawn_raises_what_the_new_life_raised_and_can_be_tried_again(start):
    procs, workers = start(
        bootstrap=lambda: life() == 1 and throw(None), setup=lambda _: life() == 2 and throw(None)
    )
    kill(workers)
    with pytest.raises(ActorError, match=r"(?s)bootstrap.*disk full"):
        procs.respawn().get(WAIT)
    assert "constructor" in failure_of(procs.respawn()).report()
    procs.respawn().get(WAIT)
    assert ask(workers, life) == 3


def test_respawns_that_overlap_replace_a_dead_proc_once(start):
    procs, workers = start()
    kill(workers)
    for future in [procs.respawn() for _ in range(3)]:
        future.get(WAIT)
    assert ask(workers, life) == 1


def test_stop_during_a_respawn_ends_it_and_later_respawns_are_refused(start):
    port, news = Channel.open()
    procs, workers = start(setup=lambda _: life() and (port.send(os.getpid()), hang(None)))
    kill(workers)
    respawn = procs.respawn()
    successor = news.recv().get(WAIT)
    procs.stop("enough", timeout=0.1).get(WAIT)
    assert "enough" in failure_of(respawn).report() and not is_alive(successor)
    with pytest.raises(StoppedError, match="enough"):
        procs.respawn()


def test_controller_cannot_be_respawned(job):
    with pytest.raises(ValueError, match="cannot be respawned"):
        this_proc().respawn(all=True).get(WAIT)


def test_on_failure_can_wait_for_a_respawn(new_procs, heard):
    def mend(failure):
        procs.respawn().get(WAIT)
        heard.put((failure, ask(workers, life)))
        return True

    procs = new_procs(on_failure=mend)
    workers = procs.spawn("workers", Worker)
    failure = kill(workers)
    assert heard.get(timeout=WAIT) == (failure, 1)


def test_async_on_failure_is_awaited_and_a_falsy_result_does_not_handle(new_procs, faults):
    async def only_the_first_rank(failure):
        return failure.ranks == [0]

    workers = new_procs({"gpus": 2}, on_failure=only_the_first_rank).spawn("workers", Worker)
    _, second = (kill(workers.slice(gpus=rank)) for rank in range(2))
    assert eventually(lambda: faults) == [second]


class Keeper(Actor):
    """Both workers die while its endpoint waits, and it mends each inside that wait."""

    def __init__(self):
        self.procs = this_host().spawn_procs({"gpus": 2})
        self.workers = self.procs.spawn("workers", Worker).get(WAIT)
        self.port, self.mended = Channel.open()
        self.journal = []

    def begin(self, failure):
        self.journal.append(("begin", threading.get_ident()))
        (rank,) = failure.ranks
        return self.workers.slice(gpus=1).run.call_settled(life if rank else die), rank

    def end(self, rank):
        self.journal.append(("end", threading.get_ident()))
        self.port.send(rank)
        return True

    def steps(self):
        return [word for word, thread in self.journal if thread == threading.get_ident()]


class SyncKeeper(Keeper):
    def __supervise__(self, failure):
        second_death, rank = self.begin(failure)
        second_death.get(WAIT)
        self.procs.slice(gpus=rank).respawn().get(WAIT)
        return self.end(rank)

    @endpoint
    def survive(self):
        self.workers.slice(gpus=0).run.broadcast(die)
        return [self.mended.recv().get(WAIT) for _ in range(2)], self.steps(), self.workers


class AsyncKeeper(Keeper):
    async def __supervise__(self, failure):
        second_death, rank = self.begin(failure)
        await second_death
        await self.procs.slice(gpus=rank).respawn()
        return self.end(rank)

    @endpoint
    async def survive(self):
        self.workers.slice(gpus=0).run.broadcast(die)
        return [await self.mended.recv() for _ in range(2)], self.steps(), self.workers


class SyncKeeperWithAsyncHandler(SyncKeeper):
    __supervise__ = AsyncKeeper.__supervise__


class AsyncKeeperWithSyncHandler(AsyncKeeper):
    __supervise__ = SyncKeeper.__supervise__


@pytest.mark.parametrize(
    "keeper", [SyncKeeper, AsyncKeeper, SyncKeeperWithAsyncHandler, AsyncKeeperWithSyncHandler]
)
def test_supervise_respawns_inside_a_wait_on_the_owners_thread_and_never_nests(new_procs, keeper):
    ranks, steps, workers = new_procs().spawn("keeper", keeper).survive.call_one().get(WAIT)
    assert (ranks, steps) == ([0, 1], ["begin", "end"] * 2)
    assert values(workers.run.call(life)) == [1, 1]


def test_owner_of_procs_and_of_several_meshes_on_them_hears_of_a_death_once(start, heard):
    procs, workers = start(2)
    others = procs.spawn("others", Worker).get(WAIT)
    failure = kill(workers.slice(gpus=1))
    assert failure_of(others.run.call(life)) is failure
    assert "'workers', 'others'" in failure.report()
    assert reports(procs, heard) == [failure]


@pytest.mark.parametrize("scope, lives", [("rank", [0, 1]), ("mesh", [1, 1])])
def test_restart_fails_calls_in_flight_and_holds_later_ones(start, heard, tmp_path, scope, lives):
    def wait_for_the_gate(_):
        while life() and not (tmp_path / "gate").exists():
            threading.Event().wait(0.005)

    procs, workers = start(2, wait_for_the_gate, restart=Restart(max_restarts=1, scope=scope))
    pids = values(workers.run.call(pid))
    running, queued = workers.slice(gpus=1).run.call(hang), workers.run.call(note, "old")
    os.kill(pids[1], signal.SIGKILL)
    assert failure_of(running) is failure_of(queued)
    assert failure_of(running).ranks == [1]
    later = workers.slice(gpus=1).run.call_one(note, "new")
    assert isinstance(later.exception(0.1), TimeoutError)
    (tmp_path / "gate").touch()
    assert later.get(WAIT) == ["new"]
    assert values(workers.run.call(life)) == lives
    assert is_alive(pids[0]) == (scope == "rank")
    assert reports(procs, heard) == []


def test_restart_of_the_mesh_gives_the_death_to_its_bystanders(start):
    _, workers = start(2, restart=Restart(scope="mesh"))
    workers.get(WAIT)
    bystander = workers.slice(gpus=0).run.call_one(hang)
    assert kill(workers.slice(gpus=1)) is failure_of(bystander)


def test_ranks_share_the_budget_and_respawn_works_past_it(start, heard):
    procs, workers = start(2, restart=Restart(max_restarts=1))
    kill(workers.slice(gpus=0))
    last = kill(workers.slice(gpus=1))
    assert heard.get(timeout=WAIT) is last is failure_of(workers.run.call(life))
    procs.respawn().get(WAIT)
    assert values(workers.run.call(life)) == [1, 1]


def test_restarts_older_than_the_window_do_not_count(start):
    _, workers = start(restart=Restart(max_restarts=1, within=1e-6))
    for _ in range(3):
        kill(workers)
    assert ask(workers, life) == 3


def test_restart_mends_a_failed_actor_after_its_cleanup(start, tmp_path):
    class Tidy(Worker):
        def __cleanup__(self, error):
            (tmp_path / str(life())).write_text(repr(error))

    procs, _ = start(restart=Restart())
    tidy = procs.spawn("tidy", Tidy).get(WAIT)
    tidy.run.broadcast(throw)
    eventually(lambda: values(tidy.run.call_settled(life)) == [1])
    assert (tmp_path / "0").read_text() == "OSError('disk full')"


def test_constructor_that_always_fails_spends_the_budget_and_reaches_the_owner(start, heard):
    def complain(_):
        raise OSError(f"life {life()}")

    start(setup=complain, restart=Restart(max_restarts=2))
    assert "OSError: life 2" in heard.get(timeout=WAIT).report()


def test_ranks_that_die_together_cost_one_restart_of_the_mesh(start, heard):
    procs, workers = start(3, restart=Restart(max_restarts=1, scope="mesh"))
    workers.get(WAIT)
    failure_of(workers.run.call(die))
    assert values(workers.run.call(life)) == [1, 1, 1]
    assert reports(procs, heard) == []


@pytest.mark.parametrize(
    "wrong", [{"max_restarts": -1}, {"max_restarts": 1.5}, {"within": 0}, {"scope": "host"}]
)
def test_impossible_policy_is_refused(wrong):
    ((name, value),) = wrong.items()
    with pytest.raises(ValueError, match=f"{name} must be .*, not {value!r}"):
        Restart(**wrong)


def test_every_monitor_tells_the_story_of_a_restart_and_of_no_other_mesh(start):
    procs, workers = start(2, restart=Restart(), name="pool")
    workers.get(WAIT)
    first, second = procs.monitor().get(WAIT), procs.monitor().get(WAIT)
    kill(start()[1])
    failure = kill(workers.slice(gpus=1))
    values(workers.run.call(life))
    procs.stop().get(WAIT)
    events = list(first)
    assert [(each.kind, each.mesh_name, each.ranks) for each in events] == [
        ("failed", "pool", (1,)),
        ("restarting", "pool", (1,)),
        ("ready", "pool", ()),
        ("ready", "workers", ()),
        ("stopped", "workers", ()),
        ("stopped", "pool", ()),
    ]
    assert events[0].failure is failure and list(second) == events


def test_monitor_loses_no_event_to_a_cancelled_wait(start):
    async def watch(procs):
        events = await procs.monitor()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(events), 0.05)
        procs.spawn("late", Worker)
        return await asyncio.wait_for(anext(events), WAIT)

    procs, workers = start()
    workers.get(WAIT)
    event = asyncio.run(watch(procs))
    assert (event.kind, event.mesh_name, event.of_procs) == ("created", "late", False)


def test_plain_grpc_client_is_streamed_the_failure(start):
    _, workers = start(2, name="pool")
    victim = values(workers.get(WAIT).run.call(pid))[1]
    site = ask(workers.slice(gpus=0), lambda _: os.environ["MESH_SITE"])
    with grpc.insecure_channel(f"unix://{site}/host.sock") as channel:
        watch = supervision_pb2_grpc.SupervisionStub(channel).Watch
        stream = watch(supervision_pb2.WatchRequest(), timeout=WAIT)
        assert not next(stream).events
        os.kill(victim, signal.SIGKILL)
        event = next(stream).events[0]
        stream.cancel()
    assert (event.kind, event.mesh_name) == (supervision_pb2.EVENT_KIND_FAILED, "pool")
    (casualty,) = event.failure.casualties
    assert (casualty.rank, casualty.pid, casualty.summary) == (1, victim, "was killed by SIGKILL")
    failure_of(workers.run.call(life))


def test_monitor_of_a_stopped_mesh_does_not_wait(start):
    procs, _ = start()
    procs.stop("enough").get(WAIT)

    async def watch():
        return [event async for event in await procs.monitor()]

    assert asyncio.run(asyncio.wait_for(watch(), WAIT)) == []


def test_policy_of_the_wrong_type_is_refused(new_procs):
    with pytest.raises(TypeError, match="restart must be a Restart, not 3"):
        new_procs(restart=3)


def test_other_owner_of_actors_on_a_restarted_proc_finds_them_new(start):
    procs, workers = start(restart=Restart())
    _, guest = start()
    lodger = ask(guest, lambda _: procs.spawn("lodger", Worker).get(WAIT))
    kill(workers)
    assert (ask(lodger, life), ask(guest, life)) == (1, 0)


def test_actors_spawned_while_a_rank_is_dead_are_built_by_the_respawn(start):
    procs, workers = start(2)
    failure = kill(workers.slice(gpus=1))
    late = procs.spawn("late", Worker)
    assert failure_of(late.run.call(life)) is failure
    procs.respawn().get(WAIT)
    assert values(late.run.call(note, "hello")) == [["hello"]] * 2
