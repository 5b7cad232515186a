"""Kernels for the two operators that use a tensor's memory before they dispatch anything.

No subclass or mode can intercept those, so importing this puts a kernel ahead of torch's own.
Local tensors still run that one.
"""

from typing import Any

import torch

from mesh_client.tensor.inference import COMPOSITE

SPLIT_BY_TENSOR = torch.ops.aten.tensor_split.tensor_indices_or_sections

CAN_SET_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default  # noqa: SLF001
"""What torch asks before `tensor.data = other` takes over the other's memory."""


def _split(tensor: torch.Tensor, indices: torch.Tensor, dim: int = 0) -> Any:
    if type(indices) is torch.Tensor:
        return SPLIT_BY_TENSOR._op_dk(COMPOSITE, tensor, indices, dim)
    return SPLIT_BY_TENSOR.decompose(tensor, indices, dim)  # The Python version reads by `item()`.


def can_set_data(tensor: torch.Tensor, other: torch.Tensor) -> Any:
    """Answer as torch does, but raise if a local tensor would be left without memory."""
    if hasattr(other, "shard_ref") and not hasattr(tensor, "shard_ref"):
        raise RuntimeError(
            "a distributed tensor cannot become the .data of a local one; "
            "make that tensor under activate(), or use fetch_shard"
        )
    return CAN_SET_DATA._op_dk(COMPOSITE, tensor, other)


_library = torch.library.Library("aten", "IMPL")  # Its kernels last as long as it does.
for _key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
    _library.impl(SPLIT_BY_TENSOR, _split, _key)
    _library.impl(CAN_SET_DATA, can_set_data, _key)
