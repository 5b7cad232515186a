"""A host agent that waits on a TCP port for coordinators."""

import asyncio
import contextlib
import gc
import logging
import math
import os
import re
import socket
from typing import Any

import grpc

from mesh_api.v1 import endpoints_pb2_grpc, host_pb2_grpc, memory_pb2_grpc, workspace_pb2_grpc
from mesh_api.v1.host_pb2 import JoinRequest, JoinResponse, LeaveRequest, LeaveResponse
from mesh_server.host.job_session import JobSession
from mesh_server.host.network.tunnel import is_relayed
from mesh_server.host.workspace.service import WorkspaceService
from mesh_server.model.address import Address
from mesh_server.model.errors import NotFoundError, RefusedError
from mesh_server.model.limits import PROTOCOL_VERSION, PYTHON_VERSION
from mesh_server.model.recent import Recent
from mesh_server.transport.grpc import rpc, tcp
from mesh_server.transport.grpc.credentials import Credentials
from mesh_server.transport.grpc.duplex import send_headers
from mesh_server.transport.tasks import Tasks

_log = logging.getLogger("actormesh")
_UNWIND_SECONDS = (1, 10)  # For the tasks that a job's end has cancelled, and for slow ones.
_JOB_ID = re.compile(r"[A-Za-z0-9]{1,16}")
_NOTICE_SECONDS = 0.5
_REMEMBERED_BADGES = 256

Key = tuple[str, int]


class Daemon(host_pb2_grpc.HostServicer):
    """Made on the loop that it runs on. Its procs run the module `entry`."""

    def __init__(
        self,
        address: Address,
        credentials: Credentials | None,
        entry: str,
        *,
        insecure: bool = False,
    ) -> None:
        if credentials is None and not insecure and not address.is_loopback():
            raise ValueError(
                f"anyone who can reach {address} could run code here; give the agent credentials "
                "(`mesh credentials DIR`), or accept that with --insecure or "
                "ca='trust_all_connections'"
            )
        self._entry = entry
        self._owner_only = credentials is None and not insecure
        self._badges: Recent[str, None] = Recent(_REMEMBERED_BADGES)
        self._tenancies: dict[Key, JobSession] = {}
        self._closing: dict[Key, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self.finished = asyncio.Event()
        """Set it to make `serve` end."""
        self._server, port = tcp.server(
            address, credentials, ["Host", "Endpoints", "Memory", *rpc.COORDINATOR_SERVICES]
        )
        self.address = Address(address.host, port)
        host_pb2_grpc.add_HostServicer_to_server(self, self._server)
        endpoints_pb2_grpc.add_EndpointsServicer_to_server(_Links(self), self._server)
        memory_pb2_grpc.add_MemoryServicer_to_server(_Memory(self), self._server)
        workspace_pb2_grpc.add_WorkspaceServicer_to_server(
            WorkspaceService(self._to_mirror), self._server
        )
        self._server.add_generic_rpc_handlers([_ToCoordinator(self)])

    async def start(self) -> None:
        """Begin to take calls."""
        await self._server.start()

    async def serve(self) -> None:
        """Run until `finished`, and then end every job's procs."""
        try:
            await self.finished.wait()
            notices = [
                each.give_notice("its agent was shut down") for each in self._tenancies.values()
            ]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*notices), _NOTICE_SECONDS)
        finally:
            await asyncio.gather(*map(self._end, [*self._tenancies, *self._closing]))
            await self._server.stop(_NOTICE_SECONDS)

    def tenancy_of(self, context: rpc.Context) -> JobSession:
        """Return the tenancy that a call's metadata names."""
        self._admit(context)
        job, host = tcp.fact(context, "job"), tcp.fact(context, "host")
        if not host:
            return self._only_tenancy(job)
        if tenancy := self._tenancies.get((job, int(host))):
            return tenancy
        raise NotFoundError(
            "its agent does not know this job: it was restarted, or the lease ran out"
        )

    def _only_tenancy(self, job: str) -> JobSession:
        """A client such as `mesh` need not name the job, if the agent has only one."""
        found = {key[0]: each for key, each in self._tenancies.items() if job in ("", key[0])}
        if len(found) != 1:
            jobs = sorted({key[0] for key in self._tenancies})
            raise NotFoundError(f"name one of the jobs that this agent serves: {jobs}")
        return found.popitem()[1]

    @rpc.handler
    async def Join(self, request: JoinRequest, context: rpc.Context) -> JoinResponse:
        self._admit(context)
        _check(request)
        await self._end((request.job, request.replaces))
        key = request.job, request.host
        caller = tcp.peer(context).host
        if self.finished.is_set():
            raise RefusedError("its agent is shutting down")
        if key not in self._tenancies:
            self._tenancies[key] = JobSession(
                request, caller, self._entry, lambda why: self._expire(key, why)
            )
        await asyncio.shield(self._tenancies[key].started)
        return JoinResponse(host_name=socket.gethostname())

    @rpc.handler
    async def Control(self, requests: Any, context: rpc.Context) -> None:  # type: ignore[override]
        await send_headers(context)
        await rpc.until_cancelled(self.tenancy_of(context).control.carry(requests, context.write))

    @rpc.handler
    async def Leave(self, request: LeaveRequest, context: rpc.Context) -> LeaveResponse:
        self._admit(context)
        await self._end((request.job, request.host))
        if request.shutdown:
            self.finished.set()
        return LeaveResponse()

    async def _to_mirror(self, method: str, request: Any, context: rpc.Context) -> Any:
        return await getattr(self.tenancy_of(context).station.mirror, method)(request)

    def _admit(self, context: rpc.Context) -> None:
        """With no token to ask for, keep out the other users of this machine.

        Finding the user is slow, so a caller that was let in is known by its secret badge.
        """
        if not self._owner_only or (badge := tcp.fact(context, "badge")) in self._badges:
            return
        if tcp.local_user(context, self.address.port) != os.geteuid():
            raise PermissionError(
                "an agent without credentials serves only the user who started it"
            )
        if badge:
            self._badges[badge] = None

    def _expire(self, key: Key, reason: str) -> None:
        _log.warning("ending the procs of job %s, whose coordinator is lost: %s", key[0], reason)
        self._tasks.start(self._end(key))

    async def _end(self, key: Key) -> None:
        if tenancy := self._tenancies.pop(key, None):
            self._closing[key] = closing = self._tasks.start(tenancy.close())
            closing.add_done_callback(lambda _: self._forget(key))
        if key in self._closing:
            await asyncio.shield(self._closing[key])

    def _forget(self, key: Key) -> None:
        """gRPC keeps a closed channel's connection until its calls are freed. They lie in cycles,
        which an idle agent would never collect."""
        self._closing.pop(key, None)
        for seconds in _UNWIND_SECONDS:
            asyncio.get_running_loop().call_later(seconds, gc.collect)


