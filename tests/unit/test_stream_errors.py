"""Streams blame their peer only for what it sent, and give any other error to their owner."""

import asyncio
import contextlib
import os
import tempfile
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import grpc
import pytest

from mesh_api.v1 import memory_pb2_grpc
from mesh_api.v1.common_pb2 import Receipt, Shape
from mesh_api.v1.endpoints_pb2 import Batch, DeliverRequest, DeliverResponse, Frame
from mesh_api.v1.host_pb2 import ControlRequest, ControlResponse, HostCommand, Tunnelled
from mesh_api.v1.memory_pb2 import ApplyRequest
from mesh_server.host.network.bulk_tunnel import BulkStream, BulkTunnel
from mesh_server.host.network.relay import Relay
from mesh_server.host.network.tunnel import TunnelEntrance, TunnelExit
from mesh_server.model.errors import NotFoundError, ProtocolError, UnreachableError
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.grpc import rpc
from mesh_server.transport.grpc.duplex import Pipe
from mesh_server.transport.grpc.link import GrpcLink
from mesh_server.transport.grpc.resumable import Resumable
from mesh_server.transport.loop import io_loop
from support import WAIT

BUG = ValueError("planted bug")
FIRST = ControlResponse(receipt=Receipt(number=1))


def planted(*_):
    raise BUG


async def arriving(*messages):
    for message in messages:
        yield message
    await asyncio.Event().wait()


def carry(messages, wrap=lambda commands: ControlRequest(commands=commands), handle=id):
    """Run a resumable stream until it closes. Return what `on_lost` and `on_error` were given."""

    async def run():
        lost, errors, pipe = [], [], Pipe(wrap, handle)
        stream = Resumable(pipe, ControlRequest, WAIT, lost.append, errors.append)
        pipe.send(HostCommand())
        await asyncio.wait_for(stream.carry(arriving(*messages), AsyncMock()), WAIT)
        assert stream.closed
        return lost, errors

    return asyncio.run(run())


@pytest.mark.parametrize("place", ["handle", "wrap"])
def test_a_bug_in_a_streams_reader_or_writer_goes_to_the_owner(place):
    assert carry([FIRST], **{place: planted}) == ([], [BUG])


@pytest.mark.parametrize("message", [None, ControlResponse(receipt=Receipt(number=7))])
def test_an_undecodable_or_misnumbered_message_loses_the_peer(message):
    (reason,), errors = carry([message])
    assert reason.startswith("it sent something malformed") and not errors


@pytest.mark.parametrize(
    ("frame", "error", "reason", "errors"),
    [
        (b"", BUG, "this end had an internal error", [BUG]),
        (b"", ProtocolError("no such frame"), "no such frame", []),
        (b"\xff", BUG, "a frame could not be decoded", []),
    ],
)
def test_a_link_tells_its_receivers_bug_from_a_bad_frame(frame, error, reason, errors):
    async def run():
        closed, failed = [], []
        link = GrpcLink(asyncio.get_running_loop(), DeliverResponse, failed.append)
        link.receiver = SimpleNamespace(on_frame=Mock(side_effect=error), on_close=closed.append)
        message = DeliverRequest(batch=Batch(frames=[frame]))
        await asyncio.wait_for(link.carry(arriving(message), AsyncMock()), WAIT)
        return closed, failed

    assert asyncio.run(run()) == ([reason], errors)


def test_the_relay_refuses_a_malformed_frame_where_it_enters():
    relay, link = Relay(Mock(), 1), Mock()
    relay.link_to = Mock()
    relay.accept(link)
    shapeless = Frame(proc_mesh=3, hosts=[2], ranks=Shape(sizes=[2]))
    for enter in (relay.deliver, link.receiver.on_frame):
        with pytest.raises(ProtocolError, match="not a shape"):
            enter(shapeless, None)
    with pytest.raises(ProtocolError, match="segment is smaller"):
        link.receiver.on_frame(Frame(hosts=[2]), Segment(os.memfd_create("empty"), 8))
    relay.link_to.assert_not_called()


