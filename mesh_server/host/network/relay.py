"""Carries frames between this host's procs and other hosts."""

import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

from mesh_api.v1.agent_pb2 import Contact
from mesh_api.v1.endpoints_pb2 import (
    FRAME_KIND_BUNDLE,
    FRAME_KIND_CALL,
    FRAME_KIND_CREDIT,
    FRAME_KIND_ENDED,
    FRAME_KIND_ERROR,
    FRAME_KIND_HELLO,
    FRAME_KIND_RESULT,
    FRAME_KIND_YIELD,
    Frame,
)
from mesh_api.v1.host_pb2 import Expect, HostEvent
from mesh_server.host.network.gathering import Gatherer
from mesh_server.host.network.held_frames import HeldFrames, PendingSegment
from mesh_server.host.network.large_messages.offers import Offers
from mesh_server.model import descriptors
from mesh_server.model.clock import Clock
from mesh_server.model.countdown import Callback, when_all
from mesh_server.model.errors import ProtocolError
from mesh_server.model.failures import unreachable
from mesh_server.model.ids import CONTROLLER, ProcId
from mesh_server.model.limits import REMEMBERED_ENDINGS
from mesh_server.model.recent import Recent
from mesh_server.model.shape import Slice
from mesh_server.model.wire import reply_frame, shape_from_proto
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link, Network

_LAST_FRAMES_SECONDS = 1.0  # A stream may still hold what its proc sent before it ended.
_REDIAL_SECONDS = 0.1
_REPLIES = (
    FRAME_KIND_RESULT,
    FRAME_KIND_ERROR,
    FRAME_KIND_BUNDLE,
    FRAME_KIND_CREDIT,
    FRAME_KIND_YIELD,
)

_log = logging.getLogger("actormesh")


class ProcLink:
    """The relay's link to one generation of a proc: the first link that either end dialled."""

    def __init__(self, proc: ProcId) -> None:
        self.proc = proc
        self.contact: Contact | None = None
        self.link: Link | None = None
        self.dialling = False
        self.obstacle = ""
        """Why the link cannot be dialled yet."""


class _LocalMesh:
    """The ranks of one proc mesh that are on this host."""

    def __init__(self) -> None:
        self.name = ""
        self.generation = -1
        self.procs: dict[int, ProcLink] = {}
        self.early: list[tuple[Frame, Segment | PendingSegment | None]] = []
        """Frames from senders who learned of a generation before this host did."""


@dataclass
class _Receiver:
    on_frame: Callable[[Frame, Segment | None], None]
    on_close: Callable[[str], None]


