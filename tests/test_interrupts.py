"""A signal handler may cut into a call anywhere, to raise or to make calls of its own."""

import itertools
import os
import sys
import time

import pytest

from mesh_client import Actor, endpoint
from mesh_client.controller import here
from support import WAIT, eventually


class Echo(Actor):
    @endpoint
    def late(self, value):
        time.sleep(0.002)  # So that the answer finds its caller waiting, which is the harder case.
        return value

    @endpoint
    def now(self, value):
        return value


class Handler:
    """Runs `action` at the `step`th place where Python would run a signal handler."""

    def __init__(self, step, action):
        self.left, self.action, self.place = step, action, None

    def __enter__(self):
        sys.setprofile(self.watch)
        return self

    def __exit__(self, kind, *_):
        sys.setprofile(None)
        return kind is KeyboardInterrupt

    def watch(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.left -= 1
            if self.left == 0:
                self.place = frame.f_code.co_name
                self.action()


def interrupt():
    raise KeyboardInterrupt


def at_every_place(attempt):
    """Call `attempt(step)` for each step, until several in a row have run out of places."""
    places = []
    for step in itertools.count(1):
        places.append(attempt(step).place)
        if len(places) > 10 and not any(places[-10:]):
            break
    assert "_wait" in places
    assert "take_early" in places or os.environ.get("MESH_TRANSPORT") == "grpc"
    eventually(lambda: not here().home.router.calls.pending)


@pytest.fixture(params=[1, 3])
def echo(request, new_procs):
    """Returns a function that sends to an endpoint, and what the answer is for a value."""
    actors = new_procs({"gpus": request.param}).spawn("echo", Echo)
    actors.now.call(0).get(WAIT)
    if request.param == 1:
        return (lambda name, value: getattr(actors, name).call_one(value)), lambda got: {got}
    return (lambda name, value: getattr(actors, name).call(value)), lambda got: set(got.values())


def test_an_interrupted_wait_loses_no_answer(echo):
    send, values = echo

    def attempt(step):
        earlier, future = send("late", -step), send("late", step)
        with Handler(step, interrupt) as handler:
            future.get(WAIT)
        assert values(future.get(WAIT)) == {step} and values(earlier.get(WAIT)) == {-step}
        return handler

    at_every_place(attempt)


def test_a_handler_may_call_the_actor_that_is_being_called(echo):
    send, values = echo

    def attempt(step):
        inner = []
        with Handler(step, lambda: inner.append(send("now", -step).get(WAIT))) as handler:
            outer = send("late", step).get(WAIT)
        assert values(outer) == {step} and all(values(each) == {-step} for each in inner)
        return handler

    at_every_place(attempt)


def test_a_handler_may_wait_for_the_future_that_is_being_waited_for(echo):
    send, values = echo

    def attempt(step):
        future, inner = send("late", step), []
        with Handler(step, lambda: inner.append(future.get(WAIT))) as handler:
            outer = future.get(WAIT)
        assert values(outer) == {step} and all(each is outer for each in inner)
        return handler

    at_every_place(attempt)
