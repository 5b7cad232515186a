"""The `Logs` service."""

from collections.abc import AsyncIterator

import grpc

from mesh_api.v1 import logs_pb2, logs_pb2_grpc
from mesh_api.v1.logs_pb2 import Output, Writing
from mesh_server.coordinator.feed import Feed
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.tree import Proc
from mesh_server.model.limits import MIB
from mesh_server.transport import rpc


class LogsService(logs_pb2_grpc.LogsServicer):
    """See `logs.proto`."""

    def __init__(self, job: Job) -> None:
        self._feed: Feed[Writing] = Feed(32 * MIB)
        job.observers["output"].append(self._on_output)
        job.on_end.append(self._feed.close)

    def _on_output(self, proc: Proc, output: Output) -> None:
        writing = Writing(mesh=proc.mesh.id, mesh_name=proc.mesh.name, rank=proc.id.rank)
        writing.descriptor, writing.data = output.descriptor, output.data
        self._feed.append(writing)

    async def Stream(
        self, request: logs_pb2.StreamRequest, context: rpc.Context
    ) -> AsyncIterator[logs_pb2.StreamResponse]:
        async for writings, skipped in self._feed.read(0):
            yield logs_pb2.StreamResponse(writings=writings, skipped=skipped)


def add_service(job: Job, server: grpc.aio.Server) -> None:
    """Serve `Logs` for `job`."""
    logs_pb2_grpc.add_LogsServicer_to_server(LogsService(job), server)
