"""Paused actors, and `mesh debug` as a user runs it: piped, on a terminal and from afar."""

import asyncio
import contextlib
import fcntl
import linecache
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import threading
from pathlib import Path

import grpc
import pytest

from debugger.console import Console
from mesh_api.v1 import debugger_pb2 as api
from mesh_api.v1.debugger_pb2_grpc import DebuggerStub
from mesh_client import Actor, ActorError, SupervisionError, current_rank, endpoint, local_proc_mesh
from mesh_client.calls.scope import here
from mesh_client.debugging.debug_controller import debug_controller
from mesh_server.transport.grpc import rpc
from support import MESH, WAIT, Runner, eventually, is_alive, values

EXAMPLE = Path(__file__).parents[2] / "examples" / "debugging.py"

# From Python 3.13 on, pdb stops on the line of `breakpoint()`, and no longer on the next.
STOPS_AT_ONCE = sys.version_info >= (3, 13)
TO_NEXT_LINE = "n\n" if STOPS_AT_ONCE else ""


def first_stop(next_line):
    return f"-> {'breakpoint()' if STOPS_AT_ONCE else next_line}"


def double(number):
    return 2 * number


class Worker(Actor):
    @endpoint
    def work(self, fail=False):
        number = current_rank().rank
        breakpoint()
        number = double(number)
        if fail:
            raise ValueError(f"bad {number}")
        return number

    @endpoint
    def plain(self, number):
        return double(number)


class AsyncWorker(Actor):
    @endpoint
    async def work(self, fail=False):
        number = current_rank().rank
        breakpoint()
        await asyncio.sleep(0.001)
        number = double(number)
        if fail:
            raise ValueError(f"bad {number}")
        return number

    @endpoint
    async def plain(self, number):
        return double(number)


class Hesitant(Actor):
    def __init__(self):
        self.value = 1
        breakpoint()
        self.value += 1

    @endpoint
    def get(self):
        return self.value


def paused(count=0):
    debug_controller().wait_pending_session.call_one(count).get(WAIT)
    return debug_controller().list.call_one().get(WAIT)


@pytest.fixture
def stub(job):
    with rpc.blocking_channel(here().ctx.proc.job_dir.grpc_socket()) as channel:
        yield DebuggerStub(channel)


def talk(stub, actor, rank, *lines):
    """Return all that an attached client sees."""
    requests = [api.DebuggerAttachRequest(actor=actor, rank=rank)]
    requests += [api.DebuggerAttachRequest(line=line) for line in lines]
    responses = stub.Attach(iter(requests), timeout=WAIT)
    return "".join(each.output + each.prompt + each.ending for each in responses)


def resume(stub):
    return stub.Resume(api.ResumeRequest(), timeout=WAIT).resumed


def piped(text, *options):
    options = options or ("--job", here().ctx.job)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run([*MESH, "debug", *options], input=text, text=True, timeout=WAIT, **pipes)


class Screen:
    """`mesh debug` on a pseudo-terminal."""

    def __init__(self):
        self._fd, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
        self.process = subprocess.Popen(
            ["env", "--default-signal=INT", *MESH, "debug", "--job", here().ctx.job],
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            env={**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        )
        os.close(terminal)
        self._seen = b""

    def expect(self, *texts):
        for text in map(str.encode, texts):
            while text not in self._seen:
                assert select.select([self._fd], [], [], WAIT)[0], (text, self._seen)
                self._seen += os.read(self._fd, 1 << 16)
                self._seen = re.sub(rb"\x1b\[[?0-9;]*[a-zA-Z]", b"", self._seen)
            self._seen = self._seen.partition(text)[2]

    def type(self, keys, *expected):
        os.write(self._fd, keys.encode())
        self.expect(*expected)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)


