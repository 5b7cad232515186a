"""The links between the procs and the relay of one simulated host: queues in memory."""

import asyncio
import collections
import contextvars
from collections.abc import Callable
from typing import Any

from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler
from mesh_server.transport.wakeup import Wakeup

Step = tuple[Callable[..., object], tuple[Any, ...]]


class CallbackQueue:
    """Runs functions on the loop in the order posted, with one wake-up for many."""

    def __init__(self, on_error: ErrorHandler) -> None:
        self.loop = asyncio.get_running_loop()
        self.on_error = on_error
        self._steps: collections.deque[Step] = collections.deque()
        self._wakeup = Wakeup(self._schedule, self._run)

    def post(self, step: Callable[..., object], *args: Any) -> None:
        """Add a step. Any thread may call."""
        self._steps.append((step, args))
        self._wakeup.request()

    def run_now(self, step: Callable[..., object], args: tuple[Any, ...]) -> None:
        """Run a step now. Its exception goes to `on_error`, so the steps behind it still run."""
        try:
            step(*args)
        except Exception as error:
            self.on_error(error)

    def _schedule(self, run: Callable[[], None]) -> None:
        self.loop.call_soon_threadsafe(run, context=contextvars.Context())

    def _run(self) -> None:
        for _ in range(len(self._steps)):
            self.run_now(*self._steps.popleft())


class Socket:
    """The `Network` of one proc or relay. `listening` holds those of its host, by address."""

    def __init__(
        self,
        callbacks: CallbackQueue,
        listening: "dict[str, Socket]",
        accept: Callable[[Link], None],
    ) -> None:
        self.callbacks = callbacks
        self.listening = listening
        self.accept = accept
        self.sent = 0
        self.received = 0

    def new_link(self) -> "LocalLink":
        """Return a link that is not connected yet."""
        return LocalLink(self)


class LocalLink(Link):
    """One end of a link within a host. What was sent before it closed still arrives."""

    def __init__(self, socket: Socket) -> None:
        super().__init__()
        self.socket = socket
        self.other: LocalLink | None = None
        self._early: list[tuple[bytes, Segment | None]] = []

    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        if not self.closed:
            self.socket.callbacks.post(self._carry, frame, segment)

    def connect(self, address: str) -> None:
        if self.closed or self.other:
            return
        listener = self.socket.listening.get(address)
        if listener is None:
            self.close("nothing listens at its address")
            return
        self.other = other = listener.new_link()
        other.other = self
        listener.accept(other)
        early, self._early = self._early, []
        for frame, segment in early:
            self._carry(frame, segment)

    @property
    def flushed(self) -> bool:
        return self.closed or self.other is not None

    def _carry(self, frame: bytes, segment: Segment | None) -> None:
        other = self.other
        if other is None:
            self._early.append((frame, segment))
        elif not other.closed:
            self.socket.sent += 1
            other.socket.received += 1
            other.receiver.on_frame(Frame.FromString(frame), segment)

    def _release(self) -> None:
        self._early.clear()
        if self.other and not self.other.closed:
            self.socket.callbacks.post(self.other.close, "the other end closed it")
