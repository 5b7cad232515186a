"""The host agent's part in one job: it starts procs, and links them to the coordinator."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from mesh_api.v1 import common_pb2
from mesh_api.v1.agent_pb2 import Contact, ProcCommand, ProcEvent
from mesh_api.v1.history_pb2 import HostReport, TakeSample
from mesh_api.v1.host_pb2 import Expect, HoldPort, HostCommand, HostEvent, Launch, Tell
from mesh_api.v1.inspection_pb2 import Finding, Probe, ProcessFinding
from mesh_server.host.logs.output import OutputSender
from mesh_server.host.network.ports import PortKeeper
from mesh_server.host.network.relay import Relay
from mesh_server.host.pickle_spool import PickleSpool
from mesh_server.host.proc_exit_reporter import ExitReporter, ProcessObserver
from mesh_server.host.proc_slot import EmbeddedProc, ProcSlot, SendCommand
from mesh_server.host.processes import usage
from mesh_server.host.processes.process import Process
from mesh_server.host.starter import Launcher
from mesh_server.model.errors import ProtocolError, RefusedError
from mesh_server.model.ids import ProcId
from mesh_server.transport.tasks import ErrorHandler, Tasks

_log = logging.getLogger("actormesh")


class HostAgent:
    """Carries out the coordinator's commands on one host, and sends events to `report`.

    It knows neither how procs are started nor what carries its messages, so the simulator runs it
    too. Not thread-safe: use it on one loop.
    """

    def __init__(
        self,
        launcher: Launcher,
        relay: Relay,
        output: OutputSender,
        report: Callable[[HostEvent], object],
        on_error: ErrorHandler,
    ) -> None:
        self.slots: dict[ProcId, ProcSlot] = {}
        self._relay = relay
        self._launcher = launcher
        self._output = output
        self._report = report
        self._spool: PickleSpool | None = None
        self._exits = ExitReporter(self.slots, relay, output, report)
        self._ports = PortKeeper()
        self._tasks = Tasks(on_error)

    @property
    def procs(self) -> set[ProcId]:
        """The procs whose exit the coordinator has yet to be told of."""
        return self.slots.keys() | self._exits.unreported

    def handle_command(self, command: HostCommand) -> None:
        """Carry out a command of the coordinator, with the `_on_` method of its kind."""
        if kind := command.WhichOneof("kind"):
            getattr(self, f"_on_{kind}")(getattr(command, kind))

    def attach(self, contact: Contact, send: SendCommand) -> ProcSlot:
        """Take the control stream of a proc that was expected."""
        proc = ProcId.from_proto(contact.proc)
        slot = self.slots.get(proc)
        if slot is None or slot.contact:
            raise RefusedError(f"proc {proc} is not expected on this host")
        slot.attach(contact, send)
        self._relay.on_listening(proc, contact)
        self._report(HostEvent(proc=contact.proc, said=ProcEvent(hello=contact)))
        return slot

    def on_proc_event(self, slot: ProcSlot, event: ProcEvent) -> None:
        """Handle a proc's event here if it concerns only this host, or pass it on."""
        if event.HasField("evicted"):
            if child := self.slots.get(ProcId.from_proto(event.evicted)):
                if not isinstance(child.process, EmbeddedProc):
                    raise ProtocolError(f"proc {child.id} does not run inside another")
                self._exits.on_exit(child, "was ended inside its process")
        elif event.HasField("mapped"):
            slot.on_mapped(could_open=event.mapped)
        elif not event.HasField("locate"):
            self._report(HostEvent(proc=slot.id.to_proto(), said=event))
        elif sought := self.slots.get(ProcId.from_proto(event.locate)):
            sought.locate(lambda contact: slot.tell(ProcCommand(located=contact)))

    async def close(self) -> None:
        """End every proc."""
        await self._launcher.close()
        self._relay.close()
        self.release_ports()
        await self._output.close()

    def release_ports(self) -> None:
        """Release the ports that are held for `torch.distributed`."""
        self._ports.release()

    def _on_expect(self, expect: Expect) -> None:
        for rank in expect.ranks:
            proc = ProcId(expect.mesh, rank, expect.generation)
            self.slots[proc] = ProcSlot(proc)
        self._relay.expect(expect)

    def _on_launch(self, order: Launch) -> None:
        if not (order.programs and order.per_host):
            raise ProtocolError("a launch has no program, or no count of procs for each host")
        for index, message in enumerate(order.procs):
            if slot := self.slots.get(ProcId.from_proto(message)):
                program = order.programs[index % len(order.programs)]
                slot.is_forked = not program.command
                if program.HasField("inside"):
                    self._embed(slot, self.slots.get(ProcId.from_proto(program.inside)))
                else:
                    observer = ProcessObserver(slot, self._output, self._exits)
                    slot.process = self._launcher.launch(slot.id, program, order, observer)

    def _on_warm(self, order: Launch) -> None:
        if not order.per_host:
            raise ProtocolError("a launch has no count of procs for each host")
        self._launcher.warm(order)

    def _embed(self, child: ProcSlot, parent: ProcSlot | None) -> None:
        if parent is None:
            self._exits.on_exit(child, "could not start: the process that was to hold it has ended")
        else:
            child.process = EmbeddedProc(child.id, parent)
            parent.embedded[child] = None
            parent.tell(ProcCommand(embed=child.id.to_proto()))

    def _on_tell(self, tell: Tell) -> None:
        slots = filter(None, (self.slots.get(ProcId.from_proto(proc)) for proc in tell.procs))
        piece = tell.command.piece
        if not piece.bulk or piece.HasField("rank"):
            self._spool = None
            for slot in slots:
                slot.tell(tell.command)
            return
        # The pieces of one pickle come in a row.
        self._spool = spool = self._spool or PickleSpool(piece.bulk)
        if spool.add(piece):
            self._spool = None
            for slot in slots:
                slot.send_pickle(spool)

    def _on_output_credit(self, credit: int) -> None:
        self._output.grant(credit)

    def _on_flush_output(self, _: bool) -> None:
        for slot in self.slots.values():
            if isinstance(slot.process, Process):  # No other kind of proc has pipes.
                slot.process.drain()
        asyncio.get_running_loop().call_soon(self._output.flush)

    def _on_kill(self, message: common_pb2.ProcId) -> None:
        if slot := self.slots.get(ProcId.from_proto(message)):
            if slot.process:
                slot.process.kill()
            else:
                self._exits.on_exit(slot, "was never started")

    def _on_probe(self, probe: Probe) -> None:
        own_pids = {slot.contact.pid for slot in self.slots.values() if slot.contact}
        self._tasks.start(self._answer_probe(probe, sorted(own_pids.intersection(probe.pids))))

    async def _answer_probe(self, probe: Probe, pids: list[int]) -> None:
        processes = []
        try:
            processes = await asyncio.to_thread(_inspect, pids, probe.stacks)
        except (OSError, RuntimeError) as error:  # This process is out of descriptors or threads.
            _log.warning("the procs of this host cannot be inspected", exc_info=error)
        self._report(HostEvent(finding=Finding(probe=probe.id, processes=processes)))

    def _on_take_sample(self, request: TakeSample) -> None:
        if request.pids:
            own_pids = {slot.contact.pid for slot in self.slots.values() if slot.contact}
            self._tasks.start(self._measure(request, own_pids))
        else:
            self._report(HostEvent(report=HostReport()))

    async def _measure(self, request: TakeSample, own_pids: set[int]) -> None:
        report = HostReport()
        with contextlib.suppress(OSError, RuntimeError):  # Out of descriptors or threads.
            report = await asyncio.to_thread(usage.measure, request, own_pids)
        self._report(HostEvent(report=report))

    def _on_hold_port(self, order: HoldPort) -> None:
        self._report(HostEvent(held_port=self._ports.hold(order)))

    def _on_forget(self, mesh: int) -> None:
        self._ports.release(mesh)
        self._relay.forget(mesh)


def _inspect(pids: list[int], stacks: bool) -> list[ProcessFinding]:
    from mesh_server.host.processes import stats  # It imports psutil, which would slow every start.

    return stats.take_stacks(pids) if stacks else stats.measure(pids)
