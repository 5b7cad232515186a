"""What a handle knows of a registered buffer, and the copies that it plans."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mesh_api.v1.memory_pb2 import BufferId
from mesh_client.rdma.local_memory import LocalMemory
from mesh_client.rdma.regions import Region


class RemoteBuffer(NamedTuple):
    """One registration: the bytes of an `RDMABuffer`, or of all the tensors of a bundle."""

    job: str
    id: BufferId
    owner: str
    size: int
    writable: bool
    is_exported: bool
    """Whether NIXL serves it."""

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