def test_piped_console(new_procs):
    procs = new_procs({"dp": 2, "gpus": 2})
    call = procs.spawn("workers", Worker).work.call()
    sessions = paused(4)
    assert [(each.actor_name, each.rank) for each in sessions] == [("workers", r) for r in range(4)]
    assert (sessions[2].coords, sessions[2].function) == ({"dp": 1, "gpus": 0}, "Worker.work")
    assert values(procs.spawn("others", Runner).run.call(abs, -1)) == [1] * 4
    done = piped(
        "l\ncast workers ranks(:) p number > 2\ncast workers ranks(dp=1, gpus=:1) number = 10\n"
        "cast workers ranks(tp=1) n\nattach workers 9\natach\n"
        f"a workers 1\n{TO_NEXT_LINE}n\nnumber += 5\nprint('it is', number)\ndetach\nc\nlist\n"
    )
    assert re.search(
        rf"workers +2 +dp=1, gpus=0 +\S+ +Worker.work +{sessions[2].lineno}\n", done.stdout
    )
    for text in (
        "ranks 0-2: False\nrank 3: True\n",
        "'workers' has no dimension 'tp'; it has ['dp', 'gpus']\n",
        "rank 9 of 'workers' is not paused, only ranks 0-3\n",
        "atach\n^ expected attach",
        "-> number = double(number)\n(Pdb) n\n",
        "it is 7\n(Pdb) detach\nmesh> c\nResumed 4 actors.\nmesh> list\nNo actor is paused.\n",
    ):
        assert text in done.stdout
    assert done.returncode == 1
    assert values(call) == [0, 7, 20, 6]


