"""What a handle knows of a registered buffer, and the copies that it plans."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from mesh_api.v1.memory_pb2 import BufferId
from mesh_client.calls.scope import here
from mesh_client.meshes.context import ActorInstance
from mesh_client.rdma import settings
from mesh_client.rdma.local_memory import LocalMemory
from mesh_client.rdma.nixl.exporter import ExportedMemory
from mesh_client.rdma.regions import Region
from mesh_server.transport.bulk import registrations
from mesh_server.transport.loop import refuse_forked


class RemoteBuffer(NamedTuple):
    """One registration: the bytes of an `RDMABuffer`, or of all the tensors of a bundle."""

    job: str
    id: BufferId
    owner: str
    size: int
    writable: bool
    is_exported: bool
    """Whether NIXL serves it."""

    @classmethod
    def register(cls, regions: Sequence[Region]) -> Self:
        """Register memory of this proc, for the running actor."""
        memory, where = LocalMemory(regions), here()
        refuse_forked()
        proc = where.ctx.proc
        if proc.buffers is None:
            raise RuntimeError("one-sided buffers need real procs, and this one is simulated")
        size, exported = memory.layout.size, None
        if settings.uses_nixl() and size and memory.has_long_runs:
            memory = exported = ExportedMemory(regions)
        memory.pin(is_registered=True)
        name = proc.buffers.register(memory, proc.place.host, where.owner.actor_mesh)
        try:
            if exported:
                exported.export(registrations.path_of(proc.job_dir, name))
        except BaseException:
            proc.buffers.drop([name.key])
            raise
        owner = ActorInstance(where).actor_id
        return cls(proc.job, name, owner, size, memory.writable, bool(exported))

    def plan_read(self, dst: Sequence[Region]) -> "Copy":
        """Return the copy of the buffer to `dst`, or raise `ValueError` if it cannot go there."""
        local = LocalMemory(dst)
        if (room := local.layout.size) < self.size:
            raise ValueError(f"a destination of {room:,} bytes is too small for {self}")
        if not local.writable:
            raise ValueError("the destination is read-only")
        return Copy(self, local, self.size, write=False)

    def plan_write(self, src: Sequence[Region]) -> "Copy":
        """Return the copy of `src` to the buffer, or raise `ValueError` if it cannot go there."""
        local = LocalMemory(src)
        if (size := local.layout.size) > self.size:
            raise ValueError(f"a source of {size:,} bytes is too large for {self}")
        if not self.writable:
            raise ValueError(f"{self} is read-only")
        return Copy(self, local, size, write=True)

    def __str__(self) -> str:
        return f"RDMABuffer({self.size:,} bytes of {self.owner})"


class Copy(NamedTuple):
    """The first `size` bytes of a buffer, and the local memory that they go to or come from."""

    remote: RemoteBuffer
    local: LocalMemory
    size: int
    write: bool

    def spans(self, step: int) -> Iterator[tuple[int, int]]:
        """Yield offsets and sizes. An empty copy has one, since it must find its buffer too."""
        for offset in range(0, self.size or 1, step):
            yield offset, min(step, self.size - offset)
