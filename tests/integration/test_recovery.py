"""Replacing procs with `respawn`, from the script and from a supervisor."""

import os
import signal
import sys
import threading
from pathlib import Path

import cloudpickle
import pytest

from mesh_client import (
    Actor,
    ActorError,
    Channel,
    StoppedError,
    context,
    endpoint,
    this_host,
    this_proc,
)
from support import WAIT, ask, eventually, failure_of, is_alive, mortal_workers, values
from support.mortal_workers import Worker, die, hang, kill, life, note, pid, reports, throw

heard, start = mortal_workers.heard, mortal_workers.start

cloudpickle.register_pickle_by_value(sys.modules[__name__])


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


def test_actors_spawned_while_a_rank_is_dead_are_built_by_the_respawn(start):
    procs, workers = start(2)
    failure = kill(workers.slice(gpus=1))
    late = procs.spawn("late", Worker)
    assert failure_of(late.run.call(life)) is failure
    procs.respawn().get(WAIT)
    assert values(late.run.call(note, "hello")) == [["hello"]] * 2
