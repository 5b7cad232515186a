"""The server behind `mesh host`: it waits on a port, and keeps a session for each job."""

import asyncio
import contextlib
import gc
import logging
import math
import os
import re
import socket
import time
from typing import Any

from mesh_api.v1 import (
    endpoints_pb2_grpc,
    guests_pb2_grpc,
    host_pb2_grpc,
    memory_pb2_grpc,
    submission_pb2_grpc,
    workspace_pb2_grpc,
)
from mesh_api.v1.host_pb2 import JoinRequest, JoinResponse, LeaveRequest, LeaveResponse
from mesh_server.host.capacity import measure_capacity
from mesh_server.host.job_session import JobSession
from mesh_server.host.network.bulk.listener import BulkListener
from mesh_server.host.network.bulk.network import BulkNetwork
from mesh_server.host.network.entrance import EntranceService
from mesh_server.host.network.tunnel import CoordinatorProxy, TunnelEntrance
from mesh_server.host.processes import signals
from mesh_server.host.submission.service import SubmissionService
from mesh_server.host.workspace.service import WorkspaceService
from mesh_server.model.address import Address
from mesh_server.model.errors import NotFoundError, RefusedError
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import PROTOCOL_VERSION, PYTHON_VERSION
from mesh_server.model.recent import Recent
from mesh_server.transport.grpc import rpc, tcp, traffic
from mesh_server.transport.grpc.credentials import Credentials
from mesh_server.transport.grpc.duplex import stream_handler
from mesh_server.transport.tasks import Tasks

_log = logging.getLogger("actormesh")
_COLLECT_AFTER_SECONDS = (1, 10)  # Once a job's cancelled tasks have ended, and for slow ones.
_JOB_ID = re.compile(r"[A-Za-z0-9]{1,16}")
_NOTICE_SECONDS = 0.5
_POLL_SECONDS = 0.05
_REMEMBERED = 256  # Of the clients that were admitted, and of the sessions that failed.

SessionKey = tuple[str, int]
"""A job's id, and the id that this host has in that job."""


