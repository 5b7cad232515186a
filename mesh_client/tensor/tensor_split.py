"""Lets `tensor_split` take its indices from a distributed tensor.

torch's kernel reads their memory before it dispatches anything, which no subclass or mode can
intercept. So importing this puts a kernel ahead of it, for that one overload.
"""

from typing import Any

import torch

from mesh_client.tensor.inference import COMPOSITE

BY_TENSOR = torch.ops.aten.tensor_split.tensor_indices_or_sections


def _split(tensor: torch.Tensor, indices: torch.Tensor, dim: int = 0) -> Any:
    if type(indices) is torch.Tensor:
        return BY_TENSOR._op_dk(COMPOSITE, tensor, indices, dim)
    return BY_TENSOR.decompose(tensor, indices, dim)  # torch's Python version reads by `item()`.


_library = torch.library.Library("aten", "IMPL")  # Its kernels last as long as it does.
for _key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
    _library.impl(BY_TENSOR, _split, _key)
