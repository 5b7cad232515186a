"""Assembles what a job has on each real host: the host agent, its links and its services."""

import asyncio
import ctypes
from collections.abc import Callable

import grpc

from mesh_api.v1 import agent_pb2_grpc, endpoints_pb2_grpc, memory_pb2_grpc
from mesh_api.v1.host_pb2 import HostEvent
from mesh_server.host.agent import HostAgent
from mesh_server.host.logs.log_files import LogFiles
from mesh_server.host.logs.output import OutputSender
from mesh_server.host.memory import HostMemory
from mesh_server.host.network.neighbours import Neighbours
from mesh_server.host.network.relay import Relay
from mesh_server.host.proc_control import AgentService
from mesh_server.host.processes.launcher import ProcessLauncher
from mesh_server.host.starter import ProcessStarter
from mesh_server.host.workspace.mirror import Mirror
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import MIB
from mesh_server.transport.grpc.link import GrpcNetwork, JsonCaller
from mesh_server.transport.tasks import ErrorHandler
from mesh_server.transport.unix.network import UnixNetwork

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_chunks() -> None:
    """Have malloc reuse freed chunks. By default it unmaps each, and page-faults the next."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 8 * MIB)
    mallopt(_M_TRIM_THRESHOLD, 48 * MIB)


class HostServices:
    """The gRPC services and links that a host offers to one job. Not thread-safe.

    Events for the coordinator go to `report`, and a bug in any part goes to `on_error`.
    """

    def __init__(
        self,
        job_dir: JobDirectory,
        host: int,
        processes: ProcessLauncher,
        report: Callable[[HostEvent], object],
        on_error: ErrorHandler,
    ) -> None:
        _keep_freed_chunks()
        self._job_dir = job_dir
        self._on_error = on_error
        self._relay = relay = Relay(asyncio.get_running_loop(), host)
        self.neighbours = Neighbours(job_dir.job, host, relay.deliver, report, on_error)
        output = OutputSender(LogFiles.of(job_dir, on_error), report)
        self._report = report
        self.memory = HostMemory(job_dir, host, report, on_error)
        self.mirror = Mirror()
        starter = ProcessStarter(job_dir, processes, self.mirror)
        self.agent = HostAgent(starter, relay, output, self._on_event, on_error)
        self._unix_network = (
            UnixNetwork(job_dir.link_socket(), relay.accept, on_error)
            if job_dir.unix_links
            else None
        )
        relay.link_to = self.neighbours.link_to

    def serve_on(self, server: grpc.aio.Server, call: JsonCaller) -> None:
        """Add `Agent`, `Endpoints` and `Memory` to the server on the job's gRPC socket."""
        streams = GrpcNetwork(self._relay.accept, self._on_error, call)
        self._relay.network = self._unix_network or streams
        endpoints_pb2_grpc.add_EndpointsServicer_to_server(streams, server)
        agent_pb2_grpc.add_AgentServicer_to_server(
            AgentService(self.agent, self._job_dir, self._on_error), server
        )
        memory_pb2_grpc.add_MemoryServicer_to_server(self.memory, server)

    async def close(self) -> None:
        """Kill the procs, and end every link."""
        await self.agent.close()
        await self.memory.close()
        self.neighbours.close()
        if self._unix_network:
            self._unix_network.close()

    def _on_event(self, event: HostEvent) -> None:
        if event.HasField("exited"):
            self.memory.on_exited(ProcId.from_proto(event.proc))
        self._report(event)
