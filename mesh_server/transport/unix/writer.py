"""The sending half of a Unix link. It takes no lock, so a send may interrupt another send.

A hand-off to the I/O loop costs more than the rest of a call, so the sending thread writes a small
frame to the socket itself. The kernel takes such a write whole or not at all, so any number of
senders can share the socket. Large frames, and those that find the socket full, are queued for the
I/O loop. It may have to write half a frame, so it shuts the other senders out while it writes.
"""

import asyncio
import collections
import contextlib
import ctypes
import errno
import socket
import struct

from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.unix.framing import LENGTH
from mesh_server.transport.wakeup import Wakeup

RETRY_SECONDS = 0.05

_BATCH_SIZE = 256 * 1024
_FLAGS = int(socket.MSG_NOSIGNAL)

# Unlike the socket module, these keep the GIL: winning it back would cost more than the write.
# It also means that nothing runs between the reading of a `c_int` argument and the system call.
_libc = ctypes.PyDLL(None, use_errno=True)
_send, _sendmsg = _libc.send, _libc.sendmsg


def _largest_whole_write() -> int:
    """Return how much this kernel takes whole or not at all. Sandboxes may split any write."""
    size = 32 * 1024 - 1
    ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with ours, theirs, contextlib.suppress(BlockingIOError):
        if ours.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) < 3 * size:
            return 0
        while True:
            if ours.send(bytes(size)) < size:
                return 0
    return size


_WHOLE_WRITE = _largest_whole_write()


class FrameWriter:
    """Writes frames to one socket, in order. Any thread may `send`; the rest is for the loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._descriptor = -1
        self._direct = ctypes.c_int(-1)
        """The descriptor as senders see it. While they must queue it is -1, so writes fail."""
        self._queue: collections.deque[tuple[bytes, Segment | None]] = collections.deque()
        self._flush_soon = Wakeup(loop.call_soon_threadsafe, self._flush)
        self._closed = False

    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        """Write the frame now if that is possible, and otherwise queue it."""
        data = LENGTH.pack(len(frame)) + frame
        size = len(data)
        if size <= _WHOLE_WRITE and not self._queue:
            if segment is None:
                if _send(self._direct, data, size, _FLAGS) == size:
                    return
            elif _write(self._direct, data, segment) == size:
                return
        try:
            self._queue.append((data, segment))
            self._flush_soon.request()
        except BaseException:  # An interrupt must not leave the frame in the queue unnoticed.
            self._flush_soon.request()
            raise

    @property
    def flushed(self) -> bool:
        """Whether the kernel has every frame."""
        return self._closed or not self._queue

    def open(self, descriptor: int) -> None:
        """Start writing to a connected, non-blocking socket."""
        self._descriptor = descriptor
        self._flush()

    def close(self) -> None:
        """Drop what is queued, and all later frames. The socket may be closed afterwards."""
        self._closed, self._direct.value = True, -1
        self._queue.clear()
        if self._descriptor >= 0:
            self._loop.remove_writer(self._descriptor)

    def _flush(self) -> None:
        if self._closed:
            self._queue.clear()
        if self._closed or self._descriptor < 0:
            return
        self._direct.value = -1
        self._loop.remove_writer(self._descriptor)
        while self._queue:
            data, segment = self._next_batch()
            sent = _write(self._descriptor, data, segment)
            if sent >= 0:
                if sent < len(data):
                    self._queue.appendleft((data[sent:], None))
                continue
            code = ctypes.get_errno()
            if code in (errno.EPIPE, errno.ECONNRESET):  # The reading half will close the link.
                continue
            self._queue.appendleft((data, segment))
            if code == errno.EAGAIN:
                self._loop.add_writer(self._descriptor, self._flush)
            else:  # The kernel is short of memory, or has too many descriptors in flight.
                self._loop.call_later(RETRY_SECONDS, self._flush)
            return
        self._direct.value = self._descriptor

    def _next_batch(self) -> tuple[bytes, Segment | None]:
        """Join queued frames for one write. Only the first may have a segment."""
        first, segment = self._queue.popleft()
        parts, size = [first], len(first)
        while self._queue and size < _BATCH_SIZE and self._queue[0][1] is None:
            parts.append(self._queue.popleft()[0])
            size += len(parts[-1])
        return b"".join(parts), segment


class _Buffer(ctypes.Structure):
    """C's `struct iovec`."""

    _fields_ = (("base", ctypes.c_char_p), ("size", ctypes.c_size_t))


class _MessageHeader(ctypes.Structure):
    """C's `struct msghdr`."""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_size", ctypes.c_uint),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_size_t),
        ("control", ctypes.c_char_p),
        ("control_size", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


def _write(descriptor: int | ctypes.c_int, data: bytes, segment: Segment | None) -> int:
    """Write once, with the segment's descriptor. Returns the bytes taken, or -1 with `errno`."""
    if segment is None:
        return int(_send(descriptor, data, len(data), _FLAGS))
    rights = socket.CMSG_LEN(4), socket.SOL_SOCKET, socket.SCM_RIGHTS, segment.fd
    control, buffer = struct.pack("Niii0N", *rights), _Buffer(data, len(data))
    header = _MessageHeader(None, 0, ctypes.pointer(buffer), 1, control, len(control), 0)
    return int(_sendmsg(descriptor, ctypes.byref(header), _FLAGS))