class Daemon(
    host_pb2_grpc.HostServicer, endpoints_pb2_grpc.EndpointsServicer, memory_pb2_grpc.MemoryServicer
):
    """Serves `Host`, and routes calls of the other services to the session that they name.

    Make it on the loop that it runs on. Its procs run the module `entry`. Without `credentials` it
    listens only on loopback or a socket file, and serves only its own user, unless `insecure`.
    It takes bulk connections on `bulk_port` of the same address, where zero picks a free one.
    """

    def __init__(
        self,
        address: Address,
        credentials: Credentials | None,
        entry: str,
        *,
        insecure: bool = False,
        bulk_port: int = 0,
    ) -> None:
        is_unguarded = credentials is None and not insecure
        if is_unguarded and (address.is_abstract or not address.is_loopback()):
            raise ValueError(
                f"anyone who can reach {address} could run code here; give the agent credentials "
                "(`mesh credentials DIR`), or accept that with --insecure or "
                "ca='trust_all_connections'"
            )
        self._entry = entry
        self._owner_only = is_unguarded and not address.path  # A file has permissions for that.
        self._admitted: Recent[str, None] = Recent(_REMEMBERED)
        self._failed: Recent[SessionKey, str] = Recent(_REMEMBERED)
        self._sessions: dict[SessionKey, JobSession] = {}
        self._closing: dict[SessionKey, asyncio.Task[None]] = {}
        self._tasks = Tasks(self.fail_sessions)
        self.finished = asyncio.Event()
        """Set it to make `serve` end."""
        self.submission = SubmissionService(
            self._sessions.values(), self._admit, self.finished, self.fail_sessions
        )
        self._draining: asyncio.Task[None] | None = None
        self._drain_until = math.inf
        services = [
            "Host",
            "Endpoints",
            "Memory",
            "Entrance",
            "Submission",
            *rpc.COORDINATOR_SERVICES,
        ]
        self._server, port = tcp.server(address, credentials, services)
        self.address = address._replace(port=port)
        self._bulk: BulkListener | None = None
        if not address.path and os.environ.get("MESH_TRANSPORT") != "grpc":
            self._bulk = BulkListener(
                address._replace(port=bulk_port),
                credentials,
                self._bulk_of,
                self.fail_sessions,
                owner_only=self._owner_only,
            )
        host_pb2_grpc.add_HostServicer_to_server(self, self._server)
        endpoints_pb2_grpc.add_EndpointsServicer_to_server(self, self._server)
        memory_pb2_grpc.add_MemoryServicer_to_server(self, self._server)
        workspace_pb2_grpc.add_WorkspaceServicer_to_server(
            WorkspaceService(self._to_mirror), self._server
        )
        entrance = EntranceService(self._socket_of)
        guests_pb2_grpc.add_EntranceServicer_to_server(entrance, self._server)
        submission_pb2_grpc.add_SubmissionServicer_to_server(self.submission, self._server)
        self._server.add_generic_rpc_handlers([CoordinatorProxy(self._tunnel_of)])

    async def start(self) -> None:
        """Begin to take calls."""
        await self._server.start()

    async def serve(self) -> None:
        """Run until `finished` and until any submitted script has ended. Then end all procs."""
        try:
            await self.finished.wait()
            await self.submission.wait_for_script()
            notices = [
                each.announce_shutdown("its agent was shut down")
                for each in self._sessions.values()
            ]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*notices), _NOTICE_SECONDS)
        finally:
            if self._bulk:
                self._bulk.close()
            await asyncio.gather(*map(self._end, [*self._sessions, *self._closing]))
            await self._server.stop(_NOTICE_SECONDS)
            await self.submission.close()

    def drain(self, seconds: float = signals.DRAIN_SECONDS) -> None:
        """Serve on until no proc is left or `seconds` have passed, clean up the rest, and finish.

        A later call can only shorten that time.
        """
        if self.submission.script:
            self.submission.script.on_agent_signalled()
        self._drain_until = min(self._drain_until, time.monotonic() + seconds)
        self._draining = self._draining or self._tasks.start(self._drain())

    async def _drain(self) -> None:
        try:
            for session in self._sessions.values():
                session.announce_draining()
            while self._procs() and time.monotonic() < self._drain_until:
                await asyncio.sleep(_POLL_SECONDS)
            for session in self._sessions.values():
                session.announce_draining()
            # A restart policy may replace these procs here, and those are not waited for.
            last, deadline = self._procs(), time.monotonic() + signals.CLEANUP_SECONDS
            while last & self._procs() and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.finished.set()

    def _procs(self) -> set[tuple[SessionKey, ProcId]]:
        sessions = self._sessions.items()
        return {(key, proc) for key, each in sessions for proc in each.services.agent.procs}

    def fail_sessions(self, error: BaseException) -> None:
        """End every session because of a bug that cannot be traced to one of them."""
        self._fail(list(self._sessions), error)

    def _session_of(self, context: rpc.Context) -> JobSession:
        """Return the session that a call's metadata names."""
        self._admit(context)
        job, host = tcp.metadata_value(context, "job"), tcp.metadata_value(context, "host")
        if not host:
            return self._only_session(job)
        if session := self._sessions.get((job, int(host))):
            return session
        if (job, int(host)) in self._failed:
            raise rpc.InternalError(self._failed[job, int(host)])
        raise NotFoundError(
            "its agent does not know this job: it was restarted, or the lease ran out"
        )

    def _tunnel_of(self, context: rpc.Context) -> TunnelEntrance:
        """Return the way to the coordinator that a call is for."""
        if script := self.submission.script_for(context):
            return self.submission.tunnel_to(script)
        return self._session_of(context).tunnel

    def _socket_of(self, context: rpc.Context) -> str:
        """Return the socket at which a guest joins the job that a call is for."""
        part = self.submission.script_for(context) or self._session_of(context)
        return part.job_dir.grpc_socket()

    def _bulk_of(self, job: str, host: int) -> BulkNetwork | None:
        """Return the bulk connections of a session. Any thread may call."""
        session = self._sessions.get((job, host))
        return session.services.bulk if session else None

    def _only_session(self, job: str) -> JobSession:
        """Return the session of `job`. A client need not name the job if there is only one."""
        found = {key[0]: each for key, each in self._sessions.items() if job in ("", key[0])}
        if len(found) != 1:
            jobs = sorted({key[0] for key in self._sessions})
            raise NotFoundError(f"name one of the jobs that this agent serves: {jobs}")
        return found.popitem()[1]

    @rpc.handler
    async def Join(self, request: JoinRequest, context: rpc.Context) -> JoinResponse:
        self._admit(context)
        _check(request)
        await self._end((request.job, request.replaces))
        key = request.job, request.host
        caller = tcp.peer(context)
        if self.finished.is_set() or self._draining:
            raise RefusedError("its agent is shutting down")
        bulk_port = self._bulk.port if self._bulk and request.bulk else 0
        request.bulk = bool(bulk_port)
        if key not in self._sessions:
            self._failed.pop(key, None)
            self._sessions[key] = JobSession(
                request,
                caller.host,
                self._entry,
                lambda why: self._expire(key, why),
                lambda error: self._fail([key], error),
            )
        await asyncio.shield(self._sessions[key].started)
        return JoinResponse(
            host_name=socket.gethostname(),
            capacity=measure_capacity(),
            controller_ip=caller.host,
            controller_port=caller.port,
            bulk_port=bulk_port,
        )

    @stream_handler
    async def Control(self, requests: Any, context: rpc.Context) -> None:
        await self._session_of(context).control.carry(requests, context.write)

    @stream_handler
    async def Tunnel(self, requests: Any, context: rpc.Context) -> None:
        await self._session_of(context).services.memory.tunnel.serve(requests, context.write)

    @rpc.handler
    async def Leave(self, request: LeaveRequest, context: rpc.Context) -> LeaveResponse:
        self._admit(context)
        await self._end((request.job, request.host))
        if request.shutdown:
            self.finished.set()
        return LeaveResponse()

    @stream_handler
    async def Deliver(self, requests: Any, context: rpc.Context) -> None:
        session, dialler = self._session_of(context), int(tcp.metadata_value(context, "from"))
        await session.services.neighbours.serve(dialler, session.lease, requests, context.write)

    @rpc.handler
    async def Call(self, request: Any, context: rpc.Context) -> Any:
        return await self._tunnel_of(context).call(request, context)

    @rpc.handler
    async def Apply(self, request: Any, context: rpc.Context) -> Any:
        return await self._session_of(context).services.memory.apply_here(request)

    async def _to_mirror(self, method: str, request: Any, context: rpc.Context) -> Any:
        return await getattr(self._session_of(context).services.mirror, method)(request)

    def _admit(self, context: rpc.Context) -> None:
        """Refuse the other users of this machine, if there is no token to ask for.

        Finding the user is slow, so an admitted client is then known by its secret `mesh-client`.
        """
        client = tcp.metadata_value(context, "client")
        if not self._owner_only or client in self._admitted:
            return
        if tcp.local_user(tcp.peer(context), self.address.port) != os.geteuid():
            raise PermissionError(
                "an agent without credentials serves only the user who started it"
            )
        if client:
            self._admitted[client] = None

    def _expire(self, key: SessionKey, reason: str) -> None:
        _log.warning("ending the procs of job %s, whose coordinator is lost: %s", key[0], reason)
        self._tasks.start(self._end(key))

    def _fail(self, keys: list[SessionKey], error: BaseException) -> None:
        """End sessions because of a bug. Their coordinators dial again, and get the traceback."""
        jobs = [job for job, _ in keys]
        _log.error("internal error of actormesh; ending the jobs %s", jobs, exc_info=error)
        for key in keys:
            if key in self._sessions and key not in self._failed:
                self._failed[key] = str(rpc.InternalError.from_exception(error, "its host agent"))
                self._sessions[key].control.close()
                self._tasks.start(self._end(key))

    async def _end(self, key: SessionKey) -> None:
        if session := self._sessions.pop(key, None):
            self._closing[key] = closing = self._tasks.start(session.close())
            closing.add_done_callback(lambda _: self._forget(key))
        if key in self._closing:
            await asyncio.shield(self._closing[key])

    def _forget(self, key: SessionKey) -> None:
        """Drop a closed session, and collect its garbage soon.

        gRPC keeps a closed channel's connection until its calls are freed. They lie in reference
        cycles, which an idle host agent would never collect.
        """
        self._closing.pop(key, None)
        for seconds in _COLLECT_AFTER_SECONDS:
            asyncio.get_running_loop().call_later(seconds, self._collect)

    def _collect(self) -> None:
        gc.collect()
        if not self._sessions:  # Otherwise a silent peer may be one that is within its lease.
            traffic.close_unanswered(self.address.port)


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
