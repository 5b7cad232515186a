"""A tensor's shape, strides, dtype and device, which is all that the controller knows of it."""

from typing import Any, NamedTuple, Self

import torch
from torch.utils import _pytree as pytree

META = torch.device("meta")


class Layout(NamedTuple):
    """A tensor without its values. `capacity` is the size of its storage, in bytes.

    A meta tensor counts as a CUDA one, since a controller without a GPU uses "meta" for "cuda".
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    capacity: int
    dtype: torch.dtype
    device: str
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        """Describe a dense tensor. Any other raises `NotImplementedError`."""
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NotImplementedError(
                "sparse, nested and quantized tensors cannot be distributed; "
                "keep them inside a @remote function"
            )
        return cls(
            tuple(tensor.shape),
            tensor.stride(),
            int(tensor.storage_offset()),
            tensor.untyped_storage().nbytes(),
            tensor.dtype,
            "cuda:0" if tensor.device.type in ("cuda", "meta") else tensor.device.type,
            tensor.is_conj(),
            tensor.is_neg(),
        )

    @classmethod
    def dense(cls, shape: tuple[int, ...], dtype: torch.dtype, device: str) -> Self:
        """Describe a new contiguous tensor."""
        strides, count = [], 1
        for size in reversed(shape):
            strides.append(count)
            count *= max(size, 1)
        return cls(shape, tuple(reversed(strides)), 0, count * dtype.itemsize, dtype, device)

    def empty(self, device: str | torch.device) -> torch.Tensor:
        """Return an uninitialized tensor that is laid out like this."""
        storage = torch.empty(self.capacity // self.dtype.itemsize, dtype=self.dtype, device=device)
        return self.set_flags(storage.as_strided(self.shape, self.strides, self.offset))

    def set_flags(self, tensor: torch.Tensor) -> torch.Tensor:
        """Give `tensor` this layout's flags for lazy conjugation and negation."""
        if self.is_conj:
            torch._C._set_conj(tensor, True)
        if self.is_neg:
            torch._C._set_neg(tensor, True)
        return tensor

    def conform(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor` with this layout's strides and dtype, copying it if need be.

        A kernel may choose other strides than shape inference predicted.
        """
        if tensor.dtype is self.dtype and tensor.stride() == self.strides:
            return tensor
        if tensor.shape != self.shape:  # A kernel's scratch space, which only it reads.
            return tensor
        steps = zip(self.shape, self.strides, tensor.stride(), strict=True)
        differing = [ours for size, ours, theirs in steps if size > 1 and ours != theirs]
        if tensor.dtype is self.dtype and not differing:
            return tensor.as_strided(self.shape, self.strides)
        if any(size > 1 and not step for size, step in zip(self.shape, self.strides, strict=True)):
            return tensor
        return self.empty(tensor.device).copy_(tensor)

    def __str__(self) -> str:
        return f"shape={self.shape}, dtype={self.dtype}, device={self.device.partition(':')[0]}"


NO_LAYOUT = Layout.dense((), torch.uint8, "cpu")
"""The layout of a value that the procs keep, but that is not a tensor."""


def spec_of(result: object) -> Any:
    """Return a function's result, with each tensor in it replaced by the set `{layout}`."""
    return pytree.tree_map_only(torch.Tensor, lambda each: {Layout.of(each)}, result)
