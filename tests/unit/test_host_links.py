"""A host agent's links: when they cannot be made, and when their frames have arrived."""

import asyncio
import contextlib
import functools
import itertools
import os
from unittest.mock import AsyncMock, Mock

import grpc

from mesh_api.v1.agent_pb2 import Contact
from mesh_api.v1.endpoints_pb2 import DeliverRequest, DeliverResponse, Frame
from mesh_api.v1.host_pb2 import ControlRequest, ControlResponse, Expect
from mesh_server.host.network.neighbours import Neighbours
from mesh_server.host.network.relay import Relay
from mesh_server.model import descriptors
from mesh_server.model.ids import LOCAL_HOST, ProcId
from mesh_server.transport.grpc.duplex import Pipe
from mesh_server.transport.grpc.link import GrpcLink
from mesh_server.transport.grpc.resumable import Resumable
from support import WAIT, fail


def test_a_frame_for_a_host_that_was_dropped_before_any_link_holds_up_no_stop():
    async def send_late():
        neighbours, delivered = (
            Neighbours("job", LOCAL_HOST, print, [].append, print),
            asyncio.Event(),
        )
        neighbours.drop(7)
        neighbours.link_to(7).send(b"")
        neighbours.link_to(7).when_delivered(delivered.set)
        return await asyncio.wait_for(delivered.wait(), WAIT)

    assert asyncio.run(send_late())


def test_a_delivery_is_confirmed_in_order_however_many_frames_follow_it():
    async def send():
        loop, happened = asyncio.get_running_loop(), []
        near, far = GrpcLink(loop, DeliverRequest, fail), GrpcLink(loop, DeliverResponse, fail)
        near.receiver = Mock()
        far.receiver = Mock(on_frame=lambda frame, _: happened.append(frame.endpoint))
        for name in ("first", "second", "never sent"):
            near.send(Frame(endpoint=name).SerializeToString())
            near.when_delivered(functools.partial(happened.append, f"after {name}"))
        for _ in range(2):
            far.handle(near.take())
        while confirmation := far.take():
            near.handle(confirmation)
        assert happened == ["first", "second", "after first", "after second"] and not near.flushed
        near.close("its host was lost")
        await asyncio.sleep(0)
        assert happened[4:] == ["after never sent"] and near.flushed

    asyncio.run(send())


def test_a_loss_names_the_present_trouble_and_not_one_that_had_passed():
    class Call:
        """A connection that is refused, or else gives one heartbeat and then nothing."""

        def __init__(self, number):
            self.number = number

        async def __aiter__(self):
            if self.number == 1:
                yield ControlResponse()
            if self.number:
                await asyncio.Event().wait()

        def done(self):
            return self.number == 0

        initial_metadata = write = AsyncMock()
        code = AsyncMock(return_value=grpc.StatusCode.UNAVAILABLE)
        details = AsyncMock(return_value="refused")

    async def dial():
        lost, calls = asyncio.Queue(), map(Call, itertools.count())
        stream = Resumable(Pipe(list, id), ControlRequest, 1, lost.put_nowait, print)
        channel = Mock(get_state=lambda **_: grpc.ChannelConnectivity.READY)
        stream.dial(lambda _: contextlib.nullcontext(channel), lambda _: next(calls))
        return await asyncio.wait_for(lost.get(), WAIT)

    assert asyncio.run(dial()) == "no answer for 1 s (nothing came back)"


def test_frames_for_a_proc_wait_until_there_is_a_descriptor(monkeypatch, caplog):
    monkeypatch.setattr(descriptors, "can_open_one", Mock(side_effect=[False, False, True]))
    clock, link = Mock(), Mock(closed=False)
    relay = Relay(clock, 1)
    relay.network = Mock(new_link=lambda: link)
    relay.expect(Expect(mesh=3, ranks=[0]))
    relay.on_listening(ProcId(3, 0, 0), Contact(address="socket", pid=os.getpid()))
    relay.deliver(Frame(proc_mesh=3), None)
    for _ in range(2):
        link.connect.assert_not_called()
        clock.call_later.call_args.args[1]()
    link.connect.assert_called_once_with("socket")
    assert ["ulimit -n" in message for message in caplog.messages] == [True]
