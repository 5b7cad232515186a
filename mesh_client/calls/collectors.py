"""The ways of waiting for the answers to a message. It runs on the I/O loop, unless it says not."""

import asyncio
import collections
import concurrent.futures
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.calls import scope
from mesh_client.calls.future import Future, Outcome, raising, value_of
from mesh_client.calls.remote_exceptions import RemoteException, actor_error
from mesh_client.calls.replies import body_of, outcome_of
from mesh_client.value_mesh import ValueMesh
from mesh_server.agent.pending_calls import PendingCall
from mesh_server.agent.routes import Target
from mesh_server.model.failures import name_ranks
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.codec import encode

_RESULT = frames.FRAME_KIND_RESULT

GRACE_SECONDS = 0.25
"""How long an error waits for the other ranks, whose errors it may fold, or whose death explain."""


class Collector(PendingCall):
    """A call that futures wait on. `what` names the endpoint, such as "trainers.step"."""

    __slots__ = ("ctx", "timer", "what")

    gathers = False
    """Whether nothing comes of the values until all are there, so a host may hold them back."""

    def __init__(self, ctx: scope.ProcContext, target: Target, what: str) -> None:
        self.target = target
        self.waiting = set(target.ranks)
        self.id = 0
        self.ctx = ctx
        self.what = what
        self.timer: asyncio.TimerHandle | None = None

    @abstractmethod
    def give_up(self, error: Exception) -> None:
        """Answer with `error` for the ranks that have not answered."""

    def describe_wait(self) -> str:
        """Name the ranks that have not answered."""
        ranks = [self._position(rank) for rank in list(self.waiting)]
        return f" to {self.what} from {name_ranks(ranks)}" if ranks else ""

    def before_wait(self, *, blocking: bool) -> None:
        """Refuse a wait by the very actor that would have to answer."""
        here = scope.current.get()
        cell = here and here.cell
        if not (cell and cell.mesh == self.target.actor_mesh and cell.ctx is self.ctx):
            return
        if self.ctx.proc.id.rank in self.waiting and cell.is_held_up(blocking=blocking):
            raise RuntimeError(
                f"{cell.title} would wait for ever for {self.what}, which only it can answer; "
                "call the method on self, or send the message without waiting"
            )

    def abandon(self) -> None:
        """Have the actors drop the call. Any thread may call."""
        self.ctx.proc.loop.call_soon_threadsafe(self._cancel)

    def expire_in(self, seconds: float, timeout: float | None) -> None:
        """End the call in `seconds`, which is what is left of `timeout`. Any thread may call."""
        self.ctx.proc.loop.call_soon_threadsafe(self._start_timer, seconds, timeout)

    def _start_timer(self, seconds: float, timeout: float | None) -> None:
        if self.waiting:
            self.timer = self.ctx.proc.loop.call_later(seconds, self._expire, timeout)

    def _stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.timer = None

    def _expire(self, timeout: float | None) -> None:
        self.give_up(TimeoutError(f"no answer within {timeout} s{self.describe_wait()}"))
        self._cancel()

    def _cancel(self) -> None:
        self._stop_timer()
        self.ctx.router.cancel(self)

    def _position(self, rank: int) -> int:
        return self.target.whole.ndslice.index(rank)

    def _outcome(self, rank: int, frame: Frame, segment: Segment | None) -> Outcome:
        return outcome_of(self.ctx, self.what, self._position(rank), frame, segment)


