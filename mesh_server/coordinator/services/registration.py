"""The coordinator's servicers. They only translate."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable

import grpc

from mesh_api.v1 import (
    allocation_pb2,
    allocation_pb2_grpc,
    spawn_pb2,
    spawn_pb2_grpc,
    supervision_pb2,
    supervision_pb2_grpc,
)
from mesh_api.v1.common_pb2 import Access
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.reloads import Reloads
from mesh_server.coordinator.services import debugger, inspection, logs
from mesh_server.coordinator.state.records import ActorMeshRecord, ProcMeshRecord, Stop
from mesh_server.coordinator.state.teardown import PATIENT
from mesh_server.model.ids import ProcId
from mesh_server.model.wire import shape_from_proto
from mesh_server.transport.grpc import rpc

Attach = Callable[[list[Access], float, float], list[int]]
"""Dials host agents, given a lease and a timeout, and returns their ids."""


def add_services(job: Job, server: grpc.aio.Server, attach: Attach) -> None:
    """Serve `rpc.COORDINATOR_SERVICES` for `job`."""
    allocation_pb2_grpc.add_AllocationServicer_to_server(AllocationService(job, attach), server)
    spawn_pb2_grpc.add_SpawnServicer_to_server(SpawnService(job), server)
    supervision_pb2_grpc.add_SupervisionServicer_to_server(SupervisionService(job), server)
    for feature in (logs, debugger, inspection):
        feature.add_service(job, server)


def _stop_of(request: allocation_pb2.ReleaseRequest | spawn_pb2.StopActorsRequest) -> Stop:
    return Stop.asked(request.reason, request.patience if request.HasField("patience") else PATIENT)


class _Service:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._ownership = job.ownership


class AllocationService(_Service, allocation_pb2_grpc.AllocationServicer):
    """See `allocation.proto`."""

    def __init__(self, job: Job, attach: Attach) -> None:
        super().__init__(job)
        self._attach = attach

    @rpc.handler
    async def Allocate(
        self, request: allocation_pb2.AllocateRequest, context: rpc.Context
    ) -> allocation_pb2.AllocateResponse:
        shape, uploader = shape_from_proto(request.shape), ProcId.from_proto(request.owner.proc)
        bootstrap = self._job.staging.take(uploader, request.staged, request.bootstrap)
        if is_placed := request.HasField("placement"):
            self._job.admit(shape, request.placement)
        restart = request.restart if request.HasField("restart") else None
        mesh = self._ownership.add_procs(request.owner, request.name, shape, bootstrap, restart)
        mesh.post_mortem = request.post_mortem
        if is_placed:
            self._ownership.place(mesh, request.placement)
        return allocation_pb2.AllocateResponse(mesh=mesh.id)

    @rpc.handler
    async def Place(
        self, request: allocation_pb2.PlaceRequest, context: rpc.Context
    ) -> allocation_pb2.PlaceResponse:
        mesh = self._ownership.procs(request.mesh)
        if request.HasField("placement"):
            self._job.admit(mesh.shape, request.placement)
            self._ownership.place(mesh, request.placement)
        else:
            self._ownership.fail_to_place(mesh, request.error)
        return allocation_pb2.PlaceResponse()

    @rpc.handler
    async def Release(
        self, request: allocation_pb2.ReleaseRequest, context: rpc.Context
    ) -> allocation_pb2.ReleaseResponse:
        if isinstance(mesh := self._ownership.meshes.get(request.mesh), ProcMeshRecord):
            if mesh.owner is None:
                self._job.give_up_joining(self._job.by_id.values())
            await self._job.stop(mesh, _stop_of(request))
        return allocation_pb2.ReleaseResponse()

    @rpc.handler
    async def Respawn(
        self, request: allocation_pb2.RespawnRequest, context: rpc.Context
    ) -> allocation_pb2.RespawnResponse:
        mesh, ranks = self._ownership.procs(request.mesh), shape_from_proto(request.ranks)
        failure = await self._job.respawn(mesh, ranks, everything=request.all)
        return allocation_pb2.RespawnResponse(failure=failure)

    @rpc.handler
    async def AttachHosts(
        self, request: allocation_pb2.AttachHostsRequest, context: rpc.Context
    ) -> allocation_pb2.AttachHostsResponse:
        lease, timeout = request.lease_seconds, request.timeout_seconds
        if not (0 < lease < math.inf and timeout > 0):
            raise ValueError(
                f"the lease ({lease} s) and the timeout ({timeout} s) must be positive"
            )
        return allocation_pb2.AttachHostsResponse(
            hosts=self._attach(list(request.hosts), lease, timeout)
        )

    @rpc.handler
    async def WaitHosts(
        self, request: allocation_pb2.WaitHostsRequest, context: rpc.Context
    ) -> allocation_pb2.WaitHostsResponse:
        await self._job.wait_for_hosts(request.hosts)
        return allocation_pb2.WaitHostsResponse()

    @rpc.handler
    async def ReleaseHosts(
        self, request: allocation_pb2.ReleaseHostsRequest, context: rpc.Context
    ) -> allocation_pb2.ReleaseHostsResponse:
        await asyncio.shield(self._job.release_hosts(request.hosts, shutdown=request.shutdown))
        return allocation_pb2.ReleaseHostsResponse()


class SpawnService(_Service, spawn_pb2_grpc.SpawnServicer):
    """See `spawn.proto`."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._reloads = Reloads(job)
        self._patches: dict[str, spawn_pb2.Patch] = {}
        self._patches_version = 0

    @rpc.handler
    async def Reload(
        self, request: spawn_pb2.ReloadRequest, context: rpc.Context
    ) -> spawn_pb2.ReloadResponse:
        return spawn_pb2.ReloadResponse(outcomes=await self._reloads.run(request))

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
        return spawn_pb2.SpawnActorsResponse(mesh=mesh.id)

    @rpc.handler
    async def StopActors(
        self, request: spawn_pb2.StopActorsRequest, context: rpc.Context
    ) -> spawn_pb2.StopActorsResponse:
        if not isinstance(mesh := self._ownership.meshes.get(request.mesh), ActorMeshRecord):
            return spawn_pb2.StopActorsResponse()
        await self._job.stop(mesh, _stop_of(request))
        abandoned = any(actor.proc.unresponsive for actor in mesh.members.values())
        return spawn_pb2.StopActorsResponse(abandoned=abandoned)


class SupervisionService(_Service, supervision_pb2_grpc.SupervisionServicer):
    """See `supervision.proto`."""

    @rpc.handler
    async def WaitReady(
        self, request: supervision_pb2.WaitReadyRequest, context: rpc.Context
    ) -> supervision_pb2.WaitReadyResponse:
        mesh = self._ownership.meshes.get(request.mesh)
        if mesh is None:
            return supervision_pb2.WaitReadyResponse(failure=self._ownership.ending(request.mesh))
        ranks = shape_from_proto(request.ranks) if request.HasField("ranks") else mesh.shape
        return supervision_pb2.WaitReadyResponse(failure=await self._job.ready(mesh, ranks.ndslice))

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
