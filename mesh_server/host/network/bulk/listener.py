"""A host agent's bulk port: it admits connections, and hands each to the job that it names."""

import asyncio
import contextlib
import errno
import hmac
import os
import socket
import threading
import time
from collections.abc import Callable

from mesh_api.v1.bulk_pb2 import BulkHello, BulkWelcome
from mesh_server.host.network.bulk import handshake
from mesh_server.host.network.bulk.connection import BulkConnection
from mesh_server.host.network.bulk.network import BulkNetwork
from mesh_server.model.address import Address
from mesh_server.model.errors import ProtocolError
from mesh_server.transport.grpc import tcp, traffic
from mesh_server.transport.grpc.credentials import Credentials
from mesh_server.transport.tasks import ErrorHandler

MOST_HANDSHAKES = 256
"""Connections that may be unproven at once. One more ends the oldest."""

_BACKLOG = 1024
_BIND_ATTEMPTS = 8
_OUT_OF_DESCRIPTORS_SECONDS = 0.1


class BulkListener:
    """Listens on `address`, and checks each caller as the gRPC port does.

    Make it on the loop. Each connection gets a thread, which calls `find` with a job's id and this
    host's id in it. `owner_only` admits only this user's sockets. `OSError` if it cannot listen.
    """

    def __init__(
        self,
        address: Address,
        credentials: Credentials | None,
        find: Callable[[str, int], BulkNetwork | None],
        on_error: ErrorHandler,
        *,
        owner_only: bool,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._token = credentials.token if credentials else ""
        self._tls = handshake.server_context(credentials) if credentials else None
        self._find = find
        self._on_error = on_error
        self._owner_only = owner_only
        self._unproven: dict[BulkConnection, None] = {}
        self._sockets = _listen(address)
        self.port: int = self._sockets[0].getsockname()[1]
        for listening in self._sockets:
            self._watch(listening)

    def close(self) -> None:
        """Stop listening, and end the handshakes under way."""
        for listening in self._sockets:
            self._loop.remove_reader(listening.fileno())
            listening.close()
        self._sockets = []
        for connection in list(self._unproven):
            connection.abort()

    def _watch(self, listening: socket.socket) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening.fileno(), self._accept, listening)

    def _accept(self, listening: socket.socket) -> None:
        try:
            accepted, (host, port, *_) = listening.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._loop.remove_reader(listening.fileno())
                self._loop.call_later(_OUT_OF_DESCRIPTORS_SECONDS, self._watch, listening)
            return
        connection, caller = BulkConnection(accepted), traffic.peer_key(Address(host, port))
        for oldest in list(self._unproven)[: 1 - MOST_HANDSHAKES]:
            oldest.abort()
        self._unproven[connection] = None
        try:
            threading.Thread(
                target=self._run, args=(connection, caller), name="mesh-bulk", daemon=True
            ).start()
        except RuntimeError:  # No thread is to be had. The caller uses gRPC.
            del self._unproven[connection]
            connection.close()

    def _run(self, connection: BulkConnection, caller: Address) -> None:
        try:
            hello, network = self._admit(connection, caller)
        except Exception as error:
            connection.close()
            if not isinstance(error, OSError | ProtocolError):
                self._loop.call_soon_threadsafe(self._on_error, error)
            return
        finally:
            del self._unproven[connection]
        network.accept(connection, hello)

    def _admit(self, connection: BulkConnection, caller: Address) -> tuple[BulkHello, BulkNetwork]:
        connection.deadline = time.monotonic() + handshake.HANDSHAKE_SECONDS
        if self._tls:
            connection.start_tls(self._tls)
        hello = connection.receive_message(BulkHello, handshake.HANDSHAKE_BYTES)
        if self._token and not hmac.compare_digest(hello.token.encode(), self._token.encode()):
            refusal = "the token is missing or wrong"
        elif self._owner_only and tcp.local_user(caller, self.port) != os.geteuid():
            refusal = "an agent without credentials serves only the user who started it"
        elif network := self._find(hello.job, hello.host):
            connection.send_message(BulkWelcome(padding=handshake.PADDING))
            return hello, network
        else:
            refusal = "its agent does not know this job"
        connection.send_message(BulkWelcome(refusal=refusal))
        raise PermissionError(refusal)


def _listen(address: Address) -> list[socket.socket]:
    """Return a socket for each of this machine's addresses that `address` means, on one port."""
    attempts = 1 if address.port else _BIND_ATTEMPTS  # A port may be free on only one of them.
    while True:
        try:
            return _bind_all(address)
        except OSError as error:
            if not (attempts := attempts - 1):
                raise OSError(
                    f"cannot listen for bulk transfers on {address}: {error.strerror or error}"
                ) from None


def _bind_all(address: Address) -> list[socket.socket]:
    bound: list[socket.socket] = []
    port = address.port
    with contextlib.ExitStack() as stack:
        for place, family in tcp.places(address).items():
            try:
                listening = socket.create_server(
                    (place[0], port, *place[2:]), family=family, backlog=_BACKLOG
                )
            except OSError as error:
                if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    continue
                raise
            bound.append(stack.enter_context(listening))
            listening.setblocking(False)
            port = listening.getsockname()[1]
        if not bound:
            raise OSError("the address is not this machine's")
        stack.pop_all()
    return bound
