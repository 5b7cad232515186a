"""The lane: a link between two processes of one machine, over a plain Unix socket.

The sending thread writes to the socket itself, so a message costs no hand-off to the I/O loop.
Only when the socket is full do frames queue, and the loop then writes them in batches.
"""

import array
import asyncio
import collections
import ctypes
import itertools
import os
import socket
import threading
from collections.abc import Callable
from typing import Any, Protocol

from google.protobuf.message import DecodeError

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CALL, Frame
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link
from mesh_server.transport.unix.framing import LENGTH, Splitter, split

Taker = Callable[[Frame], bool]
"""Is offered a frame early, and says whether nothing is left to do about it."""

_Rights = list[tuple[int, int, bytes]]

READ_SIZE = 256 * 1024
_ONE_DESCRIPTOR = socket.CMSG_SPACE(4)
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC)
_SEND_FLAGS = int(socket.MSG_NOSIGNAL)
_TRUNCATED = int(socket.MSG_CTRUNC)
RETRY_SECONDS = 0.05
_ANSWERS_SIZE = 64 * 1024
_ONE_READ = [(_ANSWERS_SIZE, _ONE_DESCRIPTOR, _RECEIVE_FLAGS)]

# Linux takes a write of this size whole or not at all. So a KeyboardInterrupt in the sending
# thread cannot leave half a frame in the socket; larger frames are left to the loop.
_ATOMIC_WRITE = 32 * 1024

# `socket.send` lets go of the GIL, and winning it back from the I/O loop costs more than the write.
_send_holding_gil = ctypes.PyDLL(None).send
_decode = Frame.FromString


class Readers(Protocol):
    """Has a lane read when its socket has something."""

    lock: threading.RLock
    """Held while any lane of the process is read."""
    buffers: list[memoryview]
    """What lanes read into, under that lock."""

    def add(self, descriptor: int, lane: "UnixLink") -> None:
        """Watch a lane's socket."""

    def remove(self, descriptor: int) -> None:
        """Stop watching."""


