"""Sends one request through a pool, counts it as its replica's work, and sends it again."""

import contextvars
import math
import time
from typing import Any, NamedTuple

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CALL, FRAME_KIND_ENDED, Frame
from mesh_client.calls.collectors import AllReplies, Collector, OneReply
from mesh_client.calls.future import Future, Outcome, Promise, Source, raising
from mesh_client.calls.interface import APPLY
from mesh_client.calls.scatter import Arguments, PerRank
from mesh_client.calls.scope import Scope, scope_in
from mesh_client.calls.sender import EndpointSender
from mesh_client.errors import SupervisionError
from mesh_client.pool.balancer import Reservation
from mesh_client.pool.membership import Membership
from mesh_client.pool.replica import Replica
from mesh_server.agent.pending_calls import PendingCall
from mesh_server.transport import codec
from mesh_server.transport.bulk.segments import Segment

# As a daemon, it is neither waited for nor named by a stop.
_NO_OP = Frame(kind=FRAME_KIND_CALL, endpoint=APPLY, daemon=True).SerializeToString()
_NO_OP_ARGUMENTS = codec.encode_call((id,), {})


class Options(NamedTuple):
    """Which endpoint a request is for, and how it is routed."""

    endpoint: str
    key: bytes | None = None
    retries: int = 0
    timeout: float | None = None

    def deadline(self) -> float:
        """Return the deadline of a request that is made now, by `time.monotonic`."""
        return math.inf if self.timeout is None else time.monotonic() + self.timeout

    def sender(self, replica: Replica, deadline: float) -> EndpointSender:
        """Return what sends the request to a replica, with the time that it has left."""
        if self.timeout is None:
            return replica.sender(self.endpoint, None)
        spent = round(time.monotonic() - (deadline - self.timeout), 3)
        return replica.sender(self.endpoint, round(max(self.timeout - spent, 0), 6))


class SavedArguments:
    """A copy of a request's arguments, which later changes by the caller do not reach."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args = tuple(map(_picklable, args))
        kwargs = {name: _picklable(value) for name, value in kwargs.items()}
        self._data, self._segment = codec.encode_call(args, kwargs)

    def load(self) -> Arguments:
        """Return a new copy."""
        memory = self._segment.map() if self._segment else None
        arguments: Arguments = codec.decode(self._data, memory)
        return arguments


class _PicklablePerRank(PerRank):
    def __reduce__(self) -> Any:
        return PerRank, (self.values, self.dims)


def _picklable(value: object) -> object:
    return _PicklablePerRank(value.values, value.dims) if type(value) is PerRank else value


def route(
    pool: Membership, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Future[Any]:
    """Send a request to a replica, and return a future of its result."""
    here, deadline = scope_in(pool.ctx.job), options.deadline()
    retry = _Retry(pool, options, deadline, args, kwargs) if options.retries else None
    try:
        reservation = reserve(pool, options, deadline, None)
    except (SupervisionError, TimeoutError) as error:
        refused: Promise[Any] = Promise()
        refused.settle(here.ctx.unread.watch(raising(error), is_lost_work=False))
        return refused
    return _send(here, reservation, options, deadline, retry, args, kwargs).future


def reserve(
    pool: Membership, options: Options, deadline: float, avoid: Replica | None
) -> Reservation:
    """Do as `Balancer.reserve`, but never keep a replica's turn while its mailboxes are full.

    They may get room only through a stream's step or another holder's request, which need the turn.
    """
    while True:
        reservation = pool.balancer.reserve(options.key, deadline, avoid)
        replica = reservation.replica
        if not (replica.turn and replica.target.account.maybe_full):
            return reservation
        here, target = scope_in(pool.ctx.job), replica.target
        name = replica.actors.info.name
        try:
            if here.ctx.router.wait_for_credit(target, here.sender, name, timeout=0):
                return reservation
            reservation.end_turn()
            if not options.sender(replica, deadline).wait_for_credit(here, target):
                raise TimeoutError(f"{name!r} had no room for the request before the deadline")
        except BaseException:
            reservation.end_turn()
            reservation.release()
            raise
        reservation.release()


def _send(
    here: Scope,
    reservation: Reservation,
    options: Options,
    deadline: float,
    retry: "_Retry | None",
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> "_Attempt":
    try:
        replica = reservation.replica
        sender = options.sender(replica, deadline)
        call = (_ToRanks if replica.turn else _ToActor)(here.ctx, replica.target, sender.title)
        call.reservation, call.retry = reservation, retry
        if retry:
            call.future = retry.future
            retry.future.wait_for(call)
        sender.send(here, replica.target, call, args, kwargs)
    except BaseException:
        reservation.release()
        raise
    finally:
        reservation.end_turn()
    return call


class _SharedPromise(Promise[Any]):
    """The one future of all the attempts at a request."""

    __slots__ = ()

    def wait_for(self, attempt: Source) -> None:
        self._source = attempt


class _Retry:
    """What it takes to send a request again."""

    def __init__(
        self,
        pool: Membership,
        options: Options,
        deadline: float,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.future = _SharedPromise()
        self._left = options.retries
        self._pool = pool
        pool.users.add(self)
        self._options = options
        self._deadline = deadline
        self._arguments = SavedArguments(args, kwargs)
        self._context = contextvars.copy_context()
        """The caller's, so that each attempt belongs to its actor and its trace."""

    def start(self, dead: Replica) -> bool:
        """Have the request sent again, or return False if it may not be."""
        if not self._left or self.future.done():
            return False
        self._left -= 1
        try:
            self._pool.resends.submit(self._context.run, self._resend, dead)
        except RuntimeError:  # The proc or the interpreter is ending.
            return False
        return True

    def _resend(self, dead: Replica) -> None:
        options, deadline = self._options, self._deadline
        try:
            here, arguments = scope_in(self._pool.ctx.job), self._arguments.load()
            reservation = reserve(self._pool, options, deadline, dead)
            if self.future.done():
                reservation.end_turn()
                reservation.release()
                return
            call = _send(here, reservation, options, deadline, self, *arguments)
        except Exception as error:
            self.future.settle(raising(error))
        else:
            if self.future.done():  # It may have been cancelled while it was being sent.
                call.cancel()


