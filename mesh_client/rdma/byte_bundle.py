"""One handle for many stretches of a block of memory, for features whose procs have no torch."""

from collections.abc import Iterable
from typing import NamedTuple

from mesh_client.calls.future import Future
from mesh_client.rdma.regions import Region
from mesh_client.rdma.registering import register
from mesh_client.rdma.transfer import Transfer
from mesh_server.transport.bulk import memory
from mesh_server.transport.bulk.layout import Layout, Piece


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
    """Like a `TensorBundle` that can only be read, but of boxes of a memoryview."""

    def __init__(self, view: memoryview, boxes: Iterable[Box]) -> None:
        self._remote = register(_regions(view, boxes, writable=False))

    def read_into(self, view: memoryview, boxes: Iterable[Box], timeout: float) -> Future[None]:
        """Copy its bytes, in order, to those of some boxes."""
        copy = self._remote.plan_read(_regions(view, boxes, writable=True))
        return Transfer(self._remote.job, timeout).start_copies([copy])

    def drop(self) -> Future[None]:
        """End the bundle for every handle."""
        return Transfer(self._remote.job).start_drop(self._remote)


class _ScatteredRegion(Region):
    __slots__ = ()

    def copy(self, offset: int, view: memoryview, *, write: bool) -> None:
        layout = Layout.of([self.piece])
        while view:
            runs, covered = layout.runs(offset, len(view))
            for address, size in zip(runs[::2], runs[1::2], strict=True):
                own = memory.ADDRESS_SPACE[address : address + size]
                memory.copy(*((own, view[:size]) if write else (view[:size], own)))
                view = view[size:]
            offset += covered


def _regions(view: memoryview, boxes: Iterable[Box], *, writable: bool) -> list[Region]:
    base, regions = memory.address_of(view), []
    for start, shape, strides in boxes:
        size = run = shape[-1]
        dims: list[tuple[int, int]] = []
        for count, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
            size *= count
            if stride == run and not dims:
                run *= count
            elif count > 1:
                dims.insert(0, (count, stride))
        piece = Piece(base + start, size, run, tuple(dims))
        if start < 0 or start + piece.extent > len(view):
            raise ValueError(f"a box at {start:,} reaches outside its {len(view):,} bytes")
        regions.append((_ScatteredRegion if dims else Region)(piece, view, writable))
    return regions