class Relay:
    """Passes frames from this host's procs to other hosts, and from other hosts to its procs.

    The owner sets `network`, which makes links to procs, and `link_to`, which returns the link to a
    host. A malformed frame raises `ProtocolError` where it enters. Not thread-safe.
    """

    network: Network
    link_to: Callable[[int], Link]
    offers: Offers | None = None
    """Sends the frames that have segments. Without it, as in a simulation, the links do."""

    def __init__(
        self, clock: Clock, host: int, report: Callable[[HostEvent], object] = lambda _: None
    ) -> None:
        self._report = report
        self._host = host
        self._clock = clock
        self._meshes: dict[int, _LocalMesh] = {}
        self._ended: Recent[int, None] = Recent(REMEMBERED_ENDINGS)
        self._replaced: dict[ProcId, ProcLink] = {}
        """Procs that have a successor and have not exited. Their cleanup still gets its replies."""
        self._sent_to: set[int] = set()
        self._broadcast_to: set[int] = set()
        self._links: set[Link] = set()
        self._held = HeldFrames()
        self._gatherer = Gatherer(clock, lambda bundle: self._send_out(bundle, None))

    def accept(self, link: Link) -> None:
        """Take a link that a proc of this host dialled."""
        self._links.add(link)
        link.receiver = _Receiver(
            functools.partial(self._from_proc, link), lambda _: self._links.discard(link)
        )

    def expect(self, expect: Expect) -> None:
        """Learn of a generation of a mesh, and deliver what was waiting for that."""
        local = self._meshes.setdefault(expect.mesh, _LocalMesh())
        local.name, local.generation = expect.name, expect.generation
        for rank in expect.ranks:
            if old := local.procs.get(rank):
                self._replaced[old.proc] = old
            local.procs[rank] = ProcLink(ProcId(expect.mesh, rank, expect.generation))
        early, local.early = local.early, []
        for frame, segment in early:
            self.deliver(frame, segment)

    def on_listening(self, proc: ProcId, contact: Contact) -> None:
        """Connect to a proc, if frames are waiting for it."""
        if target := self._find(proc):
            target.contact = contact
            self._connect(target)

    def on_exited(self, proc: ProcId) -> None:
        """Send a proc's last replies on their way, and drop its link."""
        if target := self._find(proc):
            del self._meshes[proc.mesh].procs[proc.rank]
            self._disconnect(target)
        elif target := self._replaced.pop(proc, None):
            self._disconnect(target)
        self._gatherer.reset()

    def when_delivered(self, proc: ProcId, then: Callback) -> None:
        """Call `then` once other hosts have all that a proc of this host has sent so far."""
        waits: list[Callable[[Callback], object]]
        waits = [self.link_to(host).when_delivered for host in self._sent_to]
        if self.offers:
            waits.append(functools.partial(self.offers.when_fetched, proc))
        when_all(waits, then)

    def forget(self, mesh: int) -> None:
        """Drop a mesh that has ended. Frames that still come for it are dropped too."""
        self._ended[mesh] = None
        self._meshes.pop(mesh, None)

    def deliver(self, frame: Frame, segment: Segment | PendingSegment | None) -> None:
        """Pass a frame from another host to the procs here that it is for."""
        mesh, generation = frame.proc_mesh, frame.generation
        if not mesh or mesh in self._ended:
            return
        ranks = _ranks_of(frame)
        local = self._meshes.get(mesh) or self._meshes.setdefault(mesh, _LocalMesh())
        if local.early or generation > local.generation:
            local.early.append((frame, segment))
            return
        if ranks is None and self._replaced and frame.kind in _REPLIES:
            old = self._replaced.get(ProcId(mesh, frame.ranks.offset, generation))
            if old and old.link:
                self._held.send(old.link, frame, frame.SerializeToString(), segment)
                return
        if ranks is None:
            found = [target] if (target := local.procs.get(frame.ranks.offset)) else []
        else:
            found = [target for rank, target in local.procs.items() if rank in ranks]
        targets = [target for target in found if target.proc.generation <= generation]
        if frame.gather and len(targets) > 1:
            self._gatherer.expect(frame, len(targets))
        encoded = frame.SerializeToString()
        for target in targets:
            self._held.send(target.link or self._dial(target), frame, encoded, segment)
            if target.obstacle and frame.call_id and frame.kind == FRAME_KIND_CALL:
                self._fail_call(frame, target, local.name)

    def close(self) -> None:
        """End the links to procs, and drop the frames that wait."""
        self._meshes.clear()
        for link in list(self._links):
            link.close("the host agent has stopped")

    def _from_proc(self, link: Link, frame: Frame, segment: Segment | None) -> None:
        if frame.kind == FRAME_KIND_HELLO:
            if target := self._find(ProcId.from_proto(frame.source)):
                target.link = target.link or link
            return
        # Checked here, because further on the fault would look like this host's.
        _ranks_of(frame)
        if frame.HasField("transfer"):
            raise ProtocolError("only a host agent may send a transfer")
        if segment and segment.size > os.fstat(segment.fd).st_size:
            raise ProtocolError("a frame's segment is smaller than the frame says")
        self._hold_or_send(frame, segment)

    def _fail_call(self, call: Frame, target: ProcLink, mesh_name: str) -> None:
        """Tell a caller that a proc is unreachable. The message stays queued, as on a timeout."""
        reply = reply_frame(call, target.proc)
        reply.kind, reply.call_id, reply.rank = FRAME_KIND_ENDED, call.call_id, target.proc.rank
        reply.failure.CopyFrom(unreachable(mesh_name, target.proc.rank, target.obstacle))
        self._hold_or_send(reply, None)

    def _hold_or_send(self, frame: Frame, segment: Segment | None) -> None:
        if not self._gatherer.hold(frame):
            self._send_out(frame, segment)

    def _send_out(self, frame: Frame, segment: Segment | None) -> None:
        hosts = list(frame.hosts)
        frame.ClearField("hosts")
        frame.source_host = self._host
        if self._host in hosts:  # It is from or for a guest on another machine.
            hosts.remove(self._host)
            self.deliver(frame, segment)
            if not hosts:
                return
        self._sent_to.update(hosts)
        is_broadcast = not frame.call_id and frame.kind == FRAME_KIND_CALL
        if is_broadcast and frame.source.mesh != CONTROLLER.mesh:
            for host in set(hosts) - self._broadcast_to:
                self._broadcast_to.add(host)
                self._report(HostEvent(broadcast_to=host))
        if segment and self.offers:
            self.offers.send(hosts, frame, segment)
            return
        encoded = frame.SerializeToString()
        for host in hosts:
            self.link_to(host).send(encoded, segment)

    def _find(self, proc: ProcId) -> ProcLink | None:
        target = self._meshes[proc.mesh].procs.get(proc.rank) if proc.mesh in self._meshes else None
        return target if target and target.proc == proc else None

    def _dial(self, target: ProcLink) -> Link:
        target.link, target.dialling = self.network.new_link(), True
        self.accept(target.link)
        target.link.send(
            Frame(kind=FRAME_KIND_HELLO, proc_mesh=target.proc.mesh).SerializeToString()
        )
        self._connect(target)
        return target.link

    def _connect(self, target: ProcLink) -> None:
        """Dial a proc once both ends have descriptors, since a failed dial drops every frame."""
        if not (target.dialling and target.contact and target.link) or target.link.closed:
            return
        was_stalled = bool(target.obstacle)
        target.obstacle = descriptors.why_no_link(target.contact.pid, "its host agent")
        if not target.obstacle:
            target.link.connect(target.contact.address)
            return
        if not was_stalled:
            _log.warning("messages wait, as a proc %s", target.obstacle)
        self._clock.call_later(_REDIAL_SECONDS, lambda: self._connect(target))

    def _disconnect(self, target: ProcLink) -> None:
        if link := target.link:
            link.catch_up()
            self._clock.call_later(_LAST_FRAMES_SECONDS, lambda: link.close("its proc has ended"))


def _ranks_of(frame: Frame) -> Slice | None:
    """Return the ranks that a frame is for, or None if it is only for `frame.ranks.offset`."""
    if not frame.ranks.sizes:
        return None
    try:
        return shape_from_proto(frame.ranks).ndslice
    except (ValueError, OverflowError) as error:
        raise ProtocolError(f"a frame's ranks are not a shape: {error}") from None
