"""Gathers a large constructor or bootstrap into shared memory, once for all of a host's procs."""

from collections.abc import Iterator

from mesh_api.v1.common_pb2 import Piece
from mesh_server.model.limits import CHUNK
from mesh_server.transport.segments import Segment, SegmentWriter, open_shared

_NOWHERE = "/proc/0"


class Bulk:
    """All of a pickle but its first piece. If there is no room for it, its receivers fail."""

    def __init__(self, size: int) -> None:
        self._size = self._missing = size
        self._writer: SegmentWriter | None = None
        self._segment: Segment | None = None

    def add(self, piece: Piece) -> bool:
        """Take the next piece, and return whether it was the last."""
        if piece.path:
            self._segment = open_shared(piece.path, self._size)
            return True
        data, is_first = piece.data, self._missing == self._size
        self._missing -= len(data)
        try:
            if is_first:
                self._writer = SegmentWriter(self._size)
            if self._writer:
                self._writer.write(data)
                self._segment = None if self._missing else self._writer.finish()
        except (OSError, ValueError):
            self._writer = None
        return self._missing <= 0

    def pieces(self, *, by_path: bool) -> Iterator[Piece]:
        """Yield what one proc is sent. A path is good for as long as this object lives."""
        if self._segment is None:
            yield Piece(bulk=self._size, path=_NOWHERE)
        elif by_path:
            yield Piece(bulk=self._size, path=self._segment.path)
        else:
            yield from (Piece(data=data) for data in self._segment.chunks(CHUNK))
