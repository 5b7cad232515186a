"""The memory that one proc has lent out, and the `Memory` service of that proc."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple, Protocol

from mesh_api.v1 import memory_pb2_grpc
from mesh_api.v1.memory_pb2 import (
    OPERATION_DROP,
    OPERATION_WRITE,
    ApplyRequest,
    ApplyResponse,
    BufferId,
)
from mesh_server.model.errors import RefusedError
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import REMEMBERED_ENDINGS
from mesh_server.model.recent import Recent
from mesh_server.transport.bulk import registrations
from mesh_server.transport.grpc import rpc
from mesh_server.transport.tasks import Tasks

_POLL_SECONDS = 0.001
_CLOSE_SECONDS = 1.0


class Region(Protocol):
    """Contiguous memory, which stays where it is for as long as this object lives."""

    address: int
    size: int
    writable: bool

    def settle(self) -> None:
        """Wait for the work that a device has queued."""

    def read(self, offset: int, size: int) -> memoryview:
        """Return some of its bytes."""

    def write(self, offset: int, data: memoryview) -> None:
        """Replace some of its bytes."""


class _Entry(NamedTuple):
    region: Region
    actor_mesh: int
    path: Path
    key_copy: "ctypes.Array[ctypes.c_char]"


_unreturned: list[_Entry] = []
"""Memory that a frozen process was still copying when its proc closed. It is never freed."""


class BufferRegistry(memory_pb2_grpc.MemoryServicer):
    """Made and closed on the I/O loop. Any thread may call `lend` and `end_actor`."""

    def __init__(self, job_dir: JobDirectory, me: ProcId) -> None:
        self._job_dir = job_dir
        self._me = me
        self._loop = asyncio.get_running_loop()
        self._lock = threading.RLock()
        self._lent: dict[bytes, _Entry] = {}
        self._recalled: dict[bytes, _Entry] = {}
        self._ended: Recent[int, None] = Recent(REMEMBERED_ENDINGS)
        self._closed = False
        self._tasks = Tasks()

    def lend(self, region: Region, host: int, actor_mesh: int) -> BufferId:
        """Lend memory until it is dropped, or until the actor ends. Zero is the proc itself."""
        key = os.urandom(registrations.KEY_BYTES)
        name = BufferId(host=host, proc=self._me.to_proto(), key=key)
        path, key_copy = (
            registrations.path_of(self._job_dir, name),
            ctypes.create_string_buffer(key),
        )
        loan = registrations.Registration(
            os.getpid(), region.address, region.size, ctypes.addressof(key_copy), region.writable
        )
        with self._lock:
            if self._closed or actor_mesh in self._ended:
                raise RefusedError("the actor or proc that would own this buffer has ended")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(loan.pack())
            self._lent[key] = _Entry(region, actor_mesh, path, key_copy)
        return name

    def end_actor(self, actor_mesh: int) -> None:
        """End an actor's loans now, and free their memory as soon as nobody is copying it."""
        with self._lock:
            self._ended[actor_mesh] = None
            keys = [key for key, entry in self._lent.items() if entry.actor_mesh == actor_mesh]
            for key in keys:
                self._recall(key)
        if keys:
            self._loop.call_soon_threadsafe(lambda: self._tasks.start(self._free(keys)))

    async def close(self) -> None:
        """End every loan."""
        with self._lock:
            self._closed = True
            for key in list(self._lent):
                self._recall(key)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._free(list(self._recalled))
        await self._tasks.close()
        _unreturned.extend(self._recalled.values())

    @rpc.handler
    async def Apply(self, request: ApplyRequest, context: rpc.Context) -> ApplyResponse:
        """Copy on a thread, since a device may keep the copy waiting."""
        if request.operation == OPERATION_DROP:
            self._recall(request.buffer.key)
            await asyncio.shield(self._tasks.start(self._free([request.buffer.key])))
            return ApplyResponse()
        done: concurrent.futures.Future[bytes] = concurrent.futures.Future()
        done.set_running_or_notify_cancel()

        def work() -> None:
            try:
                done.set_result(self._copy(request))
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=work, name="mesh-lender", daemon=True).start()
        return ApplyResponse(data=await asyncio.wrap_future(done), clock=time.monotonic())

    def _copy(self, request: ApplyRequest) -> bytes:
        with registrations.held(self._job_dir, request.buffer) as loan:
            if (entry := self._lent.get(request.buffer.key)) is None:
                raise registrations.ended()
            entry.region.settle()
            loan.admit(request)
            if request.HasField("window"):
                self._through_window(entry.region, loan, request)
            elif request.operation == OPERATION_WRITE:
                entry.region.write(request.offset, memoryview(request.data))
            else:
                return bytes(entry.region.read(request.offset, request.size))
        return b""

    def _through_window(
        self, region: Region, loan: registrations.Registration, request: ApplyRequest
    ) -> None:
        with registrations.open_window(self._job_dir, request.window) as window:
            if request.operation == OPERATION_WRITE:
                data = window.read(request.size)
                loan.admit(request)
                region.write(request.offset, memoryview(data))
            else:
                window.write(region.read(request.offset, request.size))

    def _recall(self, key: bytes) -> None:
        with self._lock:
            if entry := self._lent.pop(key, None):
                self._recalled[key] = moved = entry._replace(
                    path=registrations.recalled(entry.path)
                )
                with contextlib.suppress(FileNotFoundError):  # The site has gone with its job.
                    entry.path.rename(moved.path)

    async def _free(self, keys: list[bytes]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                while (entry := self._recalled.get(key)) and not registrations.is_idle(entry.path):
                    await asyncio.sleep(_POLL_SECONDS)
                if entry:
                    entry.path.unlink()
            self._recalled.pop(key, None)
