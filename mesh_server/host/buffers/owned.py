"""Serves the buffers of this host's procs, without their help where the kernel allows."""

import asyncio
import shutil
import time

import grpc

from mesh_api.v1 import memory_pb2, memory_pb2_grpc
from mesh_api.v1.bulk_pb2 import PURPOSE_BUFFERS
from mesh_api.v1.memory_pb2 import (
    OPERATION_READ,
    OPERATION_WRITE,
    ApplyRequest,
    ApplyResponse,
    BulkOutcome,
)
from mesh_server.host.buffers.chunks import MAX_BULK_STEP, borrowed_room
from mesh_server.host.buffers.write_fence import WriteFence
from mesh_server.host.network.bulk.connection import BulkConnection
from mesh_server.host.network.bulk.network import BulkNetwork
from mesh_server.model.errors import NotFoundError, ProtocolError, RefusedError, UnreachableError
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.bulk import registrations
from mesh_server.transport.bulk.exports import Export
from mesh_server.transport.bulk.layout import Layout
from mesh_server.transport.bulk.registrations import Registration
from mesh_server.transport.grpc import rpc
from mesh_server.transport.tasks import Tasks

_MAX_REQUEST = 1024
_DEFAULT_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 60.0, 1e6
_REFUSALS = (ValueError, NotFoundError, RefusedError, UnreachableError, rpc.InternalError)


