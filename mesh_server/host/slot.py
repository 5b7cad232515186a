"""One proc as its host agent keeps it: what waits for it, and the way to speak to it."""

import collections
from collections.abc import Callable

from mesh_api.v1.agent_pb2 import Contact, ProcCommand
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
        """Whether it runs no command, and so sees the same `/proc` as this process."""
        self.guests: dict[Slot, None] = {}
        self._speak: Speaker | None = None
        self._held: collections.deque[ProcCommand | Bulk] = collections.deque()
        self._lent: Bulk | None = None
        """Was sent by its path. All else waits to hear whether the proc could open that."""
        self._seekers: list[Callable[[Contact], None]] = []

    def tell(self, command: ProcCommand) -> None:
        """Send a command, as soon as the proc has attached."""
        self.was_dismissed |= command.exit
        self._held.append(command)
        self._pass_on()

    def lend(self, bulk: Bulk) -> None:
        """Send the rest of a pickle, in turn with the commands."""
        self._held.append(bulk)
        self._pass_on()

    def on_mapped(self, *, could_open: bool) -> None:
        """Let go of the pickle that was lent, after sending its bytes if the proc needs them."""
        bulk, self._lent = self._lent, None
        if bulk and not could_open:
            self._put_first(bulk)
        self._pass_on()

    def locate(self, found: Callable[[Contact], None]) -> None:
        """Call `found` as soon as the proc is listening."""
        if self.contact:
            found(self.contact)
        else:
            self._seekers.append(found)

    def attach(self, contact: Contact, speak: Speaker) -> None:
        """Release all that waited for the proc."""
        self.contact, self._speak = contact, speak
        self._pass_on()
        seekers, self._seekers = self._seekers, []
        for found in seekers:
            found(contact)

    def _pass_on(self) -> None:
        while self._speak and self._held and not self._lent:
            item = self._held.popleft()
            if not isinstance(item, Bulk):
                self._speak(item)
            elif self.is_forked and (piece := item.by_path()):
                self._lent = item
                self._speak(ProcCommand(piece=piece))
            else:
                self._put_first(item)

    def _put_first(self, bulk: Bulk) -> None:
        self._held.extendleft(reversed([ProcCommand(piece=piece) for piece in bulk.copied()]))
