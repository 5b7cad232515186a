"""How a bulk connection begins: TLS, a `BulkHello` with the token, and a `BulkWelcome`."""

import functools
import os
import socket
import ssl
import time

from mesh_api.v1.bulk_pb2 import BulkHello, BulkWelcome
from mesh_server.host.network.bulk.connection import BulkConnection
from mesh_server.model.address import Address
from mesh_server.transport.bulk import memory
from mesh_server.transport.grpc.credentials import SERVER_NAME, Credentials

CONNECT_SECONDS = 3.5
"""How long a port has to answer. The kernel tries three times in it."""

HANDSHAKE_SECONDS = 20.0
HANDSHAKE_BYTES = 16 * 1024

PADDING = bytes(9000)
"""Fills even a jumbo frame. A path that drops only large packets then counts as a blocked port."""


def dial(address: Address, authority: bytes, hello: BulkHello) -> BulkConnection:
    """Return a connection that a host agent has admitted, or raise `OSError` or `ProtocolError`.

    With an `authority`, the host agent's certificate is checked before the token is sent.
    """
    hello.padding = PADDING
    place = address.host, address.port
    connection = BulkConnection(socket.create_connection(place, CONNECT_SECONDS))
    try:
        connection.deadline = time.monotonic() + HANDSHAKE_SECONDS
        if authority:
            connection.start_tls(_client_context(authority), SERVER_NAME)
        connection.send_message(hello)
        if refusal := connection.receive_message(BulkWelcome, HANDSHAKE_BYTES).refusal:
            raise PermissionError(refusal)
    except BaseException:
        connection.close()
        raise
    return connection


def server_context(credentials: Credentials) -> ssl.SSLContext:
    """Return what a host agent shows its certificate with."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    # OpenSSL takes a key only from a file, and this one is on no disk.
    with os.fdopen(memory.create_memfd(), "w") as file:
        print(credentials.certificate, credentials.key, sep="\n", file=file, flush=True)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


@functools.lru_cache(maxsize=16)
def _client_context(authority: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority.decode())
    return context
