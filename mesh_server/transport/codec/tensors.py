"""Pickles torch tensors with out-of-band buffers, which torch's own reducers do not yield.

Nothing here imports torch until it meets a tensor, and nothing needs NumPy. Pickles name the
`_rebuild` functions, so both ends need the same version of this module.
"""

from __future__ import annotations

import copyreg
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mesh_server.transport.bulk import memory

if TYPE_CHECKING:
    import torch


class _Span:
    """A run of a storage's bytes. Tensors that are pickled with one span arrive sharing it."""

    def __init__(self, tensor: torch.Tensor, size: int) -> None:
        self._tensor = tensor
        self._size = size

    def __reduce__(self) -> tuple[Any, ...]:
        tensor, size = self._tensor, self._size
        cuda_index = tensor.device.index if tensor.is_cuda else None
        if not size:
            return _rebuild_storage, (b"", cuda_index)
        if tensor.is_cuda:
            tensor = raw_bytes(tensor, size).cpu()
        view = memory.view_at(tensor.data_ptr(), size, tensor.untyped_storage())
        return _rebuild_storage, (pickle.PickleBuffer(view), cuda_index)


class TensorReducer:
    """Reduces the tensors of one message. Those that cover the same bytes stay tied."""

    def __init__(self) -> None:
        self._spans: dict[object, _Span] = {}
        # Each entry keeps its original, or another tensor could take over the address in its key.
        self._compacted: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}

    def reduce(self, tensor: torch.Tensor) -> Any:
        """Return what `Pickler.reducer_override` should: `NotImplemented` leaves it to torch."""
        import torch

        kind = type(tensor)
        if _pickles_itself(kind):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            if tensor.is_nested or tensor.device.type not in ("cpu", "cuda"):
                return NotImplemented
            if tensor.is_quantized:
                return _reduce_quantized(tensor)
            dense = tensor.layout is torch.strided
            build = _rebuild_strided if dense else _rebuild_sparse
            parts = self._describe(tensor) if dense else _describe_sparse(tensor)
            args = (build, parts, None if kind is torch.Tensor else kind, tensor.requires_grad)
        state = tensor.__getstate__()
        if not state:
            return _rebuild_tensor, args
        custom = kind.__setstate__ is not torch.Tensor.__setstate__
        return _rebuild_tensor, args, state, None, None, None if custom else _rebuild_attributes

    def _describe(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        size = _extent(tensor) * tensor.element_size()
        check_storage(tensor, size)
        if not tensor.is_contiguous() and _has_gaps(tensor):
            tensor = self._compact(tensor)
            size = _extent(tensor) * tensor.element_size()
        span = _Span(tensor, size)
        if size:
            span = self._spans.setdefault((tensor.device, tensor.data_ptr(), size), span)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return span, dtype, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg()

    def _compact(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor without its gaps, keeping its order of dimensions and its expansions."""
        layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        key = (tensor.device, tensor.data_ptr(), layout)
        if key not in self._compacted:
            self._compacted[key] = tensor, _unexpanded(tensor).clone().expand(tensor.shape)
        return self._compacted[key][1]


def _pickles_itself(kind: type[torch.Tensor]) -> bool:
    """Say whether a subclass has its own reducer, or wraps other tensors instead of a storage."""
    import torch

    return kind is not torch.Tensor and (
        kind.__reduce_ex__ not in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or kind in copyreg.dispatch_table
    )


def _extent(tensor: torch.Tensor) -> int:
    """Count the storage's elements from the tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    strides = tensor.stride()
    shape = [n if step else 1 for n, step in zip(tensor.shape, strides, strict=True)]
    return tensor.detach().as_strided(shape, strides)


def _has_gaps(tensor: torch.Tensor) -> bool:
    return _extent(tensor) > _unexpanded(tensor).numel()


def check_storage(tensor: torch.Tensor, size: int) -> None:
    """Refuse a tensor whose storage was freed or shrunk under it, as sharded training does."""
    needed = tensor.storage_offset() * tensor.element_size() + size
    held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    if size and held < needed:
        raise ValueError(f"the tensor needs {needed:,} bytes, but its storage holds {held:,}")


def raw_bytes(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Return a `uint8` view of `size` bytes of a tensor's storage, from its first element."""
    import torch

    start = tensor.storage_offset() * tensor.element_size() if size else 0
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return raw.set_(tensor.untyped_storage(), start, (size,), (1,))


def _describe_sparse(tensor: torch.Tensor) -> tuple[Any, ...]:
    import torch

    return tuple(torch.Tensor._reduce_ex_internal(tensor.detach(), pickle.HIGHEST_PROTOCOL))


def _reduce_quantized(tensor: torch.Tensor) -> Any:
    """Use torch's own reducer, but on a copy if the tensor views only part of its storage."""
    if tensor.untyped_storage().nbytes() <= tensor.numel() * tensor.element_size():
        return NotImplemented
    own = tensor.clone()
    vars(own).update(vars(tensor))
    return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _arrival_device(cuda_index: int | None) -> torch.device:
    import torch

    if cuda_index is None or not torch.cuda.is_available():
        return torch.device("cpu")
    present = cuda_index < torch.cuda.device_count()
    return torch.device("cuda", cuda_index if present else torch.cuda.current_device())


def _rebuild_storage(data: bytes | memoryview, cuda_index: int | None) -> torch.UntypedStorage:
    """Wrap a view of a segment without copying. Copy other data into a resizable storage."""
    import torch

    device = _arrival_device(cuda_index)
    if not data:
        return torch.UntypedStorage(0, device=device)
    if isinstance(data, memoryview) or device.type == "cuda":
        return torch.frombuffer(data, dtype=torch.uint8).to(device).untyped_storage()
    storage = torch.UntypedStorage(len(data), device=device)
    memory.copy(memory.view_at(storage.data_ptr(), len(data), storage), memoryview(data))
    return storage


def _rebuild_strided(
    storage: torch.UntypedStorage,
    dtype: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    conj: bool,
    neg: bool,
) -> torch.Tensor:
    import torch

    tensor = torch.empty(0, dtype=getattr(torch, dtype), device=storage.device)
    tensor.set_(storage, 0, shape, strides)
    if conj:
        torch._C._set_conj(tensor, True)
    if neg:
        torch._C._set_neg(tensor, True)
    return tensor


def _rebuild_sparse(build: Callable[..., torch.Tensor], args: tuple[Any, ...]) -> torch.Tensor:
    import torch

    tensor = build(*args)
    # torch keeps every sparse tensor that it rebuilds in a list, until this call.
    torch._utils._validate_loaded_sparse_tensors()
    return tensor


def _rebuild_tensor(
    build: Callable[..., torch.Tensor],
    args: tuple[Any, ...],
    subclass: type[torch.Tensor] | None,
    requires_grad: bool,
) -> torch.Tensor:
    import torch

    tensor = build(*args)
    if subclass is not None:
        return torch.Tensor._make_subclass(subclass, tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_attributes(tensor: torch.Tensor, state: object) -> None:
    import torch

    torch._utils._set_obj_state(tensor, state)