class OwnedBuffers:
    """Takes requests over gRPC and over bulk connections. Each copy runs on a thread."""

    def __init__(self, job_dir: JobDirectory, bulk: BulkNetwork, tasks: Tasks) -> None:
        self._loop = asyncio.get_running_loop()
        self._job_dir = job_dir
        self._bulk = bulk
        self._tasks = tasks
        self._procs: dict[ProcId, grpc.aio.Channel] = {}
        self._fence = WriteFence()
        bulk.register(PURPOSE_BUFFERS, self._serve)

    def on_exited(self, proc: ProcId) -> None:
        """Remove the registrations that a proc has left in the job directory."""
        shutil.rmtree(registrations.directory_of(self._job_dir, proc), ignore_errors=True)
        if channel := self._procs.pop(proc, None):
            self._tasks.start(channel.close())

    async def close(self) -> None:
        """End the connections to the procs."""
        for channel in list(self._procs.values()):
            await channel.close()

    async def apply(self, request: ApplyRequest) -> ApplyResponse:
        """Act on a buffer of this host."""
        match request.operation:
            case memory_pb2.OPERATION_DROP:
                return await self._call_owner(request)
            case memory_pb2.OPERATION_BEGIN_RDMA:
                with Registration(self._job_dir, request.buffer) as buffer, buffer.held():
                    return ApplyResponse(data=Export(buffer.path).begin(request.transfer_id))
            case memory_pb2.OPERATION_END_RDMA:
                path = registrations.path_of(self._job_dir, request.buffer)
                Export(path).end(request.transfer_id)
                return ApplyResponse()
        data = await self._bulk.run(lambda: self._copy_step(request))
        return ApplyResponse(data=data, clock=time.monotonic())

    def _copy_step(self, request: ApplyRequest) -> bytes:
        """Do a read or a write whose bytes are in a window or the messages."""
        with Registration(self._job_dir, request.buffer) as buffer:
            buffer.admit(request)
            if not buffer.is_reachable():
                with self._fence.admitted(request):
                    return self._ask_owner(request)
            if request.operation == OPERATION_WRITE:
                data = registrations.data_of(self._job_dir, request)
                self._copy(buffer, request, request.offset, data, Layout.of_view(data))
                return b""
            data = memoryview(bytearray(request.size))
            self._copy(buffer, request, request.offset, data, Layout.of_view(data))
        return registrations.deliver(self._job_dir, request, data)

    def _serve(self, connection: BulkConnection) -> None:
        """Do a read or a write whose bytes are on a bulk connection."""
        request = connection.receive_message(ApplyRequest, _MAX_REQUEST)
        is_copy = request.operation in (OPERATION_READ, OPERATION_WRITE)
        if request.size > MAX_BULK_STEP or not is_copy:
            raise ProtocolError("a request on a bulk connection must read or write one step")
        if request.operation == OPERATION_READ:
            self._serve_read(connection, request)
        else:
            self._serve_write(connection, request)

    def _serve_read(self, connection: BulkConnection, request: ApplyRequest) -> None:
        has_begun = False
        try:
            with Registration(self._job_dir, request.buffer) as buffer, borrowed_room() as room:
                buffer.admit(request, MAX_BULK_STEP)
                if views := buffer.mapped(request.offset, request.size):
                    with buffer.held():
                        connection.send_message(BulkOutcome(clock=time.monotonic()))
                        connection.send(views)
                    return
                for offset, chunk in room.chunks(request.offset, request.size):
                    self._copy(buffer, request, offset, chunk, room.layout)
                    if not has_begun:
                        has_begun = True
                        connection.send_message(BulkOutcome(clock=time.monotonic()))
                    connection.send([chunk])
        except _REFUSALS as error:
            if has_begun:  # The reader asks again, and is then told why.
                raise ConnectionAbortedError(str(error)) from None
            connection.send_message(_refusal(error))

    def _serve_write(self, connection: BulkConnection, request: ApplyRequest) -> None:
        unread = request.size
        try:
            with Registration(self._job_dir, request.buffer) as buffer, borrowed_room() as room:
                for offset, chunk in room.chunks(request.offset, request.size):
                    connection.receive_into([chunk])
                    unread -= len(chunk)
                    self._copy(buffer, request, offset, chunk, room.layout)
            outcome = BulkOutcome(clock=time.monotonic())
        except _REFUSALS as error:
            outcome = _refusal(error)
        with borrowed_room() as room:
            connection.receive_into(chunk for _, chunk in room.chunks(0, unread))
        connection.send_message(outcome)

    def _copy(
        self,
        buffer: Registration,
        request: ApplyRequest,
        offset: int,
        chunk: memoryview,
        near: Layout,
    ) -> None:
        """Copy the part of a step that begins at `offset`. `near` begins with `chunk`."""
        write = request.operation == OPERATION_WRITE
        with self._fence.admitted(request):
            buffer.admit(request, MAX_BULK_STEP)
            if buffer.copy(offset, near, 0, len(chunk), write=write):
                return
            part = ApplyRequest(
                buffer=request.buffer,
                operation=request.operation,
                offset=offset,
                size=len(chunk),
                data=bytes(chunk) if write else b"",
                expiry=request.expiry,
                seconds_left=request.seconds_left,
            )
            data = self._ask_owner(part)
        if not write:
            chunk[:] = data

    def _ask_owner(self, request: ApplyRequest) -> bytes:
        """Have the owner copy. Wait as long as the sender does, since the owner may be frozen."""
        left = request.seconds_left if request.seconds_left > 0 else _DEFAULT_WAIT_SECONDS
        answer = asyncio.run_coroutine_threadsafe(self._call_owner(request), self._loop)
        try:
            return answer.result(min(left, _LONGEST_WAIT_SECONDS)).data
        except TimeoutError:
            answer.cancel()
            raise RefusedError("the owner did not answer before the sender gave up") from None

    async def _call_owner(self, request: ApplyRequest) -> ApplyResponse:
        if not registrations.is_kept(self._job_dir, request.buffer):
            raise registrations.ended_error()
        proc = ProcId.from_proto(request.buffer.proc)
        if proc not in self._procs:
            self._procs[proc] = rpc.local_channel(self._job_dir.grpc_socket(proc))
        try:
            call = memory_pb2_grpc.MemoryStub(self._procs[proc]).Apply(request)
            return await rpc.answer_unless_closed(call, str)
        except (UnreachableError, grpc.aio.UsageError):  # The latter if this host is closing.
            raise registrations.ended_error() from None


def _refusal(error: Exception) -> BulkOutcome:
    code, details = rpc.status_of(error)
    return BulkOutcome(code=code.value[0], details=details)
