"""A host that the coordinator dials."""

import asyncio
import collections
import os
from typing import Any, NamedTuple

import grpc

from mesh_api.v1 import host_pb2_grpc, workspace_pb2_grpc
from mesh_api.v1.common_pb2 import Access
from mesh_api.v1.host_pb2 import (
    ControlRequest,
    ControlResponse,
    HostCommand,
    JoinRequest,
    LeaveRequest,
    Neighbour,
)
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.host.memory import HostMemory
from mesh_server.host.network.neighbours import Neighbours
from mesh_server.host.network.tunnel import Exit
from mesh_server.model.address import Address
from mesh_server.model.errors import UnreachableError
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.model.limits import PROTOCOL_VERSION, PYTHON_VERSION
from mesh_server.transport.grpc import rpc, tcp
from mesh_server.transport.grpc.duplex import Pipe
from mesh_server.transport.grpc.resumable import Resumable
from mesh_server.transport.tasks import Tasks

_RETRY_SECONDS = 0.1
_JOIN_SECONDS = 10.0
_LEAVE_SECONDS = 3.0
_RETURN_SECONDS = 10.0  # How long a lost host is given to answer when it is needed again.
_TLS_SIGNS = ("Ssl handshake failed", "Tls handshake failed", "Handshake failed")


class Home(NamedTuple):
    """What remote hosts need of the coordinator's process."""

    job: Job
    neighbours: Neighbours
    own_channel: grpc.aio.Channel
    tasks: Tasks
    memory: HostMemory


