"""Raw memory: mapping files without holding a descriptor, and copying without holding the GIL."""

import ctypes
import mmap
import os
import sys
import threading

HUGE_PAGE = 2 << 20
"""The size of a transparent huge page, in bytes."""

MEMFD_NAME = "actormesh"

_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1
_MADV_COLLAPSE = 25
_PUNCH_HOLE_AND_KEEP_SIZE = 3
_MIN_UNLOCKED_COPY = 256 << 10
_MIN_SHARED_COPY = 32 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long)


class _PyBuffer(ctypes.Structure):
    """Room for a `Py_buffer`, whose layout is part of Python's stable ABI."""

    _fields_ = (("buf", ctypes.c_void_p), ("rest", ctypes.c_void_p * 10))


_get_buffer = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.py_object, ctypes.POINTER(_PyBuffer), ctypes.c_int
)(("PyObject_GetBuffer", ctypes.pythonapi))
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.POINTER(_PyBuffer))(
    ("PyBuffer_Release", ctypes.pythonapi)
)

# One type for every length: ctypes would otherwise build a class for each.
_Window = ctypes.c_char * sys.maxsize

ADDRESS_SPACE = memoryview(_Window.from_address(0)).cast("B")
"""This process's memory, indexed by address. The caller keeps alive what it reads or writes."""


def round_up(size: int, unit: int) -> int:
    """Return the least multiple of `unit` that is at least `size`."""
    return -(-size // unit) * unit


def address_of(view: memoryview) -> int:
    """Return where a contiguous view starts, even a read-only one. Valid while the view lives."""
    buffer = _PyBuffer()
    _get_buffer(view, buffer, 0)
    address: int = buffer.buf
    _release_buffer(buffer)
    return address


def view_at(address: int, size: int, owner: object) -> memoryview:
    """Return a view of `size` bytes at `address` that keeps their `owner` alive."""
    window = _Window.from_address(address)
    vars(window)["owner"] = owner
    return memoryview(window)[:size].cast("B")


def _last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def create_memfd() -> int:
    """Return the descriptor of a new, empty memfd. conda's Python lacks `os.memfd_create`."""
    fd: int = _libc.memfd_create(MEMFD_NAME.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise _last_error()
    return fd


def map_file(fd: int, size: int, *, shared: bool) -> memoryview:
    """Map a file's first `size` bytes, writable, until the last view of them dies.

    Python's own file mappings each keep a descriptor. Its anonymous ones do not, so the file is
    laid over one of those, which then unmaps both. The file starts on a huge page's boundary, so
    that the kernel can map 2 MiB at a time.
    """
    unit = HUGE_PAGE if size > HUGE_PAGE // 2 else mmap.PAGESIZE
    length = round_up(size, unit)
    region = memoryview(mmap.mmap(-1, length + unit - mmap.PAGESIZE, mmap.MAP_PRIVATE))
    base = address_of(region)
    start = round_up(base, unit)
    flags = _MAP_FIXED | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
    if _libc.mmap(start, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0) != start:
        raise _last_error()
    return region[start - base : start - base + size]


def map_open_file(path: str, inode: int) -> memoryview:
    """Map all of a file that another process has open, given as `/proc/PID/fd/N`.

    Descriptors and pids are reused, so this raises `FileNotFoundError` if it has another inode.
    """
    handle = os.open(path, os.O_PATH)
    try:
        if (status := os.fstat(handle)).st_ino != inode:
            raise FileNotFoundError(f"{path} has been closed")
        with open(f"/proc/self/fd/{handle}", "r+b", buffering=0) as file:
            return map_file(file.fileno(), status.st_size, shared=True)
    finally:
        os.close(handle)


def make_huge(view: memoryview) -> bool:
    """Ask Linux (6.1 or later) to back part of a shared mapping with huge pages; say if it did."""
    return bool(_libc.madvise(address_of(view), len(view), _MADV_COLLAPSE) == 0)


def discard(view: memoryview) -> None:
    """Drop the pages of a private mapping, with what was written to them. It starts on a page."""
    if view:
        _libc.madvise(address_of(view), len(view), mmap.MADV_DONTNEED)


def punch_hole(fd: int, start: int, size: int) -> None:
    """Free a range of a file, which then reads as zeros."""
    if _libc.fallocate(fd, _PUNCH_HOLE_AND_KEEP_SIZE, start, size):
        raise _last_error()


def copy(target: memoryview, source: memoryview, keep: object = None) -> None:
    """Copy between byte views of equal length. Other threads run meanwhile if they are long.

    A second thread shares the longest copies. If an interrupt ends the call first, that thread
    holds `keep` until it has stopped writing.
    """
    if len(source) < _MIN_UNLOCKED_COPY or len(source) != len(target):
        target[:] = source
    elif len(source) < _MIN_SHARED_COPY or len(os.sched_getaffinity(0)) < 2:
        _move(target, source)
    else:
        _move_in_halves(target, source, keep)


def private_copy(source: memoryview, alignment: int) -> memoryview:
    """Return a copy of a byte view in ordinary memory, starting on a multiple of `alignment`."""
    room = memoryview(bytearray(len(source) + alignment))
    start = -address_of(room) % alignment
    target = room[start : start + len(source)]
    copy(target, source)
    return target


def _move(target: memoryview, source: memoryview, keep: object = None) -> None:
    ctypes.memmove(address_of(target), address_of(source), len(source))


def _move_in_halves(target: memoryview, source: memoryview, keep: object) -> None:
    half = len(source) // 2
    helper = threading.Thread(target=_move, args=(target[half:], source[half:], keep), name="copy")
    try:
        helper.start()
    except RuntimeError:  # Out of threads, or the interpreter is exiting.
        _move(target, source)
        return
    _move(target[:half], source[:half])
    helper.join()
