"""The lanes of one proc: who accepts them, and who reads them.

The I/O loop always reads them. But a thread hand-off costs more than the rest of a call, so a
worker's main thread, while it has nothing to do, waits on the same sockets and takes the CALLs
itself. Both wait with `EPOLLEXCLUSIVE` and the main thread is registered first, so the kernel wakes
it alone when it is waiting, and the loop when it is not.
"""

import asyncio
import os
import select
import socket
import threading
import time
from collections.abc import Callable

from mesh_server.transport.lane import READ_SIZE, RETRY_SECONDS, Lane
from mesh_server.transport.link import Link

_EVENTS = select.EPOLLIN | select.EPOLLEXCLUSIVE
_AT_ONCE = 64
_SPIN_SECONDS = 200e-6


class Lookout:
    """Lets one idle thread wait for lanes, or until another thread rouses it."""

    def __init__(self) -> None:
        self.lanes: dict[int, Lane] = {}
        self.poll = select.epoll()
        self._is_brisk = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.poll.register(self._bell, select.EPOLLIN | select.EPOLLET)

    def rouse(self) -> None:
        """End the current or the next `wait`."""
        os.eventfd_write(self._bell, 1)

    def wait(self) -> list[tuple[int, int]]:
        """Block until something happens. The caller must pass the result to `read`.

        While calls follow each other closely it polls, as a thread that has slept runs slowly.
        """
        ready: list[tuple[int, int]] = []
        start = time.perf_counter()
        while self._is_brisk and not ready and time.perf_counter() - start < _SPIN_SECONDS:
            ready = self.poll.poll(0, _AT_ONCE)
            if not ready:
                os.sched_yield()
        ready = ready or self.poll.poll(None, _AT_ONCE)
        self._is_brisk = time.perf_counter() - start < _SPIN_SECONDS
        return ready

    def read(self, ready: list[tuple[int, int]]) -> None:
        """Deliver the CALLs that have arrived."""
        for descriptor, _ in ready:
            if lane := self.lanes.get(descriptor):
                lane.read_calls()
        if len(ready) == _AT_ONCE:
            self.read(self.poll.poll(0, _AT_ONCE))


class LaneNetwork:
    """Listens for lanes at `path`, and makes lanes to others. Lives on the I/O loop."""

    def __init__(
        self, path: str, accept: Callable[[Link], None], lookout: Lookout | None = None
    ) -> None:
        self.lock = threading.RLock()
        self.buffers = [memoryview(bytearray(READ_SIZE))]
        self._loop = asyncio.get_running_loop()
        self._accept = accept
        self._lookout = lookout
        self._lanes = lookout.lanes if lookout else {}
        self._poll = select.epoll()
        self._loop.add_reader(self._poll.fileno(), self._read)
        self._listener = socket.create_server(path, family=socket.AF_UNIX, backlog=4096)
        self._listener.setblocking(False)
        self._listen()

    def new_link(self) -> Lane:
        """Return a lane that is not connected yet."""
        return Lane(self._loop, self)

    def add(self, descriptor: int, lane: Lane) -> None:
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

    def _read(self) -> None:
        for descriptor, _ in self._poll.poll(0, _AT_ONCE):
            if lane := self._lanes.get(descriptor):
                lane.read()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._on_connection)

    def _on_connection(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # Out of descriptors, most likely. The dialler waits in the backlog.
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(RETRY_SECONDS, self._listen)
            return
        lane = self.new_link()
        self._accept(lane)
        lane.adopt(connection)
