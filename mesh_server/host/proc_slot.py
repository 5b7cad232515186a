"""A host agent's record of one proc, with the commands that wait for it."""

import collections
from collections.abc import Callable

from mesh_api.v1.agent_pb2 import Contact, ProcCommand
from mesh_server.host.pickle_spool import PickleSpool
from mesh_server.host.starter import Started
from mesh_server.model.ids import ProcId

SendCommand = Callable[[ProcCommand], None]


class ProcSlot:
    """One generation of one proc, from when it is expected until it has exited."""

    def __init__(self, proc: ProcId) -> None:
        self.id = proc
        self.process: Started | None = None
        self.contact: Contact | None = None
        self.was_told_to_exit = False
        self.is_forked = False
        """Whether it runs no command, and so sees the same `/proc` as this process."""
        self.embedded: dict[ProcSlot, None] = {}
        """The procs that run inside its process, oldest first."""
        self._send: SendCommand | None = None
        self._queued: collections.deque[ProcCommand | PickleSpool] = collections.deque()
        self._mapping: PickleSpool | None = None
        """A pickle that was sent as a path. Commands wait until the proc says if it opened that."""
        self._locators: list[Callable[[Contact], None]] = []

    def tell(self, command: ProcCommand) -> None:
        """Send a command, as soon as the proc has attached."""
        self.was_told_to_exit |= command.exit
        self._queued.append(command)
        self._flush()

    def send_pickle(self, spool: PickleSpool) -> None:
        """Send a spooled pickle, in order with the commands."""
        self._queued.append(spool)
        self._flush()

    def on_mapped(self, *, could_open: bool) -> None:
        """Release the pickle that was sent as a path. If the proc could not open it, copy it."""
        spool, self._mapping = self._mapping, None
        if spool and not could_open:
            self._queue_copy(spool)
        self._flush()

    def locate(self, found: Callable[[Contact], None]) -> None:
        """Call `found` as soon as the proc is listening."""
        if self.contact:
            found(self.contact)
        else:
            self._locators.append(found)

    def attach(self, contact: Contact, send: SendCommand) -> None:
        """Take the proc's control stream, and send the commands that waited for it."""
        self.contact, self._send = contact, send
        self._flush()
        locators, self._locators = self._locators, []
        for found in locators:
            found(contact)

    def _flush(self) -> None:
        while self._send and self._queued and not self._mapping:
            item = self._queued.popleft()
            if not isinstance(item, PickleSpool):
                self._send(item)
            elif self.is_forked and (piece := item.by_path()):
                self._mapping = item
                self._send(ProcCommand(piece=piece))
            else:
                self._queue_copy(item)

    def _queue_copy(self, spool: PickleSpool) -> None:
        self._queued.extendleft(reversed([ProcCommand(piece=piece) for piece in spool.copied()]))


class EmbeddedProc:
    """Stands in for the process of a proc that runs inside the process of `parent`."""

    def __init__(self, proc: ProcId, parent: ProcSlot) -> None:
        self._proc = proc
        self.parent = parent
        self.pid = parent.contact.pid if parent.contact else 0

    def kill(self) -> None:
        """Ask the parent to end the proc."""
        self.parent.tell(ProcCommand(evict=self._proc.to_proto()))
