"""The interface behind which frames travel, whatever carries them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.transport.bulk.segments import Segment


class Receiver(Protocol):
    """The owner of one end of a link. Called on the I/O loop, which it must not block."""

    def on_frame(self, frame: Frame, segment: Segment | None) -> None:
        """Take the next frame. An exception ends the link."""

    def on_close(self, reason: str) -> None:
        """Learn, once, that the link has ended."""


class Link(ABC):
    """Carries frames both ways, in order. It takes frames from the moment that it exists."""

    receiver: Receiver

    def __init__(self) -> None:
        self.closed = False

    @abstractmethod
    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        """Queue an encoded frame. Any thread may call. Never blocks; a closed link drops it."""

    @abstractmethod
    def connect(self, address: str) -> None:
        """Dial the other end. On the I/O loop, like all that follows."""

    @property
    @abstractmethod
    def flushed(self) -> bool:
        """Whether every frame sent so far has left this process, or never will."""

    @property
    def is_receiving(self) -> bool:
        """Whether a large frame is on its way in."""
        return False

    @property
    def locks(self) -> list[threading.RLock]:
        """Those that `send` takes. It bears their release wherever a signal handler can run."""
        return []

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
        """Free what carries the link."""


class Network(Protocol):
    """Makes the links of one proc or host agent."""

    def new_link(self) -> Link:
        """Return a link that is not connected yet. Any thread may call."""
