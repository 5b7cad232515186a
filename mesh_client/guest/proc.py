"""A guest's proc: it is admitted to a job, owns what it spawns, and leaves."""

import asyncio
import contextlib
import dataclasses
import os
from typing import Any

import grpc

from mesh_api.v1.agent_pb2 import GetHostRequest
from mesh_api.v1.agent_pb2_grpc import AgentStub
from mesh_api.v1.allocation_pb2 import ReleaseRequest
from mesh_api.v1.common_pb2 import Failure, Patience
from mesh_api.v1.guests_pb2 import AdmitRequest
from mesh_api.v1.guests_pb2_grpc import GuestsStub
from mesh_client.calls import scope
from mesh_client.calls.future import start_on
from mesh_client.controller import root
from mesh_client.controller.printer import Printer
from mesh_client.guest.forwarding import Forwarder
from mesh_client.guest.lookup import RemoteJob
from mesh_server.agent.flush import flush
from mesh_server.agent.proc import Pickles, Proc
from mesh_server.agent.server import ProcServer
from mesh_server.host.processes.linux import start_time_of
from mesh_server.model import failures
from mesh_server.model.errors import UnreachableError
from mesh_server.model.ids import NO_HOST, ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import GUEST_SILENCE_SECONDS, PROTOCOL_VERSION, PYTHON_VERSION
from mesh_server.transport.codec.script import guests
from mesh_server.transport.grpc import rpc
from mesh_server.transport.loop import io_loop


class GuestProc(root.RootProc):
    """The proc of a script that has joined another's job. It is the root of what that spawns.

    The constructor blocks until it has joined. If the process is in no other job, code that names
    none, such as `this_host()`, then belongs to this one.
    """

    owns_process = False  # The job must not set its logging or reload its modules.

    def __init__(self, place: JobDirectory | RemoteJob) -> None:
        super().__init__()
        self._resources = contextlib.AsyncExitStack()
        self._printer: Printer | None = None
        self._is_remote = isinstance(place, RemoteJob)
        self._is_outermost = scope.outermost is None
        joining = start_on(io_loop(), lambda: self._join(place))
        try:
            joining.get()
            proc = self._server.proc
            while not proc.started.wait(0.1):
                if proc.closed:
                    raise UnreachableError(failures.report(proc.closed))
        except BaseException:
            joining.cancel()
            start_on(io_loop(), self._resources.aclose).get()
            self._finish_supervising()
            raise
        self._printer = Printer(proc.job_dir.grpc_socket(), guest=proc.id.mesh)
        if self._is_outermost:
            scope.outermost = self.scope

    def start(self, proc: Proc, bootstrap: Pickles) -> None:
        """Start as a script's proc does. From another machine, every frame must be relayed."""
        if self._is_remote:
            proc.router.host = NO_HOST
        super().start(proc, bootstrap)

    def abort(self, failure: Failure) -> None:
        """Fail its calls, now and later, and leave the script running."""
        proc = self._server.proc
        proc.close(failure)
        ending = proc.closed or failure
        proc.coordinator.refusal = ending.stop_reason or (
            f"job {proc.job} has ended, or cannot be reached: {failures.report(ending)}"
        )

    async def _join(self, place: JobDirectory | RemoteJob) -> None:
        is_remote, forwarder = self._is_remote, None
        if isinstance(place, RemoteJob):
            forwarder = Forwarder(place.access, place.job, lambda e: self._server.proc.on_error(e))
            self._resources.push_async_callback(forwarder.close)
            await forwarder.start()
            place = forwarder.job_dir
        channel = await self._resources.enter_async_context(rpc.local_channel(place.grpc_socket()))
        try:
            host = await AgentStub(channel).GetHost(GetHostRequest())
            request = AdmitRequest(
                host=host.id, is_remote=is_remote, protocol=PROTOCOL_VERSION, python=PYTHON_VERSION
            )
            if not is_remote:
                request.pid, request.start_time = os.getpid(), start_time_of(os.getpid()) or 0
            stay = GuestsStub(channel).Admit(request)
            me = ProcId((await anext(responses := aiter(stay))).mesh, 0)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                raise RuntimeError(
                    f"job {place.job} is a simulation, and takes no guests"
                ) from None
            details = f"cannot join job {place.job}: {error.details()}"
            raise rpc.error_of(error.code(), details) from None
        guests.join(visit := (host.job, me.mesh))
        self._resources.callback(guests.leave, visit)
        job_dir = dataclasses.replace(place, unix_links=host.unix_links and not is_remote)
        self._server = server = ProcServer(job_dir, me, self, is_remote=is_remote)
        self._resources.push_async_callback(server.stop, _ending(host.job, "was left"))
        await server.start(owns_process=self._is_outermost)
        if forwarder:
            forwarder.remove_directory()
        server.proc.tasks.start(self._stay(responses, forwarder))

    async def _stay(self, responses: Any, forwarder: Forwarder | None) -> None:
        """Follow the call that keeps this proc in the job, and close the proc when it ends."""
        proc, silent = self._server.proc, 0
        ending = _ending(proc.job, "has ended, or the connection to it has broken")

        async def count_silence(forwarder: Forwarder) -> None:
            nonlocal silent
            while silent < GUEST_SILENCE_SECONDS:  # Counted, as this process may be the frozen one.
                await asyncio.sleep(1)
                silent += 1
            self.abort(_ending(proc.job, f"has not answered for {silent} s"))
            await forwarder.disconnect()

        if forwarder:
            proc.tasks.start(count_silence(forwarder))
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for response in responses:
                silent = 0
                if response.HasField("ended"):
                    ending = response.ended
        self.abort(ending)

    async def _stop_everything(self, patience: Patience) -> None:
        """Let what was sent arrive, and stop what this guest owns. The job goes on."""
        ctx = self.scope.ctx
        if not ctx.proc.closed:
            await flush(ctx.router, None, patience.drain_seconds)
        if not ctx.proc.closed:
            mesh, reason = ctx.proc.id.mesh, f"this guest has left job {ctx.job}"
            request = ReleaseRequest(mesh=mesh, reason=reason, patience=patience)
            await ctx.proc.coordinator.allocation.Release(request)

    def _finish_printing(self) -> None:
        if self._printer:
            self._printer.finish(root.LAST_OUTPUT_SECONDS)

    def _leave(self, ending: Failure) -> None:
        async def leave() -> None:
            self._run_end_hooks()
            self.abort(_ending(self.scope.ctx.job, "was left"))
            await self._resources.aclose()

        start_on(io_loop(), leave).get()
        scope.process_scopes.pop(self.scope.ctx.job, None)
        if scope.outermost is self.scope:
            scope.outermost = None


def _ending(job: str, what: str) -> Failure:
    return failures.stopped("", f"job {job} {what}")
