"""Pooled shared memory for large messages. Receivers never have to say that they are done.

The pool owns memfds. For each message it opens a memfd anew, read-only, and takes a shared `flock`
on that open file description: this is the `Segment`. The kernel keeps the lock while the
description is in any descriptor table, socket or mapping of any process. So a memfd may be written
again exactly when an exclusive lock can be had, whoever has forked or died in between.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import time
from collections.abc import Iterator

from mesh_server.model.errors import ProtocolError
from mesh_server.transport.bulk import files, in_place, memory, parts
from mesh_server.transport.bulk.memory import HUGE_PAGE, round_up

POOL_SIZE = 16
"""The most memfds, and so descriptors, that a process's pool keeps."""

IDLE_SECONDS = 10.0
"""How long a memfd that nobody uses is kept."""

_HUGE_PAGE_SECONDS = 0.001  # About what as many small pages cost to fill and to map.
_MACHINE_MEMORY = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
_REMEDIES = {
    errno.EMFILE: "this process is out of file descriptors (see `ulimit -n`)",
    errno.ENFILE: "this machine is out of file descriptors",
    errno.ENOMEM: "out of memory, address space or mappings (see vm.max_map_count)",
    errno.ENOSPC: "out of memory",
}


def _failure(action: str, size: int, cause: OSError) -> OSError:
    reason = _REMEDIES.get(cause.errno or 0, cause.strerror)
    return OSError(cause.errno, f"cannot {action} {size:,} bytes of shared memory: {reason}")


class Segment:
    """The first `size` bytes of a memfd, which only `take` lets a receiver change.

    Owns `fd` and closes it when collected. Any thread may use a segment and its mappings.
    """

    __slots__ = ("__weakref__", "_owner", "fd", "size")

    def __init__(self, fd: int | files.Owner, size: int) -> None:
        self._owner = files.Owner.fromfd(fd) if isinstance(fd, int) else fd
        self.fd = self._owner.fileno()
        self.size = size

    @property
    def path(self) -> str:
        """Where the user's other processes can `open_shared` this segment, while it lives."""
        return f"/proc/{os.readlink('/proc/self')}/fd/{self.fd}"

    def map(self) -> memoryview:
        """Return a writable copy-on-write view, which outlives `self`.

        However many views there are, they hold only a few descriptors, for `parts.divide`.
        """
        self.check_size()
        if not self.size:
            return memoryview(bytearray())
        try:
            mapping = memory.map_file(self.fd, self.size, shared=False)
        except OSError as error:
            raise _failure("map", self.size, error) from None
        parts.offer(mapping, self._owner)
        return mapping

    def take(self) -> memoryview:
        """Do as `map`, for a message's only receiver. Writing to the view may change the file."""
        self.check_size()
        if (mapping := in_place.map_file(self.fd, self.size)) is None:
            return self.map()
        parts.offer(mapping, self._owner)
        return mapping

    def chunks(self, limit: int) -> Iterator[bytes]:
        """Yield the contents in pieces of at most `limit` bytes."""
        if limit < 1:
            raise ValueError(f"a chunk must hold at least one byte, not {limit}")
        self.check_size()
        offset = 0
        while offset < self.size:
            chunk = os.pread(self.fd, min(limit, self.size - offset), offset)
            offset += len(chunk)
            yield chunk

    def check_size(self) -> None:
        """Raise `ProtocolError` if the file is too short: touching such a mapping is a SIGBUS."""
        actual = os.fstat(self.fd).st_size
        if not 0 <= self.size <= actual:
            raise ProtocolError(f"a segment of {self.size:,} bytes is in a file of {actual:,}")


def open_shared(path: str, size: int) -> Segment | None:
    """Return the segment that another process holds at `path`, or None if it cannot be had."""
    with contextlib.suppress(OSError, ValueError):
        if os.readlink(path).startswith(f"/memfd:{memory.MEMFD_NAME}"):
            segment = Segment(files.open_owned(os.open, path, os.O_RDONLY), size)
            files.hold(segment.fd)
            segment.check_size()
            return segment
    return None


