"""One proc as its host agent sees it: a pid, two output pipes and an exit."""

import asyncio
import fcntl
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from mesh_server.host.processes import exit_messages

_READ_BYTES = 1 << 16
_HELD_BYTES = 1 << 12
_HOLD_SECONDS = 0.02


class Observer(Protocol):
    """Receives a process's output and exit, on the launcher's loop and never inside `launch`."""

    def on_output(self, stream: int, data: bytes) -> None:
        """The process wrote `data` to stdout (1) or stderr (2)."""

    def on_exit(self, summary: str, stderr_tail: str, /) -> None:
        """The process has ended or could not start. Called exactly once, after all output."""


class Process:
    """A proc that has been asked for. Its `pid` is 0 until it has been forked."""

    def __init__(self, observer: Observer, kill: Callable[[], None]) -> None:
        self.pid = 0
        self.exit_code: int | None = None
        """Once it has been reaped, its exit status, or minus the signal that killed it."""
        self._observer = observer
        self._kill = kill
        self._pipes: list[_OutputPipe] = []
        self._stderr = b""
        self._failure = ""

    def kill(self) -> None:
        """Kill the process or keep it from starting; `on_exit` follows, unless it has come."""
        self._kill()

    def drain(self) -> None:
        """Deliver all output written so far to the observer, in the loop's next turn."""
        for pipe in self._pipes:
            pipe.drain()

    def started(self, pid: int, pipes: Sequence[int]) -> None:
        """For the launcher: take over the read ends of stdout and stderr."""
        self.pid = pid
        for stream, pipe in enumerate(pipes, start=1):
            self._pipes.append(_OutputPipe(pipe, partial(self._deliver, stream)))

    def failed(self, reason: str) -> None:
        """For the launcher: note why the process can't start, to replace its summary."""
        self._failure = self._failure or f"could not start: {reason}"

    def ended(self, summary: str, template_stderr: bytes = b"") -> None:
        """For the launcher: deliver the rest of the output, and then call `on_exit`."""
        while self._pipes:
            self._pipes.pop(0).drain_and_close()
        tail = exit_messages.stderr_tail(self._stderr + template_stderr)
        asyncio.get_running_loop().call_soon(self._observer.on_exit, self._failure or summary, tail)
        self._stderr = b""

    def _deliver(self, stream: int, data: bytes) -> None:
        if stream == 2:
            self._stderr = (self._stderr + data)[-exit_messages.TAIL_BYTES :]
        # As a callback of its own, an observer that raises can't keep other procs from ending.
        asyncio.get_running_loop().call_soon(self._observer.on_output, stream, data)


class _OutputPipe:
    """Reads a proc's stdout or stderr, once per turn of the loop so that a flood can't starve it.

    An unbuffered `print` writes its pieces one by one. An unfinished line is therefore held
    for a moment, which keeps the lines of different procs apart.
    """

    def __init__(self, pipe: int, deliver: Callable[[bytes], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._pipe = pipe
        self._deliver = deliver
        self._held = b""
        self._timer: asyncio.TimerHandle | None = None
        os.set_blocking(pipe, False)
        self._loop.add_reader(pipe, self._read, _READ_BYTES)

    def drain(self) -> None:
        """Deliver what the pipe holds now, with any unfinished line."""
        self._read(fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ))
        self._release(len(self._held))

    def drain_and_close(self) -> None:
        """Deliver what the pipe holds, and close it. EOF may never come, as children inherit it."""
        self.drain()
        self._loop.remove_reader(self._pipe)
        os.close(self._pipe)

    def _read(self, limit: int) -> None:
        try:
            data = os.read(self._pipe, limit)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(self._pipe)
        self._held += data
        finished = self._held.rfind(b"\n") + 1
        self._release(finished if len(self._held) - finished < _HELD_BYTES else len(self._held))
        if self._held and not self._timer:
            self._timer = self._loop.call_later(
                _HOLD_SECONDS, lambda: self._release(len(self._held))
            )

    def _release(self, length: int) -> None:
        if not length:
            return
        if self._timer:
            self._timer.cancel()
            self._timer = None
        data, self._held = self._held[:length], self._held[length:]
        self._deliver(data)
