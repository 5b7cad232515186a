"""Sends the output of a host's procs to the coordinator, as fast as it grants credit."""

import codecs
from collections.abc import Callable, Iterable

from mesh_api.v1.host_pb2 import HostEvent
from mesh_api.v1.logs_pb2 import Output
from mesh_server.host.logs.backlog import Backlog, Entry
from mesh_server.host.logs.log_files import LogFiles
from mesh_server.model.failures import printable
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import MIB

WINDOW = MIB
"""Bytes of output that may be in flight, and so ahead of any other event on the control stream."""

OVERHEAD = 8 << 10
"""What an `Output` costs beyond its data. It makes a stream of tiny writes travel in batches."""

BACKLOG_BYTES = 32 * MIB
"""How much output may wait, at each stage, before lines are skipped."""

_FINAL_OUTPUT_BYTES = 256 << 10

_Pipe = tuple[ProcId, int]


class OutputSender:
    """Writes output to the log files and reports it. It never blocks, so no proc waits for it."""

    def __init__(self, files: LogFiles, report: Callable[[HostEvent], object]) -> None:
        self._files = files
        self._report = report
        self._backlog: Backlog[_Pipe] = Backlog(BACKLOG_BYTES, merge=True)
        self._credit = WINDOW
        self._unfinished: dict[_Pipe, bytes] = {}
        """The pipes that are in mid-line, each with the bytes of its incomplete character."""
        self._path_sent: set[ProcId] = set()
        self._is_flushing = False

    def write(self, proc: ProcId, descriptor: int, data: bytes) -> None:
        """Take bytes that a proc wrote."""
        self._files.write(proc, data)
        data = self._unfinished.pop((proc, descriptor), b"") + data
        if not data.endswith(b"\n"):
            end = data[-3:]
            whole = len(data) - len(end) + codecs.utf_8_decode(end, "replace")[1]
            data, self._unfinished[proc, descriptor] = data[:whole], data[whole:]
        if data:
            self._backlog.add((proc, descriptor), data)
            self._send(self._backlog.take(self._credit, OVERHEAD))

    def grant(self, credit: int) -> None:
        """Take credit that the coordinator has returned."""
        self._credit += credit
        self._send(self._backlog.take(self._credit, OVERHEAD))

    def flush(self) -> None:
        """Report `output_flushed` behind all output, once none waits for credit."""
        self._is_flushing = True
        self._send(())

    def finish(self, proc: ProcId) -> None:
        """Send the last lines of a proc that has exited, even without credit."""
        for pipe in ((proc, 1), (proc, 2)):
            if pipe in self._unfinished:
                self._backlog.add(pipe, self._unfinished.pop(pipe) + b"\n")
            self._send(self._backlog.take_source(pipe, _FINAL_OUTPUT_BYTES))
        self._path_sent.discard(proc)

    async def close(self) -> None:
        """Wait until the log files are written."""
        await self._files.close()

    def _send(self, entries: Iterable[Entry[_Pipe]]) -> None:
        for entry in entries:
            proc, descriptor = entry.source
            output = Output(descriptor=descriptor, data=entry.data, skipped=entry.skipped)
            if proc not in self._path_sent:
                self._path_sent.add(proc)
                output.path = printable(str(self._files.path(proc)))
            self._credit -= len(entry.data) + OVERHEAD
            self._report(HostEvent(proc=proc.to_proto(), output=output))
        if self._is_flushing and not self._backlog.size:
            self._is_flushing = False
            self._report(HostEvent(output_flushed=True))
