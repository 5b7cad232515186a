"""The mailboxes of one proc, from before each actor exists until after it has ended."""

import threading

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.agent.mailbox import Mailbox, farewell
from mesh_server.agent.peers import Peer
from mesh_server.model.failures import stopped
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import REMEMBERED_ENDINGS
from mesh_server.model.recent import Recent
from mesh_server.transport.bulk.segments import Segment

_FORGOTTEN = stopped("", "it has ended")


class Mailroom:
    """Runs on the I/O loop, but for `on_call`, which an idle actor's thread may run too.

    Actor meshes are constructed in the order of their ids. So an unknown id above the last one is
    a spawn that is still on its way, and one at or below it is an actor that has ended.
    """

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._lock = threading.RLock()
        self.mailboxes: dict[int, Mailbox] = {}
        self._endings: Recent[int, Failure] = Recent(REMEMBERED_ENDINGS)
        self._constructed_through = 0

    def on_call(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Queue a message, or tell its sender that the actor has ended."""
        actor_mesh = frame.actor_mesh
        with self._lock:
            if mailbox := self.mailboxes.get(actor_mesh) or self.open(actor_mesh):
                mailbox.put(peer, frame, segment)
            else:
                peer.send(farewell(actor_mesh, self._endings.get(actor_mesh, _FORGOTTEN)))

    def on_item(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Keep a rank's own arguments."""
        if mailbox := self.open(frame.actor_mesh):
            mailbox.put_item(peer, frame, segment)

    def on_cancel(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Pass a cancellation on."""
        if mailbox := self.mailboxes.get(frame.actor_mesh):
            mailbox.cancel(peer, frame.call_id)

    def open(self, actor_mesh: int) -> Mailbox | None:
        """Return an actor's mailbox, made now if need be, or None if the actor has ended."""
        with self._lock:
            if actor_mesh not in self.mailboxes and actor_mesh > self._constructed_through:
                self.mailboxes[actor_mesh] = Mailbox(actor_mesh, self._rank)
            return self.mailboxes.get(actor_mesh)

    def drain(self, actor_mesh: int, refusal: Failure) -> None:
        """Have an actor finish what is in its mailbox, and refuse what comes later."""
        with self._lock:
            mailbox = self.mailboxes.get(actor_mesh)
            if mailbox and mailbox.resident:
                mailbox.refusal = refusal
                mailbox.resident.wake()

    def constructed_through(self, actor_mesh: int) -> None:
        """Close the mailboxes, up to this id, whose actors will never come."""
        with self._lock:
            self._constructed_through = max(self._constructed_through, actor_mesh)
        for mailbox in list(self.mailboxes.values()):
            if mailbox.resident is None and mailbox.actor_mesh <= actor_mesh:
                self.condemn(mailbox.actor_mesh, _FORGOTTEN)

    def condemn(self, actor_mesh: int, failure: Failure) -> None:
        """Close an actor's mailbox, and tell its past and future senders why."""
        with self._lock:
            if mailbox := self.mailboxes.pop(actor_mesh, None):
                self._endings[actor_mesh] = failure
                mailbox.condemn(failure)

    def forget_sender(self, proc: ProcId) -> None:
        """Drop what is kept about a proc that has gone."""
        for mailbox in list(self.mailboxes.values()):
            mailbox.customers.pop(proc, None)
