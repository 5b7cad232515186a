"""What carries frames and commands in a simulation: queues in memory, with delay between hosts."""

import asyncio
import collections
import contextvars
import random
from collections.abc import Callable
from typing import Any, Protocol

from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler
from mesh_server.transport.wakeup import Wakeup

Step = tuple[Callable[..., object], tuple[Any, ...]]


class Pump:
    """Runs steps on the loop in the order posted, with one wake-up for many."""

    def __init__(self, on_error: ErrorHandler) -> None:
        self.loop = asyncio.get_running_loop()
        self.on_error = on_error
        self._steps: collections.deque[Step] = collections.deque()
        self._wakeup = Wakeup(self._schedule, self._run)

    def post(self, step: Callable[..., object], *args: Any) -> None:
        """Add a step. Any thread may call."""
        self._steps.append((step, args))
        self._wakeup.request()

    def take(self, step: Callable[..., object], args: tuple[Any, ...]) -> None:
        """Run a step now. Its exception goes to `on_error`, so the steps behind it still run."""
        try:
            step(*args)
        except Exception as error:
            self.on_error(error)

    def _schedule(self, run: Callable[[], None]) -> None:
        self.loop.call_soon_threadsafe(run, context=contextvars.Context())

    def _run(self) -> None:
        for _ in range(len(self._steps)):
            self.take(*self._steps.popleft())


class End(Protocol):
    """A host, as a wire sees it."""

    lost: str | None
    held: "dict[Wire, None] | None"
    """The wires that wait for it, or None if it is reachable."""


class Wire:
    """One direction between two hosts. It keeps order, and drops steps only if a host is lost."""

    def __init__(self, pump: Pump, ends: tuple[End, End], latency: float, seed: str) -> None:
        self._pump = pump
        self._ends = ends
        self._latency = latency
        self._jitter = random.Random(seed) if latency else None
        self._steps: collections.deque[tuple[float, Step]] = collections.deque()

    def post(self, step: Callable[..., object], *args: Any) -> None:
        """Have a step run at the far end, after half to one and a half times the latency."""
        delay = self._latency * self._jitter.uniform(0.5, 1.5) if self._jitter else 0.0
        self._steps.append((delay and self._pump.loop.time() + delay, (step, args)))
        if len(self._steps) == 1:
            self._pump.post(self.move)

    def move(self) -> None:
        """Run the steps that are due, unless a host is cut off."""
        steps, loop = self._steps, self._pump.loop
        while steps and self._is_open():
            due, (step, args) = steps[0]
            if due and due > loop.time():
                loop.call_later(max(due - loop.time(), 0.001), self.move)
                return
            steps.popleft()
            self._pump.take(step, args)

    def _is_open(self) -> bool:
        for end in self._ends:
            if end.lost is not None:
                self._steps.clear()
                return False
            if end.held is not None:
                end.held[self] = None
                return False
        return True


class HostLink(Link):
    """The sending end of a link between two relays. Used on the loop only."""

    def __init__(self, wire: Wire, deliver: Callable[[Frame, Segment | None], None]) -> None:
        super().__init__()
        self._wire = wire
        self._deliver = deliver

    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        """Put a frame on the wire."""
        self._wire.post(self._deliver, Frame.FromString(frame), segment)

    def connect(self, address: str) -> None:
        """Do nothing: the wire already leads there."""

    @property
    def flushed(self) -> bool:
        """Always true: the wire holds the frames."""
        return True

    def _release(self) -> None:
        pass


class Socket:
    """The `Network` of one proc or relay. `listening` holds those of its host, by address."""

    def __init__(
        self, pump: Pump, listening: "dict[str, Socket]", accept: Callable[[Link], None]
    ) -> None:
        self.pump = pump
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
        self._socket = socket
        self._other: LocalLink | None = None
        self._early: list[tuple[bytes, Segment | None]] = []

    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        """Have the loop carry a frame over."""
        if not self.closed:
            self._socket.pump.post(self._carry, frame, segment)

    def connect(self, address: str) -> None:
        """Join the link to whoever listens at `address`, or close it."""
        if self.closed or self._other:
            return
        listener = self._socket.listening.get(address)
        if listener is None:
            self.close("nothing listens at its address")
            return
        self._other = other = listener.new_link()
        other._other = self
        listener.accept(other)
        early, self._early = self._early, []
        for frame, segment in early:
            self._carry(frame, segment)

    @property
    def flushed(self) -> bool:
        """Whether the link has connected, or never will."""
        return self.closed or self._other is not None

    def _carry(self, frame: bytes, segment: Segment | None) -> None:
        other = self._other
        if other is None:
            self._early.append((frame, segment))
        elif not other.closed:
            self._socket.sent += 1
            other._socket.received += 1
            other.receiver.on_frame(Frame.FromString(frame), segment)

    def _release(self) -> None:
        self._early.clear()
        if self._other and not self._other.closed:
            self._socket.pump.post(self._other.close, "the other end closed it")
