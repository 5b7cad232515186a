"""The `run` fixture: a user's script as a real process, watched from outside."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import psutil
import pytest

from support import WAIT, eventually, is_alive

_SET_CHILD_SUBREAPER = 36
_LINGER = 10
"""Seconds after a script's end at which whatever it left counts as leaked."""

# What a job says when something takes long, which on a busy machine anything may.
_STILL_WAITING = re.compile(
    r"^.*(actormesh: waiting for .* Ctrl-C gives up\.|actormesh: this proc's exit waits for "
    r"|has waited \d+ s to send to |later tensor operations have waited "
    r"|will take up the new code when no longer busy).*\n",
    re.MULTILINE,
)


def complaints(stderr):
    """Return what a job wrote to stderr, less the notices that depend on the machine's speed."""
    return _STILL_WAITING.sub("", stderr)


_PREAMBLE = """\
import os, signal, sys, threading
import mesh_client
from mesh_client import Actor, current_rank, endpoint, this_host

# A test run in the background, or under `nohup`, would otherwise pass on an ignored signal.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)

def start_runners(count=1):
    return this_host().spawn_procs({"gpus": count}).spawn("runners", Runner)

def say(*words):
    print(" ".join(map(str, words)) + "\\n", end="", flush=True)  # Threads cannot split one write.

def hang(*words):
    say(*words)
    threading.Event().wait()

def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""


class Script:
    """A script in a session of its own, as a shell would start it. Its stdin stays open."""

    def __init__(self, command, directory, env):
        self.directory = directory
        self._out, self._err = directory / "stdout", directory / "stderr"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.process = subprocess.Popen(
                command,
                cwd=directory,
                env=env,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    @property
    def complaints(self):
        return complaints(self.stderr)

    def expect(self, text, times=1):
        """Wait until stdout holds `text` that many times."""
        eventually(lambda: self.stdout.count(text) >= times or self.process.poll() is not None)
        assert self.stdout.count(text) >= times, f"it ended without printing {text!r}"

    def enter(self, line=""):
        """Type a line."""
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def children(self, recursive=False):
        return psutil.Process(self.process.pid).children(recursive)

    def files(self):
        """The paths of the sockets and the named shared memory that its processes hold now."""
        paths = set()
        for process in [psutil.Process(self.process.pid), *self.children(recursive=True)]:
            paths.update(each.laddr for each in process.net_connections("unix"))
            paths.update(m.path for m in process.memory_maps() if m.path.startswith("/dev/shm/"))
        return [Path(path) for path in paths if path.startswith("/")]

    def wait(self, within=WAIT):
        """Return the exit status, which is negative after a signal."""
        return self.process.wait(within)

    def succeed(self):
        """Return the lines of stdout, once the script has ended with no error and no noise."""
        status = self.wait()
        assert (status, self.complaints) == (0, ""), f"status {status}, stderr:\n{self.stderr}"
        return self.stdout.splitlines()


class Family:
    """The descendants of this process, but for the children that it had before and theirs."""

    def __init__(self):
        self._strangers = set(psutil.Process().children())

    def members(self):
        found = []
        for child in set(psutil.Process().children()) - self._strangers:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child, *child.children(recursive=True)]
        return found

    def kill(self):
        """Kill and reap them all."""
        while members := self.members():
            for process in members:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(members, WAIT)


class Shell:
    """Starts scripts, and knows what they have left, since their orphans become our children."""

    def __init__(self, directory, sockets):
        self.scripts = []
        self._directory = directory
        self._sockets = sockets
        self._family = Family()

    def __call__(self, source, *args, options=(), inline=False, env=()):
        """Run `source` after the preamble, from a file or with `-c`. None unsets a variable."""
        directory = self._directory / f"script{len(self.scripts)}"
        directory.mkdir()
        source = _PREAMBLE + textwrap.dedent(source)
        (directory / "main.py").write_text(source)
        program = ["-c", source] if inline else ["main.py"]
        ours = {"MESH_RUNTIME_DIR": str(self._sockets), "PYTHONUNBUFFERED": None}
        variables = {**os.environ, **ours, **dict(env)}
        variables = {name: value for name, value in variables.items() if value is not None}
        command = [sys.executable, *options, *program, *map(str, args)]
        self.scripts.append(Script(command, directory, variables))
        return self.scripts[-1]

    def leftovers(self):
        """The command lines of the processes, and the socket directories, that are still there."""
        found = list(self._sockets.iterdir())
        for process in self._family.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                if is_alive(process.pid):
                    found.append(" ".join(process.cmdline())[:200])
        return found

    def check_for_leaks(self):
        with contextlib.suppress(AssertionError):
            eventually(lambda: not self.leftovers(), _LINGER)
        assert not (left := self.leftovers()), f"leaked: {left}"

    def close(self):
        """Kill and reap whatever the scripts have left."""
        for script in self.scripts:
            script.process.kill()
            script.process.wait()
            script.process.stdin.close()
            print(f"stdout:\n{script.stdout[-3000:]}\nstderr:\n{script.stderr[-3000:]}")
        self._family.kill()


@contextlib.contextmanager
def adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    assert prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@pytest.fixture
def run(tmp_path):
    """`run(source, *args)` starts a `Script`. A process or socket that outlives it is an error."""
    # A socket's path is too short for `tmp_path`.
    with (
        tempfile.TemporaryDirectory(prefix="mesh-test-", dir="/tmp") as sockets,
        adopting_orphans(),
        contextlib.closing(Shell(tmp_path, Path(sockets))) as shell,
    ):
        yield shell
        shell.check_for_leaks()
