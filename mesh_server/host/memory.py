"""A host agent's `Memory` service: it copies from its own procs, or asks another host."""

import asyncio
from collections.abc import Callable

import grpc

from mesh_api.v1 import memory_pb2_grpc
from mesh_api.v1.bulk_pb2 import PURPOSE_BUFFERS
from mesh_api.v1.host_pb2 import HostEvent, Neighbour
from mesh_api.v1.memory_pb2 import ApplyRequest, ApplyResponse
from mesh_server.host.buffers.owned import OwnedBuffers
from mesh_server.host.buffers.remote_request import RemoteRequest
from mesh_server.host.network.bulk.network import BulkNetwork, BulkUnavailableError
from mesh_server.host.network.bulk_tunnel import BulkTunnel
from mesh_server.model.errors import NotFoundError, ProtocolError, UnreachableError
from mesh_server.model.ids import LOCAL_HOST, ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.grpc import rpc, tcp
from mesh_server.transport.tasks import ErrorHandler, Tasks

_RECHECK_SECONDS = 0.5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 0.25
_HOST_LEFT = "its host is no longer part of the job"


class HostMemory(memory_pb2_grpc.MemoryServicer):
    """Serves any buffer of the job to this host's procs, dialling other hosts when needed."""

    def __init__(
        self,
        job_dir: JobDirectory,
        host: int,
        bulk: BulkNetwork,
        report: Callable[[HostEvent], object],
        on_error: ErrorHandler,
    ) -> None:
        self._job_dir = job_dir
        self._host = host
        self._bulk = bulk
        self._report = report
        self._neighbours: dict[int, Neighbour] = {}
        self._neighbours_changed = asyncio.Event()
        self._hosts: dict[int, tuple[grpc.aio.Channel, tcp.Metadata]] = {}
        """Connections to other hosts' `Memory` services. Actors' messages do not share them."""
        self._is_closed = self._has_reported_rdma = False
        self._tasks = Tasks(on_error)
        self._owned = OwnedBuffers(job_dir, bulk, self._tasks)
        self.tunnel = BulkTunnel(lambda: self._find(LOCAL_HOST), on_error)

    def set_neighbour(self, neighbour: Neighbour) -> None:
        """Learn how to dial a host or, if it has no address, that it has left the job."""
        self._neighbours[neighbour.host] = neighbour
        self._neighbours_changed.set()
        if not neighbour.access.address and neighbour.host in self._hosts:
            self._tasks.start(self._hosts.pop(neighbour.host)[0].close())

    def on_exited(self, proc: ProcId) -> None:
        """Remove the registrations that a proc has left in the job directory."""
        self._owned.on_exited(proc)

    async def close(self) -> None:
        """End every connection."""
        self._is_closed = True
        await self._owned.close()
        for channel, _ in list(self._hosts.values()):
            await channel.close()
        await self._tasks.close()

    @rpc.handler
    async def Apply(self, request: ApplyRequest, context: rpc.Context) -> ApplyResponse:
        """Serve a proc of this host."""
        if request.buffer.host == self._host:
            return await self.apply_here(request)
        if request.unused_rdma_devices and not self._has_reported_rdma:
            self._has_reported_rdma = True
            self._report(HostEvent(unused_rdma_devices=request.unused_rdma_devices))
        return await self._apply_there(request.buffer.host, request)

    async def apply_here(self, request: ApplyRequest) -> ApplyResponse:
        """Act on a buffer of this host."""
        return await self._owned.apply(request)

    async def _apply_there(self, host: int, request: ApplyRequest) -> ApplyResponse:
        """Go on after each broken connection, until the host is lost or the proc gives up."""
        remote, pause = RemoteRequest(self._job_dir, request), _FIRST_PAUSE_SECONDS
        if remote.needs_window():
            return ApplyResponse(needs_window=True)
        # A silent host may have been given up, which only the coordinator knows.
        recheck = asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self._recheck, host)
        try:
            while not remote.is_done:
                try:
                    await self._advance(host, remote)
                except UnreachableError:
                    remote.step.attempt += 1
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        finally:
            recheck.cancel()
        return remote.response()

    async def _advance(self, host: int, remote: RemoteRequest) -> None:
        """Do every step over a bulk connection, or else one over gRPC."""
        if self._is_closed:
            raise NotFoundError("the job has ended")
        if remote.is_copy and self._bulk.may_reach(host):
            try:
                if refusal := await self._bulk.run(lambda: self._over_bulk(host, remote)):
                    raise refusal
                return
            except BulkUnavailableError:
                pass
            except (OSError, ProtocolError) as error:
                raise UnreachableError(str(error)) from None
        remote.on_grpc_response(await self._over_grpc(host, remote.step_for_grpc()))

    def _over_bulk(self, host: int, remote: RemoteRequest) -> Exception | None:
        refusal = None
        while not (remote.is_done or refusal):
            with self._bulk.request(host, PURPOSE_BUFFERS) as connection:
                refusal = remote.step_over_bulk(connection)
        return refusal

    async def _over_grpc(self, host: int, step: ApplyRequest) -> ApplyResponse:
        if host == LOCAL_HOST:
            return await self.tunnel.apply(step)
        if host not in self._neighbours:
            self._find(host)
        while host not in self._neighbours:
            self._neighbours_changed.clear()
            await self._neighbours_changed.wait()
        if not (access := self._neighbours[host].access).address:
            raise NotFoundError(_HOST_LEFT)
        if host not in self._hosts:
            self._hosts[host] = (
                tcp.channel(access),
                tcp.session_metadata(access, self._job_dir.job, host),
            )
        channel, metadata = self._hosts[host]
        call = memory_pb2_grpc.MemoryStub(channel).Apply(step, metadata=metadata)
        return await rpc.answer_unless_closed(call, lambda: _HOST_LEFT)

    def _find(self, host: int) -> None:
        self._report(HostEvent(find_host=host))

    def _recheck(self, host: int) -> None:
        if LOCAL_HOST not in (self._host, host):
            self._find(host)
