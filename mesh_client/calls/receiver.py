"""The receiving end of a channel."""

import asyncio
import collections
import contextlib
import logging
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, NoReturn, Self, TypeVar

from mesh_api.v1.endpoints_pb2 import (
    FRAME_KIND_ASK_ROOM,
    FRAME_KIND_CLOSE,
    FRAME_KIND_RESULT,
    Frame,
    FrameKind,
)
from mesh_client.calls import channel_flow
from mesh_client.calls.future import Future, Outcome
from mesh_client.calls.replies import outcome_of
from mesh_client.calls.scope import ProcContext
from mesh_client.errors import ChannelClosedError
from mesh_server.agent.peers import Peer
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import CREDIT_WINDOW, MESSAGE_OVERHEAD, MIB, STALL_SECONDS
from mesh_server.transport import waiting
from mesh_server.transport.bulk.segments import Segment

T = TypeVar("T")

_log = logging.getLogger("actormesh")

_END: Any = object()


def _closed() -> NoReturn:
    raise ChannelClosedError("the channel has been closed, and has no more values")


def _used_up() -> NoReturn:
    raise RuntimeError("this channel was opened for one value")


class Inbox:
    """The values that have arrived at a port, which is open for as long as this object exists.

    It is the `Source` of the futures that `recv` returns.
    """

    takes_results_early = False

    def __init__(self, ctx: ProcContext, *, once: bool) -> None:
        self._ctx = ctx
        self._once = once
        self._values: collections.deque[tuple[Outcome, int]] = collections.deque()
        self._size = self._taken = 0
        """The bytes that are held, and how many values have been taken."""
        self._window = CREDIT_WINDOW
        self._blocked: list[tuple[Peer, int]] = []
        """The senders that wait for room, each with the id of its request."""
        self._senders: set[ProcId] = set()
        self._is_closing = False
        self._ending: Outcome | None = None
        self.listeners: waiting.Listeners = []
        self.queues: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()
        """For each event loop, the futures that its tasks are waiting for, oldest first."""
        self.port = ctx.router.open_port(_Listener(self))
        self._close = weakref.finalize(self, ctx.router.calls.ports.pop, self.port, None)
        weakref.finalize(self, _release, ctx, self._blocked).atexit = False

    @property
    def is_ready(self) -> bool:
        """Whether `take` has something."""
        return bool(self._values or self._ending)

    def take(self) -> Outcome | None:
        """Return the oldest value, or the error that says why none will come, or None."""
        try:
            outcome, size = self._values.popleft()
        except IndexError:
            return self._ending
        self._size -= size
        self._taken += 1
        if self._blocked and self._size < self._window:
            _release(self._ctx, self._blocked)
        return outcome

    def timeout_message(self, timeout: float | None) -> str:
        """Say that no value has come."""
        return f"nothing came on the channel within {timeout} s"

    def before_wait(self, *, blocking: bool) -> None:
        """Allow any wait, since any proc may hold the port."""

    def on_wait_given_up(self) -> None:
        """Do nothing: the value stays for the next `recv`."""

    def cancel(self) -> None:
        """Do nothing: a cancelled `recv` just takes no value."""

    def hold(self, peer: Peer, request: int) -> None:
        """Reply to a sender's request once there is room. On the I/O loop."""
        if self._is_closing:
            _release(self._ctx, [(peer, request)], FRAME_KIND_CLOSE)
            return
        self._senders.add(peer.id)
        self._blocked.append((peer, request))
        if self._size < self._window:
            _release(self._ctx, self._blocked)
        elif len(self._blocked) == 1:
            self._check_later()

    def _check_later(self) -> None:
        check, taken = weakref.WeakMethod(self._widen_if_stalled), self._taken
        self._ctx.proc.loop.call_later(STALL_SECONDS, lambda: (check() or _drop)(taken))

    def _widen_if_stalled(self, taken_before: int) -> None:
        """Let a program finish that sends everything first, and reads later."""
        if self._blocked and self._taken == taken_before:
            self._window = 2 * max(self._window, self._size // 2)
            _log.warning(
                "nobody has read a full channel for %g s, so it may now hold %d MiB",
                *(STALL_SECONDS, self._window // MIB),
            )
            _release(self._ctx, self._blocked)
        elif self._blocked:
            self._check_later()

    def put(self, frame: Frame, segment: Segment | None) -> None:
        """Keep a value that has arrived. On the I/O loop."""
        if frame.kind == FRAME_KIND_CLOSE:
            self._begin_closing()
            return
        outcome = outcome_of(self._ctx, "the endpoint", frame.rank, frame, segment)
        if not frame.call_id:
            self._ending = self._ending or outcome
        else:
            size = len(frame.payload) + frame.segment_size + MESSAGE_OVERHEAD
            self._size += size
            self._values.append((outcome, size))
            if self._once:
                self._ending = _used_up
                self._close()
        waiting.notify(self.listeners)

    def _begin_closing(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            _release(self._ctx, self._blocked, FRAME_KIND_CLOSE)
            channel_flow.flush_senders(self._ctx, self.port, self._senders, self._end)

    def _end(self) -> None:
        self._ending = self._ending or _closed
        waiting.notify(self.listeners)


class _Listener:
    """Passes a port's frames to its inbox, without keeping that alive."""

    def __init__(self, inbox: Inbox) -> None:
        self.inbox = weakref.ref(inbox)

    def __call__(self, frame: Frame, segment: Segment | None) -> None:
        if inbox := self.inbox():
            inbox.put(frame, segment)


def _drop(*_: object) -> None:
    pass


def _release(
    ctx: ProcContext,
    blocked: list[tuple[Peer, int]],
    answer: "FrameKind.ValueType" = FRAME_KIND_RESULT,
) -> None:
    """Answer the senders in `blocked`, by default to let them go on. Any thread may call."""
    with contextlib.suppress(IndexError):
        while True:
            peer, request = blocked.pop()
            peer.send(Frame(kind=answer, call_id=request, rank=ctx.proc.id.rank))


def serve_room_requests(ctx: ProcContext) -> None:
    """Have a proc reply to the senders that ask for room in its channels, and to their closes."""

    def on_request(peer: Peer, frame: Frame, segment: Segment | None) -> None:
        listener = ctx.router.calls.ports.get(frame.port)
        if isinstance(listener, _Listener) and (inbox := listener.inbox()):
            inbox.hold(peer, frame.call_id)
        else:
            _release(ctx, [(peer, frame.call_id)])

    ctx.proc.on_frame_kind(FRAME_KIND_ASK_ROOM, on_request)
    channel_flow.serve_flushes(ctx)


class PortReceiver(Generic[T]):
    """The receiving end of a channel, from `Channel.open`. It stays in the proc that opened it.

    `for` and `async for` give its values, until the channel is closed.
    """

    def __init__(self, inbox: Inbox, close: Callable[[], None]) -> None:
        self._inbox = inbox
        self._close = close

    def recv(self) -> Future[T]:
        """Return a future of the next value.

        The future takes its value only when it is waited for, so a timeout loses none. After the
        last value of a closed channel, it raises `ChannelClosedError`.

        Example:
            value = receiver.recv().get(timeout=5)  # In async code: await receiver.recv()
        """
        return _NextValue(self._inbox)

    def close(self) -> None:
        """Do as `Port.close`. Later sends raise, and the values sent so far can still be read."""
        self._close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            value: T = _NextValue(self._inbox, marks_end=True).get()
        except StopIteration as error:  # It would pass for the channel's end.
            raise RuntimeError(f"the channel was sent {error!r}") from error
        if value is _END:
            raise StopIteration
        return value

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            value: T = await _NextValue(self._inbox, marks_end=True)
        except StopAsyncIteration as error:
            raise RuntimeError(f"the channel was sent {error!r}") from error
        if value is _END:
            raise StopAsyncIteration
        return value

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a PortReceiver stays where it was opened; send its Port")


class _NextValue(Future[Any]):
    """Takes a value only as its waiter resumes. The tasks of one loop take turns, oldest first."""

    __slots__ = ("_inbox", "_is_blocking", "_marks_end", "_queue")

    def __init__(self, inbox: Inbox, *, marks_end: bool = False) -> None:
        super().__init__(inbox)
        self._marks_end = marks_end
        self._listeners = inbox.listeners
        self._inbox = inbox
        self._is_blocking = False
        self._queue: list[object] = []

    def done(self) -> bool:
        if self._outcome is None and self._is_next() and (outcome := self._inbox.take()):
            is_end = self._marks_end and outcome in (_closed, _used_up)
            self._settle((lambda: _END) if is_end else outcome)
        if self._outcome is not None:
            self._leave_queue()
        return super().done()

    def throw(self, error: Any, *_: Any) -> NoReturn:
        self._leave_queue()
        raise error

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from super().__await__())
        finally:
            self._leave_queue()

    def _wait(self, timeout: float | None) -> None:
        self._is_blocking = True  # The tasks ahead of it cannot run while it blocks.
        super()._wait(timeout)

    def _next_change(self) -> asyncio.Future[None]:
        if not self._queue:
            self._queue = self._inbox.queues.setdefault(waiting.running_loop(), [])
            self._queue.append(self)
        return waiting.Change().follow(self._could_finish, self._listeners)

    def _could_finish(self) -> bool:
        return self._outcome is not None or (self._inbox.is_ready and self._is_next())

    def _is_next(self) -> bool:
        loop = None if self._is_blocking else waiting.running_loop()
        queue = self._inbox.queues.get(loop) if loop else None
        return not queue or queue[0] is self

    def _leave_queue(self) -> None:
        queue, self._queue = self._queue, []
        if queue:
            queue.remove(self)
        if queue:
            waiting.notify(self._listeners)
