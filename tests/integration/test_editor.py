"""`mesh debug --editor`, driven by a DAP client as an editor would, on a rank of another host."""

import contextlib
import ctypes
import itertools
import json
import linecache
import os
import socket
import subprocess
import sys

import psutil
import pytest

from mesh_client import (
    Actor,
    ActorError,
    SupervisionError,
    Workspace,
    attach_to_workers,
    debug_controller,
    endpoint,
)
from mesh_client.calls.scope import here
from support import MESH, WAIT, eventually
from support.loopback_agents import Agent

SET_DUMPABLE = 4

SYNCED = """\
def scale(number):
    factor = 3
    # No code is here.
    return factor * number
"""

# Run as a script whose file no host has.
SCRIPT_FILE = "/nowhere/train.py"
SCRIPT = """\
import asyncio, os

class Worker(Actor):
    @endpoint
    def work(self, number):
        from scaling import scale
        breakpoint()
        first = scale(number)
        second = scale(first)
        for index in range(5):
            second += index
        return second

    @endpoint
    def spin(self, gate):
        while not os.path.exists(gate):
            pass

    @endpoint
    def fail(self):
        breakpoint()
        culprit = 0
        return 1 / culprit

    @endpoint
    def facts(self):
        import sys
        return os.getpid(), sys.gettrace() is not None, [x for x in os.environ if "PYDEV" in x]

class AsyncWorker(Actor):
    async def inner(self):
        breakpoint()
        await asyncio.sleep(0.001)
        return 5

    @endpoint
    async def work(self):
        five = await self.inner()
        return five + 1
"""


def line_of(text):
    (line,) = [n for n, each in enumerate(SCRIPT.splitlines(), 1) if text in each]
    return line


