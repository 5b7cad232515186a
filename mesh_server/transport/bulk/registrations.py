"""Registered memory: buffers of a proc that the other processes of its host read and write.

Each registration has a file in the job directory, which holds the layout of its memory: one
tensor or many. A process that copies the memory holds a shared `flock` on that file, and checks
after locking that the file is still in place. The owner ends a registration by renaming the file,
and frees the memory once it can lock the file exclusively.

A window is a file through which a transfer's bytes pass when the memory cannot be copied directly.
"""

import contextlib
import ctypes
import fcntl
import functools
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from mesh_api.v1.memory_pb2 import OPERATION_READ, OPERATION_WRITE, ApplyRequest, BufferId
from mesh_server.model.errors import NotFoundError, RefusedError
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import MIB
from mesh_server.transport.bulk.layout import Layout, copy_across, peeker
from mesh_server.transport.bulk.memory import map_open_file

KEY_BYTES = 16
MAX_STEP = 4 * MIB
"""The most that one request moves in a message or through a window."""

FREE_POLL_SECONDS = 0.001

# The owner's pid, the address of its copy of the key, and the flags `writable` and `is_on_host`.
_HEADER = struct.Struct("=QQ??")


class RegistrationFile:
    """The owner's side of a registration. The memory must stay in place until it `is_idle`."""

    def __init__(self, job_dir: JobDirectory, host: int, proc: ProcId) -> None:
        self.name = new_name(host, proc)
        self.path = path_of(job_dir, self.name)
        self._key = ctypes.create_string_buffer(self.name.key)

    def publish(self, layout: Layout, *, writable: bool, is_on_host: bool) -> None:
        """Let other processes find the memory. Only the owner copies what is not `is_on_host`."""
        header = _HEADER.pack(os.getpid(), ctypes.addressof(self._key), writable, is_on_host)
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_bytes(header + layout.pack())

    def end(self) -> None:
        """Put the memory out of reach of new copies. It can be repeated."""
        with contextlib.suppress(FileNotFoundError):  # Moved already, or the job has ended.
            self.path.rename(_ended_path(self.path))

    def is_idle(self) -> bool:
        """After `end`, whether the last copy has finished."""
        try:
            with open(_ended_path(self.path), "rb") as file:
                return _try_lock(file.fileno(), fcntl.LOCK_EX)
        except FileNotFoundError:
            return True

    def remove(self) -> None:
        """Remove the file of an ended registration whose memory nothing touches any more."""
        _ended_path(self.path).unlink(missing_ok=True)


