"""The open bulk connections of one job on one host."""

import collections
import math
import threading
import time

from mesh_server.host.network.bulk.connection import BulkConnection

IDLE_SECONDS = 10.0
"""How long an unused connection is kept. The other end waits longer than that for a request."""

_MOST_IDLE = 8  # For one host.


class ConnectionPool:
    """Keeps idle connections for reuse, and knows the busy ones in order to end them. Thread-safe.

    `changed` guards it, and is notified when a connection becomes idle.
    """

    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed
        self._busy: set[BulkConnection] = set()
        self._idle: dict[int, list[tuple[float, BulkConnection]]] = collections.defaultdict(list)
        self._dropped: set[int] = set()
        self._is_closed = False

    def has_dropped(self, host: int) -> bool:
        """Whether connections to `host` are no longer taken."""
        return self._is_closed or host in self._dropped

    def add(self, connection: BulkConnection) -> None:
        """Take in a new connection, as a busy one. It is aborted if its host has been dropped."""
        with self._changed:
            connection.deadline = math.inf
            self._busy.add(connection)
            if self.has_dropped(connection.peer):
                connection.abort()

    def take(self, host: int) -> BulkConnection | None:
        """Return an idle connection to `host`, which is then busy, or None if there is none."""
        with self._changed:
            while idle := self._idle.get(host):
                _, connection = idle.pop()
                if connection.is_quiet:
                    self._busy.add(connection)
                    return connection
                connection.close()
        return None

    def give_back(self, connection: BulkConnection) -> None:
        """Keep a busy connection for the next request."""
        with self._changed:
            host = connection.peer
            if self.has_dropped(host) or len(self._idle[host]) >= _MOST_IDLE:
                self.discard(connection)
                return
            self._busy.discard(connection)
            self._idle[host].append((time.monotonic(), connection))
            self._changed.notify_all()

    def discard(self, connection: BulkConnection) -> None:
        """Close a busy connection."""
        with self._changed:
            self._busy.discard(connection)
            connection.close()

    def trim(self) -> None:
        """Close the connections that have been idle for `IDLE_SECONDS`."""
        with self._changed:
            oldest = time.monotonic() - IDLE_SECONDS
            for idle in self._idle.values():
                while idle and idle[0][0] < oldest:
                    idle.pop(0)[1].close()

    def drop(self, host: int) -> None:
        """End the connections to `host`, now and from now on."""
        with self._changed:
            self._dropped.add(host)
            for _, connection in self._idle.pop(host, ()):
                connection.close()
            for connection in self._busy:
                if connection.peer == host:
                    connection.abort()
            self._changed.notify_all()

    def close(self) -> None:
        """Drop every host."""
        with self._changed:
            self._is_closed = True
            for host in {*self._idle, *(connection.peer for connection in self._busy)}:
                self.drop(host)
            self._changed.notify_all()
