"""A handle to memory in another proc, and batches of transfers."""

from collections.abc import Callable
from typing import Literal, Self

from mesh_client.calls import scope
from mesh_client.calls.future import Future, finished
from mesh_client.calls.scope import here
from mesh_client.meshes.context import ActorInstance
from mesh_client.rdma import transfer
from mesh_client.rdma.regions import Data, region_of
from mesh_client.rdma.transfer import TIMEOUT, Move
from mesh_server.agent.proc import Proc
from mesh_server.model.errors import NotFoundError
from mesh_server.transport.bulk import registrations
from mesh_server.transport.loop import refuse_forked


class RDMABuffer:
    """Lends out a contiguous tensor or memoryview, without copying it. It can be sent anywhere.

    The memory is kept until `drop()`, or the end of the actor or proc that made the buffer.
    """

    def __init__(self, data: Data) -> None:
        region, where = region_of(data, lasting=True), here()
        refuse_forked()
        proc = where.ctx.proc
        if proc.buffers is None:
            raise RuntimeError("one-sided buffers need real procs, and this one is simulated")
        self._job = proc.job
        self._size, self._writable = region.size, region.writable
        self._owner = ActorInstance(where).actor_id
        self._id = proc.buffers.register(region, proc.place.host, where.owner.actor_mesh)

    def size(self) -> int:
        """Return its length in bytes."""
        return self._size

    @property
    def owner(self) -> str:
        """The `actor_id` of the actor that made it."""
        return self._owner

    @property
    def backend(self) -> Literal["process_vm", "shared_memory", "grpc"]:
        """The path that transfers take from this proc. `BufferLostError` if that finds it gone."""
        proc = self._proc()
        if self._id.host != proc.place.host:
            return "grpc"
        try:
            with registrations.held(proc.job_dir, self._id) as loan:
                return "process_vm" if loan.is_reachable(self._id.key) else "shared_memory"
        except NotFoundError as error:
            raise transfer.lost(self._owner, error) from None

    def read_into(self, dst: Data, *, timeout: float = TIMEOUT) -> Future[None]:
        """Copy all of the buffer to the start of `dst`, which must be large enough."""
        return transfer.submit(self._proc(), [[self._reading(dst)]], timeout)

    def write_from(self, src: Data, *, timeout: float = TIMEOUT) -> Future[None]:
        """Copy all of `src` to the start of the buffer. Leave `src` alone until that is done."""
        return transfer.submit(self._proc(), [[self._writing(src)]], timeout)

    def drop(self, *, timeout: float = TIMEOUT) -> Future[None]:
        """End the buffer for every handle. Once that is done, nothing touches its memory."""
        return transfer.drop(self._proc(), [self._id], self._owner, timeout)

    def __repr__(self) -> str:
        return f"RDMABuffer({self._size:,} bytes of {self._owner})"

    def _proc(self) -> Proc:
        return scope.scope_in(self._job).ctx.proc

    def _reading(self, dst: Data) -> Move:
        local = region_of(dst)
        if local.size < self._size:
            raise ValueError(f"a destination of {local.size:,} bytes is too small for {self}")
        if not local.writable:
            raise ValueError("the destination is read-only")
        return Move(self._id, self._owner, local, self._size, write=False)

    def _writing(self, src: Data) -> Move:
        local = region_of(src)
        if local.size > self._size:
            raise ValueError(f"a source of {local.size:,} bytes is too large for {self}")
        if not self._writable:
            raise ValueError(f"{self} is read-only")
        return Move(self._id, self._owner, local, local.size, write=True)


class RDMAAction:
    """Transfers that run under one future, in the order that they were added."""

    def __init__(self) -> None:
        self._moves: list[tuple[RDMABuffer, Callable[[Data], Move], Data]] = []

    def read_remote(self, dst: Data, src: RDMABuffer) -> Self:
        """Add `src.read_into(dst)`."""
        return self._add(src, _checked(src)._reading, dst)

    def write_remote(self, dst: RDMABuffer, src: Data) -> Self:
        """Add `dst.write_from(src)`."""
        return self._add(dst, _checked(dst)._writing, src)

    def submit(self, *, timeout: float = TIMEOUT) -> Future[None]:
        """Run the transfers, up to the first that fails. It can be submitted again."""
        procs = {buffer._proc() for buffer, _, _ in self._moves}
        if not procs:
            return finished(None)
        batches = [[plan(local)] for _, plan, local in self._moves]
        return transfer.submit(procs.pop(), batches, timeout)

    def _add(self, buffer: RDMABuffer, plan: Callable[[Data], Move], local: Data) -> Self:
        """Check the move now, but keep no address: a tensor's memory may move before `submit`."""
        plan(local)
        self._moves.append((buffer, plan, local))
        return self


def _checked(buffer: RDMABuffer) -> RDMABuffer:
    if not isinstance(buffer, RDMABuffer):
        raise TypeError(
            f"expected an RDMABuffer, not {type(buffer).__name__}; the destination comes first"
        )
    return buffer
