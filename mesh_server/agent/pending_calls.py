"""Calls that wait for answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_BUNDLE, FRAME_KIND_ENDED, FRAME_KIND_RESULT, Frame
from mesh_server.agent.routes import Target
from mesh_server.transport.bulk.segments import Segment

PortListener = Callable[[Frame, Segment | None], None]


class PendingCall(ABC):
    """Gets exactly one answer from each rank of its target, unless it is abandoned first."""

    __slots__ = ("id", "target", "waiting")

    needs_all = True
    """Whether one rank that is known to be lost keeps the message from all the others."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.waiting = set(target.ranks)
        self.id = 0

    @abstractmethod
    def on_answer(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        """Take a rank's answer, on the I/O loop. `waiting` no longer holds that rank."""

    def take_early(self, rank: int, payload: bytes) -> bool:
        """Take a rank's value on any thread, or return False to leave it to `on_answer`.

        This may be cut short anywhere, in which case `on_answer` gets the same value again.
        """
        return False


class PendingCalls:
    """The calls and ports of one proc. But for `take_early`, only the I/O loop ends any."""

    def __init__(self) -> None:
        self.pending: dict[int, PendingCall] = {}
        self.ports: dict[int, PortListener] = {}

    def answer(self, frame: Frame, segment: Segment | None) -> None:
        """Pass an answer to its call or port. One that nobody waits for is dropped."""
        if call := self.pending.get(frame.call_id):
            self._settle(call, frame.rank, frame, segment)
        elif port := self.ports.get(frame.call_id):
            port(frame, segment)

    def take_early(self, frame: Frame) -> bool:
        """Do on any thread what `answer` would, or return False. Either may follow the other."""
        kind = frame.kind
        if kind != FRAME_KIND_RESULT:
            return kind == FRAME_KIND_BUNDLE and all(map(self.take_early, frame.parts))
        call, rank = self.pending.get(frame.call_id), frame.rank
        if not (call and rank in call.waiting and call.take_early(rank, frame.payload)):
            return False
        call.waiting.discard(rank)
        if not call.waiting:
            self.pending.pop(call.id, None)
        return True

    def fail(self, call: PendingCall, failures: Iterable[tuple[int, Failure]]) -> None:
        """Answer for the given ranks, where they have not."""
        for rank, failure in failures:
            if rank in call.waiting:
                self._settle(call, rank, Frame(kind=FRAME_KIND_ENDED, failure=failure), None)

    def close_ports(self, failure: Failure) -> None:
        """Tell every port that nothing more will come."""
        for port in list(self.ports.values()):
            port(Frame(kind=FRAME_KIND_ENDED, failure=failure), None)

    def fail_all(self, calls: Iterable[PendingCall], failure: Failure) -> None:
        """Answer for every rank that these calls still wait for."""
        for call in calls:
            self.fail(call, [(rank, failure) for rank in sorted(call.waiting)])

    def to_mesh(self, proc_mesh: int) -> list[PendingCall]:
        """Return the calls that wait for procs of a mesh."""
        return [call for call in list(self.pending.values()) if call.target.route.mesh == proc_mesh]

    def abandon(self, call: PendingCall) -> None:
        """Stop waiting for a call's answers."""
        self.pending.pop(call.id, None)
        call.waiting.clear()

    def _settle(self, call: PendingCall, rank: int, frame: Frame, segment: Segment | None) -> None:
        waiting = call.waiting
        is_news = rank in waiting
        waiting.discard(rank)
        if not waiting:
            self.pending.pop(call.id, None)
        if is_news:
            call.on_answer(rank, frame, segment)
