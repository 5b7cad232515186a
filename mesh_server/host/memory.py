"""A host agent's `Memory` service: it copies from its own procs, or asks another host."""

import asyncio
import ctypes
import shutil
import time
from collections.abc import Callable

import grpc

from mesh_api.v1 import memory_pb2_grpc
from mesh_api.v1.host_pb2 import HostEvent, Neighbour
from mesh_api.v1.memory_pb2 import OPERATION_DROP, OPERATION_WRITE, ApplyRequest, ApplyResponse
from mesh_server.host.network.bulk_tunnel import BulkTunnel
from mesh_server.model.errors import NotFoundError, UnreachableError
from mesh_server.model.ids import LOCAL_HOST, ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.bulk import registrations
from mesh_server.transport.grpc import rpc, tcp
from mesh_server.transport.tasks import ErrorHandler, Tasks

_RECHECK_SECONDS = 0.5
_HOST_LEFT = "its host is no longer part of the job"


class HostMemory(memory_pb2_grpc.MemoryServicer):
    """Serves any buffer of the job to this host's procs, dialling other hosts when needed."""

    def __init__(
        self,
        job_dir: JobDirectory,
        host: int,
        report: Callable[[HostEvent], object],
        on_error: ErrorHandler,
    ) -> None:
        self._job_dir = job_dir
        self._host = host
        self._report = report
        self._neighbours: dict[int, Neighbour] = {}
        self._neighbours_changed = asyncio.Event()
        self._hosts: dict[int, tuple[grpc.aio.Channel, tcp.Metadata]] = {}
        """Connections to other hosts' `Memory` services. Actors' messages do not share them."""
        self._procs: dict[ProcId, grpc.aio.Channel] = {}
        self._scratch: ctypes.Array[ctypes.c_char] | None = None
        self._tasks = Tasks(on_error)
        self.tunnel = BulkTunnel(lambda: self._find(LOCAL_HOST), on_error)

    def set_neighbour(self, neighbour: Neighbour) -> None:
        """Learn how to dial a host or, if it has no address, that it has left the job."""
        self._neighbours[neighbour.host] = neighbour
        self._neighbours_changed.set()
        if not neighbour.access.address and neighbour.host in self._hosts:
            self._tasks.start(self._hosts.pop(neighbour.host)[0].close())

    def on_exited(self, proc: ProcId) -> None:
        """Remove the registrations that a proc has left in the job directory."""
        shutil.rmtree(registrations.directory_of(self._job_dir, proc), ignore_errors=True)
        if channel := self._procs.pop(proc, None):
            self._tasks.start(channel.close())

    async def close(self) -> None:
        """End every connection."""
        for channel in [*self._procs.values(), *(each for each, _ in self._hosts.values())]:
            await channel.close()
        await self._tasks.close()

    @rpc.handler
    async def Apply(self, request: ApplyRequest, context: rpc.Context) -> ApplyResponse:
        """Serve a proc of this host."""
        if request.buffer.host == self._host:
            return await self.apply_here(request)
        if not request.HasField("window"):
            return await self._apply_there(request.buffer.host, request)
        with registrations.open_window(self._job_dir, request.window) as window:
            request.ClearField("window")
            if request.operation == OPERATION_WRITE:
                request.data = window.read(min(request.size, registrations.MAX_STEP))
            response = await self._apply_there(request.buffer.host, request)
            window.write(response.data)
        return ApplyResponse(clock=response.clock)

    async def apply_here(self, request: ApplyRequest) -> ApplyResponse:
        """Act on a buffer of this host, without its owner's help where the kernel allows."""
        if not registrations.is_kept(self._job_dir, request.buffer):
            raise registrations.ended_error()
        if request.operation != OPERATION_DROP and not request.HasField("window"):
            with registrations.held(self._job_dir, request.buffer) as registration:
                registration.admit(request)
                if (data := self._copy(registration, request)) is not None:
                    return ApplyResponse(data=data, clock=time.monotonic())
        proc = ProcId.from_proto(request.buffer.proc)
        if proc not in self._procs:
            self._procs[proc] = rpc.local_channel(self._job_dir.grpc_socket(proc))
        try:
            return await _apply(self._procs[proc], request)
        except UnreachableError:
            raise registrations.ended_error() from None

    def _copy(
        self, registration: registrations.Registration, request: ApplyRequest
    ) -> bytes | None:
        scratch = self._scratch = self._scratch or ctypes.create_string_buffer(
            registrations.MAX_STEP
        )
        write, size = request.operation == OPERATION_WRITE, request.size
        if write:
            ctypes.memmove(scratch, request.data, size)
        address = ctypes.addressof(scratch)
        if not registration.copy(request.buffer.key, request.offset, address, size, write=write):
            return None
        return b"" if write else ctypes.string_at(address, size)

    async def _apply_there(self, host: int, request: ApplyRequest) -> ApplyResponse:
        if host == LOCAL_HOST:
            return await self.tunnel.apply(request)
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
        # A silent host may have been given up, which only the coordinator knows.
        recheck = asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self._recheck, host)
        try:
            return await _apply(channel, request, metadata)
        finally:
            recheck.cancel()

    def _find(self, host: int) -> None:
        self._report(HostEvent(find_host=host))

    def _recheck(self, host: int) -> None:
        if self._host != LOCAL_HOST:
            self._find(host)


async def _apply(
    channel: grpc.aio.Channel, request: ApplyRequest, metadata: tcp.Metadata = ()
) -> ApplyResponse:
    call = memory_pb2_grpc.MemoryStub(channel).Apply(request, metadata=metadata)
    return await rpc.answer_unless_closed(call, lambda: _HOST_LEFT)
