"""Pickles torch tensors with out-of-band buffers, which torch's own reducers do not yield.

Nothing here imports torch until it meets a tensor, and nothing needs NumPy. Pickles name the
`_rebuild` functions, so both ends need the same version of this module.
"""

from __future__ import annotations

import copyreg
import functools
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mesh_server.transport.bulk.memory import ADDRESS_SPACE
from mesh_server.transport.codec.storages import (
    MIN_OUT_OF_BAND,
    Arrivals,
    Departures,
    View,
    storage_key,
)

if TYPE_CHECKING:
    import torch

CONSTANT_TYPES = frozenset({"memory_format", "qscheme"})
"""The types in `torch` whose own reducers work only if some module happens to hold their names."""


class _Call:
    """Is unpickled as `function(*args)`."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class TensorReducer:
    """Reduces the tensors of one message. Views of one storage stay tied."""

    __slots__ = ("_in_band", "_torch", "departures")

    def __init__(self, torch_module: Any) -> None:
        self._torch = torch_module
        self._in_band: dict[tuple[int, int], torch.Tensor] = {}
        """The small tensors that are in the pickle itself, by the key of their storage."""
        self.departures: Departures | None = None
        """The other tensors, if there are any. Their buffers must be filled after pickling."""

    def reduce(self, tensor: torch.Tensor) -> Any:
        """Return what `Pickler.reducer_override` should: `NotImplemented` leaves it to torch.

        A small, plain tensor that fills its storage is the common case, and takes a short cut: it
        can go at once, since any view of it that comes later is a view of these very bytes.
        """
        torch = self._torch
        if (
            type(tensor) is torch.Tensor
            and tensor.is_cpu
            and tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
            and not (tensor.__dict__ or tensor.is_conj() or tensor.is_neg())
            and 0 < (size := tensor.nbytes) < MIN_OUT_OF_BAND
            and tensor.is_contiguous()
        ):
            storage, start = tensor.untyped_storage(), tensor.data_ptr()
            key = start, size
            if (
                start
                and key == (storage.data_ptr(), storage.nbytes())
                and not (self.departures and self.departures.has(storage))
                and self._in_band.setdefault(key, tensor) is tensor
            ):
                data = ADDRESS_SPACE[start : start + size].tobytes()
                layout = tuple(tensor.shape), tensor.stride(), _name_of(tensor.dtype)
                return rebuild_small, (data, *layout)
        return self._reduce_any(tensor)

    def _reduce_any(self, tensor: torch.Tensor) -> Any:
        torch, kind = self._torch, type(tensor)
        if _pickles_itself(kind):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            if tensor.is_nested or not (tensor.is_cpu or tensor.is_cuda):
                return NotImplemented
            if tensor.is_quantized:
                return _reduce_quantized(tensor)
            if tensor.layout is torch.strided:
                plain, flags = self._reduce_strided(tensor), (tensor.is_conj(), tensor.is_neg())
            else:
                plain, flags = (_rebuild_sparse, _describe_sparse(tensor)), (False, False)
            traits = (None if kind is torch.Tensor else kind, tensor.requires_grad, *flags)
        reduced = (_rebuild_tensor, (_Call(*plain), *traits)) if any(traits) else plain
        state = tensor.__getstate__()
        if not state:
            return reduced
        custom = kind.__setstate__ is not torch.Tensor.__setstate__
        return *reduced, state, None, None, None if custom else _rebuild_attributes

    def _reduce_strided(self, tensor: torch.Tensor) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        # A gradient that autograd knows to be zero has no memory.
        if tensor._is_zerotensor():  # noqa: SLF001 (torch's own)
            tensor = tensor.clone()
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        view = View(_name_of(tensor.dtype), tensor.element_size(), *layout)
        size, storage = view.end - view.start, tensor.untyped_storage()
        check_storage(tensor, size)
        if size and (base := self._in_band.get(storage_key(storage))) is not None:
            return _rebuild_view, (base, *view)
        self.departures = self.departures or Departures()
        return _rebuild_strided, self.departures.add(storage, view)


@functools.cache
def _name_of(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def reduce_constant(constant: object) -> tuple[Any, ...]:
    """Reduce a constant such as `torch.preserve_format`."""
    return _rebuild_constant, (_name_of(constant),)


def _pickles_itself(kind: type[torch.Tensor]) -> bool:
    """Say whether a subclass has its own reducer, or wraps other tensors instead of a storage."""
    import torch

    return kind is not torch.Tensor and (
        kind.__reduce_ex__ not in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
        or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or kind in copyreg.dispatch_table
    )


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


@functools.cache
def _rebuild_constant(name: str) -> Any:
    import torch

    return getattr(torch, name)


@functools.cache
def _allocator() -> Callable[..., torch.Tensor]:
    """Return the `empty_strided` of compiled code, which skips argument parsing and dispatch."""
    allocate: Callable[..., torch.Tensor] = _rebuild_constant(
        "_C"
    )._dynamo.guards._empty_strided_cpu
    return allocate


def rebuild_small(
    data: bytes, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str
) -> torch.Tensor:
    """Rebuild a tensor that took the short cut."""
    tensor = _allocator()(shape, strides, _rebuild_constant(dtype))
    start = tensor.data_ptr()
    ADDRESS_SPACE[start : start + tensor.nbytes] = data
    return tensor


def _rebuild_view(base: torch.Tensor, *view: Any) -> torch.Tensor:
    return View(*view).on(base.untyped_storage())


def _rebuild_strided(arrivals: Arrivals, index: int, data: bytearray | memoryview) -> torch.Tensor:
    return arrivals.take(index, data)


def _rebuild_sparse(build: Callable[..., torch.Tensor], args: tuple[Any, ...]) -> torch.Tensor:
    import torch

    tensor = build(*args)
    # torch keeps every sparse tensor that it rebuilds in a list, until this call.
    torch._utils._validate_loaded_sparse_tensors()
    return tensor


def _rebuild_tensor(
    tensor: torch.Tensor,
    subclass: type[torch.Tensor] | None,
    requires_grad: bool,
    conj: bool,
    neg: bool,
) -> torch.Tensor:
    import torch

    if conj:
        torch._C._set_conj(tensor, True)
    if neg:
        torch._C._set_neg(tensor, True)
    if subclass is not None:
        return torch.Tensor._make_subclass(subclass, tensor, requires_grad)
    return tensor.requires_grad_() if requires_grad else tensor


def _rebuild_attributes(tensor: torch.Tensor, state: object) -> None:
    import torch

    torch._utils._set_obj_state(tensor, state)
