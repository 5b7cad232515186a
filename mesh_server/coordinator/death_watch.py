"""Tells a host agent that has died from one that only cannot be reached.

Resets and refusals prove nothing, since a firewall sends both. But when a process dies, the kernel
closes its idle connections in the orderly way, which no firewall does. If the port then refuses,
nothing is listening there any more. So the watch keeps one connection on which it never sends.
"""

import asyncio
import contextlib

from mesh_server.model.address import Address

_PAUSE_SECONDS = 0.01  # For the kernel to close the port too.
_RETRY_SECONDS = 1.0
_CLOSING_SECONDS = 1.0  # A port that is being closed may accept a connection, and reset it.


async def wait_for_death(address: Address) -> None:
    """Return once the process that listens at `address` has certainly ended.

    The address must lead straight to that process: the end of a proxy would look the same.
    """
    loop, was_closed = asyncio.get_running_loop(), False
    while True:
        try:
            reader, writer = await _connect(address)
        except OSError as error:
            if was_closed and isinstance(error, ConnectionRefusedError | FileNotFoundError):
                return
            was_closed = was_closed and isinstance(error, ConnectionResetError)
            await asyncio.sleep(_PAUSE_SECONDS if was_closed else _RETRY_SECONDS)
            continue
        began = loop.time()
        with contextlib.closing(writer):
            if not address.path and (peer := writer.get_extra_info("peername")):
                address = address._replace(host=peer[0])  # A name may stand for several.
            try:
                while await reader.read(4096):  # gRPC hangs up on a silent caller after a while.
                    pass
                was_closed = True
            except OSError:
                was_closed = was_closed and loop.time() - began < _CLOSING_SECONDS
        await asyncio.sleep(_PAUSE_SECONDS)


async def _connect(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    if not address.path:
        return await asyncio.open_connection(address.host, address.port)
    path = "\0" + address.path[1:] if address.is_abstract else address.path
    return await asyncio.open_unix_connection(path)
