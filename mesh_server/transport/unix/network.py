"""The lanes of one proc: who accepts them, and who reads them."""

import asyncio
import logging
import select
import socket
import threading
from collections.abc import Callable

from mesh_server.model import descriptors
from mesh_server.transport import locks
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler
from mesh_server.transport.unix.link import READ_SIZE, RETRY_SECONDS, UnixLink
from mesh_server.transport.unix.main_thread_reader import AT_ONCE, REST_SECONDS, MainThreadReader

_log = logging.getLogger("actormesh")

_EPOLLEXCLUSIVE = 1 << 28  # The `select` of conda's Pythons lacks the name.
_EVENTS = select.EPOLLIN | _EPOLLEXCLUSIVE


class UnixNetwork:
    """Listens for lanes at `path`, and makes lanes to others. Lives on the I/O loop."""

    def __init__(
        self,
        path: str,
        accept: Callable[[Link], None],
        on_error: ErrorHandler,
        lookout: MainThreadReader | None = None,
    ) -> None:
        self.lock = threading.RLock()
        self.buffers = [memoryview(bytearray(READ_SIZE))]
        self._loop = asyncio.get_running_loop()
        self._accept = accept
        self.on_error = on_error
        self._lookout = lookout
        self._lanes = lookout.lanes if lookout else {}
        if lookout:
            lookout.is_delivering = locks.ownership(self.lock)
        self._poll = select.epoll()
        self._rest: asyncio.TimerHandle | None = None
        self._watch()
        self._listener = socket.create_server(path, family=socket.AF_UNIX, backlog=4096)
        self._listener.setblocking(False)
        self._is_full = False
        self._listen()

    def new_link(self) -> UnixLink:
        """Return a lane that is not connected yet."""
        return UnixLink(self._loop, self)

    def add(self, descriptor: int, lane: UnixLink) -> None:
        """Watch a lane's socket."""
        self._lanes[descriptor] = lane
        if self._lookout:
            self._lookout.poll.register(descriptor, _EVENTS | select.EPOLLET)
        self._poll.register(descriptor, _EVENTS)

    def remove(self, descriptor: int) -> None:
        """Stop watching. Closing would not be enough, since a forked child may hold the socket."""
        del self._lanes[descriptor]
        if self._lookout:
            self._lookout.poll.unregister(descriptor)
        self._poll.unregister(descriptor)

    def close(self) -> None:
        """Stop listening, and close the lanes."""
        for lane in list(self._lanes.values()):
            lane.close("this end has stopped")
        for owned in (self._listener, self._poll):
            self._loop.remove_reader(owned.fileno())
            owned.close()

    def _watch(self) -> None:
        if self._rest:
            self._rest.cancel()
        if not self._poll.closed:
            self._loop.add_reader(self._poll.fileno(), self._read)

    def _read(self) -> None:
        for descriptor, _ in self._poll.poll(0, AT_ONCE):
            if lane := self._lanes.get(descriptor):
                lane.read()
        if self._may_rest():
            self._loop.remove_reader(self._poll.fileno())

    def _may_rest(self) -> bool:
        """Whether the loop may leave the lanes alone. If so, it asks again before long."""
        if not (self._lookout and self._lookout.lets_loop_rest(self._end_rest)):
            return False
        self._rest = self._loop.call_later(REST_SECONDS, self._stir)
        return True

    def _stir(self) -> None:
        if not self._may_rest():
            self._watch()

    def _end_rest(self) -> None:
        self._loop.call_soon_threadsafe(self._watch)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._on_connection)

    def _on_connection(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # The dialler waits in the backlog.
            if not (self._is_full or descriptors.has_one()):
                self._is_full = True
                _log.warning("a new caller must wait: out of file descriptors (ulimit -n)")
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(RETRY_SECONDS, self._listen)
            return
        self._is_full = False
        lane = self.new_link()
        self._accept(lane)
        lane.adopt(connection)
