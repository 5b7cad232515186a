"""The descriptors of shared memory, and the locks by which a process says that it needs some."""

import fcntl
import itertools
import os
import select
import struct
from collections.abc import Callable

from mesh_server.transport.bulk import memory

# An epoll object closes any descriptor when it is collected, silently and in C. A file object would
# warn, and a finalizer written in Python would swallow a Ctrl-C that arrives while it runs.
Owner = select.epoll

_FLOCK = struct.Struct("hhqqi4x")  # The type, whence, start, length and pid of a `struct flock`.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37  # conda's Python lacks these names.


def open_owned(opener: Callable[..., int], *args: object) -> Owner:
    """Give what `opener` returns an owner, with no bytecode in between for a Ctrl-C to hit."""
    return next(map(Owner.fromfd, itertools.starmap(opener, [args])))


def reopen(fd: int, flags: int) -> Owner:
    """Open a file again, which gives a file description with locks of its own."""
    return open_owned(os.open, f"/proc/self/fd/{fd}", flags)


def hold(fd: int) -> None:
    """Keep a file from being reused, or its pages freed, while the description lives."""
    fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    lock_range(fd, fcntl.F_RDLCK, 0, 0)


def lock_range(fd: int, kind: int, start: int, end: int) -> None:
    """Set the description's lock on some bytes. An empty range means all from `start` on."""
    fcntl.fcntl(fd, _F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, start, end - start, 0))


def free_unlocked(fd: int, start: int, end: int) -> bool:
    """Free the pages of a range that no other description locks. Return whether that was all."""
    ranges, is_all = [(start, end)], True
    while ranges:
        start, end = ranges.pop()
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
        kind, _, first, length, _ = _FLOCK.unpack(fcntl.fcntl(fd, _F_OFD_GETLK, query))
        if kind == fcntl.F_UNLCK:
            memory.punch_hole(fd, start, end - start)
        else:
            rest = (start, first), (first + length if length else end, end)
            ranges += [(low, high) for low, high in rest if low < high]
            is_all = False
    return is_all
