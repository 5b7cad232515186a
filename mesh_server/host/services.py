"""What a job has on every real host: a host agent, with sockets for its procs."""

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
from mesh_server.host.processes.launcher import ProcessLauncher
from mesh_server.host.server import AgentService
from mesh_server.host.starter import ProcessStarter
from mesh_server.host.workspace.mirror import Mirror
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import MIB
from mesh_server.transport.grpc.link import GrpcNetwork, JsonCaller
from mesh_server.transport.tasks import log_error
from mesh_server.transport.unix.network import UnixNetwork

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _keep_freed_chunks() -> None:
    """By default malloc returns each freed chunk to the kernel, and faults the next one in anew."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 8 * MIB)
    mallopt(_M_TRIM_THRESHOLD, 48 * MIB)


class HostServices:
    """Made and used on one loop."""

    def __init__(
        self,
        job_dir: JobDirectory,
        host: int,
        processes: ProcessLauncher,
        report: Callable[[HostEvent], object],
    ) -> None:
        _keep_freed_chunks()
        self._job_dir = job_dir
        self._relay = relay = Relay(asyncio.get_running_loop(), host)
        self.neighbours = Neighbours(job_dir.job, host, relay.deliver, report)
        outlet = OutputSender(LogFiles.of(job_dir), report)
        self._report = report
        self.memory = HostMemory(job_dir, host, report)
        self.mirror = Mirror()
        starter = ProcessStarter(job_dir, processes, self.mirror)
        self.agent = HostAgent(starter, relay, outlet, self._on_event)
        self._lanes = (
            UnixNetwork(job_dir.link_socket(), relay.accept, log_error)
            if job_dir.unix_links
            else None
        )
        relay.link_to = self.neighbours.link_to

    def serve_on(self, server: grpc.aio.Server, call: JsonCaller) -> None:
        """Add `Agent`, `Endpoints` and `Memory` to the server on the site's gRPC socket."""
        streams = GrpcNetwork(self._relay.accept, log_error, call)
        self._relay.network = self._lanes or streams
        endpoints_pb2_grpc.add_EndpointsServicer_to_server(streams, server)
        agent_pb2_grpc.add_AgentServicer_to_server(AgentService(self.agent, self._job_dir), server)
        memory_pb2_grpc.add_MemoryServicer_to_server(self.memory, server)

    async def close(self) -> None:
        """Kill the procs, and end every link."""
        await self.agent.close()
        await self.memory.close()
        self.neighbours.close()
        if self._lanes:
            self._lanes.close()

    def _on_event(self, event: HostEvent) -> None:
        if event.HasField("exited"):
            self.memory.on_exited(ProcId.from_proto(event.proc))
        self._report(event)
