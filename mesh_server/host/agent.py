"""The host agent's part in one job: it starts procs, and links them to the coordinator."""

import asyncio
import functools
from collections.abc import Callable

from mesh_api.v1 import common_pb2
from mesh_api.v1.agent_pb2 import Contact, ProcCommand, ProcEvent
from mesh_api.v1.common_pb2 import Casualty
from mesh_api.v1.host_pb2 import Expect, HostCommand, HostEvent, Launch, Tell
from mesh_api.v1.inspection_pb2 import Probe
from mesh_server.host.logs.output import OutputSender
from mesh_server.host.network.relay import Relay
from mesh_server.host.probing import Prober
from mesh_server.host.processes import exits
from mesh_server.host.processes.process import Process
from mesh_server.host.slot import Slot, Speaker
from mesh_server.host.spool import Bulk
from mesh_server.host.starter import Launcher
from mesh_server.model.errors import RefusedError
from mesh_server.model.failures import printable
from mesh_server.model.ids import ProcId


class HostAgent:
    """Runs on one loop. It knows neither how procs are started nor what carries its messages."""

    def __init__(
        self,
        launcher: Launcher,
        relay: Relay,
        outlet: OutputSender,
        report: Callable[[HostEvent], object],
    ) -> None:
        self.slots: dict[ProcId, Slot] = {}
        self._relay = relay
        self._launcher = launcher
        self._outlet = outlet
        self._report = report
        self._bulk: Bulk | None = None
        self._prober = Prober(lambda finding: report(HostEvent(finding=finding)))

    def obey(self, command: HostCommand) -> None:
        """Carry out a command of the coordinator."""
        if kind := command.WhichOneof("kind"):
            getattr(self, f"_on_{kind}")(getattr(command, kind))

    def attach(self, contact: Contact, speak: Speaker) -> Slot:
        """Take the control stream of a proc that was expected."""
        proc = ProcId.from_proto(contact.proc)
        slot = self.slots.get(proc)
        if slot is None or slot.contact:
            raise RefusedError(f"proc {proc} is not expected on this host")
        slot.attach(contact, speak)
        self._relay.on_listening(proc, contact)
        self._report(HostEvent(proc=contact.proc, said=ProcEvent(hello=contact)))
        return slot

    def hear(self, slot: Slot, event: ProcEvent) -> None:
        """Answer a proc's question about its neighbours, or pass its event to the coordinator."""
        if event.HasField("evicted"):
            if guest := self.slots.get(ProcId.from_proto(event.evicted)):
                self._exited(guest, "was ended inside its process", "")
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
        await self._outlet.close()

    def _on_expect(self, expect: Expect) -> None:
        for rank in expect.ranks:
            proc = ProcId(expect.mesh, rank, expect.generation)
            self.slots[proc] = Slot(proc)
        self._relay.expect(expect)

    def _on_launch(self, order: Launch) -> None:
        for index, message in enumerate(order.procs):
            if slot := self.slots.get(ProcId.from_proto(message)):
                program = order.programs[index % len(order.programs)]
                slot.is_forked = not program.command
                if program.HasField("inside"):
                    self._embed(slot, self.slots.get(ProcId.from_proto(program.inside)))
                else:
                    watcher = _Watcher(slot, self._outlet, functools.partial(self._exited, slot))
                    slot.process = self._launcher.launch(slot.id, program, order, watcher)

    def _embed(self, guest: Slot, landlord: Slot | None) -> None:
        if landlord is None:
            self._exited(guest, "could not start: the process that was to hold it has ended", "")
        else:
            guest.process = _Guest(guest.id, landlord)
            landlord.guests[guest] = None
            landlord.tell(ProcCommand(embed=guest.id.to_proto()))

    def _on_tell(self, tell: Tell) -> None:
        slots = filter(None, (self.slots.get(ProcId.from_proto(proc)) for proc in tell.procs))
        piece = tell.command.piece
        if not piece.bulk or piece.HasField("rank"):
            self._bulk = None
            for slot in slots:
                slot.tell(tell.command)
            return
        self._bulk = bulk = self._bulk or Bulk(piece.bulk)  # One pickle's pieces come in a row.
        if bulk.add(piece):
            self._bulk = None
            for slot in slots:
                slot.lend(bulk)

    def _on_output_credit(self, credit: int) -> None:
        self._outlet.grant(credit)

    def _on_flush_output(self, _: bool) -> None:
        for slot in self.slots.values():
            if isinstance(slot.process, Process):  # No other kind of proc has pipes.
                slot.process.drain()
        asyncio.get_running_loop().call_soon(self._outlet.flush)

    def _on_kill(self, message: common_pb2.ProcId) -> None:
        if slot := self.slots.get(ProcId.from_proto(message)):
            if slot.process:
                slot.process.kill()
            else:
                self._exited(slot, "was never started", "")

    def _on_probe(self, probe: Probe) -> None:
        pids = {slot.id: slot.contact.pid for slot in self.slots.values() if slot.contact}
        self._prober.answer(probe, pids)

    def _on_forget(self, mesh: int) -> None:
        self._relay.forget(mesh)

    def _exited(self, slot: Slot, summary: str, last_words: str) -> None:
        del self.slots[slot.id]
        self._outlet.finish(slot.id)
        self._relay.on_exited(slot.id)
        if isinstance(slot.process, _Guest):
            del slot.process.landlord.guests[slot]
        for guest in list(slot.guests):
            self._exited(guest, f"was inside a process that {summary}", "")
        pid = slot.process.pid if slot.process else 0
        casualty = Casualty(pid=pid, summary=printable(summary), detail=printable(last_words))
        event = HostEvent(proc=slot.id.to_proto(), exited=casualty)
        if slot.was_dismissed:  # The news of a stop must not overtake the answers before it.
            self._relay.when_delivered(lambda: self._report(event))
        else:
            self._report(event)


class _Guest:
    """A proc that runs inside another's process."""

    def __init__(self, proc: ProcId, landlord: Slot) -> None:
        self._proc = proc
        self.landlord = landlord
        self.pid = landlord.contact.pid if landlord.contact else 0

    def kill(self) -> None:
        self.landlord.tell(ProcCommand(evict=self._proc.to_proto()))


class _Watcher:
    def __init__(
        self, slot: Slot, outlet: OutputSender, exited: Callable[[str, str], None]
    ) -> None:
        self._slot, self._outlet, self._exited = slot, outlet, exited
        self._fate = ""

    def on_output(self, stream: int, data: bytes) -> None:
        slot = self._slot
        self._outlet.write(slot.id, stream, data)
        is_starting = slot.is_forked and not slot.contact
        if stream == 2 and slot.process and is_starting and exits.lacks_threads(data):
            self._fate = f"could not start: {exits.NO_THREADS}"
            slot.process.kill()

    def on_exit(self, summary: str, last_words: str) -> None:
        self._exited(self._fate or summary, last_words)