class One(Collector):
    """Waits for one actor."""

    __slots__ = ("future",)

    def __init__(self, ctx: scope.ProcContext, target: Target, what: str) -> None:
        Collector.__init__(self, ctx, target, what)
        self.future: Future[Any] = Future(self, ctx.proc.lookout)

    def take_early(self, rank: int, payload: bytes) -> bool:
        """Finish the future, on any thread."""
        return self.future._settle_quietly(payload) and not self.timer

    def on_answer(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        """Finish the future."""
        if self.timer:
            self._stop_timer()
        self.future._settle(self._outcome(rank, frame, segment))

    def give_up(self, error: Exception) -> None:
        """Fail the future."""
        self.future._settle(raising(error))


class Settled(Collector):
    """Waits for every rank, and keeps each one's value or error."""

    needs_all = False
    gathers = True

    def __init__(self, ctx: scope.ProcContext, target: Target, what: str) -> None:
        super().__init__(ctx, target, what)
        lookout = ctx.proc.lookout if self.needs_all else None
        self.future: Future[ValueMesh[Any]] = Future(self, lookout)
        self._outcomes: dict[int, Outcome] = {}

    def on_answer(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        """Keep the answer, and finish the future with the last."""
        self._outcomes[rank] = self._outcome(rank, frame, segment)
        if not self.waiting:
            self._finish(self._values)

    def give_up(self, error: Exception) -> None:
        """Finish the future, with `error` in the place of each missing answer."""
        self._outcomes |= dict.fromkeys(self.waiting, raising(error))
        self._finish(self._values)

    def _finish(self, outcome: Outcome) -> None:
        self._stop_timer()
        self.future._settle(outcome)

    def _values(self) -> ValueMesh[Any]:
        outcomes = map(self._outcomes.__getitem__, self.target.ranks)
        return ValueMesh(self.target.shape, list(map(_value_or_error, outcomes)))


def _value_or_error(outcome: Outcome) -> Any:
    try:
        return value_of(outcome)
    except Exception as error:
        return error


class All(Settled):
    """Waits for every rank, but fails soon after the first that does, with the likeliest cause."""

    needs_all = True

    def __init__(self, ctx: scope.ProcContext, target: Target, what: str) -> None:
        super().__init__(ctx, target, what)
        self._raised: list[tuple[int, Outcome]] = []

    def take_early(self, rank: int, payload: bytes) -> bool:
        """Keep a value, on any thread, and finish the future with the last."""
        self._outcomes[rank] = payload
        if not self._is_complete():
            return True
        return not self._raised and self.future._settle_quietly(self._values) and not self.timer

    def _is_complete(self) -> bool:
        """`waiting` cannot tell, since two threads may each be in the middle of an answer."""
        return len(self._outcomes) + len(self._raised) >= len(self.target.ranks)

    def on_answer(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        """Keep a value. An exception waits a moment for company, and anything else ends it."""
        kind = frame.kind
        if kind == _RESULT:
            self._outcomes[rank] = body_of(frame, segment)
        elif kind == frames.FRAME_KIND_ERROR:
            self._raised.append((self._position(rank), body_of(frame, segment)))
            if len(self._raised) == 1 and self.waiting:
                self.ctx.proc.loop.call_later(GRACE_SECONDS, self._end_grace)
        else:
            self._fail(self._outcome(rank, frame, segment))
            return
        if self._is_complete():
            self._finish(self._raise if self._raised else self._values)

    def give_up(self, error: Exception) -> None:
        """Fail the future."""
        self._finish(self._raise if self._raised else raising(error))

    def _end_grace(self) -> None:
        if self.ctx.router.is_cut_off(self):
            self.ctx.proc.loop.call_later(GRACE_SECONDS, self._end_grace)
        elif self.waiting:
            self._fail(self._raise)

    def _fail(self, outcome: Outcome) -> None:
        """The other ranks still run the message, as they would have a moment later."""
        self.ctx.router.calls.abandon(self)
        self._finish(outcome)

    def _values(self) -> ValueMesh[Any]:
        outcomes = map(self._outcomes.__getitem__, self.target.ranks)
        return ValueMesh(self.target.shape, list(map(value_of, outcomes)))

    def _raise(self) -> Any:
        raised = [(rank, RemoteException(*value_of(body))) for rank, body in self._raised]
        raise actor_error(self.what, raised)


class Each(Collector):
    """Finishes one future after another, in the order that answers arrive."""

    needs_all = False

    def __init__(self, ctx: scope.ProcContext, target: Target, what: str) -> None:
        super().__init__(ctx, target, what)
        self.futures: list[Future[Any]] = [Future(self) for _ in target.ranks]
        self._unfinished = collections.deque(self.futures)

    def on_answer(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        """Finish the next future."""
        self._unfinished.popleft()._settle(self._outcome(rank, frame, segment))
        if not self.waiting:
            self._stop_timer()

    def give_up(self, error: Exception) -> None:
        """Fail the remaining futures."""
        while self._unfinished:
            self._unfinished.popleft()._settle(raising(error))

    def _cancel(self) -> None:
        self.give_up(concurrent.futures.CancelledError())
        super()._cancel()


class Forward(Collector):
    """Passes each answer on without opening it."""

    needs_all = False

    def __init__(
        self,
        ctx: scope.ProcContext,
        target: Target,
        what: str,
        deliver: Callable[[Frame, Segment | None], None],
    ) -> None:
        super().__init__(ctx, target, what)
        self._deliver = deliver

    def on_answer(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        """Pass the answer on."""
        passed = Frame(kind=frame.kind, payload=frame.payload, segment_size=frame.segment_size)
        passed.rank = self._position(rank)
        if frame.HasField("failure"):
            passed.failure.CopyFrom(frame.failure)
        self._deliver(passed, segment)

    def give_up(self, error: Exception) -> None:
        """Pass `error` on, once for each missing answer."""
        data, _ = encode(error)
        for rank in sorted(self.waiting):
            self.on_answer(rank, Frame(kind=frames.FRAME_KIND_RAISE, payload=data), None)
