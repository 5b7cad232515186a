"""One job's bulk connections on one host: making requests of other hosts, and serving theirs."""

import asyncio
import concurrent.futures
import contextlib
import math
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import TypeVar

from mesh_api.v1.bulk_pb2 import BulkHello, BulkRequest, Purpose
from mesh_api.v1.host_pb2 import HostEvent, Neighbour, Unreachable
from mesh_server.host.network.bulk import handshake
from mesh_server.host.network.bulk.connection import PATIENCE_SECONDS, BulkConnection
from mesh_server.host.network.bulk.pool import IDLE_SECONDS, ConnectionPool
from mesh_server.model.address import Address
from mesh_server.model.errors import ProtocolError
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.transport.grpc import tcp, traffic
from mesh_server.transport.grpc.host_lease import PROBE_SECONDS
from mesh_server.transport.tasks import ErrorHandler, Tasks

T = TypeVar("T")
Handler = Callable[[BulkConnection], None]

_ANSWER_SECONDS = 10.0  # For the coordinator to name a host's port, or to dial ours.
_RECHECK_SECONDS = 1.0  # The first pause between checks of a port that did not answer.
_RETRY_SECONDS = 30.0  # The longest.


class BulkUnavailableError(ConnectionError):
    """There is no bulk connection to a host for now. Nothing was sent, and gRPC may work."""


