"""Gathers a large constructor or bootstrap into shared memory, once for all of a host's procs."""

from collections.abc import Iterator

from mesh_api.v1.common_pb2 import Piece
from mesh_server.model.limits import CHUNK
from mesh_server.transport.bulk.segments import Segment, open_shared
from mesh_server.transport.grpc.link import IncomingSegment


class PickleSpool:
    """Holds all of a pickle but its first piece. If memory runs out, its receivers fail."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._incoming: IncomingSegment | None = None
        self._segment: Segment | None = None

    def add(self, piece: Piece) -> bool:
        """Take the next piece, and return whether it was the last."""
        if piece.path:
            self._segment = open_shared(piece.path, self._size)
            return True
        self._incoming = incoming = self._incoming or IncomingSegment(self._size)
        incoming.write(piece.data)
        self._segment = None if incoming.remaining else incoming.finish()
        return incoming.remaining <= 0

    def by_path(self) -> Piece | None:
        """Return one piece with the path of the shared memory, valid while this object lives."""
        return Piece(bulk=self._size, path=self._segment.path) if self._segment else None

    def copied(self) -> Iterator[Piece]:
        """Yield the pieces for a proc that cannot open the path."""
        for data in self._segment.chunks(CHUNK) if self._segment else ():
            yield Piece(data=data)
