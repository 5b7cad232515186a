"""The memory that one proc has registered as one-sided buffers, and its `Memory` service."""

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

    def synchronize(self) -> None:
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


_never_freed: list[_Entry] = []
"""Memory that a frozen process was still copying when its proc closed."""


class BufferRegistry(memory_pb2_grpc.MemoryServicer):
    """Keeps registered memory alive until it is dropped and nobody is copying it.

    Make and close it on the I/O loop. Any thread may call `register` and `end_actor`. They take no
    lock, so a finalizer that interrupts one may drop a buffer and wait for that.
    """

    def __init__(self, job_dir: JobDirectory, me: ProcId, tasks: Tasks) -> None:
        self._job_dir = job_dir
        self._me = me
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._registered: dict[bytes, _Entry] = {}
        self._dropped: dict[bytes, _Entry] = {}
        """Buffers that no new copy can reach, and that are not freed yet."""
        self._ended_actors: Recent[int, None] = Recent(REMEMBERED_ENDINGS)
        self._closed = False

    def register(self, region: Region, host: int, actor_mesh: int) -> BufferId:
        """Register memory until it is dropped, or its actor ends. Zero is the proc itself."""
        key = os.urandom(registrations.KEY_BYTES)
        name = BufferId(host=host, proc=self._me.to_proto(), key=key)
        path = registrations.path_of(self._job_dir, name)
        key_copy = ctypes.create_string_buffer(key)
        registration = registrations.Registration(
            os.getpid(), region.address, region.size, ctypes.addressof(key_copy), region.writable
        )
        if not self._closed:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(registration.pack())
            self._registered[key] = _Entry(region, actor_mesh, path, key_copy)
        if self._closed or actor_mesh in self._ended_actors:  # Last, so that no end is missed.
            self._drop_and_free([key])
            raise RefusedError("the actor or proc that would own this buffer has ended")
        return name

    def end_actor(self, actor_mesh: int) -> None:
        """Drop an actor's buffers now, and free their memory as soon as nobody is copying it."""
        self._ended_actors[actor_mesh] = None
        entries = self._registered.copy()
        if keys := [key for key, entry in entries.items() if entry.actor_mesh == actor_mesh]:
            self._drop_and_free(keys)

    async def close(self) -> None:
        """Drop every buffer."""
        self._closed = True
        for key in list(self._registered):
            self._drop(key)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._free(list(self._dropped))
        _never_freed.extend(self._dropped.values())

    @rpc.handler
    async def Apply(self, request: ApplyRequest, context: rpc.Context) -> ApplyResponse:
        """Drop a buffer, or copy. A copy runs on a thread, since a device may keep it waiting."""
        if request.operation == OPERATION_DROP:
            self._drop(request.buffer.key)
            await asyncio.shield(self._tasks.start(self._free([request.buffer.key])))
            return ApplyResponse()
        done: concurrent.futures.Future[bytes] = concurrent.futures.Future()
        done.set_running_or_notify_cancel()

        def work() -> None:
            try:
                done.set_result(self._copy(request))
            except Exception as error:
                done.set_exception(error)

        threading.Thread(target=work, name="mesh-buffers", daemon=True).start()
        return ApplyResponse(data=await asyncio.wrap_future(done), clock=time.monotonic())

    def _copy(self, request: ApplyRequest) -> bytes:
        with registrations.held(self._job_dir, request.buffer) as registration:
            if (entry := self._registered.get(request.buffer.key)) is None:
                raise registrations.ended_error()
            entry.region.synchronize()
            registration.admit(request)
            if request.HasField("window"):
                self._through_window(entry.region, registration, request)
            elif request.operation == OPERATION_WRITE:
                entry.region.write(request.offset, memoryview(request.data))
            else:
                return bytes(entry.region.read(request.offset, request.size))
        return b""

    def _through_window(
        self, region: Region, registration: registrations.Registration, request: ApplyRequest
    ) -> None:
        with registrations.open_window(self._job_dir, request.window) as window:
            if request.operation == OPERATION_WRITE:
                data = window.read(request.size)
                registration.admit(request)
                region.write(request.offset, memoryview(data))
            else:
                window.write(region.read(request.offset, request.size))

    def _drop_and_free(self, keys: list[bytes]) -> None:
        for key in keys:
            self._drop(key)
        self._loop.call_soon_threadsafe(lambda: self._tasks.start(self._free(keys)))

    def _drop(self, key: bytes) -> None:
        """Put a buffer out of reach. Two threads may do so at once: each step can be repeated."""
        if entry := self._registered.get(key):
            moved = entry._replace(path=registrations.ended_path(entry.path))
            with contextlib.suppress(FileNotFoundError):  # Moved already, or the job has ended.
                entry.path.rename(moved.path)
            self._dropped[key] = moved
            self._registered.pop(key, None)

    async def _free(self, keys: list[bytes]) -> None:
        for key in keys:
            with contextlib.suppress(FileNotFoundError):
                while (entry := self._dropped.get(key)) and not registrations.is_idle(entry.path):
                    await asyncio.sleep(_POLL_SECONDS)
                if entry:
                    entry.path.unlink()
            self._dropped.pop(key, None)
