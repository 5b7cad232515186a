"""Actors and waits that the test files share."""

import os
import signal
import sys
import threading
import time

import psutil

from mesh_client import Actor, SupervisionError, context, endpoint

WAIT = 60
"""Seconds that only a hang reaches."""

MESH = [sys.executable, "-m", "mesh_client.cli"]


class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)


class AsyncRunner(Actor):
    @endpoint
    async def run(self, function, *args):
        return await function(*args)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def generation():
    return context().actor_instance.generation


def ask(runner, function, *args):
    return runner.run.call_one(function, *args).get(WAIT)


def failure_of(future):
    """Return the failure of a future that must raise `SupervisionError`."""
    error = future.exception(WAIT)
    assert isinstance(error, SupervisionError), repr(error)
    assert str(error) == error.failure.report()
    return error.failure


def values(future):
    return future.get(WAIT).values()


def eventually(condition, within=WAIT):
    """Return the first truthy result of `condition()`."""
    deadline = time.monotonic() + within
    while True:
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"still false after {within} s: {condition}"
        time.sleep(0.005)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def fail(error):
    """An `on_error` for parts that should meet none. pytest reports it as the test's error."""
    threading.excepthook(threading.ExceptHookArgs([type(error), error, error.__traceback__, None]))
