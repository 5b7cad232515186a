"""The memory that one proc has registered as one-sided buffers, and its `Memory` service."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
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
from mesh_server.transport.bulk.layout import Layout
from mesh_server.transport.grpc import rpc
from mesh_server.transport.tasks import Tasks

_CLOSE_SECONDS = 1.0


class Memory(Protocol):
    """The bytes of one or more tensors, which stay where they are until `release` says so."""

    layout: Layout
    writable: bool
    is_on_host: bool

    def synchronize(self) -> None:
        """Wait for the work that a device has queued."""

    def read(self, offset: int, target: memoryview) -> None:
        """Fill `target` with some of its bytes."""

    def write(self, offset: int, source: memoryview) -> None:
        """Replace some of its bytes."""

    def release(self) -> bool:
        """Let it go, without blocking. False if that must be tried again, as it is still in use."""


class _Entry(NamedTuple):
    memory: Memory
    actor_mesh: int
    file: registrations.RegistrationFile


_never_freed: list[_Entry] = []
"""Memory that a frozen process was still copying when its proc closed."""


class BufferRegistry(memory_pb2_grpc.MemoryServicer):
    """Keeps registered memory alive until it is dropped and nobody is copying it.

    Make and close it on the I/O loop. Any thread may call the other public methods. They take no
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

    def register(self, memory: Memory, host: int, actor_mesh: int) -> BufferId:
        """Register memory until it is dropped, or its actor ends. Zero is the proc itself."""
        file = registrations.RegistrationFile(self._job_dir, host, self._me)
        self._registered[file.name.key] = _Entry(memory, actor_mesh, file)
        try:
            if not self._closed:
                file.publish(memory.layout, writable=memory.writable, is_on_host=memory.is_on_host)
            if self._closed or actor_mesh in self._ended_actors:  # Last, so that no end is missed.
                raise RefusedError("the actor or proc that would own this buffer has ended")
        except BaseException:
            file.end()
            self.drop([file.name.key])
            raise
        return file.name

    def drop(self, keys: list[bytes]) -> None:
        """Drop buffers now, and free their memory as soon as nobody is copying it."""
        for key in keys:
            self._drop(key)
        self._loop.call_soon_threadsafe(lambda: self._tasks.start(self._free(keys)))

    def end_actor(self, actor_mesh: int) -> None:
        """Drop an actor's buffers."""
        self._ended_actors[actor_mesh] = None
        entries = self._registered.copy()
        if keys := [key for key, entry in entries.items() if entry.actor_mesh == actor_mesh]:
            self.drop(keys)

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
        registration = registrations.Registration(self._job_dir, request.buffer)
        with registration, registration.held():
            if (entry := self._registered.get(request.buffer.key)) is None:
                raise registrations.ended_error()
            entry.memory.synchronize()
            registration.admit(request)
            if request.operation == OPERATION_WRITE:
                data = registrations.data_of(self._job_dir, request)
                registration.admit(request)  # Reading a window took time.
                entry.memory.write(request.offset, data)
                return b""
            target = memoryview(bytearray(request.size))
            entry.memory.read(request.offset, target)
        return registrations.deliver(self._job_dir, request, target)

    def _drop(self, key: bytes) -> None:
        """Put a buffer out of reach. Two threads may do so at once: each step can be repeated."""
        if entry := self._registered.get(key):
            entry.file.end()
            self._dropped[key] = entry
            self._registered.pop(key, None)

    async def _free(self, keys: list[bytes]) -> None:
        for key in keys:
            while entry := self._dropped.get(key):
                if entry.file.is_idle() and entry.memory.release():
                    entry.file.remove()
                    del self._dropped[key]
                else:
                    await asyncio.sleep(registrations.FREE_POLL_SECONDS)
