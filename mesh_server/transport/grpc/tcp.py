"""gRPC between machines: TLS, and the token that every call must show."""

import asyncio
import errno
import hmac
import ipaddress
import os
import socket
import struct
import urllib.parse
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc

from mesh_api.v1.common_pb2 import Access
from mesh_server.model.address import Address
from mesh_server.transport.grpc import rpc
from mesh_server.transport.grpc.credentials import SERVER_NAME, Credentials

_OPEN_TO_ALL = "/grpc.health.v1.Health/"
_ESTABLISHED = "01"
_WILDCARDS = ("::", "0.0.0.0")  # To gRPC, either means both.
_LOOPBACK = ("::1", "127.0.0.1")  # What "localhost" means to gRPC, whatever /etc/hosts says.

Metadata = tuple[tuple[str, str], ...]


def channel(access: Access, options: Iterable[tuple[str, int]] = ()) -> grpc.aio.Channel:
    """Return a channel to a host agent. Calls on it must pass `metadata(access)`."""
    made: grpc.aio.Channel = _open(grpc.aio, access, options)
    return made


def blocking_channel(access: Access) -> grpc.Channel:
    """Like `channel`, for a thread that has no loop."""
    made: grpc.Channel = _open(grpc, access)
    return made


def _open(api: ModuleType, access: Access, extra: Iterable[tuple[str, int]] = ()) -> Any:
    options: list[tuple[str, object]] = [*rpc.TCP_CHANNEL_OPTIONS, *extra]
    address = Address.parse(access.address)
    target = _unix_uri(address) if address.path else f"dns:///{str(address).replace('%', '%25')}"
    if not access.authority:
        return api.insecure_channel(target, options)
    options.append(("grpc.ssl_target_name_override", SERVER_NAME))
    return api.secure_channel(target, grpc.ssl_channel_credentials(access.authority), options)


def _unix_uri(address: Address) -> str:
    scheme = "unix-abstract" if address.is_abstract else "unix"
    return f"{scheme}:{urllib.parse.quote(address.path.removeprefix('@'))}"


async def answers(access: Access, timeout: float) -> bool:
    """Return whether a new connection to a host agent gets through its handshake in time."""
    async with channel(access) as probe:
        try:
            await asyncio.wait_for(probe.channel_ready(), timeout)
        except TimeoutError:
            return False
    return True


def is_refusal(details: str | None) -> bool:
    """Whether the text of a status says that nothing listens on the port or the socket."""
    return any(each in (details or "") for each in ("Connection refused", "No such file"))


def metadata(access: Access, **values: object) -> Metadata:
    """Return a call's metadata: the token, and each keyword argument as `mesh-NAME`."""
    token = [("authorization", f"Bearer {access.token}")] if access.token else []
    return (*token, *((f"mesh-{name.strip('_')}", str(value)) for name, value in values.items()))


def session_metadata(access: Access, job: str, host: int) -> Metadata:
    """Return metadata that names a job's session, with a new secret that identifies this client."""
    return metadata(access, job=job, host=host, client=os.urandom(16).hex())


def metadata_value(context: rpc.Context, name: str) -> str:
    """Return the `mesh-NAME` entry of a call's metadata, or an empty string."""
    return str(dict(context.invocation_metadata() or ()).get(f"mesh-{name}", ""))


def peer(context: rpc.Context) -> Address:
    """Return where a call came from. Over a Unix socket, that is loopback with the port 0."""
    scheme, _, rest = urllib.parse.unquote(context.peer()).partition(":")
    return Address("127.0.0.1", 0) if scheme.startswith("unix") else Address.parse(rest)


def local_user(caller: Address, port: int) -> int | None:
    """Return the user whose socket at `caller` is connected to our `port`, if on this machine."""
    for table in Path("/proc/self/net").glob("tcp*"):
        for row in table.read_text().splitlines()[1:]:
            _, near, far, state, _, _, _, user, *_ = row.split()
            # A socket that has been closed is listed as root's.
            if (
                state == _ESTABLISHED
                and far.endswith(f":{port:04X}")
                and _parse_proc_address(near) == caller
            ):
                return int(user)
    return None


def _parse_proc_address(text: str) -> Address:
    """Read an address as the kernel lists it: in hexadecimal words of the machine's byte order."""
    host, port = text.split(":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return Address(str(getattr(address, "ipv4_mapped", None) or address), int(port, 16))


class _TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks the token, before any of its messages is read."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        shown = str(dict(handler_call_details.invocation_metadata or ()).get("authorization", ""))
        is_known = hmac.compare_digest(shown.encode(), self._expected)
        if is_known or handler_call_details.method.startswith(_OPEN_TO_ALL):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: object, context: rpc.Context) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")


def places(address: Address) -> dict[tuple[Any, ...], socket.AddressFamily]:
    """Return the socket addresses that a server's `address` means, each with its family."""
    is_wildcard = address.host in _WILDCARDS
    names = _WILDCARDS if is_wildcard else _LOOPBACK if address.host == "localhost" else ()
    return {
        place: family
        for name in names or [address.host]
        for family, *_, place in socket.getaddrinfo(name, address.port, type=socket.SOCK_STREAM)
    }


def _to_bind(address: Address) -> list[Address]:
    """Return the addresses to listen on. Raise `OSError` if any that `address` means is taken.

    Given a name or a wildcard, gRPC would be content with those of its addresses that are free.
    """
    if not address.port:
        return [address]
    is_wildcard = address.host in _WILDCARDS
    free = []
    for place, family in places(address).items():
        try:
            with socket.socket(family) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(place)
            free.append(Address(str(place[0]), address.port))
        except OSError as error:  # Any other error means that this machine lacks that address.
            if error.errno == errno.EADDRINUSE:
                raise
    return free if len(free) > 1 and not is_wildcard else [address]


def _listen(made: grpc.aio.Server, target: str, credentials: Credentials | None) -> int:
    if credentials is None:
        return made.add_insecure_port(target)
    pair = credentials.key.encode(), credentials.certificate.encode()
    return made.add_secure_port(target, grpc.ssl_server_credentials([pair]))


def _listen_on_path(
    made: grpc.aio.Server, address: Address, credentials: Credentials | None
) -> None:
    """Listen on a Unix socket, whose file only this user may open."""
    with socket.socket(socket.AF_UNIX) as probe:  # gRPC would replace the file of a live server.
        probe.setblocking(False)
        if not address.is_abstract and probe.connect_ex(address.path) in (0, errno.EAGAIN):
            raise OSError(errno.EADDRINUSE, address.path)
    umask = os.umask(0o077)
    try:
        _listen(made, _unix_uri(address), credentials)
    finally:
        os.umask(umask)


@rpc.polling()
def server(
    address: Address, credentials: Credentials | None, services: Iterable[str]
) -> tuple[grpc.aio.Server, int]:
    """Return a server that is not started yet, and its port. `OSError` if it cannot listen."""
    checks = [_TokenCheck(credentials.token)] if credentials else []
    made = grpc.aio.server(options=rpc.TCP_SERVER_OPTIONS, interceptors=checks)
    rpc.describe(made, services)
    try:
        if address.path:
            _listen_on_path(made, address, credentials)
            return made, 0
        for each in _to_bind(address):
            port = _listen(made, str(each), credentials)
        return made, port
    except (RuntimeError, OSError):
        cause = "the port is in use, or the address is not this machine's"
        if address.path:
            cause = "it is in use, or its directory is missing or read-only"
        damage = ", or the key in the credentials is damaged" if credentials else ""
        raise OSError(f"cannot listen on {address}: {cause}{damage}") from None
