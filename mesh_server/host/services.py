"""Assembles what a job has on each real host: the host agent, its links and its services."""

import asyncio
import ctypes
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from mesh_api.v1 import agent_pb2_grpc, endpoints_pb2_grpc, memory_pb2_grpc
from mesh_api.v1.agent_pb2 import (
    AttachRequest,
    AttachResponse,
    GetHostRequest,
    GetHostResponse,
    ProcCommand,
)
from mesh_api.v1.host_pb2 import HostEvent, Neighbour
from mesh_server.host.agent import HostAgent
from mesh_server.host.logs.log_files import LogFiles
from mesh_server.host.logs.output import OutputSender
from mesh_server.host.memory import HostMemory
from mesh_server.host.network.bulk.network import BulkNetwork
from mesh_server.host.network.large_messages.exchange import SegmentExchange
from mesh_server.host.network.neighbours import Neighbours
from mesh_server.host.network.relay import Relay
from mesh_server.host.proc_slot import ProcSlot
from mesh_server.host.processes.launcher import ProcessLauncher
from mesh_server.host.starter import ProcessStarter
from mesh_server.host.workspace.mirror import Mirror
from mesh_server.model.errors import ProtocolError, RefusedError
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import MIB
from mesh_server.model.workspace import WORKSPACE_LINK
from mesh_server.transport.grpc import rpc
from mesh_server.transport.grpc.duplex import Pipe, stream_handler
from mesh_server.transport.grpc.link import GrpcNetwork, JsonCaller
from mesh_server.transport.link import Link
from mesh_server.transport.tasks import ErrorHandler
from mesh_server.transport.unix.network import UnixNetwork

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_chunks() -> None:
    """Have malloc reuse freed chunks. By default it unmaps each, and page-faults the next."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 8 * MIB)
    mallopt(_M_TRIM_THRESHOLD, 48 * MIB)


class HostServices(agent_pb2_grpc.AgentServicer):
    """The gRPC services and links that a host offers to one job. Not thread-safe.

    Events for the coordinator go to `report`, and a bug in any part goes to `on_error`. `server`
    has `Agent`, `Memory` and `Endpoints`, whose `Call` goes to `call`. The owner adds the
    coordinator's services to it, and starts and stops it. Without `use_bulk`, other hosts are
    reached over gRPC alone.
    """

    def __init__(
        self,
        job_dir: JobDirectory,
        host: int,
        processes: ProcessLauncher,
        call: JsonCaller,
        report: Callable[[HostEvent], object],
        on_error: ErrorHandler,
        *,
        use_bulk: bool = True,
    ) -> None:
        _keep_freed_chunks()
        self._job_dir = job_dir
        self._host = host
        self._report = report
        self._on_error = on_error
        is_enabled = use_bulk and job_dir.unix_links
        self.bulk = BulkNetwork(job_dir.job, host, report, on_error, is_enabled=is_enabled)
        relay = Relay(asyncio.get_running_loop(), host, report)
        self._segments = SegmentExchange(host, self.bulk, self._link_to, relay.deliver, on_error)
        self.neighbours = Neighbours(job_dir.job, host, self._segments.on_frame, report, on_error)
        self.memory = HostMemory(job_dir, host, self.bulk, report, on_error)
        self.mirror = Mirror(job_dir.path / WORKSPACE_LINK)
        starter = ProcessStarter(job_dir, processes, self.mirror)
        output = OutputSender(LogFiles.of(job_dir, on_error), report)
        self.agent = HostAgent(starter, relay, output, self._on_event, on_error)
        relay.link_to, relay.offers = self.neighbours.link_to, self._segments.offers
        relay.network = over_grpc = GrpcNetwork(relay.accept, on_error, call)
        self._unix: UnixNetwork | None = None
        if job_dir.unix_links:
            relay.network = self._unix = UnixNetwork(job_dir.link_socket(), relay.accept, on_error)
        self.server = rpc.local_server(
            job_dir.grpc_socket(), [*rpc.COORDINATOR_SERVICES, "Agent", "Endpoints", "Memory"]
        )
        endpoints_pb2_grpc.add_EndpointsServicer_to_server(over_grpc, self.server)
        agent_pb2_grpc.add_AgentServicer_to_server(self, self.server)
        memory_pb2_grpc.add_MemoryServicer_to_server(self.memory, self.server)

    def set_neighbour(self, neighbour: Neighbour, lease: float) -> None:
        """Dial another host or, if it comes without an address, give it up."""
        self.bulk.set_neighbour(neighbour)
        if not neighbour.bulk_only:
            self.neighbours.connect(neighbour, lease)
            self.memory.set_neighbour(neighbour)
        if not neighbour.access.address:
            self._segments.drop(neighbour.host)

    async def close(self) -> None:
        """Kill the procs, and end every link."""
        await self.agent.close()
        self.mirror.close()
        await self._segments.close()
        await self.bulk.close()
        await self.memory.close()
        self.neighbours.close()
        if self._unix:
            self._unix.close()

    @stream_handler
    async def Attach(self, requests: AsyncIterator[AttachRequest], context: rpc.Context) -> None:
        """Serve one proc's control stream. The end of the stream does not count as a death."""
        slot: ProcSlot | None = None

        def handle(request: AttachRequest) -> None:
            nonlocal slot
            for event in request.events:
                if slot:
                    self.agent.on_proc_event(slot, event)
                else:
                    slot = self.agent.attach(event.hello, pipe.send)

        pipe: Pipe[AttachRequest, AttachResponse, ProcCommand] = Pipe(
            lambda commands: AttachResponse(commands=commands), handle
        )
        try:
            await pipe.run(requests, context.write)
        except Exception as error:
            if not isinstance(error, ProtocolError | RefusedError):
                self._on_error(error)
            raise

    async def GetHost(self, request: GetHostRequest, context: rpc.Context) -> GetHostResponse:
        """Tell a guest where it is."""
        job_dir = self._job_dir
        return GetHostResponse(job=job_dir.job, id=self._host, unix_links=job_dir.unix_links)

    def _link_to(self, host: int) -> Link:
        return self.neighbours.link_to(host)

    def _on_event(self, event: HostEvent) -> None:
        """Report an event. First remove what a proc that has exited left in the job directory."""
        if event.HasField("exited"):
            proc = ProcId.from_proto(event.proc)
            self.memory.on_exited(proc)
            for path in (self._job_dir.grpc_socket(proc), self._job_dir.link_socket(proc)):
                Path(path).unlink(missing_ok=True)
        self._report(event)
