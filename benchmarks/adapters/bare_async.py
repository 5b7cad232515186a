"""The floor of an awaited call: two event loops that exchange numbers on a socket."""

import asyncio
import collections
import os
import socket
import struct
from typing import cast

import uvloop

from benchmarks import async_worker

_NUMBER = struct.Struct("q")


class _Callee(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._transport.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        os._exit(0)


class _Caller(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._replies: collections.deque[asyncio.Future[int]] = collections.deque()

    def data_received(self, data: bytes) -> None:
        for (number,) in _NUMBER.iter_unpack(data):
            self._replies.popleft().set_result(number)

    def echo(self, number: int) -> asyncio.Future[int]:
        self._replies.append(reply := asyncio.Future[int]())
        self._transport.write(_NUMBER.pack(number))
        return reply


async def _serve(connection: socket.socket) -> None:
    await asyncio.get_running_loop().create_unix_connection(_Callee, sock=connection)
    await asyncio.Event().wait()


async def _call(connection: socket.socket, at_once: int) -> float:
    _, caller = await asyncio.get_running_loop().create_unix_connection(_Caller, sock=connection)
    return await async_worker.time_calls(caller.echo, at_once)


def time_awaited_calls(at_once: int) -> float:
    """Fork a callee, and time calls to it."""
    ours, theirs = socket.socketpair()
    with theirs:
        if os.fork() == 0:
            ours.close()
            uvloop.run(_serve(theirs))
    with ours:
        return uvloop.run(_call(ours, at_once))
