"""Shows the output of procs on the controller's stdout and stderr."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable

import grpc

from mesh_api.v1 import logs_pb2_grpc
from mesh_api.v1.logs_pb2 import FlushRequest, ForwardRequest, Writing
from mesh_client.controller.notebook import after_each_cell
from mesh_server.model.failures import rank_ranges
from mesh_server.transport.grpc import rpc

_POLL_SECONDS = 0.1
_CELL_SECONDS = 2.0  # How long the end of a cell waits for output. Hosts get half of it.
_CELL_POLL_SECONDS = 0.001  # An interrupt could leave a lock that is shared with the thread held.

sinks: dict[int, Callable[[Writing], None]] = {}
"""By the id of a proc mesh, a function that takes its output in place of the printer."""


class Tagger:
    """Prefixes each line of one output stream with the mesh and the ranks that wrote it."""

    def __init__(self) -> None:
        self._unfinished: tuple[int, str, int] | None = None
        self._interrupted: set[tuple[int, str, int]] = set()

    def text_of(self, writing: Writing, tag: str | None = None) -> str:
        """Return what to print for `writing`. Another proc's unfinished line is ended first."""
        text, writer = writing.text, writer_of(writing)
        tag = f"[{writer}] " if tag is None else tag
        source = writing.mesh, writer, writing.descriptor
        if source in self._interrupted:  # Its line has been ended for it.
            self._interrupted.remove(source)
            text = text.removeprefix("\n")
        if not text:
            return ""
        start = "" if self._unfinished == source else self.end_line() + tag
        self._unfinished = None if text.endswith("\n") else source
        return start + text[:-1].replace("\n", f"\n{tag}") + text[-1:]

    def end_line(self) -> str:
        """Return what ends the unfinished line, if there is one."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished:
            self._interrupted.add(unfinished)
        return "\n" if unfinished else ""


def writer_of(writing: Writing) -> str:
    """Name the ranks that wrote something, as in "trainers 3" or "trainers 0-2, 7"."""
    return f"{writing.mesh_name} {rank_ranges(writing.ranks)}"


def skip_notice(writing: Writing) -> str:
    """Return the line that stands for those which were dropped before `writing`."""
    lines = "line" if writing.skipped == 1 else "lines"
    return f"[actormesh] skipped {writing.skipped} {lines} of {writer_of(writing)}\n"


class Printer(threading.Thread):
    """Reads `Logs.Forward` on a thread of its own, so that a blocked terminal delays no call.

    It overrides `run` because ipykernel wraps `Thread.run`, to tie a thread's output to the cell
    that started it. The output of procs belongs in the cell that is running.
    """

    def __init__(self, socket: str, guest: int = 0) -> None:
        super().__init__(name="mesh-output", daemon=True)
        self._guest = guest
        """The proc mesh of the guest whose procs' output this prints. Zero in the controller."""
        self._channel = rpc.blocking_channel(socket)
        self._logs = logs_pb2_grpc.LogsStub(self._channel)
        self._taggers = {1: Tagger(), 2: Tagger()}
        self._waiting_since: float | None = None
        self._shown = self._due = 0
        """Positions in the stream: of what has been printed, and of the latest flush."""
        self._leave_cells = after_each_cell(self._catch_up)
        self.start()

    def finish(self, timeout: float) -> None:
        """Wait until the job's last output has been printed.

        Like `print`, this waits for a slow reader. Only the coordinator's silence times out.
        """
        began = time.monotonic()
        try:
            while self.is_alive():
                since = self._waiting_since
                if since is not None and time.monotonic() - max(began, since) > timeout:
                    show(2, "[actormesh] the coordinator is silent; output may be missing\n")
                    return
                self.join(_POLL_SECONDS)
        finally:
            self._channel.close()

    def run(self) -> None:
        """Print until the job ends."""
        self._waiting_since = time.monotonic()
        try:
            with contextlib.suppress(grpc.RpcError):
                for response in self._logs.Forward(ForwardRequest(guest=self._guest)):
                    self._waiting_since = None
                    for writing in response.writings:
                        self._print(writing)
                    self._shown, self._waiting_since = response.position, time.monotonic()
        finally:
            self._leave_cells()

    def _catch_up(self) -> None:
        """Wait briefly until all that procs have written so far has been printed."""
        if self._shown < self._due:  # It is still busy with an earlier cell's flood.
            return
        deadline = time.monotonic() + _CELL_SECONDS
        request = FlushRequest(timeout_seconds=_CELL_SECONDS / 2, guest=self._guest)
        with contextlib.suppress(grpc.RpcError, ValueError):  # `finish` may close the channel.
            self._due = self._logs.Flush(request, timeout=_CELL_SECONDS).position
        while self._shown < self._due and time.monotonic() < deadline:
            time.sleep(_CELL_POLL_SECONDS)

    def _print(self, writing: Writing) -> None:
        if sink := sinks.get(writing.mesh):
            sink(writing)
            return
        descriptor, tagger = writing.descriptor, self._taggers[writing.descriptor]
        if writing.skipped:
            show(descriptor, tagger.end_line())
            show(2, self._taggers[2].end_line() + skip_notice(writing))
        show(descriptor, tagger.text_of(writing))


def show(descriptor: int, text: str) -> None:
    """Write to this process's stdout (1) or stderr (2), unless that has been closed."""
    stream = sys.stdout if descriptor == 1 else sys.stderr
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It was closed or removed.
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "replace").decode(encoding))
        stream.flush()
