"""Any bytes on a bulk connection end only that connection, and any transfer step only its link."""

import asyncio
import contextlib
import socket
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_api.v1.bulk_pb2 import BulkHello, BulkRequest, Purpose, SegmentRequest
from mesh_api.v1.endpoints_pb2 import Frame, Transfer, TransferStep
from mesh_server.host.network.large_messages import exchange
from mesh_server.model.errors import ProtocolError
from mesh_server.model.limits import MIB
from mesh_server.transport.bulk.segments import SegmentWriter
from support import WAIT
from support.bulk_hosts import JOB, bulk_hosts
from support.fuzzing import fuzz

DATA = bytes(range(256)) * 16


def prefixed(message):
    encoded = message if isinstance(message, bytes) else message.SerializeToString()
    return struct.pack("!I", len(encoded)) + encoded


def offer(origin, host):
    writer = SegmentWriter(len(DATA))
    writer.write(DATA)
    origin.exchange.offers.send([host], Frame(source_host=origin.number), writer.finish())


async def still_works(origin, receiver):
    offer(origin, receiver.number)
    _, pending = await receiver.delivered.get()
    while not pending.is_settled:
        await asyncio.sleep(0.001)
    return pending.segment.map() == DATA


@pytest.fixture(autouse=True, scope="module")
def _no_wait_for_offers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exchange, "PATIENCE_SECONDS", 0)
        yield


few = st.integers(0, 2)
amounts = st.sampled_from([0, 1, len(DATA), len(DATA) + 1, MIB + 1, 1 << 45, 2**64 - 1])
noise = st.binary(max_size=30)
hellos = st.builds(BulkHello, job=st.just(JOB), host=st.just(1), dialler=st.integers(3, 5))
requests = st.builds(
    lambda purpose, request: prefixed(BulkRequest(purpose=purpose)) + prefixed(request),
    st.sampled_from([*Purpose.values(), 99]),
    st.builds(SegmentRequest, origin=few, id=few, offset=amounts),
)


@fuzz(80)
@given(st.none() | hellos, st.lists(requests | noise | noise.map(prefixed), max_size=4))
def test_garbage_on_the_bulk_port_ends_only_that_connection(hello, pieces):
    def talk(port):
        with socket.create_connection(("127.0.0.1", port), WAIT) as connection:
            try:
                connection.sendall(b"".join([prefixed(hello) if hello else b"", *pieces]))
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(MIB):
                    pass
            except OSError as error:
                assert not isinstance(error, TimeoutError)

    async def run():
        async with bulk_hosts(3) as (local, host, absent), asyncio.timeout(WAIT):
            absent.exchange.on_frame = lambda *_: None
            offer(host, absent.number)
            await asyncio.to_thread(talk, host.port)
            assert await still_works(host, local)

    asyncio.run(run())


transfers = st.builds(
    Transfer,
    step=st.sampled_from([*TransferStep.values(), 99]),
    id=few,
    size=amounts,
    offset=amounts,
    relays=st.lists(few, max_size=2),
    keep=st.booleans(),
)


@fuzz(80)
@given(st.lists(st.builds(Frame, transfer=transfers, payload=noise), max_size=5))
def test_any_step_of_a_transfer_is_taken_or_blamed_on_its_host(frames):
    async def run():
        async with bulk_hosts(3) as (local, host, liar), asyncio.timeout(WAIT):
            liar.exchange.on_frame = lambda *_: None
            offer(host, liar.number)
            with contextlib.suppress(ProtocolError):
                for frame in frames:
                    frame.source_host = liar.number
                    host.exchange.on_frame(frame, None)
                    await asyncio.sleep(0)
            host.drop(liar.number)
            while not host.delivered.empty():
                assert host.delivered.get_nowait()[1].is_settled
            assert await still_works(local, host)

    asyncio.run(run())