class Registration:
    """A registration, opened by a process that copies its memory. Use it on one thread.

    Raises:
        NotFoundError: It has ended.
    """

    def __init__(self, job_dir: JobDirectory, buffer: BufferId) -> None:
        self.path = path_of(job_dir, buffer)
        self._key, self._name = buffer.key, bytes(self.path)
        try:
            header, self._layout = _contents(self.path)
            self._file = open(self.path, "rb", buffering=0)  # noqa: SIM115 (`__exit__` closes it)
        except FileNotFoundError:
            raise ended_error() from None
        self._pid, key_address, self._writable, self._is_on_host = _HEADER.unpack(header)
        self.size = self._layout.size
        # A later process with the owner's pid has other bytes at the address of the key.
        self._peek_at_key = peeker(self._pid, key_address, KEY_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep the memory from being freed. Raises `NotFoundError` if the registration ended."""
        try:
            if not (
                _try_lock(self._file.fileno(), fcntl.LOCK_SH) and os.access(self._name, os.F_OK)
            ):
                raise ended_error()
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # A child forked meanwhile would keep the lock.

    def admit(self, request: ApplyRequest, limit: int = MAX_STEP) -> None:
        """Raise unless `request` reads or writes at most `limit` bytes, and may be done now."""
        start, size = request.offset, request.size
        if size > limit or start + size > self.size:
            raise ValueError(
                f"{size:,} bytes at {start:,} are not one step of a buffer of {self.size:,}"
            )
        if request.operation == OPERATION_READ:
            return
        if request.operation != OPERATION_WRITE:
            raise ValueError(f"the operation {request.operation} is unknown")
        if not self._writable:
            raise ValueError("the buffer is read-only")
        if not time.monotonic() < request.expiry:
            raise RefusedError("the write came after its sender had given up")

    def is_reachable(self) -> bool:
        """Whether the owner is alive, and the kernel lets this process access its memory."""
        return bool(self._is_on_host and self._peek_at_key() == self._key)

    def copy(self, offset: int, near: Layout, near_offset: int, size: int, *, write: bool) -> bool:
        """Copy to or from memory of this process, without the GIL. False if only the owner can."""
        with self.held():
            return self.is_reachable() and copy_across(
                self._pid, self._layout, offset, near, near_offset, size, write
            )

    def mapped(self, offset: int, size: int) -> list[memoryview] | None:
        """Return a range as views of this process, if it lies in long runs of a shared file.

        A socket can then take it or fill it with no copy in between. Use them only while `held`.
        """
        layout, file = self._layout, self._layout.file
        if file is None:
            return None
        parts = [(layout.piece(at), start, stop) for at, start, stop in layout.parts(offset, size)]
        if any(piece.dims for piece, _, _ in parts):
            return None
        try:
            view = map_open_file(file.path, file.inode)
        except OSError:
            return None
        return [view[piece.address - file.address :][start:stop] for piece, start, stop in parts]


def new_name(host: int, proc: ProcId) -> BufferId:
    """Return a name for a registration or a window that was never used before."""
    return BufferId(host=host, proc=proc.to_proto(), key=os.urandom(KEY_BYTES))


def directory_of(job_dir: JobDirectory, proc: ProcId) -> Path:
    """Return the directory of a proc's registrations and windows. It is removed with the proc."""
    return job_dir.path / f"{proc}.memory"


def path_of(job_dir: JobDirectory, name: BufferId) -> Path:
    """Return the file of a registration."""
    if len(name.key) != KEY_BYTES:
        raise ValueError(f"a key has {KEY_BYTES} bytes, not {len(name.key)}")
    return directory_of(job_dir, ProcId.from_proto(name.proc)) / name.key.hex()


def is_kept(job_dir: JobDirectory, buffer: BufferId) -> bool:
    """Whether a registration is live, or has ended while a copy may still be under way."""
    path = path_of(job_dir, buffer)
    return path.exists() or _ended_path(path).exists()


def window_of(job_dir: JobDirectory, name: BufferId) -> Path:
    """Return the file of a window. Its suffix keeps a registration from being opened as one."""
    return path_of(job_dir, name).with_suffix(".window")


def data_of(job_dir: JobDirectory, request: ApplyRequest) -> memoryview:
    """Return the bytes of a write, from its window or its message."""
    data = request.data
    if request.HasField("window"):
        with _open_window(job_dir, request.window) as window:
            data = window.read(min(request.size, MAX_STEP))
    if len(data) != request.size:
        raise ValueError(f"a write of {request.size:,} bytes came with {len(data):,}")
    return memoryview(data)


def deliver(job_dir: JobDirectory, request: ApplyRequest, data: memoryview) -> bytes:
    """Put the bytes of a read in its window. Return what its response must carry."""
    if not request.HasField("window"):
        return bytes(data)
    with _open_window(job_dir, request.window) as window:
        window.write(data)
    return b""


def ended_error() -> NotFoundError:
    """Return the error for a registration that has ended."""
    return NotFoundError("it was dropped, or its owner has ended")


@functools.lru_cache(maxsize=8)
def _contents(path: Path) -> tuple[bytes, Layout]:
    """Read a registration's file, which never changes. Each step of a transfer needs it."""
    data = path.read_bytes()
    return data[: _HEADER.size], Layout.unpack(data[_HEADER.size :])


def _open_window(job_dir: JobDirectory, name: BufferId) -> BinaryIO:
    try:
        return open(window_of(job_dir, name), "r+b")
    except FileNotFoundError:
        raise RefusedError("the step came after its sender had given up") from None


def _ended_path(path: Path) -> Path:
    """Return the name that an ended registration's file has until nobody copies its memory."""
    return path.with_suffix(".ended")


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
