"""Keeps torch from freeing the memory of a CPU tensor that is lent out."""

# Much of torch has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

# `share_memory_()` and `torch.multiprocessing` move a storage by one of these, resizable or not.
_MOVES = ("_share_fd_cpu_", "_share_filename_cpu_")


def anchor(tensor: torch.Tensor, loan: object) -> None:
    """Forbid resizing its storage from now on, and moving it for as long as `loan` lives."""
    tensor.numpy()  # It is torch's only way to fix a storage's size.
    storage = tensor.untyped_storage()  # Torch keeps this one object for as long as the memory.
    loans = vars(storage).setdefault("_actormesh_loans", weakref.WeakSet())
    loans.add(loan)
    for name in _MOVES:
        setattr(storage, name, functools.partial(_move, weakref.ref(storage), name))


def _move(reference: weakref.ref[Any], name: str, *args: Any, **kwargs: Any) -> Any:
    storage: Any = reference()
    if storage._actormesh_loans and not storage.is_shared():
        raise RuntimeError(
            "this tensor is lent to an RDMABuffer, whose handles would be left with freed memory; "
            "call share_memory_() before lending it, or drop the buffer first"
        )
    return getattr(type(storage), name)(storage, *args, **kwargs)