class _Attempt(Collector):
    """One try of a request, on one replica."""

    future: Promise[Any]
    reservation: Reservation
    retry: _Retry | None

    def on_reply(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        if not self.waiting:
            self.reservation.release()
        retry, replica = self.retry, self.reservation.replica
        if not (retry and frame.kind == FRAME_KIND_ENDED and retry.start(replica)):
            super().on_reply(rank, frame, segment)
            return
        if self.observed:
            self.observed.end("lost")
        if self.waiting and self.id:
            self.give_up_waiting()
        self.ctx.router.calls.abandon(self)
        self._stop_timer()
        self.reservation.release()


class _ToActor(_Attempt, OneReply):
    def try_result(self, rank: int, payload: bytes) -> bool:
        self.reservation.release()
        return OneReply.try_result(self, rank, payload)

    def _cancel(self) -> None:
        """A sync endpoint runs on, and never replies. So ask the actor to say when it is free."""
        is_sent = bool(self.id and self.waiting)
        super()._cancel()
        if is_sent:
            self.reservation.give_up()
            self.ctx.router.send(self.target, _NO_OP, _NO_OP_ARGUMENTS, _NoOp(self.reservation))
        elif self.reservation.is_wanted:
            self.reservation.release()


class _NoOp(PendingCall):
    """A message behind a request that was given up, whose reply shows that to be over."""

    def __init__(self, reservation: Reservation) -> None:
        super().__init__(reservation.replica.target)
        self._reservation = reservation

    def on_reply(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        self._reservation.release()


class _ToRanks(_Attempt, AllReplies):
    def try_result(self, rank: int, payload: bytes) -> bool:
        is_taken = AllReplies.try_result(self, rank, payload)
        if self._is_complete():
            self.reservation.release()
        return is_taken

    def _collect(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        super()._collect(rank, frame, segment)
        if self._is_complete():
            self.reservation.release()

    def _fail(self, outcome: Outcome) -> None:
        self.reservation.release()
        super()._fail(outcome)

    def _cancel(self) -> None:
        """Let a request run on. A rank that dropped it would leave the others in a collective."""
        if not self.id:
            super()._cancel()
            self.reservation.release()
        elif self.waiting:
            self._end_early()
            self.give_up_waiting()
            self.reservation.give_up()
