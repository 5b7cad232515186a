"""Moves bytes between local memory and buffers, on a thread for each submission.

Only that thread, and one that it joins, write to local memory, and it ends the future last.
"""

import collections
import contextlib
import math
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import grpc

from mesh_api.v1 import memory_pb2, memory_pb2_grpc
from mesh_api.v1.memory_pb2 import OPERATION_READ, ApplyRequest, ApplyResponse, BufferId
from mesh_client.calls.future import Future, Promise, raising
from mesh_client.calls.scope import here, scope_in
from mesh_client.meshes.context import ActorInstance
from mesh_client.rdma.regions import Data, HostRegion, region_of
from mesh_server.agent.buffer_registry import Region
from mesh_server.model.errors import NotFoundError, RefusedError, UnreachableError
from mesh_server.model.limits import CHUNK, MIB
from mesh_server.transport.bulk import registrations
from mesh_server.transport.grpc import rpc
from mesh_server.transport.loop import refuse_forked

TIMEOUT = 60.0

_DIRECT_STEP = 16 * MIB  # How much is copied between checks for the deadline and for a drop.
_MAX_IN_FLIGHT = 4
_LONGEST_TIMEOUT = 1e6
_EXPIRY_MARGIN = 0.1  # Writes expire this much early, so that the last one can finish.
_slots = threading.Semaphore(32)  # Each transfer under way holds a few descriptors.


class BufferLostError(RuntimeError):
    """A buffer was dropped, or its actor, its proc or its host has ended or cannot be reached."""


class RemoteBuffer(NamedTuple):
    """What a handle knows of one registered buffer."""

    job: str
    id: BufferId
    owner: str
    size: int
    writable: bool

    @classmethod
    def register(cls, data: Data) -> Self:
        """Register memory of this proc, for the running actor."""
        region, where = region_of(data, is_registered=True), here()
        refuse_forked()
        proc = where.ctx.proc
        if proc.buffers is None:
            raise RuntimeError("one-sided buffers need real procs, and this one is simulated")
        buffer = proc.buffers.register(region, proc.place.host, where.owner.actor_mesh)
        return cls(proc.job, buffer, ActorInstance(where).actor_id, region.size, region.writable)

    def plan_read(self, dst: Data) -> "Copy":
        """Return the copy of the buffer to `dst`, or raise `ValueError` if it cannot go there."""
        local = region_of(dst)
        if local.size < self.size:
            raise ValueError(f"a destination of {local.size:,} bytes is too small for {self}")
        if not local.writable:
            raise ValueError("the destination is read-only")
        return Copy(self.id, self.owner, local, self.size, write=False)

    def plan_write(self, src: Data) -> "Copy":
        """Return the copy of `src` to the buffer, or raise `ValueError` if it cannot go there."""
        local = region_of(src)
        if local.size > self.size:
            raise ValueError(f"a source of {local.size:,} bytes is too large for {self}")
        if not self.writable:
            raise ValueError(f"{self} is read-only")
        return Copy(self.id, self.owner, local, local.size, write=True)

    def __str__(self) -> str:
        return f"RDMABuffer({self.size:,} bytes of {self.owner})"


class Copy(NamedTuple):
    """The first `size` bytes of a buffer, and the local memory that they go to or come from."""

    buffer: BufferId
    owner: str
    local: Region
    size: int
    write: bool

    def spans(self, step: int) -> Iterator[tuple[int, int]]:
        """Yield offsets and sizes. An empty copy has one, since it must find its buffer too."""
        for offset in range(0, self.size or 1, step):
            yield offset, min(step, self.size - offset)


Window = tuple[BufferId, mmap.mmap]
"""A mapped file through which chunks pass between this proc and the one that copies them."""


class _Chunk(NamedTuple):
    call: Any
    copy: Copy
    offset: int
    size: int
    window: Window | None


