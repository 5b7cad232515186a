"""The `Guests` service: lets other scripts join the job, and finds meshes for them by name."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from mesh_api.v1 import guests_pb2 as api
from mesh_api.v1 import guests_pb2_grpc
from mesh_api.v1.agent_pb2 import ProcCommand, View
from mesh_api.v1.allocation_pb2 import Placement
from mesh_api.v1.common_pb2 import Casualty
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.records import (
    ActorMeshRecord,
    AnyMesh,
    Phase,
    ProcMeshRecord,
    Stop,
    named,
)
from mesh_server.coordinator.state.teardown import HURRIED, ending_of, when_ended
from mesh_server.host.processes.linux import start_time_of
from mesh_server.model.errors import NotFoundError, RefusedError, UnreachableError
from mesh_server.model.ids import CONTROLLER, LOCAL_HOST
from mesh_server.model.limits import MAX_GUESTS, PROTOCOL_VERSION, PYTHON_VERSION
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport.grpc import rpc

_BEAT_SECONDS = 1.0


class GuestsService(guests_pb2_grpc.GuestsServicer):
    """See `guests.proto`.

    No host agent has started a guest, so no wait status can tell of its end. The end of its call
    of `Admit` does, and is no failure.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ownership = job.ownership
        self._guests: dict[ProcMeshRecord, str] = {}
        """Each guest, and the reason for the end of its mesh, should its proc end now."""

    async def Admit(
        self, request: api.AdmitRequest, context: rpc.Context
    ) -> AsyncIterator[api.AdmitResponse]:
        try:
            guest = self._add(request)
        except (RefusedError, ValueError) as error:
            await context.abort(*rpc.status_of(error))
        ended = asyncio.Event()
        when_ended([guest], ended.set)
        # A child that the guest has forked may keep its connection open after its death.
        is_visible = request.host == LOCAL_HOST and start_time_of(request.pid) == request.start_time
        try:
            while not ended.is_set():
                yield api.AdmitResponse(mesh=guest.id)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ended.wait(), _BEAT_SECONDS)
                if is_visible and start_time_of(request.pid) != request.start_time:
                    return
            yield api.AdmitResponse(mesh=guest.id, ended=ending_of(guest))
        finally:
            self._dismiss(guest, "the guest has left")

    @rpc.handler
    async def FindMeshes(
        self, request: api.FindMeshesRequest, context: rpc.Context
    ) -> api.FindMeshesResponse:
        if not request.timeout_seconds >= 0:
            raise ValueError(f"the timeout must not be negative, and is {request.timeout_seconds}")
        with contextlib.suppress(NotFoundError):
            return self._find(request)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(request.timeout_seconds, 1e9)):
                async for _ in self._job.events.read(self._job.events.end):
                    with contextlib.suppress(NotFoundError):
                        return self._find(request)
        if CONTROLLER.mesh not in self._ownership.meshes:
            raise UnreachableError(f"job {self._job.id} has ended")
        return self._find(request)

    @rpc.handler
    async def ListHosts(
        self, request: api.ListHostsRequest, context: rpc.Context
    ) -> api.ListHostsResponse:
        hosts = self._job.hosts.values()
        successors = {host.successor for host in hosts}
        return api.ListHostsResponse(
            hosts=[
                host.id
                for host in hosts
                if not (host.id == LOCAL_HOST or host.is_spare or host in successors)
                and not self._job.latest(host.id).released
            ]
        )

    def _add(self, request: api.AdmitRequest) -> ProcMeshRecord:
        if request.protocol != PROTOCOL_VERSION:
            raise RefusedError("it runs another release of actormesh; install the same one here")
        if request.python != PYTHON_VERSION:
            raise RefusedError(
                f"it runs Python {PYTHON_VERSION} and this guest {request.python[:20]}; "
                "pickled code needs the same minor version"
            )
        host = self._job.hosts.get(request.host)
        if host is None or host.lost is not None or host.released:
            raise RefusedError(f"host {request.host} is not part of job {self._job.id}")
        if len(self._guests) >= MAX_GUESTS:
            raise RefusedError(f"job {self._job.id} has {MAX_GUESTS} guests, which is the limit")
        guest = self._ownership.add_guest(Placement(hosts=[host.id]), is_remote=request.is_remote)
        self._guests[guest] = "its host has left the job"

        def on_job_end() -> None:
            self._dismiss(guest, f"job {self._job.id} has ended")

        def forget() -> None:
            del self._guests[guest]
            self._announce_end(guest)
            with contextlib.suppress(ValueError):
                root.on_stop.remove(on_job_end)

        assert guest.owner is not None
        root = guest.owner.mesh
        root.on_stop.append(on_job_end)
        when_ended([guest], forget)
        when_ended(guest.members.values(), lambda: self._end_mesh(guest))
        return guest

    def _dismiss(self, guest: ProcMeshRecord, reason: str) -> None:
        """End a guest's proc now, as if it had exited, which stops what it owns."""
        proc = guest.members[0]
        if proc.phase < Phase.GONE:
            self._guests[guest] = reason
            self._ownership.deaths.on_proc_exited(proc, Casualty(exit_code=0))
            self._job.kill(proc)

    def _end_mesh(
        self,
        guest: ProcMeshRecord,
    ) -> None:
        if not guest.stop:
            self._ownership.teardown.stop_mesh(guest, Stop(self._guests[guest], HURRIED))

    def _announce_end(self, guest: ProcMeshRecord) -> None:
        """Tell every proc. A guest's process lives on, and if it is frozen no link will break."""
        procs = [proc for host in self._job.hosts.values() for proc in host.procs.values()]
        view = View(mesh=guest.id, ended=ending_of(guest))
        self._job.tell([proc for proc in procs if proc.pid], ProcCommand(view=view))

    def _find(self, request: api.FindMeshesRequest) -> api.FindMeshesResponse:
        kind = ProcMeshRecord if request.of_procs else ActorMeshRecord
        meshes = [
            mesh
            for mesh in self._ownership.meshes.values()
            if isinstance(mesh, kind) and mesh.owner and not mesh.stop and mesh is not mesh.guest
        ]
        found = named(meshes, request.name, "proc mesh" if request.of_procs else "actor mesh")
        return api.FindMeshesResponse(meshes=map(_described, found))


def _described(mesh: AnyMesh) -> api.FoundMesh:
    procs = mesh.procs
    return api.FoundMesh(
        mesh=mesh.id,
        name=mesh.name,
        shape=shape_to_proto(mesh.shape),
        proc_mesh=procs.id,
        procs=len(procs.members),
        hosts=procs.host_table.hosts,
        interface=mesh.interface if isinstance(mesh, ActorMeshRecord) else b"",
    )