class Editor:
    """A DAP client."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), WAIT)
        self.file = self.socket.makefile("rb")
        self.events = []
        self._numbers = itertools.count(1)

    def read(self):
        size = int(self.file.readline().split()[1])
        assert self.file.readline() == b"\r\n"
        message = json.loads(self.file.read(size))
        self.events += [message] if message["type"] == "event" else []
        return message

    def send(self, command, **arguments):
        number = next(self._numbers)
        request = {"seq": number, "type": "request", "command": command, "arguments": arguments}
        data = json.dumps(request).encode()
        self.socket.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(data), data))
        while (message := self.read()).get("request_seq") != number:
            pass
        return message

    def ask(self, command, **arguments):
        response = self.send(command, **arguments)
        assert response["success"], response
        return response["body"]

    def event(self, name):
        while not (found := [each for each in self.events if each["event"] == name]):
            self.read()
        self.events.remove(found[0])
        return found[0]["body"]

    def stopped(self):
        """Wait for a stop, and return its reason, function and line."""
        event = self.event("stopped")
        self.frames = self.ask("stackTrace", threadId=event["threadId"])["stackFrames"]
        return event["reason"], self.frames[0]["name"], self.frames[0]["line"]

    def step(self, command):
        self.ask(command, threadId=1)
        return self.stopped()

    def attach(self, entry):
        self.capabilities = self.ask("initialize", adapterID="debugpy")
        assert self.capabilities["supportsConfigurationDoneRequest"]
        self.ask("attach", **entry)
        self.event("initialized")
        self.ask("setExceptionBreakpoints", filters=[])
        self.ask("configurationDone")
        self.first_stop = self.stopped()

    def pass_breakpoint_call(self):
        """From Python 3.13 on, a pause is on the line of `breakpoint()`, and not on the next."""
        if sys.version_info >= (3, 13):
            self.step("next")

    def break_at(self, path, *points):
        """Return the line on which each breakpoint is put, or False if it is refused."""
        found = self.ask("setBreakpoints", source={"path": path}, breakpoints=points)
        return [each["verified"] and each["line"] for each in found["breakpoints"]]

    def local_scope(self, depth=0):
        return self.ask("scopes", frameId=self.frames[depth]["id"])["scopes"][0][
            "variablesReference"
        ]

    def variables(self, depth=0):
        found = self.ask("variables", variablesReference=self.local_scope(depth))["variables"]
        return {each["name"]: each["value"] for each in found}

    def evaluate(self, expression):
        frame = self.frames[0]["id"]
        return self.ask("evaluate", expression=expression, frameId=frame, context="repl")["result"]

    def close(self):
        self.file.close()
        self.socket.close()


class Command:
    """A running `mesh debug --editor`, and the editors that use it."""

    def __init__(self, stack, *arguments):
        command = [*MESH, "debug", "--editor", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(self.process.kill)
        lines = itertools.takewhile(lambda line: line != "}\n", self.process.stdout)
        self.entry = json.loads("".join(lines) + "}")
        self.port = self.entry["connect"]["port"]
        self._stack = stack

    def connect(self):
        return self._stack.enter_context(contextlib.closing(Editor(self.port)))

    def attach(self):
        editor = self.connect()
        editor.attach(self.entry)
        return editor


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project").resolve()
    (directory / "scaling.py").write_text(SYNCED)
    return directory


@pytest.fixture(scope="module")
def agent(job, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKSPACE_DIR", str(tmp_path_factory.mktemp("host")))
        agent = Agent()
    with agent:
        yield agent


@pytest.fixture(scope="module")
def hosts(agent, project):
    hosts = attach_to_workers(workers=[agent.address])
    hosts.sync_workspace(Workspace([project])).get(WAIT)
    yield hosts
    hosts.stop().get(WAIT)


@pytest.fixture(scope="module")
def procs(hosts):
    return hosts.spawn_procs({"n": 2})


@pytest.fixture
def script(monkeypatch):
    lines = SCRIPT.splitlines(keepends=True)
    monkeypatch.setitem(linecache.cache, SCRIPT_FILE, (len(SCRIPT), None, lines, SCRIPT_FILE))
    names = {"__name__": "__main__", "Actor": Actor, "endpoint": endpoint}
    exec(compile(SCRIPT, SCRIPT_FILE, "exec"), names)
    return names


@pytest.fixture
def worker(procs, script):
    """Rank 1 of a mesh."""
    workers = procs.spawn("workers", script["Worker"])
    yield workers.slice(n=1)
    workers.stop().get(WAIT)


@pytest.fixture
def debug(job):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: Command(stack, *arguments, "--job", here().ctx.job)


def paused_lines():
    return [each.lineno for each in debug_controller().list.call_one().get(WAIT)]


def console(text):
    command = [*MESH, "debug", "--job", here().ctx.job]
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=WAIT).stdout


def test_an_editor_steps_breaks_and_changes_variables(worker, debug, agent, project):
    pid, *_ = worker.facts.call_one().get(WAIT)
    result = worker.work.call_one(2)
    command = debug("workers", "1", "--address", agent.address)
    editor = command.attach()
    assert editor.first_stop[:2] == ("breakpoint", "work")
    editor.pass_breakpoint_call()
    assert editor.ask("threads")["threads"] == [{"id": 1, "name": "rank 1 of workers"}]
    (frame,) = editor.frames
    assert (frame["source"]["path"], frame["line"]) == (SCRIPT_FILE, line_of("first ="))
    assert editor.ask("source", **frame["source"])["content"] == SCRIPT

    (project / "unseen.py").write_text("\nx = 1\n")
    assert editor.break_at(str(project / "unseen.py"), {"line": 1}) == [2]
    assert editor.step("stepIn") == ("step", "scale", 2)
    synced = editor.frames[0]["source"]
    assert (synced["path"], synced["sourceReference"]) == (str(project / "scaling.py"), 0)
    assert editor.step("next") == ("step", "scale", 4)
    assert editor.variables() == {"factor": "3", "number": "2"}
    assert "self" in editor.variables(depth=1)
    editor.ask("setVariable", variablesReference=editor.local_scope(), name="factor", value="10")
    assert editor.step("next") == ("step", "work", line_of("second = scale"))
    assert editor.evaluate("first + 1") == "21"
    editor.evaluate("print('hello')")
    assert editor.event("output")["output"] == "hello"
    assert not editor.send("evaluate", expression="exit()", frameId=0)["success"]
    assert "not supported" in editor.send("stepBack", threadId=1)["message"]

    assert editor.break_at(synced["path"], {"line": 3}, {"line": 5}) == [4, False]
    assert editor.break_at(SCRIPT_FILE, {"line": 2}) == [line_of("class Worker")]
    assert editor.step("continue") == ("breakpoint", "scale", 4)
    assert editor.step("stepOut") == ("step", "work", line_of("for index"))
    loop = {"line": line_of("for index"), "logMessage": "at {second}"}
    editor.break_at(SCRIPT_FILE, loop, {"line": line_of("+= index"), "condition": "index == 3"})
    assert editor.step("continue") == ("breakpoint", "work", line_of("+= index"))
    assert {"output": "at 63\n", "category": "stdout"} in [each["body"] for each in editor.events]
    editor.evaluate("second = 100")

    assert psutil.Process(pid).net_connections("inet") == []
    listening = psutil.Process(command.process.pid).net_connections("inet")
    assert [each.laddr for each in listening if each.status == "LISTEN"] == [
        ("127.0.0.1", command.port)
    ]
    editor.ask("disconnect")
    assert result.get(WAIT) == 107
    assert worker.facts.call_one().get(WAIT) == (pid, False, [])


def test_a_rank_stays_paused_when_its_editor_or_the_command_goes(worker, debug):
    result = worker.work.call_one(1)
    command = debug()
    editor = command.attach()
    editor.break_at(SCRIPT_FILE, {"line": line_of("return second")})
    editor.pass_breakpoint_call()
    stop = editor.step("next")
    assert paused_lines() == [stop[2]]
    assert console("attach workers 1\ncast workers ranks(1) p 1\n").count("editor attached") == 2

    second = command.attach()
    editor.event("terminated")
    assert second.first_stop[1:] == stop[1:]
    # VS Code sends `suspendDebuggee` only to an adapter that has both.
    assert {"supportSuspendDebuggee", "supportTerminateDebuggee"} <= set(second.capabilities)
    second.ask("disconnect", terminateDebuggee=False, suspendDebuggee=True)
    command.attach().ask("disconnect", restart=True)
    command.attach().close()
    third = command.attach()
    assert third.variables()["first"] == "3"
    command.process.kill()
    eventually(lambda: "rank 1: 3" in console("cast workers ranks(1) p first\n"))
    assert "-> for index" in console("attach workers 1\nnext\n")

    last = debug().attach()
    assert last.first_stop[2] == line_of("for index")
    assert "Resumed 1 actor" in console("continue\n")
    last.event("terminated")
    assert result.get(WAIT) == 19


def test_an_editor_follows_its_actor_through_later_calls(worker, debug, tmp_path):
    failing = worker.fail.call_one()
    command = debug()
    editor = command.attach()
    assert editor.step("continue") == ("exception", "fail", line_of("1 / culprit"))
    assert editor.variables()["culprit"] == "0"
    editor.ask("continue", threadId=1)
    assert isinstance(failing.exception(WAIT), ActorError)
    assert "is running" in editor.send("evaluate", expression="1")["message"]
    assert "no actor is paused" in command.connect().send("initialize")["message"]

    spinning = worker.spin.call_one(str(tmp_path / "gate"))
    assert editor.step("pause")[0] == "pause"
    assert editor.frames[-1]["name"] == "spin"
    editor.ask("continue", threadId=1)
    editor.break_at(SCRIPT_FILE, {"line": line_of("while not")})
    assert editor.stopped() == ("breakpoint", "spin", line_of("while not"))
    editor.break_at(SCRIPT_FILE)
    editor.ask("continue", threadId=1)
    (tmp_path / "gate").touch()
    spinning.get(WAIT)

    editor.close()
    eventually(lambda: not worker.facts.call_one().get(WAIT)[1])


def test_steps_cross_awaits_and_a_stop_or_a_death_ends_the_session(hosts, script, debug):
    procs = hosts.spawn_procs(on_failure=lambda failure: True)
    worker = procs.spawn("async", script["AsyncWorker"])
    result = worker.work.call_one()
    editor = debug().attach()
    editor.pass_breakpoint_call()
    assert editor.step("next") == ("step", "inner", line_of("return 5"))
    assert editor.step("next") == ("step", "work", line_of("return five"))
    worker.stop().get(WAIT)
    editor.event("terminated")
    assert result.get(WAIT) == 6

    doomed = procs.spawn("doomed", script["Worker"])
    pid, *_ = doomed.facts.call_one().get(WAIT)
    result = doomed.fail.call_one()
    editor = debug().attach()
    psutil.Process(pid).kill()
    assert isinstance(result.exception(WAIT), SupervisionError)
    assert editor.file.read() == b""


def test_the_port_is_only_for_the_users_own_editor(worker, debug):
    result = worker.work.call_one(1)
    command = debug()
    body = json.dumps({"seq": 1, "type": "request", "command": "disconnect"}).encode()
    request = b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    wrong = [b"POST / HTTP/1.1\r\n" + request, b"Content-Length: 99999999999\r\n\r\n"]
    for data in [*wrong, b"Content-Length: 2\r\n\r\n[]"]:
        command.connect().socket.sendall(data)
        eventually(lambda: "Refused a connection: it" in command.process.stderr.readline())
    if os.geteuid() == 0:
        os.seteuid(65534)
        try:
            stranger = socket.socket()
        finally:
            os.seteuid(0)
            # A change of user closes this process's /proc entries to others, even in later tests.
            ctypes.CDLL(None).prctl(SET_DUMPABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        with stranger:
            stranger.connect(("127.0.0.1", command.port))
            assert "not from one of your own processes" in command.process.stderr.readline()
            assert stranger.recv(1) == b""
    assert not result.done()
    command.attach().ask("disconnect")
    assert result.get(WAIT) == 19


def test_a_host_without_debugpy_says_so_and_the_rank_stays_paused(hosts, script, debug):
    with hosts.spawn_procs(bootstrap=lambda: sys.modules.update(debugpy=None)) as procs:
        result = procs.spawn("bare", script["Worker"]).work.call_one(1)
        assert "actormesh[editor]" in debug().connect().send("initialize")["message"]
        assert len(paused_lines()) == 1
    assert result.get(WAIT) == 19


def test_the_command_refuses_a_running_rank_and_ends_with_the_job(run):
    script = run("""
        from mesh_client.calls.scope import here
        runner = this_host().spawn_procs().spawn("runner", Runner)
        runner.run.broadcast(lambda: breakpoint() or 1)
        print(here().ctx.job, flush=True)
        input()
    """)
    script.expect("\n")
    options = ["--job", script.stdout.strip()]
    env = {"MESH_RUNTIME_DIR": psutil.Process(script.process.pid).environ()["MESH_RUNTIME_DIR"]}
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv(*env.popitem())
        command = Command(stack, *options)
        wrong = [*MESH, "debug", "--editor", "runner", "7", *options]
        refused = subprocess.run(wrong, capture_output=True, text=True, timeout=WAIT)
        assert refused.returncode == 1
        assert "rank 7 of 'runner' is not paused" in refused.stderr
        script.enter()
        assert (script.wait(), command.process.wait(WAIT)) == (0, 0)
