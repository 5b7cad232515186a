"""Replacing procs by policy, and the events that tell of it."""

import asyncio
import os
import signal
import sys
import threading

import cloudpickle
import grpc
import pytest

from mesh_api.v1 import supervision_pb2, supervision_pb2_grpc
from mesh_client import Restart
from support import WAIT, ask, eventually, failure_of, is_alive, mortal_workers, values
from support.mortal_workers import Worker, die, hang, kill, life, note, pid, reports, throw

heard, start = mortal_workers.heard, mortal_workers.start

cloudpickle.register_pickle_by_value(sys.modules[__name__])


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
        workers.initialized.get(WAIT)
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


def test_policy_of_the_wrong_type_is_refused(new_procs):
    with pytest.raises(TypeError, match="restart must be a Restart, not 3"):
        new_procs(restart=3)


def test_other_owner_of_actors_on_a_restarted_proc_finds_them_new(start):
    procs, workers = start(restart=Restart())
    _, guest = start()
    lodger = ask(guest, lambda _: procs.spawn("lodger", Worker).get(WAIT))
    kill(workers)
    assert (ask(lodger, life), ask(guest, life)) == (1, 0)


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
    site = ask(workers.slice(gpus=0), lambda _: os.environ["MESH_JOB_DIR"])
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
