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
from typing import Any, NamedTuple

import grpc

from mesh_api.v1 import memory_pb2_grpc
from mesh_api.v1.memory_pb2 import (
    OPERATION_DROP,
    OPERATION_READ,
    OPERATION_WRITE,
    ApplyRequest,
    ApplyResponse,
    BufferId,
)
from mesh_client.calls.future import Future, Promise, raising
from mesh_client.rdma.regions import HostRegion, Region
from mesh_server.agent.proc import Proc
from mesh_server.model.errors import NotFoundError, RefusedError, UnreachableError
from mesh_server.model.limits import CHUNK, MIB
from mesh_server.transport.bulk import registrations
from mesh_server.transport.grpc import rpc

TIMEOUT = 60.0

_DIRECT_STEP = 16 * MIB  # How much is copied between looks at the deadline and at a drop.
_IN_FLIGHT = 4
_LONGEST_TIMEOUT = 1e6
_LANDING_SECONDS = 0.1  # Writes expire this much early, so that the last one has time to land.
_turns = threading.Semaphore(32)  # Each transfer under way holds a few descriptors.


class BufferLostError(RuntimeError):
    """A buffer was dropped, or its actor, its proc or its host has ended or cannot be reached."""


class Move(NamedTuple):
    """The first `size` bytes of a buffer, and the local memory that they go to or come from."""

    buffer: BufferId
    owner: str
    local: Region
    size: int
    write: bool

    def spans(self, step: int) -> Iterator[tuple[int, int]]:
        """Yield offsets and sizes. An empty move has one, since it must find its buffer too."""
        for offset in range(0, self.size or 1, step):
            yield offset, min(step, self.size - offset)


Window = tuple[BufferId, mmap.mmap]


class _Flight(NamedTuple):
    call: Any
    move: Move
    offset: int
    size: int
    window: Window | None


