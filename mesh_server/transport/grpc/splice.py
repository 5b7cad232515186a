"""Carries a socket's bytes over a two-way gRPC stream, and the stream's bytes back."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Any

import grpc

from mesh_server.model.limits import CHUNK

_ENDED = (OSError, grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError)


async def splice(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    messages: AsyncIterable[Any],
    send: Callable[[bytes], Awaitable[None]],
) -> None:
    """Copy both ways until either side ends, and then close the socket.

    Each of `messages` has its bytes in `data`. A side that is slow to take them slows the other.
    """

    async def outwards() -> None:
        with contextlib.suppress(*_ENDED):
            while data := await reader.read(CHUNK):
                await send(data)

    async def inwards() -> None:
        with contextlib.suppress(*_ENDED):
            async for message in messages:
                if writer.is_closing():
                    return
                writer.write(message.data)
                await writer.drain()

    directions = [asyncio.create_task(outwards()), asyncio.create_task(inwards())]
    try:
        done, _ = await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
    finally:
        for task in directions:
            task.cancel()
        writer.close()