class RemoteHost(Host):
    """Takes commands from the start, and sends them once its agent has answered."""

    def __init__(
        self, home: Home, access: Access, lease: float, timeout: float, replaces: int = 0
    ) -> None:
        super().__init__(
            home.job.next_host_id(), access.address, Address.parse(access.address).host
        )
        self.access = access
        self._home = home
        self.lease = lease
        self._pipe: Pipe[ControlResponse, ControlRequest, HostCommand] = Pipe(
            lambda commands: ControlRequest(commands=commands), self._hear
        )
        self._exit = Exit(home.own_channel, lambda step: self.send(HostCommand(tunnelled=step)))
        self._control: Resumable | None = None
        self._bulk: grpc.aio.Channel | None = None
        self._badge = os.urandom(16).hex()
        self._joining = home.tasks.start(self._join(timeout, replaces))

    def send(self, command: HostCommand) -> None:
        """Queue a command, unless the host is lost."""
        if self.lost is None:
            self._pipe.send(command)

    @property
    def is_joining(self) -> bool:
        """Whether its agent has neither answered nor been given up."""
        return not self._joining.done()

    async def joined(self) -> None:
        """Wait until its agent has answered, or has been given up."""
        await asyncio.wait([self._joining])

    def introduce(self, other: Host) -> None:
        """Tell this host how to dial `other`, once that has joined. Ours dials it instead."""
        if other.id == LOCAL_HOST:
            self._home.memory.offer_to(self.id)
        else:
            self._home.tasks.start(self._introduce(other))

    def dial_again(self) -> "RemoteHost":
        """Return a new host for the same agent."""
        return RemoteHost(self._home, self.access, self.lease, _RETURN_SECONDS, self.id)

    def hang_up(self) -> None:
        """End the streams to it."""
        if self._joining is not asyncio.current_task():
            self._joining.cancel()
        if self._control:
            self._control.close()
        if self._bulk:
            self._home.tasks.start(self._bulk.close())
        self._exit.close()
        self._home.memory.meet(Neighbour(host=self.id))
        self._home.neighbours.drop(self.id)
        for other in self._home.job.by_id.values():  # Or they would wait out its lease.
            if isinstance(other, RemoteHost) and not other.released:
                other.send(HostCommand(neighbour=Neighbour(host=self.id)))

    async def ask_workspace(self, method: str, request: Any) -> Any:
        """Make a `Workspace` call, on a connection where it holds up no command."""
        self._bulk = self._bulk or tcp.channel(self.access)
        facts = tcp.metadata(self.access, job=self._home.job.id, host=self.id, badge=self._badge)
        call = getattr(workspace_pb2_grpc.WorkspaceStub(self._bulk), method)
        try:
            return await rpc.answer(call(request, metadata=facts))
        except asyncio.CancelledError:  # Closing the channel cancels its calls.
            if self.lost is None:
                raise
            raise UnreachableError(f"it {self.lost}") from None

    async def leave(self, *, shutdown: bool) -> bool:
        """Have its agent end the job's procs. One that does not hear does so after the lease."""
        request = LeaveRequest(job=self._home.job.id, host=self.id, shutdown=shutdown)
        async with tcp.channel(self.access) as channel:
            try:
                await host_pb2_grpc.HostStub(channel).Leave(
                    request, metadata=tcp.metadata(self.access), timeout=_LEAVE_SECONDS
                )
            except grpc.aio.AioRpcError as error:
                return "Connection refused" in (error.details() or "")  # It has gone already.
        return True

    async def _join(self, timeout: float, replaces: int) -> None:
        request = JoinRequest(
            job=self._home.job.id,
            host=self.id,
            protocol=PROTOCOL_VERSION,
            python=PYTHON_VERSION,
            lease_seconds=self.lease,
            replaces=replaces,
        )
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        while error := await self._try_to_join(request, deadline - loop.time()):
            if refusal := _refusal(error):
                self._home.job.lose_host(self, f"refused the job: {refusal}")
                return
            if loop.time() + _RETRY_SECONDS >= deadline:
                self._home.job.lose_host(
                    self, f"did not answer in {timeout:g} s{self._hint(error)}"
                )
                return
            await asyncio.sleep(_RETRY_SECONDS)
        self._connect()

    async def _try_to_join(
        self, request: JoinRequest, timeout: float
    ) -> grpc.aio.AioRpcError | None:
        async with tcp.channel(self.access) as channel:
            try:
                response = await host_pb2_grpc.HostStub(channel).Join(
                    request, metadata=tcp.metadata(self.access), timeout=min(timeout, _JOIN_SECONDS)
                )
            except grpc.aio.AioRpcError as error:
                return error
        self.name = f"{response.host_name} at {self.access.address}"
        return None

    def _hint(self, error: grpc.aio.AioRpcError) -> str:
        cause = (error.details() or "").rpartition("last error: ")[2]
        needs_tls = not self.access.authority and "refused" not in cause
        return f" ({cause}{'; if it has credentials, pass them as ca' if needs_tls else ''})"

    def _connect(self) -> None:
        job, access = self._home.job, self.access
        facts = tcp.metadata(access, job=self._home.job.id, host=self.id)
        self._control = Resumable(
            self._pipe,
            ControlRequest,
            self.lease,
            lambda why: job.lose_host(self, f"was lost: {why}"),
        )
        self._control.dial(
            lambda: tcp.channel(access),
            lambda channel: host_pb2_grpc.HostStub(channel).Control(metadata=facts),
        )
        self._home.neighbours.connect(Neighbour(host=self.id, access=access), self.lease)
        self._home.memory.meet(Neighbour(host=self.id, access=access))

    def _hear(self, response: ControlResponse) -> None:
        for event in response.events:
            if event.HasField("tunnelled"):
                self._exit.on_step(event.tunnelled)
            else:
                self._home.job.on_host_event(self, event)

    async def _introduce(self, other: Host) -> None:
        await other.joined()
        access = other.access if isinstance(other, RemoteHost) and other.lost is None else None
        self.send(HostCommand(neighbour=Neighbour(host=other.id, access=access)))


def _refusal(error: grpc.aio.AioRpcError) -> str | None:
    """Return why trying again would not help, or None if it might."""
    details = error.details() or error.code().name
    if any(sign.lower() in details.lower() for sign in _TLS_SIGNS):
        return f"it has other credentials, or none ({details.rpartition('last error: ')[2]})"
    is_silence = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
    return None if is_silence else details


def attach(home: Home, accesses: list[Access], lease: float, timeout: float) -> list[int]:
    """Return the ids of the hosts at these addresses, and begin to dial those that are new."""
    remote = [host for host in home.job.by_id.values() if isinstance(host, RemoteHost)]
    live = {host.access.address: host for host in remote if host.lost is None and not host.released}
    addresses = [str(Address.parse(access.address)) for access in accesses]
    if twice := [address for address, count in collections.Counter(addresses).items() if count > 1]:
        raise ValueError(f"{twice[0]} is listed more than once")
    if len({bool(each.token) for each in [*accesses, *(h.access for h in live.values())]}) > 1:
        raise ValueError(
            "a job cannot have hosts with credentials and hosts without, since each host is told "
            "the tokens of the others"
        )
    for access in accesses:
        if (known := live.get(access.address)) and (known.access, known.lease) != (access, lease):
            raise ValueError(f"{access.address} is attached already, with another lease or token")
    return [
        (live.get(access.address) or home.job.add_host(RemoteHost(home, access, lease, timeout))).id
        for access in accesses
    ]
