"""Every kind of call that a host agent relays to the coordinator takes the same tunnel."""

import asyncio
import tempfile

import pytest

from mesh_api.v1 import endpoints_pb2_grpc, supervision_pb2_grpc
from mesh_api.v1.endpoints_pb2 import CallRequest, CallResponse, Reply
from mesh_api.v1.host_pb2 import Tunnelled
from mesh_api.v1.memory_pb2 import ApplyRequest, ApplyResponse
from mesh_api.v1.supervision_pb2 import WaitReadyRequest, WatchRequest, WatchResponse
from mesh_server.host.network.tunnel import CoordinatorProxy, TunnelEntrance, TunnelExit
from mesh_server.model.errors import NotFoundError
from mesh_server.transport.grpc import rpc
from mesh_server.transport.loop import io_loop
from support import WAIT, fail


class Coordinator(supervision_pb2_grpc.SupervisionServicer, endpoints_pb2_grpc.EndpointsServicer):
    @rpc.handler
    async def WaitReady(self, request, context):
        raise NotFoundError(f"no mesh {request.mesh}")

    async def Watch(self, request, context):
        for number in range(request.mesh):
            yield WatchResponse(skipped=number)

    async def Call(self, request, context):
        return CallResponse(replies=[Reply(error=request.actor)])

    async def apply(self, request):
        return ApplyResponse(data=request.data)


async def end_a_call_before_its_requests(far_end):
    """The task that waits for the call's next request must end with the call."""
    before = asyncio.all_tasks()
    far_end.on_step(Tunnelled(call=99, open="/mesh_api.v1.Supervision/WaitReady"))
    far_end.on_step(Tunnelled(call=99, message=b""))
    await asyncio.sleep(0)
    started = asyncio.all_tasks() - before
    _, pending = await asyncio.wait(started, timeout=WAIT / 2)
    assert len(started) > 1 and not pending


async def call_through_a_host(directory):
    """Make one call of each kind, and return the kinds of step that began them."""
    coordinator, steps = Coordinator(), []
    far, near = (rpc.local_server(f"{directory}/{name}", []) for name in ("far", "near"))
    supervision_pb2_grpc.add_SupervisionServicer_to_server(coordinator, far)
    endpoints_pb2_grpc.add_EndpointsServicer_to_server(coordinator, far)
    entrance = TunnelEntrance(lambda step: (steps.append(step), far_end.on_step(step)))
    near.add_generic_rpc_handlers([CoordinatorProxy(lambda _: entrance)])
    await asyncio.gather(far.start(), near.start())
    try:
        async with (
            rpc.local_channel(f"{directory}/far") as own_channel,
            rpc.local_channel(f"{directory}/near") as channel,
        ):
            far_end = TunnelExit(own_channel, coordinator.apply, entrance.on_step, fail)
            stub = supervision_pb2_grpc.SupervisionStub(channel)
            with pytest.raises(NotFoundError, match="no mesh 7"):
                await rpc.answer(stub.WaitReady(WaitReadyRequest(mesh=7)))
            watched = [each.skipped async for each in stub.Watch(WatchRequest(mesh=20))]
            assert watched == list(range(20))
            assert (await entrance.call(CallRequest(actor="a"), None)).replies[0].error == "a"
            assert (await entrance.apply(ApplyRequest(data=b"x"))).data == b"x"
            await end_a_call_before_its_requests(far_end)
    finally:
        await asyncio.gather(far.stop(None), near.stop(None))
    return [step.WhichOneof("kind") for step in steps if step.open or step.HasField("apply")]


def test_unary_streaming_json_and_transfer_calls_share_one_tunnel():
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # `tmp_path` is too long.
        calls = asyncio.run_coroutine_threadsafe(call_through_a_host(directory), io_loop())
        assert calls.result(WAIT) == ["open", "open", "open", "apply"]