class UnixLink(Link):
    """One end of a lane."""

    def __init__(self, loop: asyncio.AbstractEventLoop, readers: Readers) -> None:
        super().__init__()
        self._loop = loop
        self._readers = readers
        self._arrived: collections.deque[bytes] = collections.deque()
        self._broken: Exception | None = None
        self._unparsed: collections.deque[tuple[bytes, _Rights, int, Any]] = collections.deque()
        self._splitter = Splitter()
        self._descriptors: collections.deque[int | None] = collections.deque()
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None
        self._descriptor = -1
        self._outbox: collections.deque[tuple[bytes, Segment | None]] = collections.deque()

    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        """Write the frame now if the socket has room, and otherwise queue it."""
        data = LENGTH.pack(len(frame)) + frame
        size, sent, rights = len(data), 0, segment and _rights_to(segment)
        # A handler runs after a call, and may let go of the lock. So no call stands between
        # looking at the outbox and acting on what was seen.
        with self._lock:
            if self._socket and not self._outbox and size <= _ATOMIC_WRITE:
                if not rights:
                    sent = _send_holding_gil(self._descriptor, data, size, _SEND_FLAGS)
                else:
                    try:  # noqa: SIM105 (`suppress` is a call)
                        sent = self._socket.sendmsg([data], rights, _SEND_FLAGS)
                    except OSError:
                        pass  # The loop tries again, and knows what each error means.
            if sent == size or self.closed:
                return
            is_first = not self._outbox
            self._outbox += [(data[sent:], None) if sent > 0 else (data, segment)]
            if is_first and self._socket:
                self._loop.call_soon_threadsafe(self._flush)

    @property
    def locks(self) -> list[threading.RLock]:
        """The one that guards the outbox."""
        return [self._lock]

    @property
    def flushed(self) -> bool:
        """Whether the kernel has every frame."""
        return not self._outbox

    def connect(self, address: str) -> None:
        """Dial a lane socket. The kernel accepts at once, even if its owner is frozen."""
        if self.closed:
            return
        try:
            self.adopt(_dial(address))
        except BlockingIOError:
            self._loop.call_later(RETRY_SECONDS, self.connect, address)
        except OSError as error:
            self.close(f"could not connect: {error}")

    def adopt(self, connection: socket.socket) -> None:
        """Carry the lane over a connected socket."""
        connection.setblocking(False)
        with self._lock:
            self._socket, self._descriptor = connection, connection.fileno()
            self._flush()
        self._readers.add(connection.fileno(), self)

    def catch_up(self) -> None:
        """Read until the socket is empty."""
        with self._readers.lock:
            while self._receive():
                pass
        self.read()

    def _flush(self) -> None:
        with self._lock:
            if self._socket is None:
                return
            sent = 1
            while self._outbox and sent > 0:
                data, segment = self._next_write()
                sent = _write(self._socket, data, segment)
                if sent < len(data):
                    self._outbox.appendleft((data[sent:], None) if sent > 0 else (data, segment))
            if sent == 0:
                self._loop.add_writer(self._socket.fileno(), self._flush)
                return
            self._loop.remove_writer(self._socket.fileno())
            if sent < 0:
                self._loop.call_later(RETRY_SECONDS, self._flush)

    def _next_write(self) -> tuple[bytes, Segment | None]:
        first, segment = self._outbox.popleft()
        parts, size = [first], len(first)
        while self._outbox and size < READ_SIZE and self._outbox[0][1] is None:
            parts.append(self._outbox.popleft()[0])
            size += len(parts[-1])
        return b"".join(parts), segment

    def read(self) -> None:
        """Deliver what has arrived. On the I/O loop."""
        with self._readers.lock:
            self._receive()
            self._deliver(calls_only=False)
        if self._broken:
            self.close(str(self._broken) or repr(self._broken))

    def read_calls(self) -> None:
        """On an idle actor's thread: deliver CALLs, and leave the rest to the loop, in order."""
        with self._readers.lock:
            more = self._receive()
            self._deliver(calls_only=True)
            if more or self._arrived or self._broken:
                self.hand_over()

    def read_answers(self, take: Taker) -> None:
        """On a thread that waits for answers: offer `take` what has arrived, ahead of the loop.

        A signal handler may raise, or block, between any two steps of this. So one step reads and
        keeps the bytes, and they stay kept until every frame in them has been taken. The loop
        delivers whatever is still kept, in order, and may thus repeat what `take` has seen.
        """
        connection, unparsed = self._socket, self._unparsed
        if connection is None:
            return
        read_once = itertools.starmap(connection.recvmsg, _ONE_READ)
        try:
            with self._readers.lock:  # Python runs handlers after calls, so there is none in here.
                if self._socket is None:
                    return
                is_next = not (unparsed or self._arrived or self._splitter.partial)
                unparsed += read_once
                read = unparsed[-1]
        except BlockingIOError:
            return
        except ConnectionError:
            is_next = False
        if not (is_next and _is_all_taken(read[0], take)):
            self.hand_over()
            return
        with self._readers.lock:
            if unparsed and unparsed[0] is read:
                del unparsed[0]

    def hand_over(self) -> None:
        """Have the loop deliver what has arrived. Any thread may call."""
        self._loop.call_soon_threadsafe(self.catch_up)

    def _receive(self) -> bool:
        """Read once. Return whether the socket may hold more."""
        if self._socket is None or self._broken:
            return False
        buffers = self._readers.buffers
        try:
            while self._unparsed:
                self._parse(*self._unparsed.popleft()[:3])
            size, rights, flags, _ = self._socket.recvmsg_into(
                buffers, _ONE_DESCRIPTOR, _RECEIVE_FLAGS
            )
            self._parse(buffers[0][:size].tobytes(), rights, flags)
        except BlockingIOError:
            return False
        except Exception as error:
            self._broken = error
            return False
        return size == READ_SIZE or bool(rights or flags & _TRUNCATED)  # A descriptor ends a read.

    def _parse(self, data: bytes, rights: _Rights, flags: int) -> None:
        if rights:
            self._keep_descriptors(rights)
        if flags & _TRUNCATED:
            self._descriptors.append(None)
        if not data:
            raise ConnectionError("the other end closed it")
        self._arrived += self._splitter.feed(data)

    def _deliver(self, *, calls_only: bool) -> None:
        arrived = self._arrived
        try:
            while arrived:
                frame = _decode(arrived[0])
                if calls_only and frame.kind != FRAME_KIND_CALL:
                    return
                del arrived[0]
                segment = self._segment_of(frame) if frame.segment_size else None
                self.receiver.on_frame(frame, segment)
        except Exception as error:
            arrived.clear()
            self._broken = error

    def _keep_descriptors(self, rights: _Rights) -> None:
        for _, _, descriptors in rights:
            self._descriptors.extend(array.array("i", descriptors))

    def _segment_of(self, frame: Frame) -> Segment | None:
        descriptor = self._descriptors.popleft()
        if descriptor is None:  # This process had no room for it.
            frame.credit, frame.segment_size = frame.segment_size, 0
            return None
        return Segment(descriptor, frame.segment_size)

    def _release(self) -> None:
        with self._readers.lock, self._lock:
            connection, self._socket = self._socket, None
            self._outbox.clear()
            self._arrived.clear()
            while self._unparsed:
                self._keep_descriptors(self._unparsed.pop()[1])
        while self._descriptors:
            if (descriptor := self._descriptors.pop()) is not None:
                os.close(descriptor)
        if connection:
            self._readers.remove(connection.fileno())
            self._loop.remove_writer(connection.fileno())
            connection.close()


def _is_all_taken(data: bytes, take: Taker) -> bool:
    """Also false for an end of stream, for a read that may have left more, and for a segment."""
    frames, used = split(data)
    if not 0 < used == len(data) < _ANSWERS_SIZE:
        return False
    try:
        for encoded in frames:
            frame = _decode(encoded)
            if frame.segment_size or not take(frame):
                return False
    except DecodeError:
        return False
    return True


def _rights_to(segment: Segment) -> _Rights:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [segment.fd]).tobytes())]


def _write(connection: socket.socket, data: bytes, segment: Segment | None) -> int:
    """Return the bytes taken: 0 if the socket is full, and -1 if the kernel is short of room.

    Bytes for a peer that has gone count as taken. The reading side notices, and ends the link.
    """
    try:
        if segment is None:
            return connection.send(data, _SEND_FLAGS)
        return connection.sendmsg([data], _rights_to(segment), _SEND_FLAGS)
    except BlockingIOError:
        return 0
    except ConnectionError:
        return len(data)
    except OSError:
        return -1


def _dial(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection
