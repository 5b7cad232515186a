"""A link between two processes of one machine, over a plain Unix socket."""

import array
import asyncio
import collections
import itertools
import os
import socket
import threading
from typing import Any, Protocol

from google.protobuf.message import DecodeError

from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.model.errors import ProtocolError
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler
from mesh_server.transport.unix.framing import LENGTH, Splitter, split
from mesh_server.transport.unix.writer import RETRY_SECONDS, FrameWriter

READ_SIZE = 256 * 1024

_Rights = list[tuple[int, int, bytes]]

_ONE_DESCRIPTOR = socket.CMSG_SPACE(4)
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_CTRUNC)
_READ_AHEAD_SIZE = 64 * 1024
_ONE_READ_AHEAD = [(_READ_AHEAD_SIZE, _ONE_DESCRIPTOR, _RECEIVE_FLAGS)]

_decode = Frame.FromString
_length_of = LENGTH.unpack_from


class Poller(Protocol):
    """What the Unix links of one proc or host agent share. It has each read when it has data."""

    lock: threading.RLock
    """Held while any of the links is read, which keeps the bytes of each in order."""
    main_thread_has_lock: bool
    buffers: list[memoryview]
    """What the I/O loop reads into."""
    on_error: ErrorHandler

    def add(self, descriptor: int, link: "UnixLink") -> None:
        """Watch a link's socket."""

    def remove(self, descriptor: int) -> None:
        """Stop watching a socket."""


class UnixLink(Link):
    """One end of a Unix link. The I/O loop reads it, and the main thread may read ahead."""

    def __init__(self, loop: asyncio.AbstractEventLoop, poller: Poller) -> None:
        super().__init__()
        self._loop = loop
        self._poller = poller
        self._socket: socket.socket | None = None
        self._writer = FrameWriter(loop)
        vars(self)["send"] = self._writer.send  # Saves a Python call for every frame.
        self._read_ahead: collections.deque[tuple[bytes, _Rights, int, Any]] = collections.deque()
        """Results of the main thread's `recvmsg`, until all their frames have been delivered."""
        self._splitter = Splitter()
        self._descriptors: collections.deque[int | None] = collections.deque()

    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        """Write the frame now if the socket has room, and otherwise queue it."""
        self._writer.send(frame, segment)

    @property
    def flushed(self) -> bool:
        """Whether the kernel has every frame."""
        return self._writer.flushed

    def connect(self, address: str) -> None:
        """Dial a Unix socket. The kernel accepts at once, even if its owner is frozen."""
        if self.closed:
            return
        try:
            connection = _dial(address)
        except BlockingIOError:
            self._loop.call_later(RETRY_SECONDS, self.connect, address)
        except OSError as error:
            self.close(f"could not connect: {error}")
        else:
            self.adopt(connection)

    def adopt(self, connection: socket.socket) -> None:
        """Carry the link over a connected socket."""
        connection.setblocking(False)
        self._socket = connection
        self._writer.open(connection.fileno())
        self._poller.add(connection.fileno(), self)

    def catch_up(self) -> None:
        """Read and deliver until the socket is empty."""
        while self.read():
            pass

    def read(self) -> bool:
        """Read once on the I/O loop, and deliver. Returns whether the socket may hold more."""
        try:
            with self._poller.lock:
                while self._read_ahead:
                    self._deliver(*self._read_ahead.popleft()[:3])
                return self._receive()
        except ProtocolError as error:
            self.close(str(error))
        except Exception as error:
            self._poller.on_error(error)
        return False

    def read_ahead(self) -> None:
        """Read once on the main thread, and offer the frames to `try_frame`.

        A signal handler may raise, or wait, between any two steps of this. So a single step reads
        the bytes and keeps them, and they stay kept until all their frames have been taken. The
        I/O loop delivers whatever is still kept, and so may repeat what `try_frame` has seen.
        """
        connection, kept, poller = self._socket, self._read_ahead, self._poller
        if connection is None:
            return
        read_once = itertools.starmap(connection.recvmsg, _ONE_READ_AHEAD)
        try:
            # Python runs signal handlers only after calls, so there is none under this lock.
            with poller.lock:
                if self._socket is None:
                    return
                is_next = not (kept or self._splitter.partial)
                try:
                    poller.main_thread_has_lock = True
                    kept += read_once
                finally:
                    poller.main_thread_has_lock = False
                read = kept[-1]
        except BlockingIOError:
            return
        except ConnectionError:
            is_next = False
        if not (is_next and self._try_frames(read[0])):
            self.leave_to_loop()
            return
        with poller.lock:
            if kept and kept[0] is read:
                del kept[0]

    def leave_to_loop(self) -> None:
        """Have the I/O loop deliver what has arrived. Any thread may call."""
        self._loop.call_soon_threadsafe(self.catch_up)

    def _try_frames(self, data: bytes) -> bool:
        """Offer the frames of one read. False unless all were taken and the socket is empty."""
        try_frame, size = self.try_frame, len(data)
        if try_frame is None or not 4 <= size < _READ_AHEAD_SIZE:
            return False
        if _length_of(data)[0] == size - 4:  # The usual case, made quick.
            frames = [data[4:]]
        else:
            frames, used = split(data)
            if used < size:
                return False
        try:
            for encoded in frames:
                frame = _decode(encoded)
                if frame.segment_size or not try_frame(frame):
                    return False
        except DecodeError:
            return False
        return True

    def _receive(self) -> bool:
        if self._socket is None:
            return False
        buffers = self._poller.buffers
        try:
            size, rights, flags, _ = self._socket.recvmsg_into(
                buffers, _ONE_DESCRIPTOR, _RECEIVE_FLAGS
            )
        except BlockingIOError:
            return False
        except OSError as error:
            self.close(str(error))
            return False
        self._deliver(buffers[0][:size].tobytes(), rights, flags)
        return size == READ_SIZE or bool(rights or flags & _TRUNCATED)  # A descriptor ends a read.

    def _deliver(self, data: bytes, rights: _Rights, flags: int) -> None:
        self._keep_descriptors(rights)
        if flags & _TRUNCATED:
            self._descriptors.append(None)
        if not data:
            self.close("the other end closed it")
        for encoded in self._splitter.feed(data):
            if self.closed:
                return
            try:
                frame = _decode(encoded)
            except DecodeError as error:
                raise ProtocolError(f"a frame could not be decoded: {error}") from None
            self.receiver.on_frame(frame, self._segment_of(frame) if frame.segment_size else None)

    def _keep_descriptors(self, rights: _Rights) -> None:
        for _, _, descriptors in rights:
            self._descriptors.extend(array.array("i", descriptors))

    def _segment_of(self, frame: Frame) -> Segment | None:
        if not self._descriptors:
            raise ProtocolError("a frame came without the descriptor of its segment")
        descriptor = self._descriptors.popleft()
        if descriptor is None:  # This process was out of descriptors, so the kernel dropped it.
            frame.credit, frame.segment_size = frame.segment_size, 0
            return None
        return Segment(descriptor, frame.segment_size)

    def _release(self) -> None:
        self._writer.close()
        with self._poller.lock:
            connection, self._socket = self._socket, None
            while self._read_ahead:
                self._keep_descriptors(self._read_ahead.pop()[1])
        while self._descriptors:
            if (descriptor := self._descriptors.pop()) is not None:
                os.close(descriptor)
        if connection:
            self._poller.remove(connection.fileno())
            connection.close()


def _dial(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection
