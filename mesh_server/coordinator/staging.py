"""`Spawn.Stage`: holds pickles that are too large for one request, while they are uploaded."""

import mmap
import resource
from collections.abc import Iterable, Sequence

from mesh_api.v1.common_pb2 import Piece
from mesh_server.coordinator.state.records import PicklePart
from mesh_server.model.errors import NotFoundError, RefusedError
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import MIB
from mesh_server.transport.bulk.segments import Segment, open_shared

_SPARE_BYTES = 16 * MIB


class Staging:
    """The pieces uploaded so far, by the uploading proc and the key that it chose."""

    def __init__(self) -> None:
        self._held: dict[ProcId, dict[int, list[Piece]]] = {}

    def add(self, proc: ProcId, key: int, pieces: Sequence[Piece]) -> None:
        """Hold pieces, or drop their pickle and raise `RefusedError` if memory is running out.

        There must stay room for the copy that the local host's procs will share.
        """
        held = self._held.setdefault(proc, {})
        earlier = held.pop(key, [])
        _check_memory(max((piece.bulk for piece in pieces), default=0))
        earlier.extend(pieces)
        held[key] = earlier

    def take(self, proc: ProcId, key: int, rest: Iterable[Piece]) -> list[PicklePart]:
        """Return the pieces that were held under a key and then `rest`, with paths opened."""
        pieces = [*self._held.get(proc, {}).pop(key, ()), *rest]
        return [_open(piece) if piece.path else piece for piece in pieces]

    def forget(self, proc: ProcId) -> None:
        """Drop what a proc that has ended had uploaded."""
        self._held.pop(proc, None)


def _open(piece: Piece) -> Segment:
    """Open a piece that is in shared memory, or raise `NotFoundError`.

    The uploader then sends the bytes instead, so this also refuses once half of the process's file
    descriptors are in use.
    """
    segment = open_shared(piece.path, piece.bulk)
    if segment and segment.fd < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
        return segment
    raise NotFoundError(f"the coordinator cannot open the shared memory at {piece.path}")


def _check_memory(size: int) -> None:
    try:
        mmap.mmap(-1, size + _SPARE_BYTES, mmap.MAP_PRIVATE).close()
    except (OSError, OverflowError):
        raise RefusedError(
            "the coordinator is out of memory for a constructor's or a bootstrap's pickle"
        ) from None
