"""Gathers a large constructor or bootstrap into shared memory, once for all of a host's procs."""

import contextlib
from collections.abc import Iterator

from mesh_api.v1.common_pb2 import Piece
from mesh_server.model.limits import CHUNK
from mesh_server.transport.segments import Segment, SegmentWriter

_NOWHERE = "/proc/0"


class Bulk:
    """All of a pickle but its first piece. If there is no room for it, its receivers fail."""

    def __init__(self, size: int) -> None:
        self._size = self._missing = size
        self._writer: SegmentWriter | None = None
        self._segment: Segment | None = None
        with contextlib.suppress(OSError):
            self._writer = SegmentWriter(size)

    def add(self, data: bytes) -> bool:
        """Append a piece, and return whether it was the last."""
        self._missing -= len(data)
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(OSError, ValueError):
                writer.write(data)
                if self._missing:
                    self._writer = writer
                else:
                    self._segment = writer.finish()
        return self._missing <= 0

    def pieces(self, *, by_path: bool) -> Iterator[Piece]:
        """Yield what one proc is sent. A path is good for as long as this object lives."""
        if self._segment is None:
            yield Piece(bulk=self._size, path=_NOWHERE)
        elif by_path:
            yield Piece(bulk=self._size, path=self._segment.path)
        else:
            yield from (Piece(data=data) for data in self._segment.chunks(CHUNK))
