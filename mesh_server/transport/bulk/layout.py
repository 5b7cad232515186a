"""Where scattered bytes lie in a process, and copies between two such layouts by the kernel."""

import bisect
import ctypes
import itertools
import marshal
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from mesh_server.transport.bulk.memory import address_of

HOST = -1
"""The device of ordinary memory."""

_MAX_RUNS = 1024  # Linux's IOV_MAX.

_Iovec = ctypes.c_size_t * 2
_libc = ctypes.CDLL(None)
_Copy = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t,
    ctypes.c_int,
    *[ctypes.c_void_p, ctypes.c_ulong] * 2,
    ctypes.c_ulong,
)
_readv, _writev = _Copy(("process_vm_readv", _libc)), _Copy(("process_vm_writev", _libc))


class Piece(NamedTuple):
    """The bytes of one tensor, as runs: equally long stretches of adjacent bytes."""

    address: int
    size: int
    run: int
    """The length of each run. It equals `size` in contiguous memory."""
    dims: tuple[tuple[int, int], ...] = ()
    """The count and the stride in bytes of each dimension that repeats the run, outermost first."""
    device: int = HOST
    """The index of its CUDA device, or `HOST`."""

    @property
    def extent(self) -> int:
        """The distance from its first byte to the end of its last."""
        return self.run + sum((count - 1) * stride for count, stride in self.dims)

    def add_runs(self, runs: "array[int]", start: int, stop: int) -> int:
        """Append the address and length of runs from `start`, and return the offset reached.

        That is `stop`, unless a system call could not take so many runs.
        """
        if not self.dims and len(runs) < 2 * _MAX_RUNS:
            runs.extend((self.address + start, stop - start))
            return stop
        while start < stop and (room := _MAX_RUNS - len(runs) // 2):
            index, skipped = divmod(start, self.run)
            address, outer = self.address, index
            for count, stride in reversed(self.dims):
                outer, at = divmod(outer, count)
                address += at * stride
            if skipped or stop - start < 2 * self.run:
                length = min(self.run - skipped, stop - start)
                runs.extend((address + skipped, length))
                start += length
                continue
            count, stride = self.dims[-1]
            whole = min(count - index % count, (stop - start) // self.run, room)
            row = array("Q", (address, self.run)) * whole
            if stride:
                row[::2] = array("Q", range(address, address + whole * stride, stride))
            runs.extend(row)
            start += whole * self.run
        return start


class SharedFile(NamedTuple):
    """A file that a process has mapped, and that the others of its host can map too."""

    path: str
    inode: int
    address: int
    """Where its first byte is in that process."""


class Layout:
    """Pieces of memory that count as one sequence of bytes, so that an offset names any of them."""

    def __init__(
        self,
        pieces: Sequence[tuple[object, ...]],
        starts: Sequence[int],
        file: tuple[str, int, int] | None = None,
    ) -> None:
        self.file = SharedFile(*file) if file else None
        """The file in which all the pieces lie, if there is one."""
        self._pieces = pieces  # Plain tuples, since a step looks at only a few of many.
        self._starts = starts
        self.size = starts[-1]

    @classmethod
    def of(cls, pieces: Sequence[Piece], file: SharedFile | None = None) -> Self:
        """Return the layout of these pieces, in their order."""
        return cls(pieces, [0, *itertools.accumulate([piece.size for piece in pieces])], file)

    @classmethod
    def of_view(cls, view: memoryview) -> Self:
        """Return the layout of a contiguous byte view. The caller keeps the view alive."""
        size = len(view)
        return cls([Piece(address_of(view) if size else 0, size, size)], (0, size))

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Read what `pack` gave in another process of the job."""
        return cls(*marshal.loads(data))

    def pack(self) -> bytes:
        """Return it as bytes."""
        file = (self.file.path, self.file.inode, self.file.address) if self.file else None
        return marshal.dumps((list(map(tuple, self._pieces)), list(self._starts), file))

    def piece(self, index: int) -> Piece:
        """Return one of its pieces."""
        return Piece._make(self._pieces[index])

    def parts(self, offset: int, size: int) -> Iterator[tuple[int, int, int]]:
        """Yield the index of each piece that a range touches, and the start and stop within it."""
        starts, end = self._starts, offset + size
        index = bisect.bisect_right(starts, offset) - 1
        while offset < end:
            if (stop := min(end, starts[index + 1])) > offset:
                yield index, offset - starts[index], stop - starts[index]
            offset, index = stop, index + 1

    def runs(self, offset: int, size: int) -> tuple["array[int]", int]:
        """Return a range's first runs as a C array of `struct iovec`, and the bytes they cover."""
        runs, covered = array("Q"), 0
        for index, start, stop in self.parts(offset, size):
            reached = self.piece(index).add_runs(runs, start, stop)
            covered += reached - start
            if reached < stop:
                break
        return runs, covered


def copy_across(
    pid: int, far: Layout, far_offset: int, near: Layout, near_offset: int, size: int, write: bool
) -> bool:
    """Copy from the process `pid` to this one, or the other way, without the GIL.

    Return False if the kernel refuses. A part may have been copied then.
    """
    move, done = _writev if write else _readv, 0
    while done < size:
        theirs, covered = far.runs(far_offset + done, size - done)
        ours, covered = near.runs(near_offset + done, covered)
        if move(pid, *_iovecs(ours), *_iovecs(theirs), 0) != covered:
            return False
        done += covered
    return True


def peeker(pid: int, address: int, size: int) -> Callable[[], bytes | None]:
    """Return a function that reads a few bytes of a process, or None if the kernel refuses."""
    seen = ctypes.create_string_buffer(size)
    near, far = _Iovec(ctypes.addressof(seen), size), _Iovec(address, size)
    return lambda: seen.raw if _readv(pid, near, 1, far, 1, 0) == size else None


def _iovecs(runs: "array[int]") -> tuple[int, int]:
    address, words = runs.buffer_info()
    return address, words // 2
