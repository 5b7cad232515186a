"""The Unix links of one proc or host agent: its listening socket, and the loop's reading."""

import asyncio
import logging
import select
import socket
import threading
from collections.abc import Callable

from mesh_server.model import descriptors
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler
from mesh_server.transport.unix import main_thread_reader
from mesh_server.transport.unix.link import READ_SIZE, UnixLink
from mesh_server.transport.unix.main_thread_reader import MAX_EVENTS, PAUSE_SECONDS
from mesh_server.transport.unix.writer import RETRY_SECONDS

_log = logging.getLogger("actormesh")

_EPOLLEXCLUSIVE = 1 << 28  # The `select` of conda's Pythons lacks the name.
_EVENTS = select.EPOLLIN | _EPOLLEXCLUSIVE


class UnixNetwork:
    """Accepts links at `path`, and makes links to others. Use it on the I/O loop.

    With `share_with_main_thread`, the main thread also reads these links while it waits.
    """

    def __init__(
        self,
        path: str,
        accept: Callable[[Link], None],
        on_error: ErrorHandler,
        *,
        share_with_main_thread: bool = False,
    ) -> None:
        self.lock = threading.RLock()
        self.main_thread_has_lock = False
        self.buffers = [memoryview(bytearray(READ_SIZE))]
        self.on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._accept = accept
        self._reader = main_thread_reader.attach(self) if share_with_main_thread else None
        self._links = self._reader.links if self._reader else {}
        self._poll = select.epoll()
        self._pause: asyncio.TimerHandle | None = None
        self._watch()
        self._listener = socket.create_server(path, family=socket.AF_UNIX, backlog=4096)
        self._listener.setblocking(False)
        self._is_out_of_descriptors = False
        self._listen()

    def new_link(self) -> UnixLink:
        """Return a link that is not connected yet."""
        return UnixLink(self._loop, self)

    def add(self, descriptor: int, link: UnixLink) -> None:
        """Watch a link's socket."""
        self._links[descriptor] = link
        if self._reader:
            self._reader.poll.register(descriptor, _EVENTS | select.EPOLLET)
        self._poll.register(descriptor, _EVENTS)

    def remove(self, descriptor: int) -> None:
        """Stop watching. Closing would not be enough, since a forked child may hold the socket."""
        del self._links[descriptor]
        if self._reader:
            self._reader.poll.unregister(descriptor)
        self._poll.unregister(descriptor)

    def close(self) -> None:
        """Stop listening, and close the links."""
        for link in list(self._links.values()):
            link.close("this end has stopped")
        for owned in (self._listener, self._poll):
            self._loop.remove_reader(owned.fileno())
            owned.close()

    def _watch(self) -> None:
        if self._pause:
            self._pause.cancel()
        if not self._poll.closed:
            self._loop.add_reader(self._poll.fileno(), self._read)

    def _read(self) -> None:
        for descriptor, _ in self._poll.poll(0, MAX_EVENTS):
            if link := self._links.get(descriptor):
                link.read()
        if self._try_pause():
            self._loop.remove_reader(self._poll.fileno())

    def _try_pause(self) -> bool:
        """Whether the loop may leave the links to the main thread. If so, it soon asks again."""
        if not (self._reader and self._reader.may_loop_pause(self._resume_soon)):
            return False
        self._pause = self._loop.call_later(PAUSE_SECONDS, self._renew_pause)
        return True

    def _renew_pause(self) -> None:
        if not self._try_pause():
            self._watch()

    def _resume_soon(self) -> None:
        self._loop.call_soon_threadsafe(self._watch)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._on_connection)

    def _on_connection(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # The caller waits in the kernel's backlog.
            if not (self._is_out_of_descriptors or descriptors.can_open_one()):
                self._is_out_of_descriptors = True
                _log.warning("a new caller must wait: out of file descriptors (ulimit -n)")
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(RETRY_SECONDS, self._listen)
            return
        self._is_out_of_descriptors = False
        link = self.new_link()
        self._accept(link)
        link.adopt(connection)
