"""The coordinator's end of a remote host: joining it, its control stream, and losing it."""

import asyncio
import collections
import contextlib
import functools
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
from mesh_server.coordinator.death_watch import wait_for_death
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.host.network.bulk_tunnel import BulkStream
from mesh_server.host.network.tunnel import Send, TunnelExit
from mesh_server.host.services import HostServices
from mesh_server.model.address import Address
from mesh_server.model.errors import NotFoundError, ProtocolError, RefusedError, UnreachableError
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.model.limits import PROTOCOL_VERSION, PYTHON_VERSION
from mesh_server.transport.grpc import rpc, tcp, traffic
from mesh_server.transport.grpc.duplex import Pipe
from mesh_server.transport.grpc.resumable import Resumable
from mesh_server.transport.tasks import ErrorHandler, Tasks

_RETRY_SECONDS = 0.1
_JOIN_SECONDS = 10.0
_LEAVE_SECONDS = 3.0
_RETURN_SECONDS = 10.0  # How long a lost host is given to answer when it is needed again.
_FENCE_LEASES = 10  # For how long a lost host is told to end its procs, in case it was only frozen.
_FENCE_RETRY_SECONDS = 1.0


class CoordinatorParts(NamedTuple):
    """The parts of the coordinator that each `RemoteHost` uses."""

    job: Job
    services: HostServices
    """Those of the coordinator's own host."""
    own_channel: grpc.aio.Channel
    """Leads to the coordinator's own server, for tunnelled calls."""
    on_error: ErrorHandler