@pytest.mark.parametrize(
    ("code", "details", "is_ours"),
    [
        (*rpc.status_of(rpc.InternalError.from_exception(BUG, "a test")), True),
        (grpc.StatusCode.UNKNOWN, "Unexpected <class 'KeyError'>: 3", True),
        (grpc.StatusCode.INTERNAL, "Received RST_STREAM with error code 2", False),
        (grpc.StatusCode.UNKNOWN, "Stream removed", False),
    ],
)
def test_a_servers_bug_is_not_retried_but_a_reset_is(code, details, is_ours):
    class Call:
        async def __aiter__(self):
            return
            yield

        initial_metadata = write = AsyncMock()
        done = Mock(return_value=True)

    Call.code, Call.details = AsyncMock(return_value=code), AsyncMock(return_value=details)

    async def dial():
        outcomes, first = asyncio.Queue(), [Call()]

        def start(_):
            if not first:
                outcomes.put_nowait("retried")
            return first.pop() if first else Call()

        stream = Resumable(Pipe(list, id), ControlRequest, WAIT, outcomes.put_nowait, print)
        stream.dial(contextlib.nullcontext, start)
        with contextlib.closing(stream):
            return await asyncio.wait_for(outcomes.get(), WAIT)

    assert (details if is_ours else "retried") in asyncio.run(dial())
    assert type(rpc.error_of(code, details)) is (rpc.InternalError if is_ours else UnreachableError)


@pytest.mark.parametrize(
    ("decorate", "words"), [(rpc.handler, "in Apply\n"), (lambda method: method, "KeyError")]
)
def test_a_servicers_bug_reaches_the_caller_as_an_internal_error(decorate, words):
    class Buggy(memory_pb2_grpc.MemoryServicer):
        @decorate
        async def Apply(self, request, context):
            raise KeyError("planted bug")

    async def call(path):
        server = rpc.local_server(path, [])
        memory_pb2_grpc.add_MemoryServicer_to_server(Buggy(), server)
        await server.start()
        try:
            async with rpc.local_channel(path) as channel:
                await rpc.answer(memory_pb2_grpc.MemoryStub(channel).Apply(ApplyRequest()))
        except rpc.InternalError as error:
            return str(error)
        finally:
            await server.stop(None)

    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # `tmp_path` is too long.
        text = asyncio.run_coroutine_threadsafe(call(f"{directory}/s"), io_loop()).result(WAIT)
    assert text.startswith("internal error of actormesh") and "planted bug" in text
    assert words in text


@pytest.mark.parametrize(
    ("error", "kind"), [(KeyError("why"), rpc.InternalError), (NotFoundError("why"), NotFoundError)]
)
def test_a_tunnelled_transfer_raises_what_the_coordinator_met(error, kind):
    async def apply():
        entrance = TunnelEntrance(lambda step: far_end.on_step(step))
        far_end = TunnelExit(None, AsyncMock(side_effect=error), entrance.on_step, print)
        await asyncio.wait_for(entrance.apply(ApplyRequest()), WAIT)

    with pytest.raises(kind, match="why"):
        asyncio.run(apply())


def test_a_bug_in_the_bulk_tunnel_goes_to_the_owner(monkeypatch):
    monkeypatch.setattr(TunnelEntrance, "on_step", planted)
    errors = []
    serving = BulkTunnel(print, errors.append).serve(arriving(Tunnelled()), AsyncMock())
    asyncio.run(asyncio.wait_for(serving, WAIT))
    assert errors == [BUG]


def test_a_transfer_that_was_given_up_leaves_no_chunk_queued():
    async def give_up():
        stream = BulkStream(print)
        transfer = asyncio.create_task(TunnelEntrance(stream.send).apply(ApplyRequest(data=b"x")))
        await asyncio.sleep(0)
        transfer.cancel()
        await asyncio.wait([transfer])
        return list(iter(stream.take, None))

    assert asyncio.run(give_up()) == [Tunnelled(call=1, end={})]