class Transfer:
    """One submission. Its methods run on its own thread."""

    def __init__(self, proc: Proc, timeout: float) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout!r}")
        self._proc = proc
        self._timeout = timeout
        self._deadline = time.monotonic() + min(timeout, _LONGEST_TIMEOUT)
        self._resources = contextlib.ExitStack()
        self._apply: Any = None
        self._free_windows: list[Window] = []
        self._expiries: dict[int, float] = {}
        self._flying: collections.deque[_Flight] = collections.deque()
        self._may_land = False
        self._owner = ""

    def start(self, work: Callable[[], None]) -> Future[None]:
        """Run `work`, which calls the other methods."""
        future: Promise[None] = Promise()

        def run(pending: list[Callable[[], None]]) -> None:
            error = self._attempt(pending.pop())  # The local memory is let go before the end.
            future.settle(raising(error) if error else lambda: None)

        threading.Thread(target=run, args=([work],), name="mesh-transfer", daemon=True).start()
        return future

    def run(self, batches: Sequence[Sequence[Move]]) -> None:
        """Finish each batch before the next. The moves of one batch may overtake each other."""
        for batch in batches:
            for move in batch:
                self._owner = move.owner
                is_near = move.buffer.host == self._proc.place.host
                if not (is_near and self._directly(move)):
                    self._through_agent(move, use_windows=is_near or move.size > CHUNK)
            while self._flying:
                self._land()

    def drop(self, buffers: Sequence[BufferId], owner: str) -> None:
        """End buffers, unless they have ended."""
        self._owner = owner
        for buffer in buffers:
            with contextlib.suppress(NotFoundError):
                self._answer(self._send(ApplyRequest(buffer=buffer, operation=OPERATION_DROP)))

    def _attempt(self, work: Callable[[], None]) -> Exception | None:
        try:
            with self._resources:
                if not _turns.acquire(timeout=self._left()):
                    raise TimeoutError
                self._resources.callback(_turns.release)
                try:
                    work()
                finally:
                    self._wind_down()
        except (NotFoundError, UnreachableError) as error:
            return lost(self._owner, error)
        except (TimeoutError, RefusedError):
            return TimeoutError(f"the transfer did not finish within {self._timeout:g} s")
        except Exception as error:
            return error
        return None

    def _wind_down(self) -> None:
        """Wait until no write can land any more: each has been answered, or has expired."""
        while self._flying:
            call, move, *_ = self._flying.popleft()
            if move.write:
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self._answer(call, write=True)
        if self._may_land:
            time.sleep(max(0, self._deadline - time.monotonic()))

    def _directly(self, move: Move) -> bool:
        """Return False if only the owner can copy. A second thread shares a long move."""
        spans = list(move.spans(_DIRECT_STEP))
        if len(spans) < 4 or len(os.sched_getaffinity(0)) < 2:
            return self._copy_spans(move, spans)
        with ThreadPoolExecutor(1, "mesh-transfer") as pool:
            shared = iter(spans)
            helper = pool.submit(self._copy_spans, move, shared)
            return self._copy_spans(move, shared) and helper.result()

    def _copy_spans(self, move: Move, spans: Iterable[tuple[int, int]]) -> bool:
        staged = not isinstance(move.local, HostRegion)
        for offset, size in spans:
            self._left()
            local = HostRegion(move.local.read(offset, size)) if staged else move.local
            address = local.address + (0 if staged else offset)
            with registrations.held(self._proc.job_dir, move.buffer) as loan:
                if not loan.copy(move.buffer.key, offset, address, size, write=move.write):
                    return False
            if staged and not move.write:
                move.local.write(offset, local.read(0, size))
        return True

    def _open_window(self) -> Window:
        if self._free_windows:
            return self._free_windows.pop()
        name = BufferId(proc=self._proc.id.to_proto(), key=os.urandom(registrations.KEY_BYTES))
        path = registrations.window_of(self._proc.job_dir, name)
        path.parent.mkdir(exist_ok=True)
        self._resources.callback(path.unlink, missing_ok=True)
        with open(path, "x+b") as file:
            os.posix_fallocate(
                file.fileno(), 0, registrations.MAX_STEP
            )  # A full disk must not SIGBUS.
            return name, self._resources.enter_context(mmap.mmap(file.fileno(), 0))

    def _through_agent(self, move: Move, *, use_windows: bool) -> None:
        """Chunks pass between this proc and its host agent in shared windows, or in the RPCs."""
        for offset, size in move.spans(registrations.MAX_STEP):
            request = self._step(move, offset, size)
            if window := self._open_window() if use_windows else None:
                request.window.CopyFrom(window[0])
            if move.write and window:
                window[1][:size] = move.local.read(offset, size)
            elif move.write:
                request.data = bytes(move.local.read(offset, size))
            self._flying.append(_Flight(self._send(request), move, offset, size, window))
            if len(self._flying) >= _IN_FLIGHT:
                self._land()

    def _land(self) -> None:
        call, move, offset, size, window = self._flying.popleft()
        self._owner = move.owner
        response = self._answer(call, write=move.write)
        if not move.write:
            with memoryview(window[1] if window else response.data) as whole, whole[:size] as chunk:
                move.local.write(offset, chunk)
        if window:
            self._free_windows.append(window)

    def _step(self, move: Move, offset: int, size: int) -> ApplyRequest:
        step = ApplyRequest(buffer=move.buffer, operation=OPERATION_READ, offset=offset, size=size)
        if move.write:
            step.operation, step.expiry = OPERATION_WRITE, self._expiry(move.buffer)
        return step

    def _expiry(self, buffer: BufferId) -> float:
        """Return a time on the owner's clock that is before our deadline, however slow the link."""
        if buffer.host not in self._expiries:
            clock = time.monotonic()
            if buffer.host != self._proc.place.host:
                probe = ApplyRequest(buffer=buffer, operation=OPERATION_READ)
                clock = self._answer(self._send(probe)).clock
            left = self._left()
            self._expiries[buffer.host] = clock + left - min(_LANDING_SECONDS, left / 4)
        return self._expiries[buffer.host]

    def _send(self, request: ApplyRequest) -> Any:
        if self._apply is None:
            channel = rpc.blocking_channel(self._proc.job_dir.grpc_socket())
            self._apply = memory_pb2_grpc.MemoryStub(self._resources.enter_context(channel)).Apply
        return self._apply.future(request, timeout=self._left())

    def _answer(self, call: Any, *, write: bool = False) -> ApplyResponse:
        if (code := call.code()) is grpc.StatusCode.OK:
            response: ApplyResponse = call.result()
            return response
        error = rpc.error_of(code, call.details() or code.name)
        self._may_land |= write and isinstance(error, UnreachableError)
        raise TimeoutError if code is grpc.StatusCode.DEADLINE_EXCEEDED else error

    def _left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left


def lost(owner: str, cause: Exception) -> BufferLostError:
    """Return the error for a buffer that cannot be reached."""
    return BufferLostError(f"the buffer of {owner} is lost: {cause}")


def submit(proc: Proc, batches: Sequence[Sequence[Move]], timeout: float) -> Future[None]:
    """Start moves. See `Transfer.run`."""
    transfer = Transfer(proc, timeout)
    return transfer.start(lambda: transfer.run(batches))


def drop(proc: Proc, buffers: Sequence[BufferId], owner: str, timeout: float) -> Future[None]:
    """Start to end buffers."""
    transfer = Transfer(proc, timeout)
    return transfer.start(lambda: transfer.drop(buffers, owner))
