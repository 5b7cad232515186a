"""Maps a segment that has only one receiver, so that writing to it copies nothing.

In a copy-on-write mapping each page that is written costs a fault, which makes an in-place
operation on a large tensor ten times slower. A segment's only receiver may write the file itself.
A forked child would share such a mapping, so before a fork each is made copy-on-write after all.
"""

import ctypes
import mmap
import os
import threading
import weakref

from mesh_server.transport.bulk import files, memory

MIN_SIZE = 4 << 20
"""Smaller segments are not worth a descriptor."""

MAX_MAPPINGS = 8
"""The most such mappings, and so descriptors, that a process has at a time."""

_READ_AND_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_PRIVATE_AND_FIXED = mmap.MAP_PRIVATE | 0x10

_mmap = ctypes.CDLL(None).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)

_no_forks = threading.RLock()
"""Held during a fork, and while a mapping is made."""

_shared: dict[weakref.ref[object], tuple[files.Owner, int, int]] = {}
"""The file, address and size of each shared mapping. The dict's own method removes dead ones."""


def map_file(fd: int, size: int) -> memoryview | None:
    """Map a segment that no other process will read. None if it must be copy-on-write.

    Call it on the I/O loop, where no signal handler can leave the lock held.
    """
    if size < MIN_SIZE or len(_shared) >= MAX_MAPPINGS or not _no_forks.acquire(blocking=False):
        return None
    try:
        file = files.reopen(fd, os.O_RDWR)
        files.hold(file.fileno())
        mapping = memory.map_file(file.fileno(), size, shared=True)
        _shared[weakref.ref(mapping.obj, _shared.pop)] = file, memory.address_of(mapping), size
    except OSError:
        return None
    finally:
        _no_forks.release()
    return mapping


def make_private() -> None:
    """Make every such mapping copy-on-write. Its contents stay, even if threads are writing it.

    Call this before a device is given the pages of one, since it would not follow a later change.
    """
    with _no_forks:
        for reference in list(_shared):
            if (region := reference()) is not None and (entry := _shared.pop(reference, None)):
                file, start, size = entry
                length, fd = memory.round_up(size, memory.HUGE_PAGE), file.fileno()
                if _mmap(start, length, _READ_AND_WRITE, _PRIVATE_AND_FIXED, fd, 0) != start:
                    raise MemoryError(f"cannot map {size:,} bytes of a message copy-on-write")
                del region  # Only now may it be unmapped.


os.register_at_fork(before=make_private)  # These run last to first.
os.register_at_fork(
    before=_no_forks.acquire, after_in_parent=_no_forks.release, after_in_child=_no_forks.release
)
