"""The `host` fixture: a real launcher, whose procs run the code that a test gives them."""

import asyncio
import json
import os
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from textwrap import dedent

import pytest
import uvloop

from mesh_server.host.processes.launcher import ProcessLauncher
from mesh_server.host.processes.recipe import Recipe
from support import WAIT, eventually

TESTS = str(Path(__file__).parents[1])
EXEC = (sys.executable, "-m", "support.scripted_proc")
PAUSE = "say(os.getppid()); signal.pause()"

both_ways = pytest.mark.parametrize("command", [(), EXEC], ids=["fork", "exec"])


def recipe_for(code, env=(), **changes):
    variables = {"PATH": os.defpath, "MESH_TEST_CODE": dedent(code), **dict(env)}
    return replace(Recipe(sys.executable, (), variables, "/", None, (), False, {}, 1), **changes)


class Watched:
    """The observer of one proc."""

    def __init__(self):
        self.output = {1: bytearray(), 2: bytearray()}
        self.events = []
        self.ended = threading.Event()

    def on_output(self, stream, data):
        self.output[stream] += data
        self.events.append("output")

    def on_exit(self, summary, stderr_tail):
        self.summary, self.stderr_tail = summary, stderr_tail
        self.events.append("exit")
        self.ended.set()

    def end(self):
        assert self.ended.wait(WAIT)
        return self.summary

    def said(self):
        eventually(lambda: b"\n" in self.output[1] or self.ended.is_set())
        assert b"\n" in self.output[1], (self.summary, self.stderr_tail)
        return json.loads(self.output[1].splitlines()[0])

    def result(self):
        assert (self.end(), self.stderr_tail) == ("exited with code 0", "")
        return self.said()


class Host:
    """A launcher on a loop of its own, driven from the test's thread."""

    def __init__(self, scratch):
        self.launcher = ProcessLauncher("support.scripted_proc", scratch)
        self.watched = []
        self.loop = uvloop.new_event_loop()
        self.errors = []
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self.thread = threading.Thread(target=self.loop.run_forever)
        self.thread.start()

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(WAIT)

    def launch(self, code="", *, kill_at_once=False, **changes):
        watched = Watched()
        self.watched.append(watched)

        async def launch():
            watched.process = self.launcher.launch(recipe_for(code, **changes), watched)
            assert not watched.events
            if kill_at_once:
                watched.process.kill()

        self.wait(launch())
        return watched

    def kill(self, watched):
        self.loop.call_soon_threadsafe(watched.process.kill)
        return watched.end()

    def close(self):
        self.wait(self.launcher.close())
        self.wait(self.loop.shutdown_default_executor())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()


@contextmanager
def hosting(scratch):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TESTS)
        host = Host(scratch)
    try:
        yield host
    finally:
        host.close()
    assert host.errors == []
    for watched in host.watched:
        assert watched.events.index("exit") == len(watched.events) - 1


@pytest.fixture
def host(tmp_path):
    with hosting(tmp_path) as host:
        yield host