class RemoteHost(Host):
    """A host whose host agent the coordinator dials. Commands are queued until that answers.

    The host is lost if it does not answer in `timeout` seconds, is later silent for `lease`, or
    has closed its port. `replaces` is the id that the same machine had before it was lost.
    """

    def __init__(
        self,
        parts: CoordinatorParts,
        access: Access,
        lease: float,
        timeout: float,
        replaces: int = 0,
    ) -> None:
        address = Address.parse(access.address)
        super().__init__(parts.job.next_host_id(), access.address, address.host)
        self.access = access
        self.bulk_port = 0
        """The port of its bulk connections, once it has joined. Zero for none."""
        self._parts = parts
        self._lose = functools.partial(parts.job.lose_host, self)
        self.lease = lease
        self._pipe: Pipe[ControlResponse, ControlRequest, HostCommand] = Pipe(
            lambda commands: ControlRequest(commands=commands), self._handle
        )
        self._tasks = Tasks(parts.on_error)
        self._tunnel = self._new_tunnel(lambda step: self.send(HostCommand(tunnelled=step)))
        self._control: Resumable | None = None
        self._bulk: grpc.aio.Channel | None = None
        self._metadata = tcp.session_metadata(access, parts.job.id, self.id)
        self._workspace_setup: dict[tuple[str, bytes], Any] = {}
        """The calls that have set up the job's workspace there, oldest first."""
        self._own_port: Address | None = None
        """The host agent's IP address and port, if it has joined with no proxy in between."""
        self._death_watch: asyncio.Task[None] | None = None
        self._has_no_procs = asyncio.Event()
        """Set once it is lost, and the job's procs there are known to have ended."""
        self._predecessor: RemoteHost | None = None
        self._joining = self._tasks.start(self._join(timeout, replaces))

    def send(self, command: HostCommand) -> None:
        if self.lost is None:
            self._pipe.send(command)

    @property
    def is_joining(self) -> bool:
        return not self._joining.done()

    async def joined(self) -> None:
        await asyncio.wait([self._joining])

    def introduce(self, other: Host) -> None:
        """Tell this host how to dial `other`, once that has joined.

        The controller's host cannot be dialled, so for that one the coordinator opens a tunnel.
        """
        is_local = other.id == LOCAL_HOST
        self._tasks.start(self._serve_bulk_tunnel() if is_local else self._introduce(other))

    def probe(self, other: Host) -> None:
        if isinstance(other, RemoteHost):
            neighbour = Neighbour(host=other.id, access=other.access, probe=True)
            self.send(HostCommand(neighbour=neighbour))

    def as_neighbour(self, *, bulk_only: bool = False) -> Neighbour:
        """Return how other hosts reach this one."""
        return Neighbour(
            host=self.id, access=self.access, bulk_port=self.bulk_port, bulk_only=bulk_only
        )

    async def settled(self) -> None:
        if self._control:
            await self._control.settled()

    def watch_closely(self) -> None:
        self._death_watch = self._death_watch or self._tasks.start(self._watch_for_death())

    async def fenced(self) -> None:
        """Wait until a lost host's agent has died, or has killed its procs, or must have."""
        if self.lost is not None and self._control:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._control.peer_gives_up_at):
                    await self._has_no_procs.wait()
        elif self.lost is not None and self._predecessor:  # It never joined, so it ended nothing.
            await self._predecessor.fenced()

    def redial(self) -> "RemoteHost":
        successor = RemoteHost(self._parts, self.access, self.lease, _RETURN_SECONDS, self.id)
        successor._workspace_setup = dict(self._workspace_setup)
        successor._predecessor = self
        return successor

    def disconnect(self) -> None:
        if self._joining is not asyncio.current_task():
            self._joining.cancel()
        if self._control:
            self._control.close()
        if self._bulk:
            self._tasks.start(self._bulk.close())
        if self._death_watch:
            self._tasks.start(self._fence(self._death_watch))
        self._tunnel.close()
        self._parts.services.set_neighbour(Neighbour(host=self.id), self.lease)
        for other in self._parts.job.hosts.values():  # Or they would wait out its lease.
            if isinstance(other, RemoteHost) and not other.released:
                other.send(HostCommand(neighbour=Neighbour(host=self.id)))

    async def ask_workspace(self, method: str, request: Any) -> Any:
        """Make a `Workspace` call, on the bulk channel, so that it cannot delay commands."""
        call = getattr(workspace_pb2_grpc.WorkspaceStub(self._bulk_channel()), method)
        response = call(request, metadata=self._metadata)
        answer = await rpc.answer_unless_closed(response, lambda: f"it {self.lost}")
        if method in ("Reserve", "Publish"):
            self._workspace_setup.pop(key := (method, request.SerializeToString()), None)
            self._workspace_setup[key] = request
        return answer

    async def leave(self, *, shutdown: bool) -> bool:
        error = await self._try_to_leave(shutdown=shutdown)
        return error is None or tcp.is_refusal(error.details())  # It has gone already.

    async def _watch_for_death(self) -> None:
        await self.joined()
        if self._own_port:
            await wait_for_death(self._own_port)
            self._has_no_procs.set()
            self._lose("was lost: its agent has died, and its port has refused connections")

    async def _fence(self, death_watch: asyncio.Task[None]) -> None:
        """Tell a lost host to end its procs. If it is alive, they would run on for its lease."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FENCE_LEASES * self.lease):
                while self._control and not (self.released or self._has_no_procs.is_set()):
                    if await self._try_to_leave(shutdown=False):
                        await asyncio.sleep(_FENCE_RETRY_SECONDS)
                    else:
                        break
        self._has_no_procs.set()
        death_watch.cancel()

    async def _try_to_leave(self, *, shutdown: bool) -> grpc.aio.AioRpcError | None:
        request = LeaveRequest(job=self._parts.job.id, host=self.id, shutdown=shutdown)
        async with tcp.channel(self.access) as channel:
            try:
                await host_pb2_grpc.HostStub(channel).Leave(
                    request, metadata=tcp.metadata(self.access), timeout=_LEAVE_SECONDS
                )
            except grpc.aio.AioRpcError as error:
                return error
        return None

    async def _join(self, timeout: float, replaces: int) -> None:
        request = JoinRequest(
            job=self._parts.job.id,
            host=self.id,
            protocol=PROTOCOL_VERSION,
            python=PYTHON_VERSION,
            lease_seconds=self.lease,
            replaces=replaces,
            bulk=self._parts.services.bulk.is_enabled,
        )
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        while error := await self._try_to_join(request, deadline - loop.time()):
            if refusal := _refusal(error):
                self._lose(f"refused the job: {refusal}")
                return
            if loop.time() + _RETRY_SECONDS >= deadline:
                self._lose(f"did not answer in {timeout:g} s{self._hint(error)}")
                return
            await asyncio.sleep(_RETRY_SECONDS)
        try:  # The procs of a host that has returned must import the synced code, as before.
            async with asyncio.timeout(self.lease + _JOIN_SECONDS):
                for (method, _), earlier in list(self._workspace_setup.items()):
                    await self.ask_workspace(method, earlier)
        except (RefusedError, UnreachableError, NotFoundError, TimeoutError) as failure:
            self._lose(f"could not set up its workspace again: {failure!r}")
            return
        self._connect()

    async def _try_to_join(
        self, request: JoinRequest, timeout: float
    ) -> grpc.aio.AioRpcError | None:
        tag, options = traffic.new_tag()
        async with tcp.channel(self.access, options) as channel:
            try:
                response = await host_pb2_grpc.HostStub(channel).Join(
                    request, metadata=tcp.metadata(self.access), timeout=min(timeout, _JOIN_SECONDS)
                )
            except grpc.aio.AioRpcError as error:
                return error
            seen_as = Address(response.controller_ip, response.controller_port)
            self._own_port = traffic.direct_peer(tag, seen_as)
        self.bulk_port = response.bulk_port
        self.name = f"{response.host_name} at {self.access.address}"
        self.capacity, self.controller_ip = response.capacity, response.controller_ip
        return None

    def _hint(self, error: grpc.aio.AioRpcError) -> str:
        cause = (error.details() or "").rpartition("last error: ")[2]
        needs_tls = not self.access.authority and "refused" not in cause
        return f" ({cause}{'; if it has credentials, pass them as ca' if needs_tls else ''})"

    def _connect(self) -> None:
        access = self.access
        self._control = Resumable(
            self._pipe,
            ControlRequest,
            self.lease,
            lambda why: self._lose(f"was lost: {why}"),
            self._parts.on_error,
        )
        self._control.dial(
            functools.partial(tcp.channel, access),
            lambda channel: host_pb2_grpc.HostStub(channel).Control(metadata=self._metadata),
            self._metadata,
        )
        self._parts.services.set_neighbour(self.as_neighbour(), self.lease)

    def _handle(self, response: ControlResponse) -> None:
        for event in response.events:
            if event.HasField("tunnelled"):
                self._tunnel.on_step(event.tunnelled)
            elif event.HasField("bulk_wanted"):
                self._tasks.start(self._dial_bulk())
            elif event.HasField("find_bulk_port"):
                if other := self._parts.job.hosts.get(event.find_bulk_port):
                    self._tasks.start(self._introduce(other, bulk_only=True))
            else:
                self._parts.job.on_host_event(self, event)

    async def _dial_bulk(self) -> None:
        self.send(HostCommand(bulk_dialled=await self._parts.services.bulk.dial_for(self.id)))

    def _bulk_channel(self) -> grpc.aio.Channel:
        """Return the connection for files and buffers, which the control stream does not share."""
        self._bulk = self._bulk or tcp.channel(self.access)
        return self._bulk

    def _new_tunnel(self, send: Send) -> TunnelExit:
        parts = self._parts
        return TunnelExit(parts.own_channel, parts.services.memory.apply_here, send, parts.on_error)

    async def _serve_bulk_tunnel(self) -> None:
        if self.lost is not None:
            return
        stream = BulkStream(lambda step: tunnel.on_step(step))
        tunnel = self._new_tunnel(stream.send)
        stub = host_pb2_grpc.HostStub(self._bulk_channel())
        call = stub.Tunnel(metadata=self._metadata, wait_for_ready=True)
        try:
            await stream.run(call, call.write)
            code, details = await call.code(), await call.details()
            if rpc.is_internal_error(code, details):
                self._lose(f"was lost: {rpc.error_of(code, details)}")
        except ProtocolError as error:
            self._lose(f"was lost: it sent something malformed: {error}")
        finally:
            call.cancel()
            tunnel.close()

    async def _introduce(self, other: Host, *, bulk_only: bool = False) -> None:
        await other.joined()
        if isinstance(other, RemoteHost) and other.lost is None:
            self.send(HostCommand(neighbour=other.as_neighbour(bulk_only=bulk_only)))
        else:
            self.send(HostCommand(neighbour=Neighbour(host=other.id)))


def _refusal(error: grpc.aio.AioRpcError) -> str | None:
    """Return why trying again would not help, or None if it might."""
    details = error.details() or error.code().name
    if "handshake failed" in details.lower():
        return f"it has other credentials, or none ({details.rpartition('last error: ')[2]})"
    is_silence = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
    return None if is_silence else details


def attach(
    parts: CoordinatorParts, accesses: list[Access], lease: float, timeout: float
) -> list[int]:
    """Return the ids of the hosts at these addresses, and begin to dial those that are new."""
    remote = [host for host in parts.job.hosts.values() if isinstance(host, RemoteHost)]
    live = {host.access.address: host for host in remote if host.lost is None and not host.released}
    earlier = {host.access.address: host.id for host in remote if not host.released}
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
    for access in accesses:
        if access.address not in live:
            replaces = earlier.get(access.address, 0)
            live[access.address] = RemoteHost(parts, access, lease, timeout, replaces)
            parts.job.add_host(live[access.address])
    return [live[access.address].id for access in accesses]
