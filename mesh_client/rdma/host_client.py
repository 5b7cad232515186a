"""Has this proc's host agent do what the proc cannot do to a buffer itself."""

import collections
import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import grpc

from mesh_api.v1 import memory_pb2_grpc
from mesh_api.v1.memory_pb2 import (
    OPERATION_READ,
    OPERATION_WRITE,
    ApplyRequest,
    ApplyResponse,
    BufferId,
)
from mesh_client.rdma import settings
from mesh_client.rdma.deadline import Deadline
from mesh_client.rdma.remote_buffer import Copy
from mesh_server.agent.proc import Proc
from mesh_server.model.ids import NO_HOST
from mesh_server.model.limits import MIB
from mesh_server.transport.bulk import memory, registrations
from mesh_server.transport.bulk.registrations import MAX_STEP
from mesh_server.transport.grpc import rpc

_MAX_IN_FLIGHT = 4
_MAX_IN_MESSAGE = MIB // 4
_EXPIRY_MARGIN = 0.1  # Writes expire this much early, so that the last one can finish.


class _Window(NamedTuple):
    """A mapped file through which steps pass between this proc and the one that copies them."""

    name: BufferId
    view: memoryview


class _Step(NamedTuple):
    call: Any
    offset: int
    size: int
    window: _Window | None


class HostClient:
    """One transfer's calls of the `Memory` service. `resources` closes what they need."""

    def __init__(self, proc: Proc, deadline: Deadline, resources: contextlib.ExitStack) -> None:
        self._proc = proc
        self._deadline = deadline
        self._resources = resources
        self._apply: Any = None
        self._free_windows: list[_Window] = []
        self._expiries: dict[int, float] = {}

    def apply(self, request: ApplyRequest) -> ApplyResponse:
        """Make one request, and wait for the answer."""
        return _answer(self._send(request))

    def probe(self, buffer: BufferId) -> ApplyResponse:
        """Read no bytes of a buffer."""
        return self.apply(ApplyRequest(buffer=buffer, operation=OPERATION_READ))

    def copy(self, copy: Copy) -> None:
        """Do a copy. When this returns or raises, no part of it can take effect any more."""
        is_remote = copy.remote.id.host != self._proc.place.host
        is_large = copy.size > _MAX_IN_MESSAGE and self._proc.router.host != NO_HOST
        if not (is_remote and is_large and copy.local.is_direct and self._copy_in_place(copy)):
            self._copy_in_steps(copy, use_windows=is_large)

    def _copy_in_place(self, copy: Copy) -> bool:
        """Let the host agent at the local memory itself. Return False if the kernel refuses it."""
        share = memory.round_up(-(-copy.size // _MAX_IN_FLIGHT), MAX_STEP)
        with self._lent(copy) as local, self._steps_of(copy) as steps:
            for offset, size in copy.spans(share):
                request = self._request(copy, offset, size)
                request.local.CopyFrom(local)
                steps.append(_Step(self._send(request), offset, size, None))
            return not any(_answer(step.call).needs_window for step in steps)

    def _copy_in_steps(self, copy: Copy, *, use_windows: bool) -> None:
        """The bytes pass between this proc and its host agent in windows, or in the RPCs."""
        with self._steps_of(copy) as steps:
            for offset, size in copy.spans(MAX_STEP):
                request = self._request(copy, offset, size)
                if window := self._open_window() if use_windows else None:
                    request.window.CopyFrom(window.name)
                if copy.write and window:
                    copy.local.read(offset, window.view[:size])
                elif copy.write:
                    copy.local.read(offset, data := memoryview(bytearray(size)))
                    request.data = bytes(data)
                steps.append(_Step(self._send(request), offset, size, window))
                if len(steps) >= _MAX_IN_FLIGHT:
                    self._finish(copy, steps.popleft())
            while steps:
                self._finish(copy, steps.popleft())

    def _finish(self, copy: Copy, step: _Step) -> None:
        response = _answer(step.call)
        if not copy.write:
            data = step.window.view[: step.size] if step.window else memoryview(response.data)
            copy.local.write(step.offset, data)
        if step.window:
            self._free_windows.append(step.window)

    @contextlib.contextmanager
    def _steps_of(self, copy: Copy) -> Iterator[collections.deque[_Step]]:
        """Hold the steps in flight. After an error, a write's are answered or expire first."""
        steps: collections.deque[_Step] = collections.deque()
        try:
            yield steps
        finally:
            for step in steps:
                if copy.write:
                    step.call.code()
                else:
                    step.call.cancel()

    @contextlib.contextmanager
    def _lent(self, copy: Copy) -> Iterator[BufferId]:
        """Register the local memory for the block. Afterwards, nothing touches it."""
        proc = self._proc
        file = registrations.RegistrationFile(proc.job_dir, proc.place.host, proc.id)
        try:
            file.publish(copy.local.layout, writable=False, is_on_host=True)
            yield file.name
        finally:
            file.end()
            while not file.is_idle():
                time.sleep(registrations.FREE_POLL_SECONDS)
            file.remove()

    def _open_window(self) -> _Window:
        if self._free_windows:
            return self._free_windows.pop()
        name = registrations.new_name(self._proc.place.host, self._proc.id)
        path = registrations.window_of(self._proc.job_dir, name)
        path.parent.mkdir(exist_ok=True)
        self._resources.callback(path.unlink, missing_ok=True)
        with open(path, "x+b") as file:
            # Without this, a full disk would end the process with a SIGBUS.
            os.posix_fallocate(file.fileno(), 0, MAX_STEP)
            return _Window(name, memory.map_file(file.fileno(), MAX_STEP, shared=True))

    def _request(self, copy: Copy, offset: int, size: int) -> ApplyRequest:
        buffer = copy.remote.id
        request = ApplyRequest(buffer=buffer, operation=OPERATION_READ, offset=offset, size=size)
        if copy.write:
            request.operation, request.expiry = OPERATION_WRITE, self._expiry(buffer)
        request.unused_rdma_devices = settings.unused_devices()
        return request

    def _expiry(self, buffer: BufferId) -> float:
        """Return a time on the owner's clock that is before our deadline, however slow the link."""
        if buffer.host not in self._expiries:
            is_local = buffer.host == self._proc.router.host
            clock = time.monotonic() if is_local else self.probe(buffer).clock
            left = self._deadline.seconds_left()
            self._expiries[buffer.host] = clock + left - min(_EXPIRY_MARGIN, left / 4)
        return self._expiries[buffer.host]

    def _send(self, request: ApplyRequest) -> Any:
        if self._apply is None:
            channel = rpc.blocking_channel(self._proc.job_dir.grpc_socket())
            self._apply = memory_pb2_grpc.MemoryStub(self._resources.enter_context(channel)).Apply
        request.seconds_left = self._deadline.seconds_left()
        return self._apply.future(request, timeout=request.seconds_left)


def _answer(call: Any) -> ApplyResponse:
    if (code := call.code()) is grpc.StatusCode.OK:
        response: ApplyResponse = call.result()
        return response
    if code is grpc.StatusCode.DEADLINE_EXCEEDED:
        raise TimeoutError
    raise rpc.error_of(code, call.details() or code.name)