class BulkNetwork:
    """Gives threads connections to the job's other hosts, and runs a handler for each request.

    The coordinator's host has no port. Another host that needs it reports `bulk_wanted`, and the
    coordinator dials a connection on which the two swap roles. Unless `is_enabled`, no host can be
    reached. Methods are for the loop, except those that say otherwise.
    """

    def __init__(
        self,
        job: str,
        host: int,
        report: Callable[[HostEvent], object],
        on_error: ErrorHandler,
        *,
        is_enabled: bool,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._job = job
        self._host = host
        self._report = report
        self._on_error = on_error
        self.is_enabled = is_enabled
        self._tasks = Tasks(on_error)
        self._handlers: dict[int, Handler] = {}
        self._changed = threading.Condition()
        self._pool = ConnectionPool(self._changed)
        self._neighbours: dict[int, Neighbour] = {}
        self._failed: set[int] = set()
        """The hosts whose port was last dialled in vain. A task checks on each."""
        self._has_asked = False
        """Whether the coordinator has yet to answer a `bulk_wanted`."""
        self._ask_after = -math.inf
        """When the coordinator, whose last dial failed, may be asked for another."""
        self._trimming = self._loop.call_later(IDLE_SECONDS / 2, self._trim)

    def register(self, purpose: "Purpose.ValueType", handler: Handler) -> None:
        """Have `handler` serve each request with this purpose, on the connection's own thread.

        An `OSError` or `ProtocolError` from it ends the connection. Any other exception is a bug.
        """
        self._handlers[purpose] = handler

    def may_reach(self, host: int) -> bool:
        """Whether a `request` to `host` is worth trying. Any thread may ask."""
        if not self.is_enabled or self._pool.has_dropped(host) or host in self._failed:
            return False
        if host == LOCAL_HOST:
            return time.monotonic() >= self._ask_after
        return host not in self._neighbours or bool(self._neighbours[host].bulk_port)

    @contextlib.contextmanager
    def request(self, host: int, purpose: "Purpose.ValueType") -> Iterator[BulkConnection]:
        """Begin a request, on a connection that the block has to itself. Not for the loop.

        Raises `BulkUnavailableError` if there is no connection to be had. An exception in the block
        closes the connection. Otherwise it is used again, so nothing may be left unread on it.
        """
        connection = self._pool.take(host) or self._connect(host)
        try:
            connection.patience = PATIENCE_SECONDS
            connection.send_message(BulkRequest(purpose=purpose))
            yield connection
        except BaseException:
            self._pool.discard(connection)
            raise
        self._pool.give_back(connection)

    async def run(self, work: Callable[[], T]) -> T:
        """Return the result of `work`, which runs on a new thread. It cannot be cancelled."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                # The traceback's frames would keep what they map until a garbage collection.
                traceback.clear_frames(error.__traceback__)
                result.set_exception(error)

        try:
            threading.Thread(target=run, name="mesh-bulk", daemon=True).start()
        except RuntimeError as error:
            raise BulkUnavailableError(str(error)) from None
        return await asyncio.wrap_future(result)

    def set_neighbour(self, neighbour: Neighbour) -> None:
        """Learn a host's port or, if it comes without an address, that it has left the job."""
        if not neighbour.access.address:
            self._pool.drop(neighbour.host)
        elif not neighbour.probe:
            with self._changed:
                self._neighbours[neighbour.host] = neighbour
                self._changed.notify_all()

    def accept(self, connection: BulkConnection, hello: BulkHello) -> None:
        """Take over a connection that the port has admitted, on that connection's thread."""
        self._adopt(connection, hello.dialler)
        if hello.reversed:
            with self._changed:
                self._has_asked = False
                self._pool.give_back(connection)
        else:
            self._serve(connection)

    async def dial_for(self, host: int) -> bool:
        """Serve `host` on one more connection, which it cannot dial. Return whether that worked."""

        def dial() -> None:  # All on one thread, so that a cancelled wait leaves no socket open.
            connection = self._connect(host, is_reversed=True)
            try:
                threading.Thread(
                    target=self._serve, args=(connection,), name="mesh-bulk", daemon=True
                ).start()
            except RuntimeError as error:
                self._pool.discard(connection)
                raise BulkUnavailableError(str(error)) from None

        try:
            await self.run(dial)
        except BulkUnavailableError:
            return False
        return True

    def on_dialled(self, *, has_worked: bool) -> None:
        """Learn how the coordinator's dial, which this host asked for, has ended."""
        if not has_worked:  # Otherwise the connection is the answer, and it may come after this.
            with self._changed:
                self._has_asked = False
                self._ask_after = time.monotonic() + _RECHECK_SECONDS
                self._changed.notify_all()

    async def close(self) -> None:
        """End every connection. The threads that use them get an `OSError`."""
        self._trimming.cancel()
        self._pool.close()
        await self._tasks.close()

    def _connect(self, host: int, *, is_reversed: bool = False) -> BulkConnection:
        if host == LOCAL_HOST:
            return self._wait_to_be_dialled()
        with self._changed:
            if self.may_reach(host) and host not in self._neighbours:
                self._on_loop(self._report, HostEvent(find_bulk_port=host))
                self._changed.wait_for(
                    lambda: host in self._neighbours or not self.may_reach(host), _ANSWER_SECONDS
                )
        if not (self.may_reach(host) and host in self._neighbours):
            raise BulkUnavailableError(f"host {host} has no bulk port that can be reached")
        try:
            return self._dial(host, is_reversed=is_reversed)
        except (OSError, ProtocolError) as error:
            self._on_loop(self._on_dial_failed, host)
            raise BulkUnavailableError(str(error)) from None

    def _wait_to_be_dialled(self) -> BulkConnection:
        """Ask the coordinator for a connection, and again if another thread takes that one."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        with self._changed:
            while self.may_reach(LOCAL_HOST) and (left := deadline - time.monotonic()) > 0:
                if connection := self._pool.take(LOCAL_HOST):
                    return connection
                if not self._has_asked:
                    self._has_asked = True
                    self._on_loop(self._report, HostEvent(bulk_wanted=True))
                self._changed.wait(left)
        raise BulkUnavailableError("the coordinator cannot reach this host's bulk port")

    def _dial(self, host: int, *, is_reversed: bool = False) -> BulkConnection:
        neighbour = self._neighbours[host]
        access = neighbour.access
        hello = BulkHello(
            token=access.token, job=self._job, host=host, dialler=self._host, reversed=is_reversed
        )
        connection = handshake.dial(_bulk_address(neighbour), access.authority, hello)
        self._adopt(connection, host)
        return connection

    def _adopt(self, connection: BulkConnection, peer: int) -> None:
        names = {"mesh-job": self._job, "mesh-host": str(self._host), "mesh-from": str(peer)}
        connection.peer, connection.pair = peer, traffic.host_pair(names.items())
        self._pool.add(connection)

    def _serve(self, connection: BulkConnection) -> None:
        """Serve requests until the connection ends."""
        try:
            while True:
                connection.patience = 2 * IDLE_SECONDS
                purpose = connection.receive_message(BulkRequest, handshake.HANDSHAKE_BYTES).purpose
                if purpose not in self._handlers:
                    return
                connection.patience = PATIENCE_SECONDS
                self._handlers[purpose](connection)
        except (OSError, ProtocolError):
            pass  # The host that asked sees the connection end, and decides what to do.
        except Exception as error:
            self._on_loop(self._on_error, error)
        finally:
            self._pool.discard(connection)

    def _on_dial_failed(self, host: int) -> None:
        if self.may_reach(host):
            self._failed.add(host)
            self._tasks.start(self._check_until_reached(host))

    async def _check_until_reached(self, host: int) -> None:
        """Dial a host until that works. Report it as blocked if only its gRPC port answers."""
        neighbour, is_blocked, pause = self._neighbours[host], False, _RECHECK_SECONDS
        answered = await tcp.answers(neighbour.access, PROBE_SECONDS)
        while not self._pool.has_dropped(host):
            try:
                await self.run(lambda: self._pool.give_back(self._dial(host)))
            except (OSError, ProtocolError) as error:
                reason = f"{_bulk_address(neighbour)}: {getattr(error, 'strerror', None) or error}"
            else:
                break
            # A host that was cut off or shutting down does not answer both before and after.
            had_answered, answered = answered, await tcp.answers(neighbour.access, PROBE_SECONDS)
            if had_answered and answered and not is_blocked and not self._pool.has_dropped(host):
                is_blocked = True
                self._report(HostEvent(bulk_blocked=Unreachable(host=host, reason=reason)))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _RETRY_SECONDS)
        self._failed.discard(host)

    def _trim(self) -> None:
        self._pool.trim()
        self._trimming = self._loop.call_later(IDLE_SECONDS / 2, self._trim)

    def _on_loop(self, callback: Callable[[T], object], argument: T) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(callback, argument)


def _bulk_address(neighbour: Neighbour) -> Address:
    return Address(Address.parse(neighbour.access.address).host, neighbour.bulk_port)
