"""The links of one proc, and the procs at their other ends."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from mesh_api.v1.agent_pb2 import Contact, ProcEvent, View
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CALL, FRAME_KIND_HELLO, Frame
from mesh_server.model import descriptors
from mesh_server.model.errors import ProtocolError
from mesh_server.model.ids import ProcId
from mesh_server.model.wire import reply_frame
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link, Network
from mesh_server.transport.loopback import Loopback

_REDIAL_SECONDS = 0.1


class Peer:
    """A proc that has sent to this one, and the way back to it for replies."""

    __slots__ = ("header", "id", "link")

    def __init__(self, proc: ProcId, link: Link, header: bytes = b"") -> None:
        self.id = proc
        self.link = link
        self.header = header
        """The encoded fields that take a frame through the host agents. Empty on a direct link."""

    def send(self, frame: Frame, segment: Segment | None = None) -> None:
        """Send a frame back. Any thread may call."""
        self.link.send(self.header + frame.SerializeToString(), segment)


class Listener(Protocol):
    """Is told what happens on all the links of a proc, on the I/O loop."""

    def on_frame(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """Take a frame from `peer`."""

    def try_frame(self, peer: Peer | None, frame: Frame) -> bool:
        """Take a frame on the main thread, as `Link.try_frame` does. Only a CALL needs `peer`."""

    def on_relayed_peer(self, proc: ProcId) -> None:
        """Learn that a proc of another host has sent its first frame."""

    def on_link_lost(self, peer: Peer, reason: str) -> None:
        """Learn that a direct link has ended."""

    def on_link_stalled(self, proc: ProcId, reason: str) -> None:
        """Learn, again and again, that the link to `proc` cannot be dialled yet."""

    def on_host_lost(self, reason: str) -> None:
        """Learn that the link to the host agent has ended."""


@dataclass
class _Receiver:
    on_frame: Callable[..., None]
    on_close: Callable[..., None]


class Peers:
    """Keeps one link for sending to each proc of this host, and one to the host agent.

    Any thread may read `links` and `host_link`. The methods are for the I/O loop.

    Two procs that dial each other at once end up with two links. Each still sends its messages
    over just one, and replies go back the way that the message came, so order holds.
    """

    network: Network

    def __init__(
        self,
        me: ProcId,
        host_address: str,
        listener: Listener,
        emit: Callable[[ProcEvent], None],
    ) -> None:
        self.links: dict[ProcId, Link] = {}
        self.host_link: Link | None = None
        """The link to the host agent, which relays frames to and from other hosts."""
        self.source = Frame(source=me.to_proto()).SerializeToString()
        """The encoded field that names this proc in a relayed frame."""
        self._me = me
        self._loop = asyncio.get_running_loop()
        self._host_address = host_address
        self._listener = listener
        self._emit = emit
        self._hello = Frame(kind=FRAME_KIND_HELLO, source=me.to_proto()).SerializeToString()
        self._open_links: set[Link] = set()
        self._relayed: dict[ProcId, Peer] = {}
        self.links[me] = self._serve_proc(Loopback(self._loop), me)

    def dial(self, proc: ProcId) -> Link:
        """Return the link to a proc of this host. A new one connects once that proc listens."""
        if proc not in self.links:
            link = self._serve_proc(self.network.new_link(), proc)
            link.send(self._hello)
            self.links[proc] = link
            self._emit(ProcEvent(locate=proc.to_proto()))
        return self.links[proc]

    def dial_host(self) -> Link:
        """Return the link to the host agent, made now if need be."""
        if self.host_link is None:
            link = self._serve_host(self.network.new_link())
            link.send(self._hello)
            self.host_link = link
            self._loop.call_soon(link.connect, self._host_address)
        return self.host_link

    def on_located(self, contact: Contact) -> None:
        """Connect the link that waits for this proc, as soon as both ends have a descriptor."""
        proc = ProcId.from_proto(contact.proc)
        if (link := self.links.get(proc)) is None or link.closed:
            return
        if obstacle := descriptors.why_no_link(contact.pid, "its caller"):
            self._listener.on_link_stalled(proc, obstacle)
            self._loop.call_later(_REDIAL_SECONDS, self.on_located, contact)
        else:
            link.connect(contact.address)

    def accept(self, link: Link) -> None:
        """Take a link that the other end dialled. Its first frame says who that is."""
        self._serve(link, lambda hello, _: self._on_hello(link, hello), lambda reason: None)

    def forget(self, proc: ProcId) -> None:
        """Close the link to a proc that is gone, after reading what it had sent."""
        if link := self.links.pop(proc, None):
            link.catch_up()
            link.close("its proc has ended")

    def forget_relayed(self, view: View) -> list[ProcId]:
        """Drop and return the peers on other hosts that have ended, by a view of their mesh."""
        first_live = {status.rank: status.generation + status.dead for status in view.statuses}
        gone = [
            proc
            for proc in self._relayed
            if proc.mesh == view.mesh
            and (view.HasField("ended") or proc.generation < first_live.get(proc.rank, 0))
        ]
        for proc in gone:
            del self._relayed[proc]
        return gone

    @property
    def flushed(self) -> bool:
        """Whether everything that was sent has left this process."""
        return all([link.flushed for link in self._open_links])  # noqa: C419 (each must be asked)

    def close(self) -> None:
        """End every link."""
        for link in list(self._open_links):
            link.close("this proc has ended")

    def _serve(
        self,
        link: Link,
        on_frame: Callable[[Frame, Segment | None], None],
        on_close: Callable[[str], None],
    ) -> None:
        def forget_link(reason: str) -> None:
            self._open_links.discard(link)
            on_close(reason)

        self._open_links.add(link)
        link.receiver = _Receiver(on_frame, forget_link)

    def _serve_proc(self, link: Link, proc: ProcId) -> Link:
        peer, listener = Peer(proc, link), self._listener
        on_frame, on_close = listener.on_frame, listener.on_link_lost
        self._serve(link, functools.partial(on_frame, peer), functools.partial(on_close, peer))
        link.try_frame = functools.partial(listener.try_frame, peer)
        return link

    def _serve_host(self, link: Link) -> Link:
        self._serve(link, self._on_relayed, self._listener.on_host_lost)
        link.try_frame = self._try_relayed
        return link

    def _on_hello(self, link: Link, hello: Frame) -> None:
        if hello.kind != FRAME_KIND_HELLO:
            raise ProtocolError("a link must begin with a HELLO")
        if hello.HasField("source"):
            proc = ProcId.from_proto(hello.source)
            self.links.setdefault(proc, self._serve_proc(link, proc))
        elif hello.proc_mesh == self._me.mesh:
            self._serve_host(link)
            self.host_link = self.host_link or link
        else:
            raise ProtocolError("a HELLO must name its proc or, from a host agent, this mesh")

    def _on_relayed(self, frame: Frame, segment: Segment | None) -> None:
        proc = ProcId.from_proto(frame.source)
        if (peer := self._relayed.get(proc)) is None:
            header = reply_frame(frame, self._me).SerializeToString()
            self._relayed[proc] = peer = Peer(proc, self.dial_host(), header)
            self._listener.on_relayed_peer(proc)
        self._listener.on_frame(peer, frame, segment)

    def _try_relayed(self, frame: Frame) -> bool:
        is_call = frame.kind == FRAME_KIND_CALL
        peer = self._relayed.get(ProcId.from_proto(frame.source)) if is_call else None
        return self._listener.try_frame(peer, frame)
