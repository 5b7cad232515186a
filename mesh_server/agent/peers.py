"""The links of one proc, and the procs at their other ends."""

import asyncio
import functools
import threading
from collections.abc import Callable
from typing import Protocol

from mesh_api.v1.agent_pb2 import Contact, ProcEvent, View
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_HELLO, Frame
from mesh_server.model import descriptors
from mesh_server.model.ids import ProcId
from mesh_server.model.wire import way_back
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link, Network
from mesh_server.transport.loopback import Loopback

_REDIAL_SECONDS = 0.1


class Peer:
    """Another proc, as the place that answers go to."""

    __slots__ = ("address", "id", "link")

    def __init__(self, proc: ProcId, link: Link, address: bytes = b"") -> None:
        self.id = proc
        self.link = link
        self.address = address
        """The encoded fields that take a frame through the host agents. Empty on a direct link."""

    def send(self, frame: Frame, segment: Segment | None = None) -> None:
        """Send an answer. Any thread may call."""
        self.link.send(self.address + frame.SerializeToString(), segment)


class Listener(Protocol):
    """Hears what arrives on any link, on the I/O loop."""

    def on_frame(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Take a frame from `peer`."""

    def on_relayed_peer(self, proc: ProcId) -> None:
        """Learn that a proc of another host has sent its first frame."""

    def on_link_lost(self, peer: Peer, reason: str) -> None:
        """Learn that a direct link has ended."""

    def on_link_stalled(self, proc: ProcId, reason: str) -> None:
        """Learn, again and again, that the link to `proc` cannot be dialled yet."""

    def on_host_lost(self, reason: str) -> None:
        """Learn that the link to the host agent has ended."""


class Peers:
    """Keeps one link for sending to each proc of this host, and one to the host agent.

    Two procs that dial each other at once end up with two links. Each still sends its messages
    over just one, and answers go back the way that the message came, so order holds.
    """

    network: Network

    def __init__(
        self,
        me: ProcId,
        host_address: str,
        listener: Listener,
        emit: Callable[[ProcEvent], None],
    ) -> None:
        self.me = me
        self.source = Frame(source=me.to_proto()).SerializeToString()
        """The encoded field that names this proc in a relayed frame."""
        self._loop = asyncio.get_running_loop()
        self._host_address = host_address
        self._listener = listener
        self._emit = emit
        self._hello = Frame(kind=FRAME_KIND_HELLO, source=me.to_proto()).SerializeToString()
        self._lock = threading.RLock()
        self._links: set[Link] = set()
        self._direct: dict[ProcId, Link] = {}
        self._relayed: dict[ProcId, Peer] = {}
        self._host_link: Link | None = None
        self._direct[me] = self._open(Loopback(self._loop), me)

    def link_to(self, proc: ProcId) -> Link:
        """Return the link to a proc of this host. It connects when that proc is listening."""
        with self._lock:
            if (link := self._direct.get(proc)) is None:
                self._direct[proc] = link = self._open(self.network.new_link(), proc)
                link.send(self._hello)
                self._emit(ProcEvent(locate=proc.to_proto()))
            return link

    def host_link(self) -> Link:
        """Return the link to the host agent, through which other hosts are reached."""
        with self._lock:
            if self._host_link is None:
                self._host_link = link = self._open(self.network.new_link(), None)
                link.send(self._hello)
                self._loop.call_soon_threadsafe(link.connect, self._host_address)
            return self._host_link

    def on_located(self, contact: Contact) -> None:
        """Connect the link that waits for this proc, as soon as both have a descriptor."""
        proc = ProcId.from_proto(contact.proc)
        if (link := self._direct.get(proc)) is None or link.closed:
            return
        if obstacle := descriptors.why_no_link(contact.pid, "its caller"):
            self._listener.on_link_stalled(proc, obstacle)
            self._loop.call_later(_REDIAL_SECONDS, self.on_located, contact)
        else:
            link.connect(contact.address)

    def accept(self, link: Link) -> None:
        """Take a link that another end dialled."""
        self._links.add(link)
        link.receiver = _Greeter(self, link)

    def existing_link(self, proc: ProcId) -> Link | None:
        """Return the link for sending to `proc`, if there is one."""
        return self._direct.get(proc)

    def forget(self, proc: ProcId) -> None:
        """Drop the link to a proc that is gone, after reading what it had sent."""
        if link := self._direct.pop(proc, None):
            link.catch_up()
            link.close("its proc has ended")

    def forget_relayed(self, view: View) -> list[ProcId]:
        """Drop and return the peers on other hosts that are over, by a view of their mesh."""
        first_live = {fate.rank: fate.generation + fate.dead for fate in view.statuses}
        gone = [
            proc
            for proc in list(self._relayed)
            if proc.mesh == view.mesh
            and (view.HasField("ended") or proc.generation < first_live.get(proc.rank, 0))
        ]
        for proc in gone:
            del self._relayed[proc]
        return gone

    @property
    def flushed(self) -> bool:
        """Whether everything that was sent has left this process."""
        return all([link.flushed for link in list(self._links)])  # noqa: C419 (each must be asked)

    @property
    def locks(self) -> list[threading.RLock]:
        """Those that a sender takes, outermost first."""
        return [self._lock, *(lock for link in list(self._links) for lock in link.locks)]

    @property
    def is_receiving(self) -> bool:
        """Whether a large frame is on its way in from the host agent."""
        return bool(self._host_link and self._host_link.is_receiving)

    def close(self) -> None:
        """End every link."""
        for link in list(self._links):
            link.close("this proc has ended")

    def _open(self, link: Link, proc: ProcId | None) -> Link:
        self._links.add(link)
        link.receiver = _FromHost(self, link) if proc is None else _FromProc(self, Peer(proc, link))
        return link

    def _greet(self, link: Link, hello: Frame) -> None:
        if hello.kind != FRAME_KIND_HELLO:
            raise ValueError("a link must begin with a HELLO")
        with self._lock:
            if hello.HasField("source"):
                proc = ProcId.from_proto(hello.source)
                self._direct.setdefault(proc, self._open(link, proc))
            elif hello.proc_mesh == self.me.mesh:
                self._open(link, None)
                self._host_link = self._host_link or link
            else:
                raise ValueError("a HELLO must name its proc or, from a host agent, this mesh")

    def _sender_of(self, frame: Frame) -> Peer:
        proc = ProcId.from_proto(frame.source)
        if (peer := self._relayed.get(proc)) is None:
            address = way_back(frame, self.me).SerializeToString()
            self._relayed[proc] = peer = Peer(proc, self.host_link(), address)
            self._loop.call_soon_threadsafe(self._listener.on_relayed_peer, proc)
        return peer


class _Greeter:
    def __init__(self, peers: Peers, link: Link) -> None:
        self._peers, self._link = peers, link

    def on_frame(self, frame: Frame, segment: Segment | None) -> None:
        self._peers._greet(self._link, frame)

    def on_close(self, reason: str) -> None:
        self._peers._links.discard(self._link)


class _FromProc:
    def __init__(self, peers: Peers, peer: Peer) -> None:
        self._peers, self._peer = peers, peer
        self.on_frame = functools.partial(peers._listener.on_frame, peer)

    def on_close(self, reason: str) -> None:
        self._peers._links.discard(self._peer.link)
        self._peers._listener.on_link_lost(self._peer, reason)


class _FromHost:
    def __init__(self, peers: Peers, link: Link) -> None:
        self._peers, self._link = peers, link

    def on_frame(self, frame: Frame, segment: Segment | None) -> None:
        self._peers._listener.on_frame(self._peers._sender_of(frame), frame, segment)

    def on_close(self, reason: str) -> None:
        self._peers._links.discard(self._link)
        self._peers._listener.on_host_lost(reason)
