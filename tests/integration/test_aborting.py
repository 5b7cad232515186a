"""Actors that fail on purpose, by `abort` or by an exception that is no `Exception`."""

import asyncio
import threading

import pytest

from mesh_client import ActorError, SupervisionError, context, local_proc_mesh
from mesh_client.actors import runner
from support import WAIT, AsyncRunner, Runner, eventually


class Fatal(BaseException):
    pass


def throw(error):
    raise error


def abort_and_return():
    context().actor_instance.abort("the loss is NaN")
    return "replied"


def abort_and_hang():
    threading.Thread(target=context().actor_instance.abort, args=["it is stuck"]).start()
    threading.Event().wait()


def call(actor, kind, function, *args):
    async def awaitable(*args):
        return function(*args)

    return actor.run.call_one(function if kind is Runner else awaitable, *args)


@pytest.mark.parametrize("kind", [Runner, AsyncRunner])
def test_a_base_exception_fails_the_actor(new_procs, faults, kind):
    procs = new_procs()
    nested = BaseExceptionGroup("tasks", [ValueError(), Fatal()])
    for count, error in enumerate([Fatal("past saving"), KeyboardInterrupt(), nested], start=1):
        actor = procs.spawn("actor", kind)
        with pytest.raises(ActorError):
            call(actor, kind, throw, BaseExceptionGroup("", [asyncio.CancelledError()])).get(WAIT)
        with pytest.raises(SupervisionError, match=rf"in run\(\): .*{type(error).__name__}"):
            call(actor, kind, throw, error).get(WAIT)
        eventually(lambda count=count: len(faults) == count)
    assert "past saving" in faults[0].report()


@pytest.mark.parametrize("kind", [Runner, AsyncRunner])
def test_after_an_abort_no_message_runs(faults, monkeypatch, kind):
    monkeypatch.setattr(runner, "ABORT_SECONDS", 3600)
    with local_proc_mesh(gpus=1) as procs:
        actor = procs.spawn("actor", kind)
        aborting, later = call(actor, kind, abort_and_return), call(actor, kind, int)
        with pytest.raises(SupervisionError, match="aborted: the loss is NaN"):
            later.get(WAIT)
        assert aborting.get(WAIT) == "replied"
        eventually(lambda: faults)
    assert "the loss is NaN" in faults[0].report()


def test_a_thread_can_abort_an_actor_that_is_stuck(new_procs, faults):
    with pytest.raises(SupervisionError, match="aborted: it is stuck"):
        new_procs().spawn("actor", Runner).run.call_one(abort_and_hang).get(WAIT)
    eventually(lambda: faults)


def test_the_script_cannot_abort(job):
    with pytest.raises(RuntimeError, match="only an actor"):
        context().actor_instance.abort()
