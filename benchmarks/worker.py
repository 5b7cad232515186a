"""What a worker does, on any system. Only the methods that use torch import it."""

import importlib
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.carriers import carrier, new_buffer, new_tensor

if TYPE_CHECKING:
    from torch import Tensor

BUFFER_BYTES = 256 * 2**20


def stamp(tensor: "Tensor", serial: int) -> "Tensor":
    """Make the tensor's checksum `PAGES + serial`, so that a stale copy is noticed."""
    tensor[-1, 0] = 1 + serial
    return tensor


def checksum(received: object, write: bool) -> int:
    """Read every page of the tensor that was sent. With `write`, change every page too."""
    column = carrier().unpack(received, write)[:, 0]
    return int(column.neg_().sum().neg() if write else column.sum())


def new_memory() -> memoryview:
    """Return `BUFFER_BYTES` whose pages have all been touched."""
    return memoryview(bytearray(b"\1") * BUFFER_BYTES)


def pss_of(process: str) -> int:
    """Return a process's proportional share of resident memory, in bytes. Zero if it has ended."""
    try:
        fields = Path("/proc", process, "smaps_rollup").read_text().split()
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return int(fields[fields.index("Pss:") + 1]) * 1024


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
        """Return this process's PSS."""
        return pss_of("self")

    def consume(self, received: object, write: bool) -> int:
        """Return the tensor's `checksum`."""
        return checksum(received, write)

    def echo_batch(self, batch: dict[str, object]) -> dict[str, object]:
        """Take the batch's values as tensors, and return them."""
        way = carrier()
        return {name: way.pack(way.unpack(value, False)) for name, value in batch.items()}

    def produce(self, serial: int) -> object:
        """Return a stamped tensor. It is allocated only once."""
        if self._tensor is None:
            self._tensor = new_tensor()
        return carrier().pack(stamp(self._tensor, serial))

    def allocate(self) -> None:
        """Get the memory that the next methods use."""
        self._memory = new_memory()

    def lend(self) -> Any:
        """Return an `RDMABuffer` of the memory. Not on Ray."""
        self._buffer = new_buffer(self._memory)
        return self._buffer

    def mark(self, value: int) -> None:
        """Set the first and the last byte of the memory."""
        self._memory[0] = self._memory[-1] = value

    def fetch(self, buffer: Any) -> list[int]:
        """Read a buffer into the memory, and return the first and the last byte."""
        buffer.read_into(self._memory, timeout=60).get()
        return [self._memory[0], self._memory[-1]]

    def as_array(self) -> Any:
        """Return the memory as a NumPy array, which is what Ray has in place of a buffer."""
        return importlib.import_module("numpy").frombuffer(self._memory, "uint8")

    def copy_in(self, array: Any) -> list[int]:
        """Do as `fetch`, from such an array."""
        self._memory[:] = array.data
        return [self._memory[0], self._memory[-1]]

    def join_ranks(self, pids: list[int], init_method: str) -> None:
        """Become the DDP rank that has this process's place in `pids`."""
        ddp = importlib.import_module("benchmarks.ddp")
        self._rank = ddp.Rank(pids.index(os.getpid()), len(pids), init_method)

    def train(self) -> float:
        """Take one step, and return the loss."""
        return self._rank.step()
