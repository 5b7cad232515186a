"""Workers that die on request, and the `start` fixture that spawns them."""

import os
import queue
import signal
import sys
import threading

import cloudpickle
import pytest

from mesh_client import Actor, context, endpoint
from support import WAIT, failure_of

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
