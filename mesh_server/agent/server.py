"""Puts a proc on the wire: its gRPC server, its lane socket and its control stream."""

import asyncio
import contextlib
import os

from mesh_api.v1 import agent_pb2_grpc, endpoints_pb2_grpc, memory_pb2_grpc
from mesh_api.v1.agent_pb2 import AttachRequest, AttachResponse, Contact, ProcEvent
from mesh_api.v1.common_pb2 import Failure
from mesh_server.agent.buffer_registry import BufferRegistry
from mesh_server.agent.coordinator_client import CoordinatorClient
from mesh_server.agent.proc import Proc, ProcHandler
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.grpc import rpc
from mesh_server.transport.grpc.duplex import Pipe
from mesh_server.transport.grpc.link import GrpcNetwork
from mesh_server.transport.tasks import Tasks, log_error
from mesh_server.transport.unix.main_thread_reader import MainThreadReader
from mesh_server.transport.unix.network import UnixNetwork

_POLL_SECONDS = 0.001


class ProcServer:
    """Made, started and stopped on the I/O loop."""

    def __init__(self, job_dir: JobDirectory, me: ProcId, runner: ProcHandler) -> None:
        self._job_dir = job_dir
        self._tasks = Tasks()
        self._channel = rpc.local_channel(job_dir.grpc_socket())
        self._control: Pipe[AttachResponse, AttachRequest, ProcEvent] = Pipe(
            lambda events: AttachRequest(events=events), self._obey
        )
        services = CoordinatorClient(me, self._channel)
        services.lender = self._lender = BufferRegistry(job_dir, me)
        self.proc = Proc(me, job_dir, runner, services, self._emit)
        self._server = rpc.local_server(job_dir.grpc_socket(me), ["Endpoints", "Memory"])
        self._lanes: UnixNetwork | None = None

    async def start(self, lookout: MainThreadReader | None = None) -> None:
        """Listen, and attach to the host agent. Only the process's own proc has a `lookout`."""
        peers, address = self.proc.peers, self._job_dir.link_socket(self.proc.id)
        peers.network = streams = GrpcNetwork(peers.accept, log_error)
        endpoints_pb2_grpc.add_EndpointsServicer_to_server(streams, self._server)
        memory_pb2_grpc.add_MemoryServicer_to_server(self._lender, self._server)
        await self._server.start()
        if self._job_dir.unix_links:
            peers.network = self._lanes = UnixNetwork(address, peers.accept, log_error, lookout)
            if lookout:
                self.proc.lookout, lookout.take = lookout, self.proc.router.calls.take_early
        contact = Contact(proc=self.proc.id.to_proto(), address=address, pid=os.getpid())
        self._control.send(ProcEvent(hello=contact))
        self._tasks.start(self._attach())

    async def flush(self) -> None:
        """Wait until everything that the proc has sent has left the process."""
        while not (self.proc.router.settled and self.proc.peers.flushed):
            await asyncio.sleep(_POLL_SECONDS)

    async def stop(self, ending: Failure) -> None:
        """End the proc's calls with `ending`, and close everything."""
        self.proc.close(ending)
        await self._lender.close()
        await self._tasks.close()
        if self._lanes:
            self._lanes.close()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._job_dir.link_socket(self.proc.id))
        await self._channel.close()
        await self._server.stop(None)

    async def _attach(self) -> None:
        call = agent_pb2_grpc.AgentStub(self._channel).Attach()
        try:
            await self._control.run(call, call.write)
        finally:
            self.proc.on_host_lost("the control stream ended")

    def _emit(self, event: ProcEvent) -> None:
        """An actor's buffers end before anyone can hear that it has."""
        if actor_mesh := event.ended or event.failed.actor_mesh:
            self._lender.end_actor(actor_mesh)
        self._control.send(event)

    def _obey(self, response: AttachResponse) -> None:
        for command in response.commands:
            self.proc.obey(command)
