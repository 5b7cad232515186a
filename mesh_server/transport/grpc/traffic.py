"""Shows that bytes move between two hosts while no whole message arrives.

gRPC hands over only whole messages, and on a slow link one can take longer than a lease. It does
not expose its sockets either, so they are looked up among this process's descriptors.
"""

import contextlib
import functools
import itertools
import math
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from mesh_server.model.address import Address

_TCP_INFO = struct.Struct("=120xQQ8xI")  # Linux's bytes_acked, bytes_received and notsent_bytes.
_RETRANSMITS = struct.Struct("=2xB")  # How many timeouts in a row a connection has had.
_MOST_RETRANSMITS = 3
_PING_BYTES = 256  # gRPC's own threads send less than this, even if the host agent is stuck.
_TIMEOUTS_MS = itertools.cycle(range(600_001, 700_000))

SocketKey = Address | int
"""Finds a socket: the peer's address if it was accepted, and its tag if it was dialled."""


class _Counters(NamedTuple):
    acknowledged: int
    received: int
    unsent: int


class HostPair:
    """What the streams between the same two hosts of a job share."""

    def __init__(self) -> None:
        self.last_transfer = -math.inf
        """When one of them last made progress with a large amount of data."""


_pairs: weakref.WeakValueDictionary[object, HostPair] = weakref.WeakValueDictionary()


def host_pair(metadata: Iterable[Any]) -> HostPair:
    """Return the pair of hosts that a call's metadata names. A control stream is from host 0."""
    values = dict(metadata)
    hosts = frozenset([values.get("mesh-host"), values.get("mesh-from", "0")])
    return _pairs.setdefault((values.get("mesh-job"), hosts), HostPair())


def new_tag() -> tuple[int, list[tuple[str, int]]]:
    """Return a key, and the options for a channel whose socket that key finds.

    gRPC copies the keepalive timeout to the socket's `TCP_USER_TIMEOUT`, which can be read back.
    No keepalive ping is ever due.
    """
    tag = next(_TIMEOUTS_MS)
    return tag, [("grpc.keepalive_time_ms", 2**31 - 2), ("grpc.keepalive_timeout_ms", tag)]


class SocketMeter:
    """Watches the kernel's counters of one TCP connection."""

    def __init__(self, key: SocketKey) -> None:
        self._key = key
        self._last: _Counters | None = None

    def reset(self) -> None:
        """Forget the last reading."""
        self._last = None

    def has_moved(self, staleness: float) -> bool:
        """Whether data has moved since the last reading. One may be `staleness` seconds old.

        The kernel of a frozen peer still acknowledges, until its buffer is full. So sent bytes
        count only while more are queued behind them.
        """
        before, now = self._last, _read_sockets(time.monotonic() // staleness).get(self._key)
        self._last = now
        if not (before and now):
            return False
        sent = now.acknowledged - before.acknowledged if now.unsent else 0
        return max(sent, now.received - before.received) > _PING_BYTES


@functools.lru_cache(maxsize=1)
def _read_sockets(period: float) -> dict[SocketKey, _Counters]:
    """Read every TCP socket of this process, once in a period however many streams ask."""
    found: dict[SocketKey, _Counters] = {}

    def read(each: socket.socket) -> None:
        info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        tag = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
        keys = tag, peer_key(Address(*each.getpeername()[:2]))
        found.update(dict.fromkeys(keys, _Counters(*_TCP_INFO.unpack(info))))

    _visit_sockets(read)
    return found


def direct_peer(tag: int, seen_as: Address) -> Address | None:
    """Return the far end of the dialled socket with this tag, if that is the server itself.

    `seen_as` is where the server saw the connection come from. Behind a proxy, that is not here.
    """
    if tag not in _ends_by_tag():  # One search serves all the hosts that are dialled together.
        _ends_by_tag.cache_clear()
    near, far = _ends_by_tag().get(tag, (None, None))
    return far if near == peer_key(seen_as) else None


@functools.cache
def _ends_by_tag() -> dict[int, tuple[Address, Address]]:
    found = {}

    def read(each: socket.socket) -> None:
        tag = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT)
        near, far = each.getsockname(), each.getpeername()
        found[tag] = peer_key(Address(*near[:2])), peer_key(Address(*far[:2]))

    _visit_sockets(read)
    return found


def close_unanswered(port: int) -> None:
    """End the connections to our `port` whose peers acknowledge nothing.

    A peer that left during a partition never says so, and TCP backs off for minutes before it asks.
    """

    def close(each: socket.socket) -> None:
        info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RETRANSMITS.size)
        if each.getsockname()[1] == port and _RETRANSMITS.unpack(info)[0] >= _MOST_RETRANSMITS:
            each.shutdown(socket.SHUT_RDWR)  # gRPC then closes the descriptor.

    _visit_sockets(close)


def _visit_sockets(visit: Callable[[socket.socket], None]) -> None:
    """Call `visit` with each socket of this process. It may raise `OSError` for one to skip."""
    with contextlib.suppress(OSError):  # No descriptor is left to list the others with.
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError, struct.error):  # It is closed, or is not TCP.
                borrowed = socket.socket(fileno=int(descriptor))
                try:
                    visit(borrowed)
                finally:
                    borrowed.detach()


def peer_key(peer: Address) -> Address:
    """Return the key of an accepted socket: its peer, without an IPv4 mapping or a zone."""
    return Address(peer.host.removeprefix("::ffff:").partition("%")[0], peer.port)
