"""What one job has on a remote host, from `Host.Join` until it leaves or is lost."""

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
from mesh_server.host.network.tunnel import CoordinatorProxy, TunnelEntrance
from mesh_server.host.processes.launcher import ProcessLauncher
from mesh_server.host.services import HostServices
from mesh_server.model.address import Address
from mesh_server.model.errors import ProtocolError
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.grpc.duplex import Pipe
from mesh_server.transport.grpc.resumable import Resumable
from mesh_server.transport.tasks import ErrorHandler


class JobSession:
    """One job's control stream and services, with a directory, sockets and templates of its own.

    `caller` is the coordinator's IP address, and procs run the module `entry`. The owner must
    `close` the session after `on_lost` (the coordinator is gone) or `on_error` (a bug here).
    """

    def __init__(
        self,
        request: JoinRequest,
        caller: str,
        entry: str,
        on_lost: Callable[[str], None],
        on_error: ErrorHandler,
    ) -> None:
        self._caller = caller
        self.host = request.host
        self.lease = request.lease_seconds
        self.job_dir = job_dir = JobDirectory.create(request.job)
        self._pipe: Pipe[ControlRequest, ControlResponse, HostEvent] = Pipe(
            lambda events: ControlResponse(events=events), self._handle
        )
        self.tunnel = TunnelEntrance(lambda step: self._pipe.send(HostEvent(tunnelled=step)))
        processes = ProcessLauncher(entry, job_dir.path)
        self.services = HostServices(
            job_dir,
            self.host,
            processes,
            self.tunnel.call,
            self._pipe.send,
            on_error,
            use_bulk=request.bulk,
        )
        self.services.server.add_generic_rpc_handlers([CoordinatorProxy(lambda _: self.tunnel)])
        self.control = Resumable(self._pipe, ControlResponse, self.lease, on_lost, on_error)
        self.started = asyncio.ensure_future(self.services.server.start())

    def announce_draining(self) -> None:
        """Tell the coordinator that this host is draining. A second time, that its time is up."""
        self._pipe.send(HostEvent(draining=True))

    async def announce_shutdown(self, reason: str) -> None:
        """Tell the coordinator that this host is going, so that it need not wait out the lease."""
        self._pipe.send(HostEvent(unreachable=Unreachable(host=self.host, reason=reason)))
        await self.control.written()

    async def close(self) -> None:
        """Kill the job's procs, and remove all that it had here."""
        self.control.close()
        await self.started
        await self.services.close()
        await self.services.server.stop(None)
        self.tunnel.close("the job has ended, or this host has lost its coordinator")
        shutil.rmtree(self.job_dir.path, ignore_errors=True)

    def _resolve_loopback(self, access: Access) -> None:
        """Replace a loopback address, which means the controller's machine, by that one's IP."""
        try:
            address = Address.parse(access.address) if access.address else None
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        if address and address.names_loopback() and not Address(self._caller, 0).names_loopback():
            access.address = str(Address(self._caller, address.port))

    def _handle(self, request: ControlRequest) -> None:
        for command in request.commands:
            if command.HasField("tunnelled"):
                self.tunnel.on_step(command.tunnelled)
            elif command.HasField("neighbour"):
                self._resolve_loopback(command.neighbour.access)
                self.services.set_neighbour(command.neighbour, self.lease)
            elif command.HasField("bulk_dialled"):
                self.services.bulk.on_dialled(has_worked=command.bulk_dialled)
            else:
                self.services.agent.handle_command(command)
