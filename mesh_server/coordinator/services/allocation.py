"""The `Allocation` service: creates, replaces and stops procs, and adds and releases hosts."""

import contextlib
import math
from collections.abc import Callable

from mesh_api.v1 import allocation_pb2, allocation_pb2_grpc
from mesh_api.v1.common_pb2 import Access
from mesh_server.coordinator import rendezvous, resources
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.records import ProcMeshRecord
from mesh_server.coordinator.state.teardown import PATIENT, requested_stop
from mesh_server.coordinator.world_addresses import find_addresses
from mesh_server.model.errors import UnreachableError
from mesh_server.model.ids import ProcId
from mesh_server.model.wire import shape_from_proto
from mesh_server.transport.grpc import rpc

Attach = Callable[[list[Access], float, float], list[int]]
"""Dials host agents, given a lease and a timeout in seconds, and returns their host ids."""


def _trouble_of(host: Host) -> str:
    """Return why a host should get no new procs, or ""."""
    trouble = host.lost or ("is being released" if host.released else "")
    trouble = trouble or ("is draining" if host.is_draining else "")
    return trouble and f"{host.name} {trouble}"


class AllocationService(allocation_pb2_grpc.AllocationServicer):
    """See `allocation.proto`."""

    def __init__(self, job: Job, attach: Attach) -> None:
        self._job = job
        self._ownership = job.ownership
        self._attach = attach

    @rpc.handler
    async def Allocate(
        self, request: allocation_pb2.AllocateRequest, context: rpc.Context
    ) -> allocation_pb2.AllocateResponse:
        shape, uploader = shape_from_proto(request.shape), ProcId.from_proto(request.owner.proc)
        bootstrap = self._job.staging.take(uploader, request.staged, request.bootstrap)
        if is_placed := request.HasField("placement"):
            await self._job.admit(shape, request.placement)
        gpus = await resources.choose_devices(self._job, shape, request.placement)
        mesh = self._ownership.add_procs(
            request.owner, request.name, shape, bootstrap, request.restart
        )
        mesh.post_mortem, mesh.is_auxiliary = request.post_mortem, request.auxiliary
        if is_placed:
            self._job.place(mesh, request.placement, gpus)
        return allocation_pb2.AllocateResponse(mesh=mesh.id)

    @rpc.handler
    async def Place(
        self, request: allocation_pb2.PlaceRequest, context: rpc.Context
    ) -> allocation_pb2.PlaceResponse:
        mesh = self._ownership.procs(request.mesh)
        if request.HasField("placement"):
            await self._job.admit(mesh.shape, request.placement)
            gpus = await resources.choose_devices(self._job, mesh.shape, request.placement)
            self._job.place(mesh, request.placement, gpus)
        else:
            self._ownership.fail_to_place(mesh, request.error)
        return allocation_pb2.PlaceResponse()

    @rpc.handler
    async def Release(
        self, request: allocation_pb2.ReleaseRequest, context: rpc.Context
    ) -> allocation_pb2.ReleaseResponse:
        if isinstance(mesh := self._ownership.meshes.get(request.mesh), ProcMeshRecord):
            if mesh.owner is None:
                self._job.begin_exit(request.busy_hosts)
            await self._job.stop(mesh, requested_stop(request, request.reason, PATIENT))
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
        has_moved = any(self._job.machine(host).spare for host in request.hosts)
        return allocation_pb2.WaitHostsResponse(has_moved=has_moved)

    @rpc.handler
    async def CheckHosts(
        self, request: allocation_pb2.CheckHostsRequest, context: rpc.Context
    ) -> allocation_pb2.CheckHostsResponse:
        with contextlib.suppress(UnreachableError):
            await self._job.wait_for_hosts(request.hosts)
        hosts = map(self._job.latest, request.hosts)
        return allocation_pb2.CheckHostsResponse(troubles=map(_trouble_of, hosts))

    @rpc.handler
    async def ReleaseHosts(
        self, request: allocation_pb2.ReleaseHostsRequest, context: rpc.Context
    ) -> allocation_pb2.ReleaseHostsResponse:
        sender = ProcId.from_proto(request.sender) if request.HasField("sender") else None
        await self._job.release_hosts(request.hosts, shutdown=request.shutdown, sender=sender)
        return allocation_pb2.ReleaseHostsResponse()

    @rpc.handler
    async def GetResources(
        self, request: allocation_pb2.GetResourcesRequest, context: rpc.Context
    ) -> allocation_pb2.GetResourcesResponse:
        await self._job.wait_for_hosts(request.hosts)
        return allocation_pb2.GetResourcesResponse(hosts=resources.usage(self._job, request.hosts))

    @rpc.handler
    async def FormWorld(
        self, request: allocation_pb2.FormWorldRequest, context: rpc.Context
    ) -> allocation_pb2.FormWorldResponse:
        failure = await rendezvous.form_world(self._job, request)
        return allocation_pb2.FormWorldResponse(failure=failure)

    @rpc.handler
    async def FindPeers(
        self, request: allocation_pb2.FindPeersRequest, context: rpc.Context
    ) -> allocation_pb2.FindPeersResponse:
        if not request.hosts:
            raise ValueError("FindPeers needs at least one host")
        found = await find_addresses(list(map(self._job.latest, request.hosts)))
        return allocation_pb2.FindPeersResponse(peers=found.peers)