class _Links(endpoints_pb2_grpc.EndpointsServicer):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    @rpc.handler
    async def Deliver(self, requests: Any, context: rpc.Context) -> None:  # type: ignore[override]
        await send_headers(context)
        tenancy, dialler = self._daemon.tenancy_of(context), int(tcp.fact(context, "from"))
        neighbours = tenancy.station.neighbours
        await rpc.until_cancelled(neighbours.serve(dialler, tenancy.lease, requests, context.write))

    @rpc.handler
    async def Call(self, request: Any, context: rpc.Context) -> Any:
        return await self._daemon.tenancy_of(context).entrance.call(request, context)


class _Memory(memory_pb2_grpc.MemoryServicer):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    @rpc.handler
    async def Apply(self, request: Any, context: rpc.Context) -> Any:
        return await self._daemon.tenancy_of(context).station.memory.apply_here(request)

    @rpc.handler
    async def Offer(self, requests: Any, context: rpc.Context) -> None:  # type: ignore[override]
        await send_headers(context)
        backchannel = self._daemon.tenancy_of(context).station.memory.backchannel
        await rpc.until_cancelled(backchannel.serve(requests, context.write))


class _ToCoordinator(grpc.GenericRpcHandler):
    """Lets a client on another machine reach a job's coordinator, which has no port."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        method = handler_call_details.method

        async def serve(requests: Any, context: rpc.Context) -> None:
            try:
                tenancy = self._daemon.tenancy_of(context)
            except (NotFoundError, PermissionError, ValueError) as error:
                await context.abort(*rpc.status_of(error))
            await tenancy.entrance.relay(method, requests, context)

        return grpc.stream_stream_rpc_method_handler(serve) if is_relayed(method) else None


def _check(request: JoinRequest) -> None:
    if request.protocol != PROTOCOL_VERSION:
        raise RefusedError(
            f"the agent speaks protocol {PROTOCOL_VERSION} and the controller {request.protocol}; "
            "install the same release of actormesh on both"
        )
    if request.python != PYTHON_VERSION:
        raise RefusedError(
            f"the agent runs Python {PYTHON_VERSION} and the controller {request.python}; "
            "pickled code needs the same minor version"
        )
    if not (
        _JOB_ID.fullmatch(request.job) and request.host and 0 < request.lease_seconds < math.inf
    ):
        raise ValueError("a job needs an id of letters and digits, a host id and a lease")
