"""One request of a proc for a buffer on another host, as the steps that cross the network."""

import os
from collections.abc import Iterator

import grpc

from mesh_api.v1.memory_pb2 import (
    OPERATION_READ,
    OPERATION_WRITE,
    ApplyRequest,
    ApplyResponse,
    BulkOutcome,
)
from mesh_server.host.buffers.chunks import MAX_BULK_STEP, borrowed_room
from mesh_server.host.network.bulk.connection import BulkConnection
from mesh_server.model.errors import ProtocolError, RefusedError
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.bulk import registrations
from mesh_server.transport.bulk.layout import Layout
from mesh_server.transport.bulk.registrations import MAX_STEP, Registration
from mesh_server.transport.grpc import rpc

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class RemoteRequest:
    """Knows which step is next, so that any path can go on where another broke off.

    The proc's end of it is its `local` memory, or else the one step in its window or its message.
    """

    def __init__(self, job_dir: JobDirectory, request: ApplyRequest) -> None:
        self._job_dir = job_dir
        self._request = request
        self._end = request.offset + request.size
        self._is_write = request.operation == OPERATION_WRITE
        self.is_copy = self._is_write or request.operation == OPERATION_READ
        self._held: memoryview | None = None
        """The bytes of the one step, unless the proc has `local` memory."""
        if not request.HasField("local"):
            if request.size > MAX_STEP:
                raise ValueError(f"{request.size:,} bytes are more than one step")
            self._held = (
                registrations.data_of(job_dir, request)
                if self._is_write
                else memoryview(bytearray(request.size))
            )
        self.step = ApplyRequest(
            buffer=request.buffer,
            operation=request.operation,
            offset=request.offset,
            expiry=request.expiry,
            transfer_id=int.from_bytes(os.urandom(8)) if self._is_write else request.transfer_id,
            seconds_left=request.seconds_left,
        )
        """The next step, without its bytes."""
        self.is_done = False
        self._response = ApplyResponse()

    def needs_window(self) -> bool:
        """Whether the kernel keeps this process out of the proc's `local` memory."""
        if self._held is not None:
            return False
        with Registration(self._job_dir, self._request.local) as local:
            if self._end > local.size:
                raise ValueError(f"the request reaches past its {local.size:,} bytes of memory")
            return not local.is_reachable()

    def step_over_bulk(self, connection: BulkConnection) -> Exception | None:
        """Do the next step. Return the other host's refusal, which leaves the connection usable."""
        # A broken step is done again, so on a link that breaks they are kept short.
        self._cut_step(MAX_STEP if self.step.attempt else MAX_BULK_STEP)
        connection.send_message(self.step)
        if self._is_write:
            for chunk in self._outgoing():
                connection.send([chunk])
        outcome = connection.receive_message(BulkOutcome)
        if outcome.code not in _CODES:
            raise ProtocolError(f"the status code {outcome.code} is unknown")
        if outcome.code:
            return rpc.error_of(_CODES[outcome.code], outcome.details)
        if not (self._is_write or self._receive_in_place(connection)):
            for chunk in self._incoming():
                connection.receive_into([chunk])
        self._advance(ApplyResponse(clock=outcome.clock, took_bulk=True))
        return None

    def step_for_grpc(self) -> ApplyRequest:
        """Return the next step, with its bytes."""
        self._cut_step(MAX_STEP)
        step = ApplyRequest()
        step.CopyFrom(self.step)
        if self._is_write:
            step.data = b"".join(map(bytes, self._outgoing()))
        return step

    def on_grpc_response(self, response: ApplyResponse) -> None:
        """Finish that step."""
        if self.step.operation == OPERATION_READ:
            data = memoryview(response.data)
            for chunk in self._incoming():
                chunk[:], data = data[: len(chunk)], data[len(chunk) :]
            response = ApplyResponse(clock=response.clock)
        self._advance(response)

    def response(self) -> ApplyResponse:
        """Return the answer for the proc, once it `is_done`."""
        if self._held is not None and self.step.operation == OPERATION_READ:
            self._response.data = registrations.deliver(self._job_dir, self._request, self._held)
        return self._response

    def _receive_in_place(self, connection: BulkConnection) -> bool:
        """Receive the step's bytes straight into the proc's memory, if that can be mapped."""
        if self._held is not None:
            return False
        with Registration(self._job_dir, self._request.local) as local:
            if views := local.mapped(self.step.offset, self.step.size):
                with local.held():
                    connection.receive_into(views)
        return bool(views)

    def _advance(self, response: ApplyResponse) -> None:
        self._response = response
        self.step.offset += self.step.size
        self.is_done = self.step.offset == self._end

    def _cut_step(self, limit: int) -> None:
        self.step.size = min(self._end - self.step.offset, limit)

    def _outgoing(self) -> Iterator[memoryview]:
        """Yield the step's bytes. Each view is good until the next."""
        if self._held is not None:
            yield self._held
            return
        with Registration(self._job_dir, self._request.local) as local, borrowed_room() as room:
            for offset, chunk in room.chunks(self.step.offset, self.step.size):
                _copy(local, offset, room.layout, len(chunk), write=False)
                yield chunk

    def _incoming(self) -> Iterator[memoryview]:
        """Yield room for the step's bytes. Each view must be filled before the next."""
        if self._held is not None:
            yield self._held
            return
        with Registration(self._job_dir, self._request.local) as local, borrowed_room() as room:
            for offset, chunk in room.chunks(self.step.offset, self.step.size):
                yield chunk
                _copy(local, offset, room.layout, len(chunk), write=True)


def _copy(local: Registration, offset: int, near: Layout, size: int, *, write: bool) -> None:
    if local.copy(offset, near, 0, size, write=write):
        return
    if local.is_reachable():
        raise ValueError("the local memory is not mapped, or is read-only")
    raise RefusedError("the proc that asked for the transfer has ended")
