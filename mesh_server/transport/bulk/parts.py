"""Frees the pages of a segment that no process uses any more, while other parts of it are kept.

Every open file description of a segment holds a read lock on the bytes that it may still need: a
`Segment`'s on all of them, and that of `_Parts` on the parts that are alive. As with the pool's
`flock`, the kernel keeps those locks for as long as a socket, mapping or forked child refers to the
description. A range that nobody locks can therefore be cut out of the file.
"""

import contextlib
import fcntl
import mmap
import os
import resource
import weakref
from collections.abc import Iterator, Sequence

from mesh_server.transport.bulk import files, memory

MIN_SIZE = 2 << 20
"""A segment of this size or less is kept whole."""

Span = tuple[int, int]
"""The position of a part's first byte, and the one after its last."""

_MAX_DESCRIPTORS = 256
_RECENT = 8

# The callbacks of these weak references are methods of a dict, which no Ctrl-C can interrupt.
_sources: dict[weakref.ref[object], files.Owner] = {}
"""The file of each mapping that has yet to be decoded."""
_divided: dict[weakref.ref["_Parts"], None] = {}


def offer(mapping: memoryview, file: files.Owner) -> None:
    """Keep a mapping's descriptor for `divide` or `forget`, if there are descriptors to spare."""
    if len(mapping) > MIN_SIZE:
        spare = min(_MAX_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16)
        if len(_sources) + len(_divided) < spare:
            _sources[weakref.ref(mapping.obj, _sources.pop)] = file


def forget(mapping: memoryview) -> files.Owner | None:
    """Stop keeping a mapping's descriptor, and return it if it was kept."""
    return _sources.pop(weakref.ref(mapping.obj), None)


def divide(mapping: memoryview, spans: Sequence[Span]) -> list[memoryview] | None:
    """Return views of a segment that can be freed one by one, or None if that cannot be had.

    They are copy-on-write, and do not keep `mapping`. `spans` are ascending.
    """
    if file := forget(mapping):
        sweep(thorough=False)
        with contextlib.suppress(OSError):  # Out of descriptors or mappings.
            parts = _Parts(file.fileno(), len(mapping))
            views = list(map(parts.view, spans))
            _divided[weakref.ref(parts, _divided.pop)] = None
            return views
    return None


def sweep(*, thorough: bool = True) -> None:
    """Free the parts that have died. Unless `thorough`, retry only for the latest segments."""
    for age, reference in enumerate(reversed(list(_divided))):
        if (parts := reference()) and parts.sweep(retry=thorough or age < _RECENT):
            _divided.pop(reference, None)


class _Holder:
    """Lives as long as one part does."""

    def __init__(self, parts: "_Parts") -> None:
        self.parts = parts


class _Parts:
    """A mapping of a segment, through a file description of its own. Any thread may sweep it."""

    def __init__(self, fd: int, size: int) -> None:
        self.file: files.Owner | None = files.reopen(fd, os.O_RDWR)
        files.hold(self.file.fileno())
        self._mapping = memory.map_file(self.file.fileno(), size, shared=False)
        self._address = memory.address_of(self._mapping)
        self._alive: dict[weakref.ref[_Holder], Span] = {}
        self._swept_with = 0
        """How many parts were alive at the last sweep."""
        self._is_blocked = False
        """Whether another description locked some of what this one had given up."""

    def view(self, span: Span) -> memoryview:
        holder = _Holder(self)
        self._alive[weakref.ref(holder, self._alive.pop)] = span
        return memory.view_at(self._address + span[0], span[1] - span[0], holder)

    def sweep(self, *, retry: bool) -> bool:
        """Free what lies between the live parts. Return whether that was the last time.

        While most of the segment is in use it stays whole, since the pool will want its pages.
        """
        if len(self._alive) == self._swept_with and not (retry and self._is_blocked):
            return False
        alive, file = list(self._alive.values()), self.file  # In this order, in case of a fork.
        self._swept_with = len(alive)
        if file is None or 2 * sum(end - start for start, end in alive) > len(self._mapping):
            return file is None
        is_blocked, fd = False, file.fileno()
        with contextlib.suppress(OSError):  # The pages then stay until the last part dies.
            for start, end in _gaps(alive, os.fstat(fd).st_size):
                memory.discard(self._mapping[start:end])
                files.lock_range(fd, fcntl.F_UNLCK, start, end)
                is_blocked |= not files.free_unlocked(fd, start, end)
        self._is_blocked = is_blocked
        if len(alive) == 1 and not is_blocked:
            self.file = None
        return self.file is None


def _gaps(spans: list[Span], size: int) -> Iterator[Span]:
    """Yield the runs of whole pages that no span touches."""
    position = 0
    for start, end in [*spans, (size, size)]:
        if position < (start := start - start % mmap.PAGESIZE):
            yield position, start
        position = memory.round_up(end, mmap.PAGESIZE)


def _keep_all() -> None:
    """A forked child shares the descriptions and their locks, so neither side may give any up."""
    for reference in list(_divided):
        if parts := reference():
            parts.file = None
        _divided.pop(reference, None)


os.register_at_fork(before=_keep_all, after_in_parent=_keep_all, after_in_child=_keep_all)
os.register_at_fork(before=sweep)  # These run last to first.
