"""What a host agent does about a connection whose end it was never told of."""

import asyncio
import contextlib
import gc
import weakref

from mesh_api.v1.host_pb2 import ControlRequest, Tunnelled
from mesh_api.v1.memory_pb2 import ApplyRequest, ApplyResponse
from mesh_server.host.network import bulk_tunnel
from mesh_server.model.address import Address
from mesh_server.transport.grpc import rpc, tcp
from mesh_server.transport.grpc.certificates import new_credentials
from mesh_server.transport.grpc.duplex import Pipe
from mesh_server.transport.grpc.resumable import Resumable
from mesh_server.transport.loop import io_loop
from support import WAIT


def test_a_caller_that_vanished_in_its_handshake_is_hung_up_on(monkeypatch):
    hastened = [(name, 100 if "handshake" in name else v) for name, v in rpc.TCP_SERVER_OPTIONS]
    monkeypatch.setattr(rpc, "TCP_SERVER_OPTIONS", hastened)

    async def connect_and_say_nothing():
        server, port = tcp.server(Address("127.0.0.1", 0), new_credentials(), [])
        await server.start()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            return await asyncio.wait_for(reader.read(), WAIT)
        finally:
            writer.close()
            await server.stop(None)

    assert asyncio.run_coroutine_threadsafe(connect_and_say_nothing(), io_loop()).result() == b""


def test_a_transfer_asks_again_for_a_tunnel_that_never_arrived(monkeypatch):
    monkeypatch.setattr(bulk_tunnel, "_ASK_AGAIN_SECONDS", 0.01)

    async def read_after_a_lost_tunnel():
        asked, steps = asyncio.Queue(), asyncio.Queue()
        tunnel = bulk_tunnel.BulkTunnel(lambda: asked.put_nowait(None), print)

        async def responses():
            yield Tunnelled(call=(await steps.get()).call, applied=ApplyResponse(data=b"read"))

        async with asyncio.timeout(WAIT):
            read = asyncio.create_task(tunnel.apply(ApplyRequest()))
            await asked.get()
            await asked.get()
            await tunnel.serve(responses(), steps.put)
            return await read

    assert asyncio.run(read_after_a_lost_tunnel()).data == b"read"


def test_a_closed_stream_lets_go_of_its_call_and_so_of_its_connection():
    calls, written = weakref.WeakSet(), asyncio.Event()

    class SilentCall:
        def __init__(self, channel):
            calls.add(self)

        async def __aiter__(self):
            yield await asyncio.Future()

        async def initial_metadata(self):
            await asyncio.Future()

        async def write(self, message):
            written.set()

        def done(self):
            return False

    async def dial_and_close():
        stream = Resumable(Pipe(list, id), ControlRequest, WAIT, print, print)
        stream.dial(contextlib.nullcontext, SilentCall)
        await asyncio.wait_for(written.wait(), WAIT)
        assert calls
        stream.close()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=WAIT)
        return stream

    stream = asyncio.run(dial_and_close())
    gc.collect()
    assert stream.closed and not calls