def test_terminal_and_consoles_that_die_or_take_over(new_procs, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    call = new_procs({"gpus": 2}).spawn("workers", Worker).work.call()
    paused(2)
    with contextlib.closing(Screen()) as screen:
        screen.expect("Worker.work", "mesh>")
        screen.type("att\t", "attach")
        screen.type(" wo\t", "workers")
        screen.type(" 1\r", first_stop("number = double(number)"), "(Pdb)")
        screen.type("number += 700; number\r", "701", "(Pdb)")
        screen.type("\x1b[A\r", "1401", "(Pdb)")
        screen.type("nonsense\x03", "(Pdb)")
    assert len(paused()) == 2
    with contextlib.closing(Screen()) as screen:
        screen.expect("mesh>")
        screen.type("a workers 0\r", "(Pdb)")
        screen.type(f"print('go' * 2); open({str(fifo)!r}).close()\r", "gogo")
        screen.process.send_signal(signal.SIGINT)
        screen.expect("Stopped waiting", "mesh>")
        fifo.write_text("")
        screen.type("a workers 1\r", "(Pdb)")
        done = piped("cast workers ranks(1) p number\nquit\ncontinue\n")
        assert (done.returncode, "rank 1: 1401\n" in done.stdout) == (0, True)
        screen.expect("Another console has taken over.")
        assert screen.process.wait(WAIT) == 0
    assert "Resumed 2 actors." in piped("c\n").stdout
    assert values(call) == [0, 2802]


class Impatient:
    """A keyboard that gives pdb a slow command, and presses Ctrl-C one step later each time."""

    is_interactive = True

    def __init__(self):
        self.presses = self.left = 0

    def read(self, prompt, suggest):
        sys.setprofile(None)
        if self.left:  # The command was over before that step.
            raise EOFError
        if prompt == "mesh> ":
            return "attach workers 0"
        self.left = self.presses + 1
        sys.setprofile(self.watch)
        return "p __import__('time').sleep(0.005)"

    def watch(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__:
            self.left -= 1
            if not self.left:
                self.presses += 1
                raise KeyboardInterrupt

    def close(self):
        return False


def test_a_console_survives_ctrl_c_at_any_step_of_its_wait(new_procs):
    call = new_procs({"gpus": 1}).spawn("workers", Worker).work.call()
    paused(1)
    keyboard = Impatient()
    with rpc.blocking_channel(here().ctx.proc.job_dir.grpc_socket()) as channel:
        assert Console(channel, keyboard, WAIT).run() == 0
    assert keyboard.presses > 2 and keyboard.left
    paused(1)
    assert "Resumed 1 actor." in piped("c\n").stdout
    assert values(call) == [0]


@pytest.mark.parametrize("kind", [Worker, AsyncWorker])
def test_stepping_and_post_mortem(new_procs, stub, kind):
    workers = new_procs({"gpus": 1}).spawn("workers", kind)
    for command in ("next", "return"):
        call = workers.work.call()
        paused(1)
        seen = talk(stub, "workers", 0, "where", *[command] * 9)
        assert seen.endswith("has finished its call")
        assert ("-> return number" in seen) == (command == "next" or kind is Worker)
        assert "mesh_client" not in seen and "asyncio/" not in seen
        assert values(call) == [0]

    call = workers.work.call(fail=True)
    paused(1)
    seen = talk(stub, "workers", 0, "number = 4", "c", "p number + 1")
    assert "Post-mortem: ValueError: bad 8" in seen and "(Pdb) 9\n" in seen
    assert [each.error for each in paused()] == ["ValueError: bad 8"]
    resume(stub)
    with pytest.raises(ActorError, match="bad 8"):
        call.get(WAIT)
    with pytest.raises(ActorError, match="TypeError"):
        workers.plain.call(None).get(WAIT)  # It has not paused, so it has no post-mortem.


def test_pdb_breakpoints_hold_until_continue(new_procs, stub):
    worker = new_procs().spawn("worker", Worker)
    call = worker.work.call_one()
    paused(1)
    seen = talk(stub, "worker", 0, "break double", "c", "up", "c")
    assert "-> return 2 * number" in seen and call.get(WAIT) == 0
    call = worker.plain.call_one(3)
    assert paused(1)[0].function == "double"
    assert talk(stub, "worker", 0, "c").endswith("has finished its call")
    assert (call.get(WAIT), resume(stub)) == (6, 0)
    paused()
    assert worker.plain.call_one(4).get(WAIT) == 8
    assert worker.plain.call_one(5).get(WAIT) == 10


def test_awkward_commands_leave_the_actor_paused(new_procs, stub):
    worker = new_procs().spawn("worker", Worker)
    call = worker.work.call_one()
    paused(1)
    lines = ["1/0", "(", "raise SystemExit", "quit", "restart", "clear", "p 'x' * 10**7"]
    lines += ["print('\\udc80', end='')", "interact", "number + 41", "exit()"]
    seen = talk(stub, "worker", 0, *lines, "b double", "commands 1")
    for text in ("ZeroDivisionError", "SyntaxError", "cannot quit", "is cut", "\\udc80\n", "> 41"):
        assert text in seen
    assert seen.endswith("(com) ")
    assert resume(stub) == 1 and call.get(WAIT) == 0


def test_a_busy_session_does_not_hold_up_a_cast(new_procs, stub, tmp_path):
    call = new_procs().spawn("worker", Worker).work.call_one()
    paused(1)
    os.mkfifo(fifo := tmp_path / "fifo")
    request = api.CastRequest(actor="worker", line=f"open({str(fifo)!r}).close()")
    request.timeout_seconds = 0.05
    endings = [answer.ending for _ in range(2) for answer in stub.Cast(request, timeout=WAIT)]
    assert endings == ["is still running", "is busy with an earlier command"]
    fifo.write_text("")
    assert talk(stub, "worker", 0, "c").endswith("has finished its call")
    assert call.get(WAIT) == 0


def test_post_mortem_on_request_and_source_of_a_cell(new_procs, stub, monkeypatch):
    name, cell = "<cell 3>", "def divide(n):\n    # only in the notebook\n    return 1 / n\n"
    monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
    exec(compile(cell, name, "exec"), names := {"__name__": "__main__"})
    call = new_procs(post_mortem=True).spawn("runner", Runner).run.call_one(names["divide"], 0)
    assert paused(1)[0].error == "ZeroDivisionError: division by zero"
    seen = talk(stub, "runner", 0, "list", "longlist", "c")
    assert "-> return 1 / n" in seen and seen.count("# only in the notebook") == 2
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        call.get(WAIT)


def test_constructor_and_thread(new_procs, stub):
    def in_thread():
        thread = threading.Thread(target=lambda: breakpoint())
        thread.start()
        thread.join()

    procs = new_procs(name="pool")
    actor = procs.spawn("hesitant", Hesitant)
    call = procs.spawn("runner", Runner).run.call_one(in_thread)
    assert [each.actor_name for each in paused(2)] == ["hesitant", "pool"]
    assert talk(stub, "hesitant", 0, "self.value = 5", *"nnnn").endswith("has finished its call")
    assert (actor.get.call_one().get(WAIT), resume(stub), call.get(WAIT)) == (6, 1, None)


def test_actors_in_the_controller(job, stub):
    procs, stdout = local_proc_mesh(gpus=2), sys.stdout
    call = procs.spawn("workers", Worker).work.call()
    paused(2)
    answers = stub.Cast(api.CastRequest(actor="workers", line="print(number)"), timeout=WAIT)
    assert [each.output for each in answers] == ["0\n", "1\n"] and sys.stdout is stdout
    resume(stub)
    assert values(call) == [0, 2]
    procs.stop().get(WAIT)


def test_death_and_stop_end_sessions(new_procs, stub, faults):
    procs = new_procs({"gpus": 2}, on_failure=lambda _: True)
    pids = values(procs.spawn("runners", Runner).run.call(os.getpid))
    workers, others = procs.spawn("workers", Worker), new_procs({"gpus": 2})
    survivor = others.spawn("survivors", Worker).slice(gpus=1)
    calls = [workers.slice(gpus=0).work.call_one(fail=True)]
    calls += [survivor.work.call_one(fail=False) for _ in range(2)]
    paused(2)
    os.kill(pids[0], signal.SIGKILL)
    with pytest.raises(SupervisionError):
        calls[0].get(WAIT)
    assert [each.rank for each in paused()] == [1]
    with pytest.raises(grpc.RpcError, match="is not paused"):
        talk(stub, "survivors", 0)
    for each in (procs, others):
        each.stop(timeout=10 * WAIT).get(WAIT)
    assert [call.get(WAIT) for call in calls[1:]] == [0, 0]
    assert paused() == [] and not is_alive(pids[1])


def test_the_scripts_own_breakpoint_and_the_variable(run):
    script = run(
        """
        def ignored():
            os.environ["PYTHONBREAKPOINT"] = "0"
            breakpoint()
            return "ran through"

        say(start_runners().run.call_one(ignored).get())
        breakpoint()
        say("the end")
        """
    )
    script.enter("c")
    lines = script.succeed()
    assert lines[0] == "ran through" and lines[2] == first_stop('say("the end")')


@pytest.mark.parametrize(("is_killed", "status"), [(True, 1), (False, 0)])
def test_piped_input_fails_if_the_job_is_lost_but_not_if_it_ends(run, is_killed, status):
    script = run("this_host(); input('ready')")
    script.expect("ready")
    env = {**os.environ, "MESH_RUNTIME_DIR": str(run._sockets)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*MESH, "debug"], env=env, bufsize=0, **pipes) as console:
        console.stdin.write(b"list\n")
        assert b"No actor is paused.\n" in iter(console.stdout.readline, b"")
        if is_killed:
            script.process.kill()
        else:
            script.enter()
        assert console.wait(WAIT) == status
        assert b"The job has ended" in console.stdout.read()


def test_the_example_through_a_host_agent(run, tmp_path, doctor):
    keys = str(tmp_path / "keys")
    subprocess.run([*MESH, "credentials", keys], check=True, capture_output=True)
    command = [*MESH, "host", "--listen", "127.0.0.1:0", "--until-eof", "--credentials", keys]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        address = agent.stdout.readline().split()[-1].decode()
        script = run(
            """
            import linecache
            from mesh_client.debugging.debug_controller import debug_controller

            source, name = open(sys.argv.pop(1)).read(), "/nowhere/debugging.py"
            linecache.cache[name] = 0, None, source.splitlines(True), name
            debugger = debug_controller()
            waiting = debugger.wait_pending_session.call_one(4)
            threading.Thread(target=lambda: say("all paused", waiting.get())).start()
            exec(compile(source, name, "exec"))
            """,
            *(EXAMPLE, "--hosts", address, "--credentials", keys),
        )
        script.expect("all paused")
        eventually(lambda: "mesh debug --job" in script.stderr)
        assert piped("l\n", "--address", address).returncode == 1
        done = piped(
            "cast scorers ranks(:) p len(batch)\nattach scorers 2\nll\nbatch.append(1.0)\n"
            f"{TO_NEXT_LINE}next\ndetach\ncontinue\n",
            *("--address", address, "--credentials", keys),
        )
        assert "ranks 0-1, 3: 4\nrank 2: 0\n" in done.stdout
        assert "-> return total / len(batch)" in done.stdout and "if sample < 0" in done.stdout
        assert (done.returncode, script.wait()) == (0, 0)
    assert "means: [6.0, 7.0, 1.0, 9.0]" in script.stdout
    assert script.stderr.count("mesh debug --job") == 1
    assert doctor() == []
