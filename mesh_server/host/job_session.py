"""One job's stay on a host that the coordinator dials."""

import asyncio
import shutil
from collections.abc import Callable

from mesh_api.v1.common_pb2 import Access
from mesh_api.v1.host_pb2 import (
    ControlRequest,
    ControlResponse,
    HostEvent,
    JoinRequest,
    Unreachable,
)
from mesh_server.host.network.tunnel import Entrance
from mesh_server.host.processes.launcher import ProcessLauncher
from mesh_server.host.services import HostServices
from mesh_server.model.address import Address
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.grpc import rpc
from mesh_server.transport.grpc.duplex import Pipe
from mesh_server.transport.grpc.resumable import Resumable


class JobSession:
    """Has its own directory, sockets and templates, so that two jobs never meet."""

    def __init__(
        self, request: JoinRequest, caller: str, entry: str, on_lost: Callable[[str], None]
    ) -> None:
        self._caller = caller
        self.host = request.host
        self.lease = request.lease_seconds
        self._job_dir = job_dir = JobDirectory.create(request.job)
        self._pipe: Pipe[ControlRequest, ControlResponse, HostEvent] = Pipe(
            lambda events: ControlResponse(events=events), self._obey
        )
        self.entrance = Entrance(lambda step: self._pipe.send(HostEvent(tunnelled=step)))
        self.station = HostServices(
            job_dir, self.host, ProcessLauncher(entry, job_dir.path), self._pipe.send
        )
        self._server = rpc.local_server(
            job_dir.grpc_socket(), [*rpc.COORDINATOR_SERVICES, "Agent", "Endpoints", "Memory"]
        )
        self.station.serve_on(self._server, self.entrance.call)
        self._server.add_generic_rpc_handlers([self.entrance])
        self.control = Resumable(self._pipe, ControlResponse, self.lease, on_lost)
        self.started = asyncio.ensure_future(self._server.start())

    async def give_notice(self, reason: str) -> None:
        """Tell the coordinator that this host is going, so that it need not wait out the lease."""
        self._pipe.send(HostEvent(unreachable=Unreachable(host=self.host, reason=reason)))
        await self.control.written()

    async def close(self) -> None:
        """Kill the job's procs, and remove all that it had here."""
        self.control.close()
        await self.started
        await self.station.close()
        await self._server.stop(None)
        self.entrance.close()
        shutil.rmtree(self._job_dir.path, ignore_errors=True)

    def _translate(self, access: Access) -> None:
        """To the controller, "localhost" is its own machine, which we know by its caller's IP."""
        address = Address.parse(access.address) if access.address else None
        if address and address.names_loopback() and not Address(self._caller, 0).names_loopback():
            access.address = str(Address(self._caller, address.port))

    def _obey(self, request: ControlRequest) -> None:
        for command in request.commands:
            if command.HasField("tunnelled"):
                self.entrance.on_answer(command.tunnelled)
            elif command.HasField("neighbour"):
                self._translate(command.neighbour.access)
                self.station.neighbours.connect(command.neighbour, self.lease)
                self.station.memory.meet(command.neighbour)
            else:
                self.station.agent.obey(command)
