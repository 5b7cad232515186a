"""What a worker does, on any system. Only the methods that use torch import it."""

import importlib
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

TENSOR_BYTES = 64 * 2**20
PAGE_BYTES = 4096
PAGES = TENSOR_BYTES // PAGE_BYTES
BUFFER_BYTES = 256 * 2**20


def new_tensor() -> "Tensor":
    """Return `TENSOR_BYTES` of ones, with a row for each page."""
    import torch

    return torch.ones(PAGES, PAGE_BYTES // torch.float32.itemsize, dtype=torch.float32)


def stamp(tensor: "Tensor", serial: int) -> "Tensor":
    """Make the tensor's checksum `PAGES + serial`, so that a stale copy is noticed."""
    tensor[-1, 0] = 1 + serial
    return tensor


def checksum(tensor: "Tensor", write: bool) -> int:
    """Read every page. With `write`, change every page too."""
    column = tensor[:, 0]
    return int(column.neg_().sum().neg() if write else column.sum())


def new_memory() -> memoryview:
    """Return `BUFFER_BYTES` whose pages have all been touched."""
    return memoryview(bytearray(b"\1") * BUFFER_BYTES)


class Worker:
    """Each adapter makes an actor of this class, with an endpoint for each public method."""

    _tensor: "Tensor | None" = None
    _memory: memoryview

    def echo(self, value: int) -> int:
        """Return the argument."""
        return value

    def pid(self, use_torch: bool) -> int:
        """Return the process id; with `use_torch`, by way of a torch operator."""
        if not use_torch:
            return os.getpid()
        import torch

        return int(torch.tensor([os.getpid(), 0]).sum())

    def hang(self, sign: Path) -> None:
        """Create the file `sign`, and never return."""
        sign.touch()
        threading.Event().wait()

    def pss(self) -> int:
        """Return the process's proportional share of resident memory, in bytes."""
        fields = Path("/proc/self/smaps_rollup").read_text().split()
        return int(fields[fields.index("Pss:") + 1]) * 1024

    def consume(self, tensor: "Tensor", write: bool) -> int:
        """Return the tensor's `checksum`."""
        return checksum(tensor, write)

    def produce(self, serial: int) -> "Tensor":
        """Return a stamped tensor. It is allocated only once."""
        if self._tensor is None:
            self._tensor = new_tensor()
        return stamp(self._tensor, serial)

    def allocate(self) -> None:
        """Get the memory that the next three methods use."""
        self._memory = new_memory()

    def lend(self) -> Any:
        """Return an `RDMABuffer` of the memory. Not on Ray."""
        package = os.environ["BENCH_MESH_API"].partition(".")[0]
        self._buffer = importlib.import_module(f"{package}.rdma").RDMABuffer(self._memory)
        return self._buffer

    def mark(self, value: int) -> None:
        """Set the first and the last byte of the memory."""
        self._memory[0] = self._memory[-1] = value

    def fetch(self, buffer: Any) -> list[int]:
        """Read a buffer into the memory, and return the first and the last byte."""
        buffer.read_into(self._memory, timeout=60).get()
        return [self._memory[0], self._memory[-1]]
