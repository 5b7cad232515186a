"""The `Submission` service of a host agent."""

import asyncio
import contextlib
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Collection

import grpc

from mesh_api.v1 import submission_pb2 as api
from mesh_api.v1 import submission_pb2_grpc
from mesh_api.v1.common_pb2 import Access
from mesh_server.host.job_session import JobSession
from mesh_server.host.network.tunnel import TunnelEntrance, TunnelExit
from mesh_server.host.submission.script import ScriptProcess
from mesh_server.model.errors import NotFoundError, RefusedError
from mesh_server.model.job_directory import runtime_parent
from mesh_server.model.limits import LEADER_SILENCE_SECONDS
from mesh_server.transport.grpc import rpc, tcp
from mesh_server.transport.tasks import ErrorHandler, Tasks

_LONGEST_WAIT_SECONDS = 60.0
_DIAL_SECONDS = 30.0
_RETRY_SECONDS = 0.5


class SubmissionService(submission_pb2_grpc.SubmissionServicer):
    """See `submission.proto`.

    Args:
        sessions: A live view of the agent's sessions.
        admit: Raises unless a call may be served.
        finished: Is set when the job is over, so that the agent should exit.
    """

    def __init__(
        self,
        sessions: Collection[JobSession],
        admit: Callable[[rpc.Context], None],
        finished: asyncio.Event,
        on_error: ErrorHandler,
    ) -> None:
        self.script: ScriptProcess | None = None
        self._sessions = sessions
        self._admit = admit
        self._finished = finished
        self._on_error = on_error
        self._tasks = Tasks(on_error)
        self._resources = contextlib.AsyncExitStack()
        self._job = ""
        self._ended = asyncio.Event()
        self._tunnels: dict[str, TunnelEntrance] = {}

    def start(self, request: api.StartRequest) -> None:
        """Take a part in a submitted job. The agent's directory and import path become its."""
        if self._job:
            raise RefusedError(f"its agent runs the submitted job {self._job} already")
        if not (request.job.isascii() and request.job.isalnum() and request.WhichOneof("part")):
            raise ValueError("a submission needs an id of letters and digits, and a part")
        directory, import_path = os.fsdecode(request.directory), list[str]()
        if request.synced_by:
            found = [each for each in self._sessions if each.job_dir.job == request.synced_by]
            if not found:
                raise NotFoundError(f"its agent has lost job {request.synced_by} and its workspace")
            mirror = found[0].services.mirror
            directory, import_path = (
                os.path.join(mirror.directory, directory),
                [*mirror.import_path],
            )
            self._resources.callback(mirror.hand_over().close)
        with contextlib.suppress(FileNotFoundError):
            os.chdir(directory)
            os.environ["PWD"] = directory
        if request.HasField("script"):
            try:
                if request.script.echo:  # A container may have no home directory.
                    scratch = tempfile.mkdtemp(prefix="mesh-run-", dir=runtime_parent())
                    self._resources.callback(shutil.rmtree, scratch, ignore_errors=True)
                    request.script.run_directory = os.fsencode(scratch)
                self.script = ScriptProcess(request.job, request.script, import_path)
            except OSError as error:
                raise RefusedError(f"cannot start the script: {error}") from None
            self._tasks.start(self._run(self.script, echo=request.script.echo))
        else:
            self._tasks.start(self._follow(request.leader))
        sys.path[:0] = [os.path.realpath(os.fsdecode(request.import_root)), *import_path]
        self._job = request.job

    def script_for(self, context: rpc.Context) -> ScriptProcess | None:
        """Return the script, if a call is meant for its job and not for one host's part in it."""
        job, host = tcp.metadata_value(context, "job"), tcp.metadata_value(context, "host")
        if self.script is None or host or not (job or self._job).startswith(self._job):
            return None
        self._admit(context)
        if not self.script.has_coordinator:
            raise NotFoundError(f"the script of job {self._job} has no mesh running")
        return self.script

    def tunnel_to(self, script: ScriptProcess) -> TunnelEntrance:
        """Return the way to the script's coordinator, which need not have attached this host."""
        if (socket := script.job_dir.grpc_socket()) not in self._tunnels:
            channel = rpc.local_channel(socket)
            self._resources.push_async_callback(channel.close)
            self._tunnels[socket] = near = TunnelEntrance(lambda step: far.on_step(step))
            far = TunnelExit(channel, near.apply, near.on_step, self._on_error)
            self._resources.callback(far.close)
        return self._tunnels[socket]

    async def wait_for_script(self) -> None:
        """Return once the script has ended, or now if there is none."""
        if self.script:
            await self._ended.wait()

    async def close(self) -> None:
        """Free what it holds."""
        await self._tasks.close()
        await self._resources.aclose()

    @rpc.handler
    async def Start(self, request: api.StartRequest, context: rpc.Context) -> api.StartResponse:
        self._admit(context)
        if request.HasField("leader") and not await tcp.answers(request.leader, _DIAL_SECONDS):
            raise RefusedError(f"it cannot reach the script's host at {request.leader.address}")
        self.start(request)
        return api.StartResponse(run_directory=bytes(self.script.directory) if self.script else b"")

    @rpc.handler
    async def GetScript(
        self, request: api.GetScriptRequest, context: rpc.Context
    ) -> api.GetScriptResponse:
        self._admit(context)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), _bounded(request.wait_seconds))
        if (script := self.script) is None:
            return api.GetScriptResponse()
        return api.GetScriptResponse(
            job=self._job,
            pid=script.pid,
            has_coordinator=script.has_coordinator,
            has_ended=self._ended.is_set(),
        )

    async def ReadOutput(
        self, request: api.ReadOutputRequest, context: rpc.Context
    ) -> AsyncIterator[api.ReadOutputResponse]:
        try:
            script = self._require_script(context)
        except (PermissionError, NotFoundError) as error:
            await context.abort(*rpc.status_of(error))
        async for data in script.read(request.offset, follow=request.follow):
            yield api.ReadOutputResponse(data=data)
        yield api.ReadOutputResponse(is_complete=True)

    @rpc.handler
    async def StopScript(
        self, request: api.StopScriptRequest, context: rpc.Context
    ) -> api.StopScriptResponse:
        terminate = self._require_script(context).terminate
        if not 0 <= request.grace_seconds < math.inf:
            raise ValueError(f"the grace must be a number of seconds, not {request.grace_seconds}")
        asyncio.get_running_loop().call_later(request.grace_seconds, terminate)
        return api.StopScriptResponse()

    def _require_script(self, context: rpc.Context) -> ScriptProcess:
        self._admit(context)
        if self.script is None:
            raise NotFoundError("this agent runs no submitted script")
        return self.script

    async def _run(self, script: ScriptProcess, *, echo: bool) -> None:
        try:
            await asyncio.gather(script.wait(), *([_echo(script)] if echo else []))
        finally:
            self._ended.set()
            self._finished.set()

    async def _follow(self, leader: Access) -> None:
        """Finish when the script has ended, or when both its agent and its job are gone."""
        request = api.GetScriptRequest(wait_seconds=_LONGEST_WAIT_SECONDS / 2)
        heard = time.monotonic()
        async with tcp.channel(leader) as channel:
            ask = submission_pb2_grpc.SubmissionStub(channel).GetScript
            while True:
                try:
                    answer = await ask(
                        request, metadata=tcp.metadata(leader), timeout=_LONGEST_WAIT_SECONDS
                    )
                except grpc.aio.AioRpcError as error:
                    is_closed = tcp.is_refusal(error.details())
                    is_silent = time.monotonic() - heard > LEADER_SILENCE_SECONDS
                    if (is_closed or is_silent) and not self._sessions:
                        break
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    heard = time.monotonic()
                    if answer.has_ended:
                        break
        self._finished.set()


async def _echo(script: ScriptProcess) -> None:
    def write(data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    with contextlib.suppress(OSError):
        async for data in script.read(0, follow=True):
            await asyncio.to_thread(write, data)


def _bounded(seconds: float) -> float:
    if not 0 <= seconds <= _LONGEST_WAIT_SECONDS:
        raise ValueError(f"a wait must be from 0 to {_LONGEST_WAIT_SECONDS:g} s, not {seconds}")
    return seconds
