"""One bulk connection: a blocking TCP socket, perhaps under TLS, that moves memory as it lies."""

import collections
import contextlib
import fcntl
import itertools
import math
import os
import select
import socket
import ssl
import struct
import termios
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from mesh_server.host.network.bulk.pacing import Pacer
from mesh_server.model.errors import ProtocolError
from mesh_server.model.limits import MAX_FRAME, MIB
from mesh_server.transport.grpc.traffic import HostPair

PATIENCE_SECONDS = 10.0

_TICK_SECONDS = 0.25  # How often a blocked call looks at the kernel's counters.
_MOST_VIEWS = 256  # In one system call.
_MOST_BYTES = 4 * MIB
_UNPACED_BYTES = 4096
_PAUSE_SECONDS = (0.0001, 0.005)
_LENGTH = struct.Struct("!I")
_COUNT = struct.Struct("i")
_TCP_INFO = struct.Struct("=16xI100xQQ12xI")  # snd_mss, bytes_acked, bytes_received and min_rtt.

M = TypeVar("M", bound=Message)
Views = collections.deque[memoryview]


class BulkConnection:
    """Sends and receives whole messages and buffers, for one thread at a time.

    A call raises `OSError` if the connection breaks, if no byte moves for `patience` seconds, or at
    the `deadline`. The connection is then good only for `close`.
    """

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.settimeout(_TICK_SECONDS)
        self.peer = 0
        """The id of the host at the other end."""
        self.pair = HostPair()
        """Learns of each buffer's progress, which renews the lease of the two hosts."""
        self.patience = PATIENCE_SECONDS
        self.deadline = math.inf
        self._socket = connected
        self._closing = threading.Lock()
        self._is_aborted = False
        self._pacer = Pacer()
        self._moved = 0
        self._moved_at = time.monotonic()
        self._is_transferring = False
        """Whether a buffer has been sent or awaited since the last message came."""

    def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """Shake hands: as the client if there is a `server_name`, and otherwise as the server."""
        with self._closing:
            self._socket = secure = context.wrap_socket(
                self._socket,
                server_side=server_name is None,
                server_hostname=server_name,
                do_handshake_on_connect=False,
            )
        self._blocking(secure.do_handshake)

    def send_message(self, message: Message) -> None:
        """Send a message, with its length."""
        encoded = message.SerializeToString()
        self._send(_bytes_of([_LENGTH.pack(len(encoded)) + encoded]))

    def receive_message(self, kind: type[M], limit: int = MAX_FRAME) -> M:
        """Return the next message. `ProtocolError` if it is over `limit` bytes or no `kind`."""
        (size,) = _LENGTH.unpack(self._read(_LENGTH.size))
        self._is_transferring = False
        if size > limit:
            raise ProtocolError(f"a message of {size:,} bytes came, and the limit is {limit:,}")
        try:
            return kind.FromString(self._read(size))
        except DecodeError:
            raise ProtocolError(f"a {kind.__name__} could not be decoded") from None

    def send(self, buffers: Iterable[Any]) -> None:
        """Send every byte of some contiguous buffers."""
        self._is_transferring = True
        self._send(_bytes_of(buffers))

    def receive_into(self, buffers: Iterable[Any]) -> None:
        """Fill some contiguous buffers."""
        self._is_transferring = True
        self._fill(_bytes_of(buffers))

    def receive_some(self, view: memoryview) -> int:
        """Read at least one byte into a view of bytes, and return the count."""
        self._is_transferring = True
        return self._receive([view])

    @property
    def is_quiet(self) -> bool:
        """Whether the other end has neither sent anything that is unread, nor closed."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        return not poller.poll(0)

    def abort(self) -> None:
        """Make the call under way, and every later one, fail. Any thread may do this."""
        with self._closing, contextlib.suppress(OSError):
            self._is_aborted = True
            # An SSLSocket's own `shutdown` would first switch the other thread to plain text.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def close(self) -> None:
        """Free the socket. Only the thread that uses the connection may do this."""
        with self._closing:
            self._socket.close()

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        self._fill(_bytes_of([data]))
        return bytes(data)

    def _fill(self, views: Views) -> None:
        while views:
            _advance(views, self._receive(views))

    def _receive(self, views: Views | list[memoryview]) -> int:
        if len(views) == 1 or isinstance(self._socket, ssl.SSLSocket):
            count: int = self._blocking(self._socket.recv_into, views[0][:_MOST_BYTES])
        else:
            count = self._blocking(self._socket.recvmsg_into, _first(views, _MOST_BYTES))[0]
        if not count:
            raise ConnectionResetError("the other end closed the connection")
        return count

    def _send(self, views: Views) -> None:
        is_small = len(views) == 1 and len(views[0]) <= _UNPACED_BYTES
        while views:
            batch = _first(views, _UNPACED_BYTES if is_small else self._wait_for_room())
            if isinstance(self._socket, ssl.SSLSocket):
                for view in batch:
                    _advance(views, count := self._blocking(self._socket.send, view))
                    if count < len(view):
                        break
            else:
                _advance(views, self._blocking(self._socket.sendmsg, batch))

    def _wait_for_room(self) -> int:
        """Return the number of bytes that the pacer allows, once it allows any."""
        began, (shortest, longest) = time.monotonic(), _PAUSE_SECONDS
        while True:
            segment, acknowledged, _, round_trip = self._counters()
            (in_flight,) = _COUNT.unpack(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))
            now = time.monotonic()
            if room := self._pacer.room(
                now,
                acknowledged=acknowledged,
                in_flight=in_flight,
                round_trip=round_trip / 1e6,
                segment=segment,
            ):
                return min(room, _MOST_BYTES)
            self._check_progress(began)
            if error := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(error, os.strerror(error))
            time.sleep(min(max((now - began) / 2, shortest), longest))

    def _blocking(self, call: Callable[..., Any], *arguments: object) -> Any:
        """Make a call on the socket, again and again while it times out and bytes still move."""
        began = time.monotonic()
        if began > self.deadline:
            raise TimeoutError("the handshake took too long")
        while True:
            try:
                result = call(*arguments)
            except TimeoutError:
                self._check_progress(began)
            else:
                if self._is_transferring:
                    self.pair.last_transfer = time.monotonic()
                return result

    def _check_progress(self, began: float) -> None:
        """Note what the kernel has moved for a wait that `began` then, or give the wait up."""
        _, acknowledged, received, _ = self._counters()
        now = time.monotonic()
        if acknowledged + received != self._moved:
            self._moved, self._moved_at = acknowledged + received, now
            if self._is_transferring:
                self.pair.last_transfer = now
        if self._is_aborted:
            raise ConnectionAbortedError("this end closed the connection")
        if now > self.deadline:
            raise TimeoutError("the handshake took too long")
        if now - max(began, self._moved_at) > self.patience:
            raise TimeoutError(f"nothing moved for {self.patience:g} s")

    def _counters(self) -> tuple[int, ...]:
        return _TCP_INFO.unpack(
            self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        )


def _bytes_of(buffers: Iterable[Any]) -> Views:
    views: list[memoryview] = [memoryview(buffer) for buffer in buffers]
    return collections.deque(view.cast("B") for view in views if view.nbytes)


def _first(views: Iterable[memoryview], size: int) -> list[memoryview]:
    """Return the views for one system call, with at most `size` bytes."""
    batch = []
    for view in itertools.islice(views, _MOST_VIEWS):
        batch.append(view[:size])
        if (size := size - len(view)) <= 0:
            break
    return batch


def _advance(views: Views, count: int) -> None:
    """Drop the first `count` bytes."""
    while views and count >= len(views[0]):
        count -= len(views.popleft())
    if count:
        views[0] = views[0][count:]
