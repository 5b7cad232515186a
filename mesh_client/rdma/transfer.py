"""Runs each submission of copies on a thread, which picks the paths and ends the future last."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from mesh_api.v1.memory_pb2 import OPERATION_DROP, ApplyRequest
from mesh_client.calls.future import Future, Promise, raising
from mesh_client.calls.scope import scope_in
from mesh_client.rdma import settings
from mesh_client.rdma.deadline import Deadline
from mesh_client.rdma.host_client import HostClient
from mesh_client.rdma.nixl.initiator import copy_through_nixl
from mesh_client.rdma.remote_buffer import Copy, RemoteBuffer
from mesh_client.rdma.same_host import copy_directly
from mesh_server.model.errors import NotFoundError, RefusedError, UnreachableError
from mesh_server.transport.bulk.registrations import Registration

T = TypeVar("T")
Backend = Literal["process_vm", "shared_memory", "tcp", "grpc", "nixl"]

TIMEOUT = 60.0

_slots = threading.Semaphore(32)  # Each transfer under way holds a few descriptors.


class BufferLostError(RuntimeError):
    """A buffer was dropped, or its actor, its proc or its host has ended or cannot be reached."""


class Transfer:
    """The copies or the drop under one future. Make one for each submission."""

    def __init__(self, job: str, timeout: float = TIMEOUT) -> None:
        self._ctx = scope_in(job).ctx
        self._proc = self._ctx.proc
        self._deadline = Deadline(timeout)
        self._uses_nixl = settings.uses_nixl()
        self._resources = contextlib.ExitStack()
        self._host = HostClient(self._proc, self._deadline, self._resources)
        self._owner = ""

    def start_copies(self, copies: Sequence[Copy]) -> Future[None]:
        """Do the copies one after another. Their local memory stays in place until the end."""
        for copy in copies:
            copy.local.pin()
            self._resources.callback(copy.local.release)
        return self._start(lambda: self._copy(copies))

    def start_drop(self, buffer: RemoteBuffer) -> Future[None]:
        """End a buffer, unless it has ended."""
        return self._start(lambda: self._drop(buffer))

    def backend(self, buffer: RemoteBuffer) -> Backend:
        """Return the path that a copy would take now."""
        return self._run(lambda: self._find_backend(buffer))

    def _start(self, work: Callable[[], None]) -> Future[None]:
        future: Promise[None] = Promise()

        def run() -> None:
            try:
                self._run(work)
            except Exception as error:
                future.settle(self._ctx.unread.watch(raising(error), is_lost_work=False))
            else:
                future.settle(lambda: None)

        try:
            threading.Thread(target=run, name="mesh-transfer", daemon=True).start()
        except RuntimeError:
            self._resources.close()
            raise
        return future

    def _run(self, work: Callable[[], T]) -> T:
        """Do the work, let go of all that it held, and put its error in the user's terms."""
        error: Exception
        try:
            with self._resources:
                if not _slots.acquire(timeout=self._deadline.seconds_left()):
                    raise TimeoutError
                self._resources.callback(_slots.release)
                return work()
        except (NotFoundError, UnreachableError) as cause:
            error = BufferLostError(f"the buffer of {self._owner} is lost: {cause}")
        except (TimeoutError, RefusedError):
            error = TimeoutError(
                f"the transfer did not finish within {self._deadline.timeout:g} s"
                + (f"; it was waiting for the buffer of {self._owner}" if self._owner else "")
            )
        raise error  # Out here it has no context, whose frames would keep the memory.

    def _copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            self._owner = copy.remote.owner
            if self._takes_nixl(copy.remote):
                copy_through_nixl(copy, self._host, self._deadline)
            elif not (
                self._is_here(copy.remote)
                and copy_directly(self._proc.job_dir, copy, self._deadline)
            ):
                self._host.copy(copy)

    def _drop(self, buffer: RemoteBuffer) -> None:
        self._owner = buffer.owner
        with contextlib.suppress(NotFoundError):
            self._host.apply(ApplyRequest(buffer=buffer.id, operation=OPERATION_DROP))

    def _find_backend(self, buffer: RemoteBuffer) -> Backend:
        self._owner = buffer.owner
        if self._is_here(buffer):
            with Registration(self._proc.job_dir, buffer.id) as registration:
                return "process_vm" if registration.is_reachable() else "shared_memory"
        took_bulk = self._host.probe(buffer.id).took_bulk
        return "nixl" if self._takes_nixl(buffer) else "tcp" if took_bulk else "grpc"

    def _is_here(self, buffer: RemoteBuffer) -> bool:
        return buffer.id.host == self._proc.router.host

    def _takes_nixl(self, buffer: RemoteBuffer) -> bool:
        return self._uses_nixl and buffer.is_exported and not self._is_here(buffer)
