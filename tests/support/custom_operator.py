"""An operator that exists only where this module has been imported."""

import torch


@torch.library.custom_op("mesh_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


@triple.register_fake
def _(x):
    return torch.empty_like(x)
