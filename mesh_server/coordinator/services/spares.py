"""The `Spares` service: adds spare hosts, and tells their supplier when more are needed."""

from mesh_api.v1 import spares_pb2, spares_pb2_grpc
from mesh_server.coordinator.job import Job
from mesh_server.transport.grpc import rpc


class SparesService(spares_pb2_grpc.SparesServicer):
    """See `spares.proto`."""

    def __init__(self, job: Job) -> None:
        self._pools = job.spares

    @rpc.handler
    async def AddSpares(
        self, request: spares_pb2.AddSparesRequest, context: rpc.Context
    ) -> spares_pb2.AddSparesResponse:
        pool = self._pools.add(request.pool, request.hosts, request.spares)
        return spares_pb2.AddSparesResponse(pool=pool)

    @rpc.handler
    async def WaitGone(
        self, request: spares_pb2.WaitGoneRequest, context: rpc.Context
    ) -> spares_pb2.WaitGoneResponse:
        gone = await self._pools.wait_gone(request.pool, request.hosts)
        return spares_pb2.WaitGoneResponse(hosts=gone)
