"""Registered memory: buffers of a proc that the other processes of its host read and write.

Each registration has a file in the job directory, which says where the memory is. A process that
copies the memory holds a shared `flock` on that file, and checks after locking that the file is
still in place. The owner ends a registration by renaming the file, and frees the memory once it can
lock the file exclusively.

A window is a file through which a transfer's bytes pass when the memory cannot be copied directly.
"""

import contextlib
import ctypes
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mesh_api.v1.memory_pb2 import OPERATION_READ, OPERATION_WRITE, ApplyRequest, BufferId
from mesh_server.model.errors import NotFoundError, RefusedError
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import MIB

KEY_BYTES = 16
MAX_STEP = 4 * MIB
"""The most that one `Memory.Apply` moves."""

_LAYOUT = struct.Struct("=QQQQ?")
_Span = ctypes.c_size_t * 2  # A `struct iovec`.

_libc = ctypes.CDLL(None)
_Copy = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t,
    ctypes.c_int,
    *[ctypes.c_void_p, ctypes.c_ulong] * 2,
    ctypes.c_ulong,
)
_readv, _writev = _Copy(("process_vm_readv", _libc)), _Copy(("process_vm_writev", _libc))


class Registration(NamedTuple):
    """The contents of a registration's file."""

    pid: int
    address: int
    """Zero for memory that only its owner can copy, such as a GPU's."""
    size: int
    key_address: int
    """Where the owner keeps the key, which distinguishes it from a later process with its pid."""
    writable: bool

    def pack(self) -> bytes:
        """Return the file's contents."""
        return _LAYOUT.pack(*self)

    def admit(self, request: ApplyRequest) -> None:
        """Raise unless `request` is a read or a write that may be done now."""
        start, size = request.offset, request.size
        if size > MAX_STEP or start + size > self.size:
            raise ValueError(
                f"{size:,} bytes at {start:,} are not one step of a buffer of {self.size:,}"
            )
        if request.operation == OPERATION_READ:
            return
        if request.operation != OPERATION_WRITE:
            raise ValueError(f"the operation {request.operation} is unknown")
        if not self.writable:
            raise ValueError("the buffer is read-only")
        if not request.HasField("window") and len(request.data) != size:
            raise ValueError(f"a write of {size:,} bytes came with {len(request.data):,}")
        if time.monotonic() >= request.expiry:
            raise RefusedError("the write came after its sender had given up")

    def is_reachable(self, key: bytes) -> bool:
        """Whether the owner is alive, and the kernel lets this process access its memory."""
        seen = ctypes.create_string_buffer(KEY_BYTES)
        near, far = _Span(ctypes.addressof(seen), KEY_BYTES), _Span(self.key_address, KEY_BYTES)
        copied = _readv(self.pid, near, 1, far, 1, 0) if self.address or not self.size else 0
        return copied == KEY_BYTES and seen.raw == key

    def copy(self, key: bytes, offset: int, local: int, size: int, *, write: bool) -> bool:
        """Copy to or from the address `local`, without the GIL. False if only the owner can."""
        near, far = _Span(local, size), _Span(self.address + offset, size)
        move = _writev if write else _readv
        return self.is_reachable(key) and move(self.pid, near, 1, far, 1, 0) == size


def directory_of(job_dir: JobDirectory, proc: ProcId) -> Path:
    """Return the directory of a proc's registrations and windows. It is removed with the proc."""
    return job_dir.path / f"{proc}.memory"


def path_of(job_dir: JobDirectory, name: BufferId) -> Path:
    """Return the file of a registration."""
    if len(name.key) != KEY_BYTES:
        raise ValueError(f"a key has {KEY_BYTES} bytes, not {len(name.key)}")
    return directory_of(job_dir, ProcId.from_proto(name.proc)) / name.key.hex()


def ended_path(path: Path) -> Path:
    """Return the name that an ended registration's file has until nobody copies its memory."""
    return path.with_suffix(".ended")


def is_kept(job_dir: JobDirectory, buffer: BufferId) -> bool:
    """Whether a registration is live, or has ended while a copy may still be under way."""
    path = path_of(job_dir, buffer)
    return path.exists() or ended_path(path).exists()


def window_of(job_dir: JobDirectory, name: BufferId) -> Path:
    """Return the file of a window. Its suffix keeps a registration from being opened as one."""
    return path_of(job_dir, name).with_suffix(".window")


def open_window(job_dir: JobDirectory, name: BufferId) -> BinaryIO:
    """Open a window, or raise `RefusedError` if its transfer is over."""
    try:
        return open(window_of(job_dir, name), "r+b")
    except FileNotFoundError:
        raise RefusedError("the step came after its sender had given up") from None


def ended_error() -> NotFoundError:
    """Return the error for a registration that has ended."""
    return NotFoundError("it was dropped, or its owner has ended")


@contextlib.contextmanager
def held(job_dir: JobDirectory, buffer: BufferId) -> Iterator[Registration]:
    """Keep a registration's memory from being freed. Raises `NotFoundError` if it has ended."""
    path = path_of(job_dir, buffer)
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        raise ended_error() from None
    try:
        if not (_try_lock(descriptor, fcntl.LOCK_SH) and path.exists()):
            raise ended_error()
        yield Registration(*_LAYOUT.unpack(os.read(descriptor, _LAYOUT.size)))
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child forked meanwhile would keep the lock.
        os.close(descriptor)


def is_idle(path: Path) -> bool:
    """Whether no process holds the ended registration whose file is `path`."""
    with open(path, "rb") as file:
        return _try_lock(file.fileno(), fcntl.LOCK_EX)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
