"""gRPC between machines: TLS, and the token that every call must show."""

import hmac
import ipaddress
import os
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

Metadata = tuple[tuple[str, str], ...]


def channel(access: Access) -> grpc.aio.Channel:
    """Return a channel to a host agent. Calls on it must pass `metadata(access)`."""
    made: grpc.aio.Channel = _open(grpc.aio, access)
    return made


def blocking_channel(access: Access) -> grpc.Channel:
    """Like `channel`, for a thread that has no loop."""
    made: grpc.Channel = _open(grpc, access)
    return made


def _open(api: ModuleType, access: Access) -> Any:
    target = f"dns:///{access.address.replace('%', '%25')}"
    if not access.authority:
        return api.insecure_channel(target, rpc.TCP_CHANNEL_OPTIONS)
    options = [*rpc.TCP_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", SERVER_NAME)]
    return api.secure_channel(target, grpc.ssl_channel_credentials(access.authority), options)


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
    """Return where a call came from."""
    return Address.parse(urllib.parse.unquote(context.peer()).partition(":")[2])


def local_user(context: rpc.Context, port: int) -> int | None:
    """Return the user who owns the other end of a call to our `port`, if on this machine."""
    caller = peer(context)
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


@rpc.polling()
def server(
    address: Address, credentials: Credentials | None, services: Iterable[str]
) -> tuple[grpc.aio.Server, int]:
    """Return a server that is not started yet, and its port. `OSError` if it cannot listen."""
    checks = [_TokenCheck(credentials.token)] if credentials else []
    made = grpc.aio.server(options=rpc.TCP_SERVER_OPTIONS, interceptors=checks)
    rpc.describe(made, services)
    try:
        if credentials is None:
            return made, made.add_insecure_port(str(address))
        pair = credentials.key.encode(), credentials.certificate.encode()
        return made, made.add_secure_port(str(address), grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        damage = ", or the key in the credentials is damaged" if credentials else ""
        raise OSError(
            f"cannot listen on {address}: the port is in use, or the address is not this "
            f"machine's{damage}"
        ) from None
