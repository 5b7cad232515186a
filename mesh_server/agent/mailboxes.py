"""The mailboxes of one proc, from before each actor exists until after it has ended."""

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CALL, FRAME_KIND_WANTED, Frame
from mesh_server.agent.mailbox import Mailbox, Message, ended_frame
from mesh_server.agent.peers import Peer
from mesh_server.model.failures import stopped
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import REMEMBERED_ENDINGS
from mesh_server.model.recent import Recent
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link

_FORGOTTEN = stopped("", "it has ended")


class Mailboxes:
    """Finds the mailbox for each incoming message. Use it on the I/O loop.

    Actor meshes are constructed in the order of their ids. So an unknown id above the last one is
    a spawn that is still on its way, and one at or below it is an actor that has ended.
    """

    def __init__(self, rank: int) -> None:
        self.by_mesh: dict[int, Mailbox] = {}
        """The open mailboxes, by the id of their actor mesh. Any thread may read it."""
        self._rank = rank
        self._endings: Recent[int, Failure] = Recent(REMEMBERED_ENDINGS)
        self._constructed_through = 0

    def on_message(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Queue a CALL or an ITEM, or tell its sender that the actor has ended."""
        actor_mesh = frame.actor_mesh
        if mailbox := self.by_mesh.get(actor_mesh) or self.open(actor_mesh):
            mailbox.put(peer, frame, segment)
        elif frame.kind == FRAME_KIND_CALL:
            self._tell_of_end(peer, actor_mesh)

    def on_cancel(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Pass a CANCEL to its mailbox."""
        if mailbox := self.by_mesh.get(frame.actor_mesh):
            mailbox.cancel(peer, frame.call_id, frame.slot)

    def on_resume(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Pass a RESUME to its mailbox."""
        if mailbox := self.by_mesh.get(frame.actor_mesh):
            mailbox.resume(peer, frame.call_id)

    def on_wanted(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Pass a WANTED or an UNWANTED to its mailbox."""
        if mailbox := self.by_mesh.get(frame.actor_mesh):
            mailbox.set_wanted(peer, frame.call_id, frame.kind == FRAME_KIND_WANTED)

    def on_watch(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Have `peer` told of an actor's end: now, if that is past."""
        if mailbox := self.open(frame.actor_mesh):
            mailbox.sender(peer)
        else:
            self._tell_of_end(peer, frame.actor_mesh)

    def open(self, actor_mesh: int) -> Mailbox | None:
        """Return an actor's mailbox, made now if need be, or None if the actor has ended."""
        if actor_mesh not in self.by_mesh and actor_mesh > self._constructed_through:
            self.by_mesh[actor_mesh] = Mailbox(actor_mesh, self._rank)
        return self.by_mesh.get(actor_mesh)

    def constructed_through(self, actor_mesh: int) -> None:
        """Close the mailboxes, up to this id, whose actors will never come."""
        self._constructed_through = max(self._constructed_through, actor_mesh)
        for mailbox in list(self.by_mesh.values()):
            if mailbox.consumer is None and mailbox.actor_mesh <= actor_mesh:
                self.close(mailbox.actor_mesh, _FORGOTTEN)

    def close(self, actor_mesh: int, failure: Failure) -> None:
        """Close an actor's mailbox, and tell its past and future senders why."""
        if mailbox := self.by_mesh.pop(actor_mesh, None):
            self._endings[actor_mesh] = failure
            mailbox.close(failure)

    def forget_sender(self, proc: ProcId, link: Link | None = None) -> None:
        """Drop what is kept about a proc that has gone, unless it sends by another than `link`."""
        for mailbox in self.by_mesh.values():
            if (sender := mailbox.senders.get(proc)) and link in (None, sender.peer.link):
                mailbox.forget(sender)

    def calls_from(self, proc_mesh: int) -> list[Message]:
        """Return the unfinished messages whose senders, in this proc mesh, want a reply."""
        messages = (each for mailbox in self.by_mesh.values() for each in mailbox.unfinished())
        return [each for each in messages if each.call_id and each.sender.peer.id.mesh == proc_mesh]

    def _tell_of_end(self, peer: Peer, actor_mesh: int) -> None:
        peer.send(ended_frame(actor_mesh, self._endings.get(actor_mesh, _FORGOTTEN)))
