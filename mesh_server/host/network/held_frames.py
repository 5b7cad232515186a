"""Keeps frames in order while a large message among them is still arriving. It does no I/O."""

from collections.abc import Callable
from typing import NamedTuple

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.model.ids import ProcId
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link

_FLOW_CONTROL = (frames.FRAME_KIND_CREDIT, frames.FRAME_KIND_WIDEN)

Subject = tuple[str, int]
"""What a frame is about: an actor, a call or port, or flow control. Each keeps its own order."""


class PendingSegment:
    """Stands for the segment of a frame from another host, until its bytes have come."""

    def __init__(self) -> None:
        self.is_settled = False
        self.is_abandoned = False
        """Whether its sender's host has left the job, so that it will never come."""
        self.segment: Segment | None = None
        """None, once it is settled, if this host had no memory for it."""
        self.listeners: list[Callable[[], object]] = []

    def settle(self, segment: Segment | None, *, is_abandoned: bool = False) -> None:
        """Record the outcome, and tell the listeners."""
        self.is_settled, self.is_abandoned, self.segment = True, is_abandoned, segment
        while self.listeners:
            self.listeners.pop()()


class _Held(NamedTuple):
    encoded: bytes
    segment: Segment | PendingSegment | None
    subject: Subject
    is_barrier: bool


class _Backlog:
    """The held frames from one proc to another, oldest first."""

    def __init__(self) -> None:
        self.frames: list[_Held] = []
        self.subjects: set[Subject] = set()

    def hold(self, held: _Held) -> bool:
        """Keep a frame if it must wait, and return whether it must."""
        segment = held.segment
        if (
            held.subject in self.subjects
            or (held.is_barrier and self.frames)
            or (isinstance(segment, PendingSegment) and not segment.is_settled)
        ):
            self.frames.append(held)
            self.subjects.add(held.subject)
            return True
        return False


class HeldFrames:
    """Sends frames on to the procs of this host, each as soon as its order allows.

    A frame waits for its own segment, and for the earlier frames with the same sender, receiver
    and subject. A ping, or the news that an actor has ended, waits for all the earlier frames
    between its two procs.
    """

    def __init__(self) -> None:
        self._backlogs: dict[tuple[Link, ProcId], _Backlog] = {}
        self._cut_off: set[int] = set()
        """Hosts from which a frame was abandoned. A later one would leave a gap in the order."""

    def send(
        self, link: Link, frame: Frame, encoded: bytes, segment: Segment | PendingSegment | None
    ) -> None:
        """Send `encoded`, which is `frame`, over the link to a proc: now or later."""
        if not (self._backlogs or self._cut_off or isinstance(segment, PendingSegment)):
            link.send(encoded, segment)
            return
        key, host = (link, ProcId.from_proto(frame.source)), frame.source_host
        if isinstance(segment, PendingSegment) and not segment.is_settled:
            segment.listeners.append(lambda: self._release(key, host))
        self._pass(key, host, [_Held(encoded, segment, _subject_of(frame), _is_barrier(frame))])

    def _release(self, key: tuple[Link, ProcId], host: int) -> None:
        if backlog := self._backlogs.pop(key, None):
            self._pass(key, host, backlog.frames)

    def _pass(self, key: tuple[Link, ProcId], host: int, batch: list[_Held]) -> None:
        backlog = self._backlogs.pop(key, None) or _Backlog()
        for held in batch:
            if isinstance(held.segment, PendingSegment) and held.segment.is_abandoned:
                self._cut_off.add(host)
            if host in self._cut_off:
                return
            if not backlog.hold(held):
                key[0].send(*_as_sent(held))
        if backlog.frames:
            self._backlogs[key] = backlog


def _as_sent(held: _Held) -> tuple[bytes, Segment | None]:
    if not isinstance(held.segment, PendingSegment):
        return held.encoded, held.segment
    if held.segment.segment:
        return held.encoded, held.segment.segment
    frame = Frame.FromString(held.encoded)  # Only this frame's call fails.
    frame.credit, frame.segment_size = frame.segment_size, 0
    return frame.SerializeToString(), None


def _subject_of(frame: Frame) -> Subject:
    if frame.kind in _FLOW_CONTROL:
        return "flow", 0
    if frame.actor_mesh:
        return "actor", frame.actor_mesh
    if frame.kind == frames.FRAME_KIND_PING:  # Its call id is the sender's, not the receiver's.
        return "ping", 0
    return "call", frame.port or frame.call_id


def _is_barrier(frame: Frame) -> bool:
    kind = frame.kind
    return kind == frames.FRAME_KIND_PING or (kind == frames.FRAME_KIND_ENDED and not frame.call_id)
