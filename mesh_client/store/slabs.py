"""Slabs: blocks of shared memory that a host's keeper owns, and its other procs map.

A slab starts with a stamp, which its keeper changes before it reuses or frees the memory. A reader
that finds the stamp unchanged after its copy has therefore read what it meant to.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from typing import TYPE_CHECKING, NamedTuple

from mesh_server.transport.bulk import memory
from mesh_server.transport.bulk.layout import SharedFile

if TYPE_CHECKING:
    import torch

ALIGNMENT = 64
"""Data starts this far into a slab, and each tensor at a multiple of it."""

_stamps = itertools.count(1)


class Slab(NamedTuple):
    """Names one use of a slab to the procs of its host."""

    path: str
    inode: int
    stamp: int


def aligned(size: int) -> int:
    """Round a size or an offset up to where a tensor may start."""
    return memory.round_up(size, ALIGNMENT)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides of a contiguous tensor."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


class Mapping:
    """A slab in this process."""

    def __init__(self, view: memoryview) -> None:
        self.bytes = view
        self._stamp = self.bytes[:8].cast("Q")
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    @property
    def stamp(self) -> int:
        """Tells this use of the slab from all others. Zero while it is unused."""
        return self._stamp[0]

    @stamp.setter
    def stamp(self, value: int) -> None:
        self._stamp[0] = value

    def view(
        self,
        dtype: torch.dtype,
        start: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
    ) -> torch.Tensor:
        """Return a tensor at the byte `start`. `strides` count elements, and default to dense."""
        if (whole := self._typed.get(dtype)) is None:
            import torch  # A keeper has no use for it.

            with torch.inference_mode(False):
                whole = self._typed[dtype] = torch.frombuffer(self.bytes, dtype=dtype)
        return whole.as_strided(shape, strides or dense_strides(shape), start // dtype.itemsize)


class OwnedSlab:
    """A slab as its keeper holds it."""

    def __init__(self, needed: int) -> None:
        self.size = aligned(needed + 4096)  # Plain values vary a little between versions.
        self._descriptor = memory.create_memfd()
        try:
            os.ftruncate(self._descriptor, self.size)
            self.mapping = Mapping(memory.map_file(self._descriptor, self.size, shared=True))
        except OSError:
            os.close(self._descriptor)
            raise
        path, inode = (
            f"/proc/{os.getpid()}/fd/{self._descriptor}",
            os.fstat(self._descriptor).st_ino,
        )
        self.file = SharedFile(path, inode, memory.address_of(self.mapping.bytes))

    def fits(self, needed: int) -> bool:
        """Whether it has room for that many bytes, and not much more."""
        return needed <= self.size <= needed + needed // 8 + 8192

    def begin_use(self) -> Slab:
        """Give it a new stamp, and return its name."""
        self.mapping.stamp = stamp = next(_stamps)
        return Slab(self.file.path, self.file.inode, stamp)

    def free(self) -> None:
        """Give its memory back now, though other procs may still have it mapped."""
        self.mapping.stamp = 0
        memory.punch_hole(self._descriptor, 0, self.size)
        os.close(self._descriptor)


class _MappedSlabs:
    """The slabs that this process has mapped. They stay so, since new pages are slow to touch."""

    def __init__(self) -> None:
        self._mappings: dict[tuple[str, int], Mapping] = {}
        self._lock = threading.Lock()

    def get(self, slab: Slab) -> Mapping:
        """Return a slab's mapping. `OSError` if it has been freed, or its keeper has ended."""
        with self._lock:
            if (key := (slab.path, slab.inode)) not in self._mappings:
                self._mappings[key] = Mapping(memory.map_open_file(*key))
            mapping = self._mappings[key]
        if mapping.stamp != slab.stamp:
            raise FileNotFoundError(f"{slab.path} has been freed")
        return mapping

    def forget_freed(self) -> None:
        """Unmap what no keeper holds any more. A killed keeper's memory is freed only by this."""
        with self._lock:
            self._mappings = {key: each for key, each in self._mappings.items() if _exists(*key)}


def check_held(slab: Slab) -> None:
    """Raise `FileNotFoundError` if a slab's keeper has freed it or ended. Its mappings stay."""
    if not _exists(slab.path, slab.inode):
        raise FileNotFoundError(f"{slab.path} has been freed")


def _exists(path: str, inode: int) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_ino == inode
    return False


mapped_slabs = _MappedSlabs()
