"""Tells a host agent that has died from one that only cannot be reached.

Resets and refusals prove nothing, since a firewall sends both. But when a process dies, the kernel
closes its idle connections in the orderly way, which no firewall does. If the port then refuses,
nothing is listening there any more. So the watch keeps connections on which it never sends.

A live host agent closes such a connection too, when its time for the handshake is up. So each is
trusted only until shortly before that, and the next is opened half way through.
"""

import asyncio
import contextlib

from mesh_server.model.address import Address
from mesh_server.transport.grpc.rpc import HANDSHAKE_SECONDS

_TRUSTED_SECONDS = 0.8 * HANDSHAKE_SECONDS
_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.3, 1.0, 3.0)  # For the kernel to close the port too.


async def wait_for_death(address: Address, trusted_seconds: float = _TRUSTED_SECONDS) -> None:
    """Return once the process that listens at `address` has certainly ended.

    The address must lead straight to that process: the end of a proxy would look the same.
    """
    has_died = asyncio.Event()

    async def watch() -> None:
        if await _is_closed_within(address, trusted_seconds) and await _refuses(address):
            has_died.set()

    async def keep_watching() -> None:
        async with asyncio.TaskGroup() as watches:
            while True:
                watches.create_task(watch())
                await asyncio.sleep(trusted_seconds / 2)

    async with asyncio.TaskGroup() as group:
        watching = group.create_task(keep_watching())
        await has_died.wait()
        watching.cancel()


async def _is_closed_within(address: Address, seconds: float) -> bool:
    """Whether a new connection is closed in the orderly way, this soon after it was begun."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    try:
        async with asyncio.timeout_at(deadline):
            reader, writer = await asyncio.open_connection(address.host, address.port)
            with contextlib.closing(writer):
                while await reader.read(4096):
                    pass
    except OSError:  # Which includes the timeout.
        return False
    return loop.time() < deadline


async def _refuses(address: Address) -> bool:
    """Whether a port refuses. While it is being closed, it may still accept or reset."""
    for pause in _PAUSES:
        await asyncio.sleep(pause)
        try:
            async with asyncio.timeout(_PAUSES[-1]):
                _, writer = await asyncio.open_connection(address.host, address.port)
            writer.close()
        except ConnectionRefusedError:
            return True
        except OSError:
            pass
    return False
