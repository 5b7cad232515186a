"""Cleans up after a proc that has died, and tells the coordinator.

Only the end of its process, which `processes/proc_exit_watcher.py` notices, counts as a death. A
proc that is silent, or whose streams have closed, may just be busy or paused.
"""

from collections.abc import Callable

from mesh_api.v1.common_pb2 import Casualty
from mesh_api.v1.host_pb2 import HostEvent
from mesh_server.host.logs.output import OutputSender
from mesh_server.host.network.relay import Relay
from mesh_server.host.proc_slot import EmbeddedProc, ProcSlot
from mesh_server.host.processes import exit_messages
from mesh_server.host.processes.process import Process
from mesh_server.model.failures import printable
from mesh_server.model.ids import ProcId


class ExitReporter:
    """Removes a proc that has ended from `slots`, and reports its exit after its last output."""

    def __init__(
        self,
        slots: dict[ProcId, ProcSlot],
        relay: Relay,
        output: OutputSender,
        report: Callable[[HostEvent], object],
    ) -> None:
        self._slots = slots
        self._relay = relay
        self._output = output
        self._report = report
        self.unreported: set[ProcId] = set()
        """The procs that have exited, and whose last replies are still on their way."""

    def on_exit(self, slot: ProcSlot, summary: str, stderr_tail: str = "") -> None:
        """Report a proc, and those embedded in it. `summary` is a predicate: "was killed"."""
        del self._slots[slot.id]
        self._output.finish(slot.id)
        self._relay.on_exited(slot.id)
        if isinstance(slot.process, EmbeddedProc):
            del slot.process.parent.embedded[slot]
        for child in list(slot.embedded):
            self.on_exit(child, f"was inside a process that {summary}")
        pid = slot.process.pid if slot.process else 0
        casualty = Casualty(pid=pid, summary=printable(summary), detail=printable(stderr_tail))
        if isinstance(slot.process, Process) and slot.process.exit_code is not None:
            casualty.exit_code = slot.process.exit_code
        event = HostEvent(proc=slot.id.to_proto(), exited=casualty)

        def report() -> None:
            self.unreported.discard(slot.id)
            self._report(event)

        self.unreported.add(slot.id)
        if slot.was_told_to_exit:  # The report of a stop must not overtake the proc's replies.
            self._relay.when_delivered(slot.id, report)
        else:
            report()


class ProcessObserver:
    """The launcher's `Observer` of one proc's process."""

    def __init__(self, slot: ProcSlot, output: OutputSender, reporter: ExitReporter) -> None:
        self._slot = slot
        self._output = output
        self._reporter = reporter
        self._kill_reason = ""

    def on_output(self, stream: int, data: bytes) -> None:
        """Pass output on. Kill a starting proc that says it has no threads, as it would hang."""
        slot = self._slot
        self._output.write(slot.id, stream, data)
        is_starting = slot.is_forked and not slot.contact
        if stream == 2 and slot.process and is_starting and exit_messages.lacks_threads(data):
            self._kill_reason = f"could not start: {exit_messages.NO_THREADS}"
            slot.process.kill()

    def on_exit(self, summary: str, stderr_tail: str, /) -> None:
        """Report the end of the process."""
        self._reporter.on_exit(self._slot, self._kill_reason or summary, stderr_tail)