class Transfer:
    """The copies or drops under one future. Make one for each submission."""

    def __init__(self, job: str, timeout: float) -> None:
        self._proc = scope_in(job).ctx.proc
        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout!r}")
        self._timeout = timeout
        self._deadline = time.monotonic() + min(timeout, _LONGEST_TIMEOUT)
        self._resources = contextlib.ExitStack()
        self._apply: Any = None
        self._free_windows: list[Window] = []
        self._expiries: dict[int, float] = {}
        self._in_flight: collections.deque[_Chunk] = collections.deque()
        self._has_unanswered_write = False
        """Whether a connection broke under a write, which may therefore still happen."""
        self._owner = ""

    def start_copies(self, batches: Sequence[Sequence[Copy]]) -> Future[None]:
        """Finish each batch before the next. The copies of one batch may overtake each other."""
        return self._start(lambda: self._run(batches))

    def start_drops(self, buffers: Sequence[RemoteBuffer]) -> Future[None]:
        """End buffers, unless they have ended."""
        return self._start(lambda: self._drop(buffers))

    def _start(self, work: Callable[[], None]) -> Future[None]:
        future: Promise[None] = Promise()

        def run(pending: list[Callable[[], None]]) -> None:
            error = self._attempt(pending.pop())  # Popped, so the memory is released by the end.
            future.settle(raising(error) if error else lambda: None)

        threading.Thread(target=run, args=([work],), name="mesh-transfer", daemon=True).start()
        return future

    def _run(self, batches: Sequence[Sequence[Copy]]) -> None:
        for batch in batches:
            for copy in batch:
                self._owner = copy.owner
                is_same_host = copy.buffer.host == self._proc.place.host
                if not (is_same_host and self._copy_directly(copy)):
                    self._copy_by_rpc(copy, use_windows=is_same_host or copy.size > CHUNK)
            while self._in_flight:
                self._finish_oldest()

    def _drop(self, buffers: Sequence[RemoteBuffer]) -> None:
        for buffer in buffers:
            self._owner = buffer.owner
            with contextlib.suppress(NotFoundError):
                request = ApplyRequest(buffer=buffer.id, operation=memory_pb2.OPERATION_DROP)
                self._answer(self._send(request))

    def _attempt(self, work: Callable[[], None]) -> Exception | None:
        try:
            with self._resources:
                if not _slots.acquire(timeout=self._seconds_left()):
                    raise TimeoutError
                self._resources.callback(_slots.release)
                try:
                    work()
                finally:
                    self._wait_for_writes()
        except (NotFoundError, UnreachableError) as error:
            return lost_error(self._owner, error)
        except (TimeoutError, RefusedError):
            return TimeoutError(f"the transfer did not finish within {self._timeout:g} s")
        except Exception as error:
            return error
        return None

    def _wait_for_writes(self) -> None:
        """Wait until no write can take effect any more: each has been answered, or has expired."""
        while self._in_flight:
            call, copy, *_ = self._in_flight.popleft()
            if copy.write:
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self._answer(call, write=True)
        if self._has_unanswered_write:
            time.sleep(max(0, self._deadline - time.monotonic()))

    def _copy_directly(self, copy: Copy) -> bool:
        """Return False if only the owner can copy. A second thread shares a long copy."""
        spans = list(copy.spans(_DIRECT_STEP))
        if len(spans) < 4 or len(os.sched_getaffinity(0)) < 2:
            return self._copy_spans(copy, spans)
        with ThreadPoolExecutor(1, "mesh-transfer") as pool:
            shared = iter(spans)
            helper = pool.submit(self._copy_spans, copy, shared)
            return self._copy_spans(copy, shared) and helper.result()

    def _copy_spans(self, copy: Copy, spans: Iterable[tuple[int, int]]) -> bool:
        staged = not isinstance(copy.local, HostRegion)
        for offset, size in spans:
            self._seconds_left()
            local = HostRegion(copy.local.read(offset, size)) if staged else copy.local
            address = local.address + (0 if staged else offset)
            with registrations.held(self._proc.job_dir, copy.buffer) as registration:
                if not registration.copy(copy.buffer.key, offset, address, size, write=copy.write):
                    return False
            if staged and not copy.write:
                copy.local.write(offset, local.read(0, size))
        return True

    def _open_window(self) -> Window:
        if self._free_windows:
            return self._free_windows.pop()
        name = BufferId(proc=self._proc.id.to_proto(), key=os.urandom(registrations.KEY_BYTES))
        path = registrations.window_of(self._proc.job_dir, name)
        path.parent.mkdir(exist_ok=True)
        self._resources.callback(path.unlink, missing_ok=True)
        with open(path, "x+b") as file:
            # Without this, a full disk would end the process with a SIGBUS.
            os.posix_fallocate(file.fileno(), 0, registrations.MAX_STEP)
            return name, self._resources.enter_context(mmap.mmap(file.fileno(), 0))

    def _copy_by_rpc(self, copy: Copy, *, use_windows: bool) -> None:
        """Chunks pass between this proc and its host agent in shared windows, or in the RPCs."""
        for offset, size in copy.spans(registrations.MAX_STEP):
            request = self._step(copy, offset, size)
            if window := self._open_window() if use_windows else None:
                request.window.CopyFrom(window[0])
            if copy.write and window:
                window[1][:size] = copy.local.read(offset, size)
            elif copy.write:
                request.data = bytes(copy.local.read(offset, size))
            self._in_flight.append(_Chunk(self._send(request), copy, offset, size, window))
            if len(self._in_flight) >= _MAX_IN_FLIGHT:
                self._finish_oldest()

    def _finish_oldest(self) -> None:
        call, copy, offset, size, window = self._in_flight.popleft()
        self._owner = copy.owner
        response = self._answer(call, write=copy.write)
        if not copy.write:
            with memoryview(window[1] if window else response.data) as whole, whole[:size] as chunk:
                copy.local.write(offset, chunk)
        if window:
            self._free_windows.append(window)

    def _step(self, copy: Copy, offset: int, size: int) -> ApplyRequest:
        step = ApplyRequest(buffer=copy.buffer, operation=OPERATION_READ, offset=offset, size=size)
        if copy.write:
            step.operation, step.expiry = memory_pb2.OPERATION_WRITE, self._expiry(copy.buffer)
        return step

    def _expiry(self, buffer: BufferId) -> float:
        """Return a time on the owner's clock that is before our deadline, however slow the link."""
        if buffer.host not in self._expiries:
            clock = time.monotonic()
            if buffer.host != self._proc.place.host:
                probe = ApplyRequest(buffer=buffer, operation=OPERATION_READ)
                clock = self._answer(self._send(probe)).clock
            left = self._seconds_left()
            self._expiries[buffer.host] = clock + left - min(_EXPIRY_MARGIN, left / 4)
        return self._expiries[buffer.host]

    def _send(self, request: ApplyRequest) -> Any:
        if self._apply is None:
            channel = rpc.blocking_channel(self._proc.job_dir.grpc_socket())
            self._apply = memory_pb2_grpc.MemoryStub(self._resources.enter_context(channel)).Apply
        return self._apply.future(request, timeout=self._seconds_left())

    def _answer(self, call: Any, *, write: bool = False) -> ApplyResponse:
        if (code := call.code()) is grpc.StatusCode.OK:
            response: ApplyResponse = call.result()
            return response
        error = rpc.error_of(code, call.details() or code.name)
        self._has_unanswered_write |= write and isinstance(error, UnreachableError)
        raise TimeoutError if code is grpc.StatusCode.DEADLINE_EXCEEDED else error

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left


def lost_error(owner: str, cause: Exception) -> BufferLostError:
    """Return the error for a buffer that cannot be reached."""
    return BufferLostError(f"the buffer of {owner} is lost: {cause}")
