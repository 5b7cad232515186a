"""A segment that is arriving. One thread at a time fills it, while others pass it on."""

import threading
from collections.abc import Callable

from mesh_server.model.limits import MIB
from mesh_server.transport.bulk.segments import Segment, SegmentWriter

_STEP = 4 * MIB  # Memory is taken as the bytes come.


class Incoming:
    """The bytes of the offer `id` of the host `origin`, as far as they have come."""

    def __init__(self, origin: int, number: int, size: int) -> None:
        self.origin = origin
        self.id = number
        self.size = size
        self.received = 0
        self.has_failed = False
        self.has_other_sources = False
        """Whether there is another host to turn to, should the present source stall."""
        self._changed = threading.Condition()
        self._writer: SegmentWriter | None = None
        self._written = memoryview(b"")
        self._segment: Segment | None = None

    @property
    def remaining(self) -> int:
        """The number of bytes that have not come."""
        return self.size - self.received

    def fill(self, read_into: Callable[[memoryview], int], limit: int) -> int:
        """Have `read_into` write up to `limit` more bytes, and return its count of them.

        Raises `MemoryError` if this host has no memory or descriptor for them.
        """
        try:
            self._writer = writer = self._writer or SegmentWriter(self.size)
            room = writer.reserve(min(limit, _STEP))
        except OSError as error:
            raise MemoryError(str(error)) from None
        count = read_into(room)
        with self._changed:
            self._written = writer.advance(count)
            self.received += count
            self._changed.notify_all()
        return count

    def finish(self) -> Segment:
        """Return the complete segment. This object keeps its memory from reuse, too."""
        assert self._writer is not None
        self._segment = self._writer.finish()
        return self._segment

    def fail(self) -> None:
        """Tell those who wait that no more will come."""
        with self._changed:
            self.has_failed = True
            self._changed.notify_all()

    def wait_for(self, offset: int, timeout: float) -> memoryview:
        """Return the bytes from `offset` on, once there are any, or none after `timeout` seconds.

        They stay valid while this object lives.
        """
        with self._changed:
            self._changed.wait_for(lambda: self.received > offset or self.has_failed, timeout)
            return self._written[offset:]
