"""Ports: places that values are sent to, outside any mailbox."""

import asyncio
import collections
import json
import math
import time
import weakref
from collections.abc import Generator
from typing import Any, Generic, NoReturn, TypeVar

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.calls import scope
from mesh_client.calls.future import Future, Outcome, raising
from mesh_client.calls.remote_exceptions import RemoteException
from mesh_client.calls.replies import outcome_of
from mesh_server.agent.mailbox import Mailbox, Message
from mesh_server.agent.router import Payload
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import MAX_JSON
from mesh_server.transport import codec
from mesh_server.transport.bulk.segments import Segment

T = TypeVar("T")


def encode_json(value: object) -> Payload:
    """Encode the answer to a call that came as JSON."""
    data = json.dumps(value, allow_nan=False).encode()
    if len(data) > MAX_JSON:
        raise ValueError(f"the result takes {len(data)} bytes as JSON; the limit is {MAX_JSON}")
    return data, None


class Port(Generic[T]):
    """Sends values to one receiver, in order. It can itself be sent to any proc.

    Port id zero belongs to a caller that wants no answer: what is sent there is dropped.
    """

    def __init__(
        self, job: str, proc: ProcId, port: int, rank: int | None = None, as_json: bool = False
    ) -> None:
        self._job = job
        self._proc = proc
        self._port = port
        self._rank = rank
        self._as_json = as_json

    def send(self, value: T, /) -> None:
        """Send a copy of `value`. Never blocks."""
        payload = encode_json(value) if self._as_json else codec.encode(value)
        self._post(frames.FRAME_KIND_RESULT, payload)

    def exception(self, error: BaseException, /) -> None:
        """Have the receiver raise `error`."""
        if not isinstance(error, Exception):
            raise TypeError(f"a port takes an Exception, not {error!r}")
        if self._as_json:
            self._post(
                frames.FRAME_KIND_RAISE, (RemoteException.of(error).traceback.encode(), None)
            )
        else:
            self._post(frames.FRAME_KIND_RAISE, codec.encode(error, "the exception"))

    def _post(self, kind: "frames.FrameKind.ValueType", payload: Payload) -> None:
        data, segment = payload
        size = segment.size if segment else 0
        self._forward(Frame(kind=kind, payload=data, segment_size=size), segment)

    def _forward(self, frame: Frame, segment: Segment | None) -> None:
        """Send an answer as it is, but that a call's port always answers for its own rank."""
        if self._rank is not None:
            frame.rank = self._rank
        router = scope.scope_in(self._job).ctx.router
        frame.call_id = self._port
        if self._port:
            router.send_answer(self._proc, frame, segment)

    def __reduce__(self) -> tuple[object, ...]:
        return Port, (self._job, self._proc, self._port, self._rank, self._as_json)

    def __repr__(self) -> str:
        return f"Port({self._port} of proc {self._proc})"


class ResponsePort(Port[T]):
    """The port that an endpoint is given. Its caller gets an error if it is dropped unused."""

    def __init__(self, ctx: scope.ProcContext, message: Message, mailbox: Mailbox) -> None:
        self._peer = message.customer.peer
        super().__init__(ctx.job, self._peer.id, message.call_id, mailbox.rank, message.frame.json)
        self._loop = ctx.proc.loop
        self._mailbox = mailbox
        self._endpoint = message.frame.endpoint
        self._is_unused = bool(message.call_id)

    def _forward(self, frame: Frame, segment: Segment | None) -> None:
        """Answer the way that the call came, and so ahead of the news of the actor's end."""
        scope.refuse_forked()
        self._is_unused = False
        if self._port:
            frame.call_id, frame.rank = self._port, self._mailbox.rank
            self._peer.send(frame, segment)

    def __reduce__(self) -> tuple[object, ...]:
        self._is_unused = False
        return super().__reduce__()

    def __del__(self) -> None:
        if self._is_unused and not self._mailbox.sealed and not scope.forked:
            self._is_unused = False
            error = RuntimeError(f"{self._endpoint}() dropped its response port without answering")
            self._loop.call_soon_threadsafe(self.exception, error)


