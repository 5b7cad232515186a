"""Actors and waits that the test files share."""

import time

import psutil

from mesh_client import Actor, endpoint

WAIT = 60
"""Seconds that only a hang reaches."""


class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)


class AsyncRunner(Actor):
    @endpoint
    async def run(self, function, *args):
        return await function(*args)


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
