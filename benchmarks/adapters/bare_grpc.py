"""The floor of a call over gRPC: one `grpc.aio` stream for each worker, on the caller's thread.

As a script, it is such a worker.
"""

import asyncio
import pickle
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
import uvloop

from benchmarks.adapters import free_ports
from benchmarks.worker import Worker

_CHUNK = bytes(2**20)
_BATCH = 500
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 100)]

_loop = uvloop.new_event_loop()
asyncio.set_event_loop(_loop)


async def _answer(requests: AsyncIterator[bytes], context: Any) -> None:
    worker = Worker()
    async for request in requests:
        if len(request) < len(_CHUNK):
            calls = pickle.loads(request)
            await context.write(pickle.dumps([getattr(worker, name)(*a) for name, a in calls]))


async def _serve(address: str) -> None:
    server = grpc.aio.server()
    handlers = {"Run": grpc.stream_stream_rpc_method_handler(_answer)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


class _Streams:
    def __init__(self, addresses: list[str]) -> None:
        for address in addresses:
            subprocess.Popen([sys.executable, "-m", __name__, address])
        self._channels = [grpc.aio.insecure_channel(each, _OPTIONS) for each in addresses]
        runs = [each.stream_stream("/Bare/Run") for each in self._channels]
        self._streams = [run(wait_for_ready=True) for run in runs]

    def call_one(self, method: str, *args: object) -> Any:
        return _loop.run_until_complete(_ask(self._streams[0], [[(method, args)]]))[0]

    def call(self, method: str, *args: object, megabytes: int = 0) -> list[Any]:
        """Call every worker, after sending each that many megabytes."""
        asks = [_ask(stream, [[(method, args)]], megabytes) for stream in self._streams]
        return [answer for [answer] in _loop.run_until_complete(asyncio.gather(*asks))]

    def pipeline(self, method: str, arguments: Iterable[object]) -> list[Any]:
        calls = [(method, (argument,)) for argument in arguments]
        batches = [calls[start : start + _BATCH] for start in range(0, len(calls), _BATCH)]
        return _loop.run_until_complete(_ask(self._streams[0], batches))


async def _ask(stream: Any, batches: list[list[Any]], megabytes: int = 0) -> list[Any]:
    for _ in range(megabytes):
        await stream.write(_CHUNK)
    for batch in batches:
        await stream.write(pickle.dumps(batch))
    return [answer for _ in batches for answer in pickle.loads(await stream.read())]


def spawn(count: int) -> _Streams:
    """Start `count` workers on Unix sockets."""
    folder = tempfile.mkdtemp()
    return _Streams([f"unix:{folder}/{rank}" for rank in range(count)])


def spawn_over_tcp(count: int) -> _Streams:
    """Start `count` workers on loopback, each of which stands for a whole host."""
    return _Streams([f"127.0.0.1:{port}" for port in free_ports(count)])


if __name__ == "__main__":
    _loop.run_until_complete(_serve(sys.argv[1]))
