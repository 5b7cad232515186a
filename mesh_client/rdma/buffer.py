"""The handles through which users reach registered memory, and batches of transfers."""

from collections.abc import Callable, Sequence
from typing import Self

from mesh_client.calls.future import Future, finished
from mesh_client.rdma.regions import Data, Region, contiguous_region
from mesh_client.rdma.registering import register
from mesh_client.rdma.remote_buffer import Copy, RemoteBuffer
from mesh_client.rdma.transfer import TIMEOUT, Backend, Transfer

_Plan = Callable[[Sequence[Region]], Copy]


class RDMABuffer:
    """A handle through which any proc can read and write some memory of this one.

    The memory is kept until `drop()`, or the end of the actor or proc that made the buffer. After
    that, a transfer's future raises `BufferLostError`. After `timeout` it raises `TimeoutError`.

    Args:
        data: A contiguous tensor or memoryview. It is not copied.

    Raises:
        ValueError: `data` is not dense and contiguous.

    Example:
        buffer = RDMABuffer(weights)  # Return it from an endpoint. Then, in any proc:
        buffer.read_into(torch.empty(1024)).get()
    """

    def __init__(self, data: Data) -> None:
        self._remote = register([contiguous_region(data)])

    def size(self) -> int:
        """Return its length in bytes."""
        return self._remote.size

    @property
    def owner(self) -> str:
        """The `actor_id` of the actor that made it."""
        return self._remote.owner

    @property
    def backend(self) -> Backend:
        """The path that transfers take from this proc. `BufferLostError` if that finds it gone."""
        return Transfer(self._remote.job).backend(self._remote)

    def read_into(self, dst: Data, *, timeout: float = TIMEOUT) -> Future[None]:
        """Copy all of the buffer to the start of `dst`. `ValueError` if that is too small."""
        copy = self._remote.plan_read([contiguous_region(dst)])
        return Transfer(self._remote.job, timeout).start_copies([copy])

    def write_from(self, src: Data, *, timeout: float = TIMEOUT) -> Future[None]:
        """Copy all of `src` to the start of the buffer. Leave `src` alone until that is done."""
        copy = self._remote.plan_write([contiguous_region(src)])
        return Transfer(self._remote.job, timeout).start_copies([copy])

    def drop(self, *, timeout: float = TIMEOUT) -> Future[None]:
        """End the buffer for every handle. Once that is done, nothing touches its memory."""
        return Transfer(self._remote.job, timeout).start_drop(self._remote)

    def __repr__(self) -> str:
        return str(self._remote)


class RDMAAction:
    """Transfers that run under one future, in the order that they were added.

    Example:
        RDMAAction().read_remote(local, first).write_remote(second, local).submit().get()
    """

    def __init__(self) -> None:
        self._steps: list[tuple[_Plan, Data]] = []
        self._job = ""

    def read_remote(self, dst: Data, src: RDMABuffer) -> Self:
        """Add `src.read_into(dst)`."""
        return self._add(self._remote_of(src).plan_read, dst)

    def write_remote(self, dst: RDMABuffer, src: Data) -> Self:
        """Add `dst.write_from(src)`."""
        return self._add(self._remote_of(dst).plan_write, src)

    def submit(self, *, timeout: float = TIMEOUT) -> Future[None]:
        """Run the transfers, up to the first that fails. It can be submitted again."""
        if not self._steps:
            return finished(None)
        copies = [plan([contiguous_region(local)]) for plan, local in self._steps]
        return Transfer(self._job, timeout).start_copies(copies)

    def _remote_of(self, buffer: RDMABuffer) -> RemoteBuffer:
        if not isinstance(buffer, RDMABuffer):
            raise TypeError(
                f"expected an RDMABuffer, not {type(buffer).__name__}; the destination comes first"
            )
        remote = buffer._remote  # noqa: SLF001 (this module's class)
        if self._steps and remote.job != self._job:
            raise RuntimeError(f"{buffer} belongs to another job than the action's other buffers")
        self._job = remote.job
        return remote

    def _add(self, plan: _Plan, local: Data) -> Self:
        """Check the copy now, but keep no address: a tensor's memory may move before `submit`."""
        plan([contiguous_region(local)])
        self._steps.append((plan, local))
        return self
