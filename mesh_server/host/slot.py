"""One proc as its host agent keeps it: what waits for it, and the way to speak to it."""

import collections
from collections.abc import Callable

from mesh_api.v1.agent_pb2 import Contact, ProcCommand
from mesh_server.host.processes import linux
from mesh_server.host.spool import Bulk
from mesh_server.host.starter import Started
from mesh_server.model.ids import ProcId

Speaker = Callable[[ProcCommand], None]


class Slot:
    """One life of one proc, from when it is expected until it has exited."""

    def __init__(self, proc: ProcId) -> None:
        self.id = proc
        self.process: Started | None = None
        self.contact: Contact | None = None
        self.was_dismissed = False
        self.is_forked = False
        """Whether it runs no command, and so shares this process's user and namespaces."""
        self.guests: dict[Slot, None] = {}
        self._speak: Speaker | None = None
        self._held: list[ProcCommand | Bulk] = []
        self._lent: collections.deque[Bulk] = collections.deque()
        self._seekers: list[Callable[[Contact], None]] = []

    def tell(self, command: ProcCommand) -> None:
        """Send a command, as soon as the proc has attached."""
        self.was_dismissed |= command.exit
        if self._speak:
            self._speak(command)
        else:
            self._held.append(command)

    def lend(self, bulk: Bulk) -> None:
        """Send the rest of a pickle, in turn with the commands."""
        if self._speak is None:
            self._held.append(bulk)
            return
        for piece in bulk.pieces(by_path=self.is_forked and linux.is_dumpable()):
            self._speak(ProcCommand(piece=piece))
            if piece.path:
                self._lent.append(bulk)

    def on_mapped(self) -> None:
        """Let go of the oldest pickle that was sent by its path."""
        self._lent.popleft()

    def locate(self, found: Callable[[Contact], None]) -> None:
        """Call `found` as soon as the proc is listening."""
        if self.contact:
            found(self.contact)
        else:
            self._seekers.append(found)

    def attach(self, contact: Contact, speak: Speaker) -> None:
        """Release all that waited for the proc."""
        self.contact, self._speak = contact, speak
        held, seekers, self._held, self._seekers = self._held, self._seekers, [], []
        for item in held:
            if isinstance(item, Bulk):
                self.lend(item)
            else:
                speak(item)
        for found in seekers:
            found(contact)
