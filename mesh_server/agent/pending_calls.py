"""The calls and ports of one proc that wait for replies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_BUNDLE, FRAME_KIND_ENDED, FRAME_KIND_RESULT, Frame
from mesh_server.agent.routes import MeshView, Target
from mesh_server.transport.bulk.segments import Segment

PortListener = Callable[[Frame, Segment | None], None]


class PendingCall(ABC):
    """A call that gets one reply or failure from each rank of its target, unless abandoned."""

    __slots__ = ("id", "slot", "target", "view", "waiting")

    needs_all = True
    """Whether one rank that is known to be lost keeps the message from all the others."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.waiting = set(target.ranks)
        """The ranks that have not replied."""
        self.id = self.slot = 0
        self.view: MeshView | None = None
        """The view by which the message was addressed. The router sets it, with `id` and `slot`."""

    @abstractmethod
    def on_reply(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        """Take a rank's reply, on the I/O loop. `waiting` no longer holds that rank."""

    def try_result(self, rank: int, payload: bytes) -> bool:
        """Take a rank's result on any thread, or return False to leave it to `on_reply`.

        This may be interrupted anywhere, in which case it or `on_reply` gets the result again.
        """
        return False

    def on_yield(self, frame: Frame, segment: Segment | None) -> None:  # noqa: B027 (optional)
        """Take an item of a stream from a rank in `waiting`, on the I/O loop."""


class PendingCalls:
    """Passes replies to their calls and ports. But for `try_reply`, use it on the I/O loop."""

    def __init__(self) -> None:
        self.pending: dict[int, PendingCall] = {}
        self.ports: dict[int, PortListener] = {}

    def on_reply(self, frame: Frame, segment: Segment | None) -> None:
        """Pass a reply to its call or port. One that nobody waits for is dropped."""
        if call := self.pending.get(frame.call_id):
            self._deliver(call, frame.rank, frame, segment)
        elif port := self.ports.get(frame.call_id):
            port(frame, segment)

    def on_yield(self, frame: Frame, segment: Segment | None) -> None:
        """Pass an item to its stream, unless that has ended."""
        if (call := self.pending.get(frame.call_id)) and frame.rank in call.waiting:
            call.on_yield(frame, segment)

    def try_reply(self, frame: Frame) -> bool:
        """Do on any thread what `on_reply` would, or return False. Either may follow the other."""
        kind = frame.kind
        if kind != FRAME_KIND_RESULT:
            return kind == FRAME_KIND_BUNDLE and all(map(self.try_reply, frame.parts))
        call, rank = self.pending.get(frame.call_id), frame.rank
        if not (call and rank in call.waiting and call.try_result(rank, frame.payload)):
            return False
        call.waiting.discard(rank)
        if not call.waiting:
            self.pending.pop(call.id, None)
        return True

    def fail(self, call: PendingCall, failures: Mapping[int, Failure]) -> None:
        """Give a call the failures of these ranks, unless they have replied."""
        for rank, failure in failures.items():
            if rank in call.waiting:
                self._deliver(call, rank, Frame(kind=FRAME_KIND_ENDED, failure=failure), None)

    def fail_all(self, calls: Iterable[PendingCall], failure: Failure) -> None:
        """Give these calls `failure` for every rank that they still wait for."""
        for call in calls:
            self.fail(call, dict.fromkeys(sorted(call.waiting), failure))

    def close(self, failure: Failure) -> None:
        """Fail every call, and tell every port that nothing more will come."""
        self.fail_all(list(self.pending.values()), failure)
        for port in list(self.ports.values()):
            port(Frame(kind=FRAME_KIND_ENDED, failure=failure), None)

    def to_mesh(self, proc_mesh: int) -> list[PendingCall]:
        """Return the calls that wait for procs of a mesh."""
        return [call for call in list(self.pending.values()) if call.target.route.mesh == proc_mesh]

    def abandon(self, call: PendingCall) -> None:
        """Stop waiting for a call's replies."""
        self.pending.pop(call.id, None)
        call.waiting.clear()

    def _deliver(self, call: PendingCall, rank: int, frame: Frame, segment: Segment | None) -> None:
        waiting = call.waiting
        is_first = rank in waiting
        waiting.discard(rank)
        if not waiting:
            self.pending.pop(call.id, None)
        if is_first:
            call.on_reply(rank, frame, segment)