class _Memfd:
    """A sparse file in memory, with a mapping to write through."""

    def __init__(self, capacity: int) -> None:
        self._owner = files.open_owned(memory.create_memfd)
        self._fd = self._owner.fileno()
        os.ftruncate(self._fd, capacity)
        self._view = memory.map_file(self._fd, capacity, shared=True)
        self._backed = 0
        self._huge = capacity >= HUGE_PAGE
        self._is_new = True
        """Whether no message has been written to it yet, but for the present one."""
        self._put_off_from: int | None = None
        """Where its first message went on in small pages, because huge ones were slow to come."""
        self.capacity = capacity
        self.last_busy = time.monotonic()

    def lease(self, size: int) -> Segment | None:
        """Return a segment that keeps this file busy, or None if it is busy already."""
        segment = Segment(files.reopen(self._fd, os.O_RDONLY), size)
        if not _try_exclusive(segment.fd):
            return None
        files.hold(segment.fd)
        if os.fstat(self._fd).st_blocks * 512 < self._backed:  # A receiver has freed some pages.
            self._backed = 0
        self.last_busy = time.monotonic()
        self._is_new = self._is_new and not self._backed
        if (start := self._put_off_from) is not None:  # It is reused, so huge pages will pay.
            self._backed, self._huge, self._put_off_from = min(self._backed, start), True, None
            with contextlib.suppress(OSError):  # The small pages are then copied into them.
                memory.punch_hole(self._fd, start, self.capacity - start)
        return segment

    def busy(self) -> bool:
        """Say whether any process can still reach a segment of this file. Opens nothing."""
        try:
            return not _try_exclusive(self._fd)
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)

    def write(self, lease: Segment, offset: int, data: memoryview) -> None:
        """Store `data`. Only the holder of a new lease may, and it writes from front to back."""
        end = offset + len(data)
        if end > self._backed and self._huge:
            self._back_with_huge_pages(round_up(end, HUGE_PAGE))
        if end <= self._backed:
            memory.copy(self._view[offset:end], data, keep=lease)
            return
        # New small pages come faster from a write than from faults, and can fail without a signal.
        while offset < end:
            offset += os.pwrite(self._fd, data[offset - end :], offset)
        self._backed = end

    def reserve(self, end: int) -> memoryview:
        """Return the first `end` bytes for the holder of a new lease to write, from front to back.

        They are backed by memory now, since a fault that found none would be a signal.
        """
        if end > self._backed and self._huge:
            self._back_with_huge_pages(round_up(end, HUGE_PAGE))
        if end > self._backed:
            os.posix_fallocate(self._fd, self._backed, end - self._backed)
            self._backed = end
        return self._view[:end]

    def _back_with_huge_pages(self, end: int) -> None:
        """Back the file up to `end`, in growing steps, unless huge pages fail or are slow.

        A virtual machine's host takes free huge pages away, and is slow to give them back. Small
        pages are then several times quicker for one message, though not for a file that is reused.
        """
        while self._huge and (start := self._backed) < end:
            stop, began = min(end, max(2 * start, HUGE_PAGE)), time.thread_time()
            for page in range(start, stop, HUGE_PAGE):  # The kernel skips a range with no page.
                os.posix_fallocate(self._fd, page, 1)
            self._huge = memory.make_huge(self._view[start:stop])
            if self._huge:
                self._backed = stop
                allowed = _HUGE_PAGE_SECONDS * (1 + (stop - start) // HUGE_PAGE)
                if self._is_new and stop < self.capacity and time.thread_time() - began > allowed:
                    self._huge, self._put_off_from = False, stop


def _try_exclusive(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _capacity_for(size: int) -> int:
    """Round up, by about an eighth, so that messages of similar sizes can share a file."""
    unit = HUGE_PAGE if size > HUGE_PAGE // 2 else mmap.PAGESIZE
    return round_up(max(size, 1), max(unit, 1 << size.bit_length() >> 4))


class _Pool:
    """The memfds of this process, least recently leased first. Any thread may use it.

    It needs no lock, because only the kernel knows which memfds are in use. An exception at any
    point, even a `KeyboardInterrupt`, leaves nothing to repair. When two threads race, the pool
    may forget a memfd, which is safe: its memory is freed with its last user.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every memfd. A forked child must, as they remain its parent's."""
        self._files: list[_Memfd] = []

    def lease(self, size: int) -> tuple[_Memfd, Segment]:
        """Return a file to write `size` bytes to, and the segment that reserves it."""
        capacity = _capacity_for(size)
        fitting = [file for file in self._files[::-1] if size <= file.capacity <= 2 * capacity]
        for file in sorted(fitting, key=lambda file: file.capacity):
            if not file.busy() and (segment := file.lease(size)):
                break
        else:
            file = _Memfd(capacity)
            segment = file.lease(size)
            assert segment is not None
        others = [other for other in self._files if other is not file]
        self._files = [*others, file][-POOL_SIZE:]
        return file, segment

    def trim(self, idle_seconds: float) -> None:
        """Forget the files that have not been seen busy for `idle_seconds`."""
        now = time.monotonic()
        for file in self._files:
            if file.busy():
                file.last_busy = now
        self._files = [file for file in self._files if now - file.last_busy <= idle_seconds]


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.reset)


def trim(idle_seconds: float = IDLE_SECONDS) -> None:
    """Free the pooled memory that has been idle for `idle_seconds`. Call it every few seconds."""
    parts.sweep()
    _pool.trim(idle_seconds)


class SegmentWriter:
    """Fills a segment of `size` bytes from the process's pool. Dropping it returns the memory.

    Never waits for a segment to come free. Raises `OSError` when out of memory or descriptors.
    """

    def __init__(self, size: int) -> None:
        if size < 0:
            raise ValueError(f"a segment cannot have {size} bytes")
        self._size = size
        self._offset = 0
        try:
            if size > _MACHINE_MEMORY:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._lease: tuple[_Memfd, Segment] | None = _pool.lease(size)
        except OSError as error:
            raise _failure("allocate", size, error) from None

    @property
    def remaining(self) -> int:
        """The number of bytes still to be written."""
        return self._size - self._offset

    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Append a contiguous buffer."""
        file, segment = self._open_lease()
        view = memoryview(data).cast("B")
        if len(view) > self.remaining:
            raise ValueError(f"cannot write {len(view):,} bytes: {self.remaining:,} remain")
        try:
            file.write(segment, self._offset, view)
        except OSError as error:
            raise _failure("allocate", self._size, error) from None
        self._offset += len(view)

    def reserve(self, limit: int) -> memoryview:
        """Return room for up to `limit` more bytes, to be written in place before `advance`."""
        file, _ = self._open_lease()
        try:
            return file.reserve(self._offset + min(limit, self.remaining))[self._offset :]
        except OSError as error:
            raise _failure("allocate", self._size, error) from None

    def advance(self, count: int) -> memoryview:
        """Take `count` reserved bytes as written, and return all that is, to be read.

        That view is good while this writer is unfinished, or its segment lives.
        """
        self._offset += count
        return self._open_lease()[0].reserve(self._offset)

    def finish(self) -> Segment:
        """Return the segment, once every byte of it is written. The writer is then spent."""
        _, segment = self._open_lease()
        if self.remaining:
            raise ValueError(f"{self.remaining:,} of a segment's {self._size:,} bytes are missing")
        self._lease = None
        return segment

    def _open_lease(self) -> tuple[_Memfd, Segment]:
        if self._lease is None:
            raise ValueError("this segment is already finished")
        return self._lease
