"""The `Agent` service: the control streams between a host agent and its procs."""

import contextlib
import os
from collections.abc import AsyncIterator

from mesh_api.v1 import agent_pb2_grpc
from mesh_api.v1.agent_pb2 import AttachRequest, AttachResponse, ProcCommand
from mesh_server.host.agent import HostAgent
from mesh_server.host.proc_slot import ProcSlot
from mesh_server.model.errors import ProtocolError, RefusedError
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.grpc import rpc
from mesh_server.transport.grpc.duplex import Pipe
from mesh_server.transport.tasks import ErrorHandler


class AgentService(agent_pb2_grpc.AgentServicer):
    """Serves the control streams of procs."""

    def __init__(self, host: HostAgent, job_dir: JobDirectory, on_error: ErrorHandler) -> None:
        self._on_error = on_error
        self._host = host
        self._job_dir = job_dir

    @rpc.handler
    async def Attach(  # type: ignore[override]
        self, requests: AsyncIterator[AttachRequest], context: rpc.Context
    ) -> None:
        """Serve one proc until its stream ends. The end of a stream does not count as a death."""
        slot: ProcSlot | None = None

        def handle(request: AttachRequest) -> None:
            nonlocal slot
            for event in request.events:
                if slot:
                    self._host.on_proc_event(slot, event)
                else:
                    slot = self._host.attach(event.hello, pipe.send)

        pipe: Pipe[AttachRequest, AttachResponse, ProcCommand] = Pipe(
            lambda commands: AttachResponse(commands=commands), handle
        )
        try:
            await rpc.until_cancelled(pipe.run(requests, context.write))
        except (ProtocolError, RefusedError):
            raise
        except Exception as error:
            self._on_error(error)
            raise
        if slot:
            for path in (self._job_dir.grpc_socket(slot.id), self._job_dir.link_socket(slot.id)):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
