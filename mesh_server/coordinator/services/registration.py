"""Registers the coordinator's services with a gRPC server."""

import grpc

from mesh_api.v1.allocation_pb2_grpc import add_AllocationServicer_to_server
from mesh_api.v1.debugger_pb2_grpc import add_DebuggerServicer_to_server
from mesh_api.v1.guests_pb2_grpc import add_GuestsServicer_to_server
from mesh_api.v1.inspection_pb2_grpc import add_InspectionServicer_to_server
from mesh_api.v1.logs_pb2_grpc import add_LogsServicer_to_server
from mesh_api.v1.spares_pb2_grpc import add_SparesServicer_to_server
from mesh_api.v1.spawn_pb2_grpc import add_SpawnServicer_to_server
from mesh_api.v1.supervision_pb2_grpc import add_SupervisionServicer_to_server
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.services.allocation import AllocationService, Attach
from mesh_server.coordinator.services.debugger import DebuggerService
from mesh_server.coordinator.services.guests import GuestsService
from mesh_server.coordinator.services.inspection import InspectionService
from mesh_server.coordinator.services.logs import LogsService
from mesh_server.coordinator.services.spares import SparesService
from mesh_server.coordinator.services.spawn import SpawnService
from mesh_server.coordinator.services.supervision import SupervisionService


def add_services(job: Job, server: grpc.aio.Server, attach: Attach) -> None:
    """Serve `rpc.COORDINATOR_SERVICES` for `job`."""
    add_AllocationServicer_to_server(AllocationService(job, attach), server)
    add_SparesServicer_to_server(SparesService(job), server)
    add_SpawnServicer_to_server(SpawnService(job), server)
    add_SupervisionServicer_to_server(SupervisionService(job), server)
    add_LogsServicer_to_server(LogsService(job), server)
    add_GuestsServicer_to_server(GuestsService(job), server)
    add_DebuggerServicer_to_server(DebuggerService(job), server)
    add_InspectionServicer_to_server(InspectionService(job), server)
