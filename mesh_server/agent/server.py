"""Connects a proc to its job: its gRPC server, its Unix socket and its control stream."""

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
from mesh_server.transport.tasks import own_callbacks
from mesh_server.transport.unix.network import UnixNetwork

_POLL_SECONDS = 0.001
_LAST_EVENT_POLLS = 50  # How long its last events get to leave, if its host agent is slow.


class ProcServer:
    """A `Proc` with real sockets. Make, start and stop it on the I/O loop."""

    def __init__(
        self, job_dir: JobDirectory, me: ProcId, handler: ProcHandler, *, is_remote: bool = False
    ) -> None:
        self._job_dir = job_dir
        self._is_remote = is_remote
        """Whether the proc is a guest on another machine than its host."""
        self._channel = rpc.local_channel(job_dir.grpc_socket())
        self._control: Pipe[AttachResponse, AttachRequest, ProcEvent] = Pipe(
            lambda events: AttachRequest(events=events), self._on_commands
        )
        self.proc = Proc(me, job_dir, handler, CoordinatorClient(me, self._channel), self._emit)
        self.proc.buffers = self._buffers = BufferRegistry(job_dir, me, self.proc.tasks)
        self._server = rpc.local_server(job_dir.grpc_socket(me), ["Endpoints", "Memory"])
        self._unix: UnixNetwork | None = None

    async def start(self, *, owns_process: bool = False) -> None:
        """Listen, and attach to the host agent.

        A proc that `owns_process` lets the main thread read its links, and is the one that fails
        if a callback of the I/O loop raises.
        """
        proc, peers = self.proc, self.proc.peers
        address = self._job_dir.link_socket(proc.id)
        if owns_process:
            own_callbacks(proc.on_error)
        peers.network = over_grpc = GrpcNetwork(peers.accept, proc.on_error)
        endpoints_pb2_grpc.add_EndpointsServicer_to_server(over_grpc, self._server)
        memory_pb2_grpc.add_MemoryServicer_to_server(self._buffers, self._server)
        await self._server.start()
        if self._job_dir.unix_links:
            peers.network = self._unix = UnixNetwork(
                address, peers.accept, proc.on_error, share_with_main_thread=owns_process
            )
        contact = Contact(proc=proc.id.to_proto(), address=address, pid=os.getpid())
        if self._is_remote:  # Its host agent cannot dial it, and has another process of that id.
            peers.dial_host()
            contact.pid = 0
        self._control.send(ProcEvent(hello=contact))
        proc.tasks.start(self._attach())

    async def flush(self) -> None:
        """Wait until everything that the proc has sent has left the process."""
        while not self.proc.flushed:
            await asyncio.sleep(_POLL_SECONDS)

    async def stop(self, ending: Failure) -> None:
        """End the proc's calls with `ending`, and close everything."""
        self.proc.close(ending)
        for _ in range(_LAST_EVENT_POLLS):
            if self._control.idle:
                break
            await asyncio.sleep(_POLL_SECONDS)
        await self._buffers.close()
        await self.proc.tasks.close()
        if self._unix:
            self._unix.close()
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._job_dir.link_socket(self.proc.id))
        await self._channel.close()
        await self._server.stop(None)

    async def _attach(self) -> None:
        call = agent_pb2_grpc.AgentStub(self._channel).Attach()
        await self._control.run(call, call.write)
        self.proc.on_host_lost("the control stream ended")

    def _emit(self, event: ProcEvent) -> None:
        """Send an event. An actor's buffers are dropped before anyone can hear of its end."""
        if actor_mesh := event.ended or event.failed.actor_mesh:
            self._buffers.end_actor(actor_mesh)
        self._control.send(event)

    def _on_commands(self, response: AttachResponse) -> None:
        for command in response.commands:
            self.proc.handle_command(command)
