"""The `Supervision` service: lets clients wait for meshes and watch their events."""

import math
import signal
from collections.abc import AsyncIterator, Sequence

from mesh_api.v1 import supervision_pb2, supervision_pb2_grpc
from mesh_server.coordinator.job import Job
from mesh_server.model.ids import ProcId
from mesh_server.model.wire import shape_from_proto
from mesh_server.transport.grpc import rpc


class SupervisionService(supervision_pb2_grpc.SupervisionServicer):
    """See `supervision.proto`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ownership = job.ownership

    @rpc.handler
    async def WaitReady(
        self, request: supervision_pb2.WaitReadyRequest, context: rpc.Context
    ) -> supervision_pb2.WaitReadyResponse:
        mesh = self._ownership.meshes.get(request.mesh)
        if mesh is None:
            return supervision_pb2.WaitReadyResponse(failure=self._ownership.ending(request.mesh))
        ranks = shape_from_proto(request.ranks) if request.HasField("ranks") else mesh.shape
        return supervision_pb2.WaitReadyResponse(failure=await self._job.ready(mesh, ranks.ndslice))

    @rpc.handler
    async def ReportSignal(
        self, request: supervision_pb2.ReportSignalRequest, context: rpc.Context
    ) -> supervision_pb2.ReportSignalResponse:
        if request.signal not in signal.Signals.__members__:
            raise ValueError(f"{request.signal[:40]!r} is not the name of a signal")
        for host in self._job.hosts.values():
            if proc := host.procs.get(ProcId.from_proto(request.proc)):
                for observe in self._job.observers["signalled"]:
                    observe(proc, request.signal)
        return supervision_pb2.ReportSignalResponse()

    @rpc.handler
    async def AllowExit(
        self, request: supervision_pb2.AllowExitRequest, context: rpc.Context
    ) -> supervision_pb2.AllowExitResponse:
        self._ownership.procs(request.mesh).may_exit = True
        return supervision_pb2.AllowExitResponse()

    @rpc.handler
    async def ExplainHosts(  # type: ignore[override]
        self, requests: AsyncIterator[supervision_pb2.ExplainHostsRequest], context: rpc.Context
    ) -> None:
        if first := await anext(requests, None):
            await rpc.until_cancelled(self._question(first.hosts, requests, context))

    async def _question(
        self,
        hosts: Sequence[int],
        replies: AsyncIterator[supervision_pb2.ExplainHostsRequest],
        context: rpc.Context,
    ) -> None:
        ids = [self._job.machine(host).id for host in hosts]
        with self._job.inquiries.informant_for(ids) as informant:
            while positions := await informant.questions():
                await context.write(supervision_pb2.ExplainHostsResponse(positions=positions))
                if (reply := await anext(replies, None)) is None:
                    return
                informant.answer(positions, reply.causes)

    async def Watch(
        self, request: supervision_pb2.WatchRequest, context: rpc.Context
    ) -> AsyncIterator[supervision_pb2.WatchResponse]:
        now, mesh = self._job.events.end, request.mesh
        position = 0 if request.past else now
        has_ended = mesh and mesh not in self._ownership.meshes
        end = now if request.until_now or has_ended else math.inf
        yield supervision_pb2.WatchResponse()
        if position >= end:
            return
        async for batch, skipped in self._job.events.read(position):
            events = [event for event in batch if mesh in (0, event.proc_mesh)]
            if events or skipped:
                yield supervision_pb2.WatchResponse(events=events, skipped=skipped)
            position += skipped + len(batch)
            if position >= end:
                return
            if any(e.mesh == mesh and e.kind == supervision_pb2.EVENT_KIND_STOPPED for e in events):
                return
