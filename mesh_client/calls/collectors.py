"""Collectors turn the replies to one call into futures. There is one for each way of calling.

They run on the I/O loop, unless a method says otherwise.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.allocation_pb2 import WaitHostsRequest
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.calls import hooks, scope
from mesh_client.calls.future import Outcome, Promise, raising, value_of
from mesh_client.calls.remote_exceptions import RemoteException, actor_error
from mesh_client.calls.replies import outcome_of, payload_of
from mesh_client.value_mesh import ValueMesh
from mesh_server.agent.pending_calls import PendingCall
from mesh_server.agent.routes import Target
from mesh_server.model.errors import UnreachableError
from mesh_server.model.failures import name_ranks
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.codec import encode

GRACE_SECONDS = 0.25
"""How long the first exception of a call waits for the other ranks. Equal exceptions then fold into
one error, and a rank's death, which is the likelier cause, is reported in its place."""

_ERRORS = frames.FRAME_KIND_ERROR, frames.FRAME_KIND_RAISE
_HOST_VERDICT_SECONDS = 5.0
_UNWANTED_SECONDS = 0.25  # A caller that polls with short timeouts still waits for its call.


class Collector(PendingCall):
    """A pending call, with its deadline. `title` names the endpoint, such as "trainers.step"."""

    __slots__ = ("ctx", "observed", "timer", "title", "waiters")

    gathers = False
    """Whether no result is used until all are there, so that a host may send them together."""
    takes_results_early = False

    def __init__(self, ctx: scope.ProcContext, target: Target, title: str) -> None:
        self.target = target  # `PendingCall.__init__`, without the cost of calling it.
        self.waiting = set(target.ranks)
        self.id = self.slot = 0
        self.view = None
        self.ctx = ctx
        self.title = title
        self.timer: asyncio.TimerHandle | None = None
        self.observed: hooks.Send | None = None
        self.waiters = 0
        """How many waits are not given up. -1 once the actors have been told that none is."""

    @abstractmethod
    def _collect(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        """Take a rank's reply or failure."""

    @abstractmethod
    def _give_up(self, error: Exception) -> None:
        """Use `error` for the ranks that have not replied."""

    def on_reply(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        """Take a rank's reply or failure. Hooks hear of the end before the caller does."""
        if self.observed:
            self.observed.note_reply(frame.kind, is_last=not self.waiting)
        if not self.waiting:
            self._stop_timer()
        self._collect(rank, frame, segment)

    def timeout_message(self, timeout: float | None) -> str:
        """Name the ranks that have not replied. Any thread may call."""
        ranks = [self._rank_in_mesh(rank) for rank in list(self.waiting)]
        silent = f" to {self.title} from {name_ranks(ranks)}" if ranks else ""
        return f"no answer within {timeout} s{silent}"

    def before_wait(self, *, blocking: bool) -> None:
        """Refuse a wait by the very actor that would have to reply. The waiter calls it."""
        here = scope.current.get()
        if actor := here and here.actor:
            is_own = actor.mesh == self.target.actor_mesh and actor.ctx is self.ctx
            is_own = is_own and self.ctx.proc.id.rank in self.waiting
            if is_own and actor.is_held_up(blocking=blocking):
                raise RuntimeError(
                    f"deadlock: {actor.title} would wait for ever for {self.title}, which only it "
                    "can answer; call the method on self, or send the message without waiting"
                )
        if self.ctx.proc.actors:  # An actor may be waiting for this thread.
            self.ctx.on_actor_wait()
        if self.waiters < 0:
            self.waiters = 0
            self._tell_actors(frames.FRAME_KIND_WANTED)
        self.waiters += 1

    def on_wait_given_up(self) -> None:
        """Tell the actors soon, unless someone waits again, so that no stop waits for the call."""
        self.waiters -= self.waiters > 0
        loop = self.ctx.proc.loop
        loop.call_soon_threadsafe(loop.call_later, _UNWANTED_SECONDS, self._tell_if_unwanted)

    def fail(self, error: Exception) -> None:
        """End the call with `error`, and have the actors drop it."""
        self._end_early()
        self._give_up(error)
        self._cancel()

    def give_up_waiting(self) -> None:
        """Tell the actors that no stop need wait for the call, as none waits for its caller."""
        if self.waiters >= 0:
            self.waiters = -1
            self._tell_actors(frames.FRAME_KIND_UNWANTED)

    def _tell_if_unwanted(self) -> None:
        if self.waiting and not self.waiters:
            self.give_up_waiting()
            if self.waiters >= 0:  # A wait began meanwhile, and its frame may have gone first.
                self._tell_actors(frames.FRAME_KIND_WANTED)

    def _tell_actors(self, kind: "frames.FrameKind.ValueType") -> None:
        self.ctx.router.post(self.target, Frame(kind=kind, call_id=self.id))

    def cancel(self) -> None:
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

    def _end_early(self) -> None:
        self._stop_timer()
        if self.observed:
            self.observed.end("abandoned")

    def _expire(self, timeout: float | None) -> None:
        self.fail(TimeoutError(self.timeout_message(timeout)))

    def _cancel(self) -> None:
        self._end_early()
        self.ctx.router.cancel(self)

    def _rank_in_mesh(self, proc_rank: int) -> int:
        return self.target.whole.ndslice.index(proc_rank)

    def _outcome(self, rank: int, frame: Frame, segment: Segment | None) -> Outcome:
        return outcome_of(self.ctx, self.title, self._rank_in_mesh(rank), frame, segment)

    def _watched(self, rank: int, frame: Frame, segment: Segment | None) -> Outcome:
        """Do as `_outcome`, for a future of its own. An owner hears of an actor's end anyway."""
        outcome = self._outcome(rank, frame, segment)
        was_refused = not self.id and frame.failure.HasField("stop_reason")
        has_raised = frame.kind in _ERRORS
        if not (has_raised or (was_refused and self.needs_all)):
            return outcome
        return self.ctx.unread.watch(outcome, is_lost_work=has_raised and self.waiters >= 0)


class OneReply(Collector):
    """For `call_one` and `choose`: waits for one actor."""

    __slots__ = ("future",)

    takes_results_early = True

    def __init__(self, ctx: scope.ProcContext, target: Target, title: str) -> None:
        Collector.__init__(self, ctx, target, title)
        self.future: Promise[Any] = Promise(self)

    def try_result(self, rank: int, payload: bytes) -> bool:
        """Finish the future on any thread. If a timer runs, the loop must see the result too."""
        if self.observed:
            return False
        self.future.settle(payload)
        return not self.timer

    def _collect(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        self.future.settle(self._watched(rank, frame, segment))

    def _give_up(self, error: Exception) -> None:
        self.future.settle(raising(error))


class SettledReplies(Collector):
    """For `call_settled`: waits for every rank, and keeps each one's result or error."""

    needs_all = False
    gathers = True

    def __init__(self, ctx: scope.ProcContext, target: Target, title: str) -> None:
        super().__init__(ctx, target, title)
        self.future: Promise[ValueMesh[Any]] = Promise(self)
        self._outcomes: dict[int, Outcome] = {}

    def _collect(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        self._outcomes[rank] = self._watched(rank, frame, segment)
        if not self.waiting:
            self.future.settle(self._values)

    def _give_up(self, error: Exception) -> None:
        self._outcomes |= dict.fromkeys(self.waiting, raising(error))
        self.future.settle(self._values)

    def _values(self) -> ValueMesh[Any]:
        values = [_value_or_error(self._outcomes[rank]) for rank in self.target.ranks]
        return ValueMesh(self.target.shape, values)


def _value_or_error(outcome: Outcome) -> Any:
    try:
        return value_of(outcome)
    except Exception as error:
        return error


class AllReplies(SettledReplies):
    """For `call`: waits for every rank, but fails soon after the first that does.

    After the first exception it waits briefly for the other ranks, so that equal errors fold into
    one. A rank's death fails the call at once.
    """

    needs_all = True
    takes_results_early = True

    def __init__(self, ctx: scope.ProcContext, target: Target, title: str) -> None:
        super().__init__(ctx, target, title)
        self._raised: list[tuple[int, Outcome]] = []

    def try_result(self, rank: int, payload: bytes) -> bool:
        """Keep a result on any thread, and finish the future with the last."""
        if self.observed:
            return False
        self._outcomes[rank] = payload
        if not self._is_complete():
            return True
        if self._raised:
            return False
        self.future.settle(self._values)
        return not self.timer

    def _is_complete(self) -> bool:
        """Whether all ranks have replied. `waiting` lags while two threads each take a reply."""
        return len(self._outcomes) + len(self._raised) >= len(self.target.ranks)

    def _collect(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        if frame.kind == frames.FRAME_KIND_RESULT:
            self._outcomes[rank] = payload_of(frame, segment)
        elif frame.kind == frames.FRAME_KIND_ERROR:
            self._raised.append((self._rank_in_mesh(rank), payload_of(frame, segment)))
            if len(self._raised) == 1 and self.waiting:
                self.ctx.proc.loop.call_later(GRACE_SECONDS, self._end_grace)
        else:
            self._fail(self._watched(rank, frame, segment))
            return
        if self._is_complete():
            self._stop_timer()
            self.future.settle(self._error() if self._raised else self._values)

    def _give_up(self, error: Exception) -> None:
        self.future.settle(self._error() if self._raised else raising(error))

    def _end_grace(self) -> None:
        if self.ctx.router.routes.has_broken_link(self):
            self.ctx.proc.loop.call_later(GRACE_SECONDS, self._end_grace)
            return
        table = self.target.route.view.table
        if far := set(map(table.host_of, list(self.waiting))) - {LOCAL_HOST, self.ctx.router.host}:
            self.ctx.proc.tasks.start(self._raise_unless_lost(far))
        elif self.waiting:
            self._fail(self._error())

    async def _raise_unless_lost(self, hosts: set[int]) -> None:
        """Wait for the coordinator's word on hosts whose death may have caused the exception."""
        coordinator, request = self.ctx.proc.coordinator, WaitHostsRequest(hosts=hosts)
        is_lost = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HOST_VERDICT_SECONDS):
                with contextlib.suppress(UnreachableError):
                    found = await coordinator.call(
                        lambda: coordinator.allocation.WaitHosts(request)
                    )
                    is_lost = found.has_moved
                if is_lost:  # The view that fails the call travels apart from this.
                    await asyncio.sleep(4 * GRACE_SECONDS)
        if self.waiting:
            self._fail(self._error())

    def _fail(self, outcome: Outcome) -> None:
        """Fail the future. The other ranks are not cancelled, and still run the message."""
        if self.waiting and self.id:
            self._tell_actors(frames.FRAME_KIND_UNWANTED)
        self.ctx.router.calls.abandon(self)
        self._end_early()
        self.future.settle(outcome)

    def _values(self) -> ValueMesh[Any]:
        # Not `map`, which would take a `StopIteration` from unpickling for the end of the ranks.
        values = [value_of(self._outcomes[rank]) for rank in self.target.ranks]
        return ValueMesh(self.target.shape, values)

    def _error(self) -> Outcome:
        """Return the outcome for the ranks that raised. It does not refer back to the future."""
        error = functools.partial(_raise_all, self.title, self._raised)
        if self.future.done():
            return error
        return self.ctx.unread.watch(error, is_lost_work=self.waiters >= 0)


def _raise_all(title: str, payloads: list[tuple[int, Outcome]]) -> Any:
    raised = [(rank, RemoteException(*value_of(payload))) for rank, payload in payloads]
    raise actor_error(title, raised)


class EachReply(Collector):
    """For `stream`: finishes one future after another, in the order that replies arrive."""

    needs_all = False

    def __init__(self, ctx: scope.ProcContext, target: Target, title: str) -> None:
        super().__init__(ctx, target, title)
        self.futures: list[Promise[Any]] = [Promise(self) for _ in target.ranks]
        self._unfinished = collections.deque(self.futures)

    def _collect(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        self.waiters -= self.waiters > 0  # That of the future which is now done.
        self._unfinished.popleft().settle(self._watched(rank, frame, segment))

    def _give_up(self, error: Exception) -> None:
        while self._unfinished:
            self._unfinished.popleft().settle(raising(error))

    def _cancel(self) -> None:
        self._give_up(concurrent.futures.CancelledError())
        super()._cancel()


class ForwardedReplies(Collector):
    """For `send` with a port: passes each reply to `deliver` without unpickling it."""

    needs_all = False

    def __init__(
        self,
        ctx: scope.ProcContext,
        target: Target,
        title: str,
        deliver: Callable[[Frame, Segment | None], None],
    ) -> None:
        super().__init__(ctx, target, title)
        self._deliver = deliver

    def _collect(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        passed = Frame(kind=frame.kind, payload=frame.payload, segment_size=frame.segment_size)
        passed.rank = self._rank_in_mesh(rank)
        if frame.HasField("failure"):
            passed.failure.CopyFrom(frame.failure)
        self._deliver(passed, segment)

    def _give_up(self, error: Exception) -> None:
        data, _ = encode(error)
        for rank in sorted(self.waiting):
            self._collect(rank, Frame(kind=frames.FRAME_KIND_RAISE, payload=data), None)
