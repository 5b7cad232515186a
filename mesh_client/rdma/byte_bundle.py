"""One handle for many stretches of a shared file, for features whose procs have no torch."""

from collections.abc import Iterable
from typing import NamedTuple

from mesh_client.calls.future import Future
from mesh_client.rdma.regions import Region
from mesh_client.rdma.registering import register
from mesh_client.rdma.transfer import Transfer
from mesh_server.transport.bulk import memory
from mesh_server.transport.bulk.layout import Layout, Piece, SharedFile


class Box(NamedTuple):
    """Some bytes of a block of memory: a strided grid whose last dimension is contiguous."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of_range(cls, start: int, size: int) -> "Box":
        """Return the box of adjacent bytes."""
        return cls(start, (size,), (1,))


class ByteBundle:
    """Like a `TensorBundle` that can only be read, but of boxes of a shared file.

    Args:
        view: The mapping of the whole `file`. Host agents map it too, which saves each a copy.
    """

    def __init__(self, view: memoryview, file: SharedFile, boxes: Iterable[Box]) -> None:
        self._remote = register(_regions(view, file, boxes, writable=False))

    def read_into(
        self, view: memoryview, file: SharedFile, boxes: Iterable[Box], timeout: float
    ) -> Future[None]:
        """Copy its bytes, in order, to those of some boxes."""
        copy = self._remote.plan_read(_regions(view, file, boxes, writable=True))
        return Transfer(self._remote.job, timeout).start_copies([copy])

    def drop(self) -> Future[None]:
        """End the bundle for every handle."""
        return Transfer(self._remote.job).start_drop(self._remote)


class _FileRegion(Region):
    __slots__ = ("file",)

    def __init__(self, piece: Piece, view: memoryview, writable: bool, file: SharedFile) -> None:
        super().__init__(piece, view, writable)
        self.file = file

    def copy(self, offset: int, view: memoryview, *, write: bool) -> None:
        layout = Layout.of([self.piece])
        while view:
            runs, covered = layout.runs(offset, len(view))
            for address, size in zip(runs[::2], runs[1::2], strict=True):
                own = memory.ADDRESS_SPACE[address : address + size]
                memory.copy(*((own, view[:size]) if write else (view[:size], own)))
                view = view[size:]
            offset += covered


def _regions(
    view: memoryview, file: SharedFile, boxes: Iterable[Box], *, writable: bool
) -> list[Region]:
    regions: list[Region] = []
    for start, shape, strides in boxes:
        size = run = shape[-1]
        dims: list[tuple[int, int]] = []
        for count, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
            size *= count
            if stride == run and not dims:
                run *= count
            elif count > 1:
                dims.insert(0, (count, stride))
        piece = Piece(file.address + start, size, run, tuple(dims))
        if start < 0 or start + piece.extent > len(view):
            raise ValueError(f"a box at {start:,} reaches outside its {len(view):,} bytes")
        regions.append(_FileRegion(piece, view, writable, file))
    return regions