class PortReceiver(Generic[T]):
    """The receiving end of a channel. It stays in the proc that opened it."""

    def __init__(self, inbox: "Inbox") -> None:
        self._inbox = inbox

    def recv(self) -> Future[T]:
        """Return a future that takes the next value when it is waited for. A timeout loses none."""
        return _Receipt(self._inbox)

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a PortReceiver stays where it was opened; send its Port")


class Inbox:
    """What has arrived at a port, which is open for as long as this exists."""

    def __init__(self, ctx: scope.ProcContext, *, once: bool) -> None:
        self._ctx = ctx
        self._once = once
        self._values: collections.deque[Outcome] = collections.deque()
        self._ending: Outcome | None = None
        self.lines: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()
        """For each event loop, the receipts that its tasks are waiting for, oldest first."""
        self.news: Future[None] = Future()
        """Finishes at the next arrival, and is then replaced."""
        arrive = weakref.WeakMethod(self._arrive)
        self.port = ctx.router.open_port(lambda *answer: (arrive() or _drop)(*answer))
        self._close = weakref.finalize(self, ctx.router.calls.ports.pop, self.port, None)

    def take(self) -> Outcome | None:
        """Return the oldest value, or why none will come, or None."""
        try:
            return self._values.popleft()
        except IndexError:
            return self._ending

    def describe_wait(self) -> str:
        """Say what a `recv` waits for."""
        return " on the channel"

    def before_wait(self, *, blocking: bool) -> None:
        """Allow any wait, since any proc may hold the port."""

    def abandon(self) -> None:
        """Wake those who wait, so that each looks again."""
        self._ctx.proc.loop.call_soon_threadsafe(self._announce)

    def _arrive(self, frame: Frame, segment: Segment | None) -> None:
        outcome = outcome_of(self._ctx, "the endpoint", frame.rank, frame, segment)
        if not frame.call_id:
            self._ending = outcome
        else:
            self._values.append(outcome)
            if self._once:
                self._ending = raising(RuntimeError("this channel was opened for one value"))
                self._close()
        self._announce()

    def _announce(self) -> None:
        news, self.news = self.news, Future()
        news._settle(lambda: None)


class _Receipt(Future[Any]):
    """Takes a value only as its waiter resumes, so a wait that is given up swallows none."""

    __slots__ = ("_inbox", "_is_blocking", "_line", "_news")

    def __init__(self, inbox: Inbox) -> None:
        super().__init__(inbox)
        self._inbox = inbox
        self._news = inbox.news
        self._is_blocking = False
        self._line: list[object] = []

    def done(self) -> bool:
        self._news = self._inbox.news  # Before the look, so that no arrival falls between.
        if self._outcome is None and self._is_next() and (outcome := self._inbox.take()):
            self._settle(outcome)
        if self._outcome is not None:
            self._leave_line()
        return super().done()

    def throw(self, error: Any, *_: Any) -> NoReturn:
        self._leave_line()
        raise error

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from super().__await__())
        finally:
            self._leave_line()

    def _is_next(self) -> bool:
        loop = asyncio._get_running_loop()
        line = self._inbox.lines.get(loop) if loop and not self._is_blocking else None
        return not line or line[0] is self

    def _leave_line(self) -> None:
        line, self._line = self._line, []
        if line:
            line.remove(self)
        if line:
            self._inbox.abandon()

    def _wait(self, timeout: float | None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._is_blocking = True  # The tasks ahead of it cannot run while it waits.
        try:
            while not self.done():
                self._news._wait(deadline - time.monotonic())
        except TimeoutError:
            raise TimeoutError(f"nothing came on the channel within {timeout} s") from None

    def _signal(self) -> asyncio.Future[None]:
        if not self._line:
            self._line = self._inbox.lines.setdefault(asyncio.get_running_loop(), [])
            self._line.append(self)
        return self._news._signal()


def _drop(frame: Frame, segment: Segment | None) -> None:
    pass
