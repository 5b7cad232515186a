"""Who hears of a failure when its owner is busy, stopping, or one of several."""

import time

import pytest

from mesh_client import (
    Actor,
    Channel,
    SupervisionError,
    current_rank,
    endpoint,
    this_host,
    this_proc,
)
from support import WAIT, Runner, die, eventually, values


def throw(text):
    raise ValueError(text)


class EarlyOwner(Actor):
    def __init__(self):
        self.heard = []
        worker = this_host().spawn_procs().spawn("worker", Runner)
        worker.run.call_one(die).exception(WAIT)

    def __supervise__(self, failure):
        self.heard.append(failure.report())
        return True

    @endpoint
    def reports(self):
        return self.heard


class Doomed(Actor):
    def __init__(self):
        throw(f"reason of rank {current_rank().rank}")

    @endpoint
    def ping(self):
        pass


class Parent(Actor):
    def __init__(self):
        self.child = this_proc().spawn("child", Runner)

    @endpoint
    def leave_a_bad_message(self):
        self.child.run.broadcast(time.sleep, 0.3)
        self.child.run.broadcast(throw, "too late")


class Saver(Actor):
    def __init__(self, store, port):
        self.store, self.port = store, port

    def __cleanup__(self, error):
        self.port.send(self.store.run.call_one(str, error).get(WAIT))

    @endpoint
    def crash(self):
        throw("crashed")


class Dropper(Actor):
    @endpoint(explicit_response_port=True)
    def forget(self, port):
        pass


def test_handler_runs_while_the_constructor_waits(new_procs):
    [report] = new_procs().spawn("owner", EarlyOwner).reports.call_one().get(WAIT)
    assert "SIGKILL" in report


def test_each_rank_keeps_its_own_reason_when_failures_are_folded(new_procs, faults):
    doomed = new_procs({"n": 2}).spawn("doomed", Doomed)
    for rank, error in enumerate(values(doomed.ping.call_settled())):
        assert f"reason of rank {rank}" in str(error)
    eventually(lambda: {rank for failure in faults for rank in failure.ranks} == {0, 1})


def test_failure_under_a_stopping_owner_climbs_past_it(new_procs, faults):
    parent = new_procs().spawn("parent", Parent)
    parent.leave_a_bad_message.broadcast()
    parent.stop().get(WAIT)
    eventually(lambda: any("too late" in failure.report() for failure in faults))


def test_later_calls_name_the_death_before_what_it_caused(new_procs, faults):
    runners = new_procs({"n": 2}).spawn("runners", Runner)
    runners.slice(n=1).run.call_one(die).exception(WAIT)
    runners.slice(n=0).run.broadcast(throw, "peer went away")
    runners.slice(n=0).run.call_one(int).exception(WAIT)
    with pytest.raises(SupervisionError, match="SIGKILL"):
        runners.run.call(int).get(WAIT)
    eventually(lambda: len(faults) == 2)


def test_callback_that_stops_its_mesh_still_gets_the_other_deaths(new_procs):
    heard = []

    def give_up(failure):
        eventually(
            lambda: all(isinstance(e, Exception) for e in values(runners.run.call_settled(int)))
        )
        procs.stop().get(WAIT)
        heard.extend(failure.ranks)
        return True

    procs = new_procs({"n": 2}, on_failure=give_up)
    runners = procs.spawn("runners", Runner)
    runners.run.broadcast(die)
    eventually(lambda: sorted(heard) == [0, 1])


def test_cleanup_of_a_failed_actor_can_call_others(new_procs, faults):
    procs, (port, receiver) = new_procs(), Channel.open()
    procs.spawn("saver", Saver, procs.spawn("store", Runner), port).crash.broadcast()
    assert receiver.recv().get(WAIT) == "crashed"
    eventually(lambda: faults)


def test_a_response_port_that_is_dropped_fails_its_call(new_procs):
    with pytest.raises(RuntimeError, match=r"forget\(\) dropped its response port"):
        new_procs().spawn("dropper", Dropper).forget.call_one().get(WAIT)


class OddError(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


def test_an_exception_that_breaks_traceback_still_reaches_its_caller(new_procs):
    def raise_odd():
        raise OddError("odd one")

    runner = new_procs().spawn("runner", Runner)
    assert "OddError: odd one" in str(runner.run.call_one(raise_odd).exception(WAIT))
    assert runner.run.call_one(int).get(WAIT) == 0
