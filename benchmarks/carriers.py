"""The ways in which a large tensor can travel. `BENCH_CARRIER` names one, for every process.

Where a receiver gets memory that it must not write, it writes to a copy. That copy goes into a
tensor that it keeps, which is quicker than a new one.
"""

import functools
import importlib
import os
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

TENSOR_BYTES = 64 * 2**20
PAGE_BYTES = 4096
PAGES = TENSOR_BYTES // PAGE_BYTES


def new_tensor() -> "Tensor":
    """Return `TENSOR_BYTES` of ones, with a row for each page."""
    import torch

    return torch.ones(PAGES, PAGE_BYTES // torch.float32.itemsize, dtype=torch.float32)


def new_buffer(memory: object) -> Any:
    """Return an `RDMABuffer` of the system under test."""
    package = os.environ["BENCH_MESH_API"].partition(".")[0]
    return importlib.import_module(f"{package}.rdma").RDMABuffer(memory)


class Plain:
    """The tensor is the argument or the result, and its receiver may write it."""

    def pack(self, tensor: "Tensor") -> Any:
        """Return what to send."""
        return tensor

    def unpack(self, value: Any, write: bool) -> "Tensor":
        """Return the tensor for what was received."""
        return value

    @functools.cached_property
    def _kept(self) -> "Tensor":
        return new_tensor()


class Copied(Plain):
    """A receiver that writes makes a copy first."""

    def unpack(self, value: Any, write: bool) -> "Tensor":
        return self._kept.copy_(value) if write else value


class NumPy(Copied):
    """The tensor travels as an array, which may arrive read-only."""

    def __init__(self) -> None:
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    def pack(self, tensor: "Tensor") -> Any:
        return tensor.numpy()

    def unpack(self, value: Any, write: bool) -> "Tensor":
        import torch

        return super().unpack(torch.from_numpy(value), write)


class Lent(Plain):
    """The sender lends the tensor once, and each receiver reads it into a tensor of its own."""

    _lent: "tuple[Tensor, Any] | None" = None

    def pack(self, tensor: "Tensor") -> Any:
        if self._lent is None or self._lent[0] is not tensor:
            self._lent = tensor, new_buffer(_bytes_of(tensor))
        return self._lent[1]

    def unpack(self, value: Any, write: bool) -> "Tensor":
        value.read_into(_bytes_of(self._kept), timeout=60).get()
        return self._kept


def _bytes_of(tensor: "Tensor") -> "Tensor":
    import torch

    return tensor.view(torch.uint8).flatten()


@functools.cache
def carrier() -> Plain:
    """Return this process's carrier."""
    kinds = {"plain": Plain, "copied": Copied, "numpy": NumPy, "lent": Lent}
    return kinds[os.environ.get("BENCH_CARRIER", "plain")]()
