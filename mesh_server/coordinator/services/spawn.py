"""The `Spawn` service: creates and stops actor meshes, and reloads or patches their code."""

from mesh_api.v1 import spawn_pb2, spawn_pb2_grpc
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.reloads import reload
from mesh_server.coordinator.state.records import ActorMeshRecord
from mesh_server.coordinator.state.teardown import PATIENT, requested_stop
from mesh_server.model.ids import ProcId
from mesh_server.model.wire import shape_from_proto
from mesh_server.transport.grpc import rpc


class SpawnService(spawn_pb2_grpc.SpawnServicer):
    """See `spawn.proto`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ownership = job.ownership
        self._patches: dict[str, spawn_pb2.Patch] = {}
        self._patches_version = 0

    @rpc.handler
    async def Reload(
        self, request: spawn_pb2.ReloadRequest, context: rpc.Context
    ) -> spawn_pb2.ReloadResponse:
        return spawn_pb2.ReloadResponse(outcomes=await reload(self._job, request))

    @rpc.handler
    async def SetPatch(
        self, request: spawn_pb2.SetPatchRequest, context: rpc.Context
    ) -> spawn_pb2.SetPatchResponse:
        if request.patch.fake:
            self._patches[request.patch.key] = request.patch
        else:
            self._patches.pop(request.patch.key, None)
        self._patches_version += 1
        return spawn_pb2.SetPatchResponse()

    @rpc.handler
    async def Stage(
        self, request: spawn_pb2.StageRequest, context: rpc.Context
    ) -> spawn_pb2.StageResponse:
        self._job.staging.add(ProcId.from_proto(request.proc), request.key, request.pieces)
        return spawn_pb2.StageResponse()

    @rpc.handler
    async def SpawnActors(
        self, request: spawn_pb2.SpawnActorsRequest, context: rpc.Context
    ) -> spawn_pb2.SpawnActorsResponse:
        uploader = ProcId.from_proto(request.owner.proc)
        constructor = self._job.staging.take(uploader, request.staged, request.constructor)
        if request.HasField("patches_version") and request.patches_version != self._patches_version:
            now = spawn_pb2.Patches(version=self._patches_version, patches=self._patches.values())
            return spawn_pb2.SpawnActorsResponse(patches=now)
        procs = self._ownership.procs(request.proc_mesh)
        for known in procs.actor_meshes.values() if request.shared else ():
            if known.shared and known.name == request.name and not known.stop:
                return spawn_pb2.SpawnActorsResponse(mesh=known.id)
        mesh = self._ownership.add_actors(
            *(request.owner, request.name, procs, shape_from_proto(request.ranks), constructor),
            is_async=request.is_async,
            shared=request.shared,
        )
        mesh.interface = request.interface
        return spawn_pb2.SpawnActorsResponse(mesh=mesh.id)

    @rpc.handler
    async def StopActors(
        self, request: spawn_pb2.StopActorsRequest, context: rpc.Context
    ) -> spawn_pb2.StopActorsResponse:
        if not isinstance(mesh := self._ownership.meshes.get(request.mesh), ActorMeshRecord):
            return spawn_pb2.StopActorsResponse()
        await self._job.stop(mesh, requested_stop(request, request.reason, PATIENT))
        abandoned = any(actor.proc.unresponsive for actor in mesh.members.values())
        return spawn_pb2.StopActorsResponse(abandoned=abandoned)
