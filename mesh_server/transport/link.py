"""A link: an ordered, two-way connection that carries frames, over a Unix socket or over gRPC."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.transport.bulk.segments import Segment


class Receiver(Protocol):
    """The owner of one end of a link. Called on the I/O loop, which it must not block."""

    def on_frame(self, frame: Frame, segment: Segment | None) -> None:
        """Take the next frame.

        A `ProtocolError` blames the peer, and closes the link. Any other exception is a bug of
        ours, and goes to the `on_error` of the link's network.
        """

    def on_close(self, reason: str) -> None:
        """Learn, once, that the link has ended."""


class Link(ABC):
    """One end of a link. It queues frames from the moment that it exists, until it connects.

    Any thread may call `send`. All other methods are for the I/O loop.
    """

    receiver: Receiver

    try_frame: Callable[[Frame], bool] | None = None
    """Lets the main thread deliver a frame ahead of the I/O loop, if the link supports that.

    It returns False to leave the frame to the receiver. It must be idempotent, because it can be
    interrupted anywhere, and the receiver may then get the same frame again.
    """

    def __init__(self) -> None:
        self.closed = False

    @abstractmethod
    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        """Send an encoded frame, or drop it if the link is closed.

        It never blocks and takes no lock, so a signal handler or a finalizer may call it in the
        middle of another send. If it is interrupted, the frame is sent whole or not at all.
        """

    @abstractmethod
    def connect(self, address: str) -> None:
        """Dial the other end."""

    @property
    @abstractmethod
    def flushed(self) -> bool:
        """Whether every frame sent so far has left this process, or never will."""

    @property
    def is_receiving(self) -> bool:
        """Whether a large frame is on its way in."""
        return False

    def catch_up(self) -> None:  # noqa: B027 (most links have nothing to read ahead)
        """Deliver now whatever has already arrived."""

    def when_delivered(self, then: Callable[[], object]) -> None:
        """Call `then` once the other end has what was sent so far, as far as this end can tell."""
        then()

    def close(self, reason: str) -> None:
        """End the link and drop what is unsent."""
        if not self.closed:
            self.closed = True
            self._release()
            self.receiver.on_close(reason)

    @abstractmethod
    def _release(self) -> None:
        """Free the socket or stream that carries the link."""


class Network(Protocol):
    """Makes the links of one proc or host agent."""

    def new_link(self) -> Link:
        """Return a link that is not connected yet. For the I/O loop."""
