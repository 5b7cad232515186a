"""Pickles that are too large for one request, while they are being uploaded."""

import mmap
from collections.abc import Iterable, Sequence

from mesh_api.v1.common_pb2 import Piece
from mesh_server.model.errors import RefusedError
from mesh_server.model.ids import ProcId

_COPIES = 2  # One is kept for respawns, and the local host's procs share the other.


class Staging:
    """Holds pieces by their uploader and its key."""

    def __init__(self) -> None:
        self._held: dict[ProcId, dict[int, list[Piece]]] = {}

    def add(self, proc: ProcId, key: int, pieces: Sequence[Piece]) -> None:
        """Hold pieces. The first of a pickle raise `RefusedError` if the whole cannot fit."""
        held = self._held.setdefault(proc, {})
        if key not in held:
            _check_memory(max((piece.bulk for piece in pieces), default=0))
        held.setdefault(key, []).extend(pieces)

    def take(self, proc: ProcId, key: int, rest: Iterable[Piece]) -> list[Piece]:
        """Return the pieces that were held under a key, followed by `rest`."""
        return [*self._held.get(proc, {}).pop(key, ()), *rest]

    def forget(self, proc: ProcId) -> None:
        """Drop what a proc that has ended had uploaded."""
        self._held.pop(proc, None)


def _check_memory(size: int) -> None:
    try:
        mmap.mmap(-1, 1 + _COPIES * size, mmap.MAP_PRIVATE).close()
    except (OSError, OverflowError):
        raise RefusedError(
            f"the coordinator is out of memory for a constructor or bootstrap of {size:,} bytes"
        ) from None
