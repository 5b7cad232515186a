"""The `Inspection` service: lets an operator look inside a job, and stop it or its meshes."""

import asyncio
import time
from pathlib import Path

from mesh_api.v1 import inspection_pb2 as api
from mesh_api.v1 import inspection_pb2_grpc
from mesh_api.v1.common_pb2 import Patience
from mesh_server.coordinator.draining import end_job
from mesh_server.coordinator.inspection import stacks, status
from mesh_server.coordinator.inspection.survey import Surveyor
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.records import (
    ActorMeshRecord,
    AnyMesh,
    ProcMeshRecord,
    ProcRecord,
    named,
)
from mesh_server.coordinator.state.teardown import requested_stop
from mesh_server.model.failures import printable
from mesh_server.model.ids import CONTROLLER, GATEWAY
from mesh_server.model.limits import STOP_SECONDS
from mesh_server.transport.grpc import rpc

_DEFAULT_PATIENCE = Patience(drain_seconds=1, cleanup_seconds=STOP_SECONDS)


class InspectionService(inspection_pb2_grpc.InspectionServicer):
    """See `inspection.proto`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._meshes = job.ownership.meshes
        self._surveyor = Surveyor(job)
        self._began = time.monotonic()
        self._is_ending = False

    @rpc.handler
    async def GetJob(self, request: api.GetJobRequest, context: rpc.Context) -> api.GetJobResponse:
        script = self._job.script_pid
        command = Path(f"/proc/{script}/cmdline").read_bytes().decode(errors="replace")
        return api.GetJobResponse(
            job=self._job.id,
            pid=script,
            history_problem=printable(self._job.history_problem()),
            command=command.removesuffix("\0").split("\0"),
            seconds=time.monotonic() - self._began,
            hosts=sum(host.lost is None for host in self._job.hosts.values()),
            procs=sum(proc.id != CONTROLLER for proc in self._procs()),
            actors=[
                mesh.name for mesh in self._meshes.values() if isinstance(mesh, ActorMeshRecord)
            ],
        )

    @rpc.handler
    async def GetStatus(
        self, request: api.GetStatusRequest, context: rpc.Context
    ) -> api.GetStatusResponse:
        procs = self._procs()
        hosts = status.describe_hosts(self._job, procs, await self._surveyor.status(procs))
        return api.GetStatusResponse(job=self._job.id, hosts=hosts)

    @rpc.handler
    async def GetStacks(
        self, request: api.GetStacksRequest, context: rpc.Context
    ) -> api.GetStacksResponse:
        meshes = self._find(request.mesh) if request.mesh else list(self._meshes.values())
        shown = {mesh.id for mesh in meshes}
        shown.update(*(mesh.actor_meshes for mesh in meshes if isinstance(mesh, ProcMeshRecord)))
        # Procs that share a process are asked together, or their threads could not be told apart.
        wanted = {(m.proc.host, m.proc.pid) for mesh in meshes for m in mesh.members.values()}
        procs = [proc for proc in self._procs() if (proc.host, proc.pid) in wanted]
        groups = stacks.group_stacks(procs, await self._surveyor.stacks(procs), self._job.host_name)
        groups = [group for group in groups if group.mesh in shown]
        await asyncio.to_thread(stacks.add_code, groups)
        return api.GetStacksResponse(groups=groups)

    @rpc.handler
    async def StopMesh(
        self, request: api.StopMeshRequest, context: rpc.Context
    ) -> api.StopMeshResponse:
        found = self._find(request.mesh)
        found = [
            mesh for mesh in found if isinstance(mesh, ProcMeshRecord) or mesh.procs not in found
        ]
        if len(found) > 1:
            ids = [mesh.id for mesh in found]
            raise ValueError(
                f"several meshes are named {request.mesh!r}; give one of the ids {ids}"
            )
        if (mesh := found[0]).owner is None:
            raise ValueError(f"the {mesh.name} can only be stopped with the whole job")
        await self._job.stop(
            mesh, requested_stop(request, "`mesh stop` was run on it", _DEFAULT_PATIENCE)
        )
        return api.StopMeshResponse(name=mesh.name, of_procs=isinstance(mesh, ProcMeshRecord))

    @rpc.handler
    async def StopJob(
        self, request: api.StopJobRequest, context: rpc.Context
    ) -> api.StopJobResponse:
        stop = requested_stop(request, "`mesh stop` ended the job", _DEFAULT_PATIENCE)
        if not self._is_ending:
            self._is_ending = True
            end_job(self._job, stop)
        return api.StopJobResponse()

    def _procs(self) -> list[ProcRecord]:
        meshes = [mesh for mesh in self._meshes.values() if isinstance(mesh, ProcMeshRecord)]
        return [proc for mesh in meshes for proc in mesh.members.values() if proc.id != GATEWAY]

    def _find(self, name: str) -> list[AnyMesh]:
        meshes = (mesh for mesh in self._meshes.values() if mesh.id != GATEWAY.mesh)
        return named(meshes, name, "mesh")
