"""Ports: places that values are sent to, outside any mailbox."""

import collections
import json
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client import scope
from mesh_client.answers import outcome_of
from mesh_client.future import Future, Producer, raising
from mesh_client.raised import Raised
from mesh_server.agent.peers import Peer
from mesh_server.agent.router import Payload
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import MAX_JSON
from mesh_server.transport import codec
from mesh_server.transport.segments import Segment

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
        self._way_back: Peer | None = None

    def send(self, value: T, /) -> None:
        """Send a copy of `value`. Never blocks."""
        payload = encode_json(value) if self._as_json else codec.encode(value)
        self._post(frames.FRAME_KIND_RESULT, payload)

    def exception(self, error: BaseException, /) -> None:
        """Have the receiver raise `error`."""
        if not isinstance(error, Exception):
            raise TypeError(f"a port takes an Exception, not {error!r}")
        if self._as_json:
            self._post(frames.FRAME_KIND_RAISE, (Raised.of(error).traceback.encode(), None))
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
        router = scope.scope_in(self._job).home.router
        frame.call_id = self._port
        if self._port and self._way_back:
            self._way_back.send(frame, segment)
        elif self._port:
            router.send_answer(self._proc, frame, segment)

    def __reduce__(self) -> tuple[object, ...]:
        return Port, (self._job, self._proc, self._port, self._rank, self._as_json)

    def __repr__(self) -> str:
        return f"Port({self._port} of proc {self._proc})"


class PortReceiver(Generic[T]):
    """The receiving end of a channel. It stays in the proc that opened it."""

    def __init__(self, inbox: "Inbox") -> None:
        self._inbox = inbox

    def recv(self) -> Future[T]:
        """Return a future for the next value. One that is dropped unread loses nothing."""
        return _Receipt(self._inbox)

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a PortReceiver stays where it was opened; send its Port")


class Inbox:
    """What has arrived at a port, and who waits for it.

    A future takes a value only when it is waited for, in the order of the `recv` calls. So one
    that timed out and was dropped does not swallow a later value.
    """

    def __init__(self, home: scope.Home, *, once: bool) -> None:
        self._home = home
        self._once = once
        self._lock = threading.RLock()
        self._values: collections.deque[Producer[Any]] = collections.deque()
        self._receipts: collections.deque[weakref.ref[_Receipt]] = collections.deque()
        self._ending: Producer[Any] | None = None
        arrive = weakref.WeakMethod(self._arrive)
        self.port = home.router.open_port(lambda *answer: (arrive() or _drop)(*answer))
        self._close = weakref.finalize(self, home.router.calls.ports.pop, self.port, None)

    def enqueue(self, receipt: "_Receipt") -> None:
        """Put a future in line."""
        with self._lock:
            while self._receipts and self._receipts[-1]() is None:
                self._receipts.pop()
            self._receipts.append(weakref.ref(receipt))

    def match(self) -> None:
        """Give values to the futures in line, as far as the last one that is being waited for."""
        with self._lock:
            while self._receipts and (self._values or self._ending) and self._is_wanted():
                receipt = self._receipts.popleft()()
                if receipt is not None and not receipt._outcomes:
                    produce = self._values[0] if self._values else self._ending
                    if produce and receipt._settle(produce) and self._values:
                        self._values.popleft()

    def _is_wanted(self) -> bool:
        return any(receipt and receipt.is_wanted for receipt in (ref() for ref in self._receipts))

    def _arrive(self, frame: Frame, segment: Segment | None) -> None:
        produce = outcome_of(self._home, "the endpoint", frame.rank, frame, segment)
        with self._lock:
            if not frame.call_id:
                self._ending = produce
            else:
                self._values.append(produce)
                if self._once:
                    self._ending = raising(RuntimeError("this channel was opened for one value"))
                    self._close()
            self.match()


class _Receipt(Future[Any]):
    __slots__ = ("__weakref__", "_asking", "_inbox")

    def __init__(self, inbox: Inbox) -> None:
        super().__init__(_NEXT_VALUE)
        self._inbox = inbox
        self._asking = False
        inbox.enqueue(self)

    @property
    def is_wanted(self) -> bool:
        return self._asking or bool(self._callbacks)

    def done(self) -> bool:
        self._asking = True
        self._inbox.match()
        self._asking = False
        return super().done()

    def _on_done(self, callback: Callable[[], object]) -> None:
        super()._on_done(callback)
        self._inbox.match()


class _NextValue:
    """The source of a `recv`: it can be cancelled, and there is nothing to take back."""

    def describe_wait(self) -> str:
        return " on the channel"

    def before_wait(self, *, blocking: bool) -> None:
        pass

    def abandon(self) -> None:
        pass


_NEXT_VALUE = _NextValue()


def _drop(frame: Frame, segment: Segment | None) -> None:
    pass
