"""Gives a guest on another machine a job directory, whose socket leads to a host of the job.

The guest only dials, so its machine needs no open port.
"""

import asyncio
import os
import shutil
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mesh_api.v1.common_pb2 import Access
from mesh_api.v1.guests_pb2 import ConnectRequest
from mesh_api.v1.guests_pb2_grpc import EntranceStub
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory, runtime_parent
from mesh_server.model.limits import CHUNK
from mesh_server.transport.grpc import rpc, tcp
from mesh_server.transport.grpc.splice import splice
from mesh_server.transport.tasks import ErrorHandler, Tasks


@dataclass(frozen=True)
class _ForwardedDirectory(JobDirectory):
    """A job directory whose host agent's socket has no name, and is open as `descriptor`."""

    descriptor: int

    def grpc_socket(self, proc: ProcId | None = None) -> str:
        return super().grpc_socket(proc) if proc else f"/proc/self/fd/{self.descriptor}"


class Forwarder:
    """Passes each connection to `job_dir`'s host socket on through `Entrance.Connect`.

    Make and use it on the I/O loop.
    """

    def __init__(self, access: Access, job: str, on_error: ErrorHandler) -> None:
        with rpc.polling():
            self._channel = tcp.channel(access)
        self._metadata = tcp.metadata(access, job=job)
        self._tasks = Tasks(on_error)
        self._server: asyncio.Server | None = None
        directory = Path(tempfile.mkdtemp(prefix="mesh-guest-", dir=runtime_parent()))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(directory / "host"))
        self._descriptor = os.open(directory / "host", os.O_PATH)
        self.job_dir = _ForwardedDirectory(job, directory, False, self._descriptor)

    async def start(self) -> None:
        """Begin to take connections."""
        self._server = await asyncio.start_unix_server(
            self._accept, sock=self._listener, limit=CHUNK
        )

    def remove_directory(self) -> None:
        """Leave nothing for a guest that is killed to leak. The host's socket still works."""
        shutil.rmtree(self.job_dir.path, ignore_errors=True)

    async def disconnect(self) -> None:
        """End every connection, and refuse later ones."""
        (self._server or self._listener).close()
        await self._tasks.close()
        await self._channel.close()

    async def close(self) -> None:
        """Free all that it holds."""
        await self.disconnect()
        self.remove_directory()
        os.close(self._descriptor)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.start(self._carry(reader, writer))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        call = EntranceStub(self._channel).Connect(metadata=self._metadata)
        try:
            await splice(reader, writer, call, lambda data: call.write(ConnectRequest(data=data)))
        finally:
            call.cancel()
