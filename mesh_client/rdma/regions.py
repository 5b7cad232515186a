"""The bytes of a tensor or a memoryview, in host memory or on a GPU."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import TYPE_CHECKING, Any, TypeAlias

from mesh_server.agent.buffer_registry import Region
from mesh_server.transport.bulk import memory
from mesh_server.transport.codec.tensors import check_storage, raw_bytes

if TYPE_CHECKING:
    import torch

Data: TypeAlias = "torch.Tensor | memoryview | bytearray | bytes"

# `share_memory_()` and `torch.multiprocessing` move a storage by one of these, resizable or not.
_MOVING_METHODS = ("_share_fd_cpu_", "_share_filename_cpu_")


class HostRegion(Region):
    """Memory that the kernel can copy."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self.address = memory.address_of(view) if view else 0
        self.size = len(view)
        self.writable = not view.readonly

    def synchronize(self) -> None:
        """Do nothing: no device is involved."""

    def read(self, offset: int, size: int) -> memoryview:
        return self._view[offset : offset + size]

    def write(self, offset: int, data: memoryview) -> None:
        memory.copy(self._view[offset : offset + len(data)], data)


class CudaRegion(Region):
    """GPU memory. Copies go through pinned memory, on the stream that was current at the start."""

    address = 0
    writable = True

    def __init__(self, raw: torch.Tensor) -> None:
        import torch

        self._raw = raw
        self._stream = torch.cuda.current_stream(raw.device)
        self.size = raw.numel()

    def synchronize(self) -> None:
        self._stream.synchronize()

    def read(self, offset: int, size: int) -> memoryview:
        pinned = _pinned(size)
        self._copy(pinned, self._raw[offset : offset + size])
        return _view_of(pinned)

    def write(self, offset: int, data: memoryview) -> None:
        pinned = _pinned(len(data))
        memory.copy(_view_of(pinned), data)
        self._copy(self._raw[offset : offset + len(data)], pinned)

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        import torch

        with torch.cuda.stream(self._stream), torch.inference_mode():
            target.copy_(source)


def is_tensor(value: object) -> bool:
    """Whether `value` is a tensor, without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def region_of(data: Any, *, is_registered: bool = False) -> Region:
    """Return the memory of `data`. With `is_registered`, torch cannot move a CPU tensor's."""
    if not is_tensor(data):
        return HostRegion(_bytes_of(data))
    raw = _checked_bytes(data)
    if raw.is_cuda:
        return CudaRegion(raw)
    region = HostRegion(_view_of(raw))
    if is_registered:
        _keep_in_place(raw, region)
    return region


def _keep_in_place(tensor: torch.Tensor, region: Region) -> None:
    """Forbid resizing a tensor's storage from now on, and moving it while `region` lives."""
    tensor.numpy()  # It is torch's only way to fix a storage's size.
    storage = tensor.untyped_storage()  # Torch keeps this one object for as long as the memory.
    vars(storage).setdefault("actormesh_regions", weakref.WeakSet()).add(region)
    for name in _MOVING_METHODS:
        setattr(storage, name, functools.partial(_guarded_move, weakref.ref(storage), name))


def _guarded_move(reference: weakref.ref[Any], name: str, *args: Any, **kwargs: Any) -> Any:
    storage: Any = reference()
    if storage.actormesh_regions and not storage.is_shared():
        raise RuntimeError(
            "this tensor is registered as an RDMABuffer, whose handles would be left with freed "
            "memory; call share_memory_() before registering it, or drop the buffer first"
        )
    return getattr(type(storage), name)(storage, *args, **kwargs)


def _bytes_of(data: Any) -> memoryview:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"expected a tensor or a memoryview, not {type(data).__name__}") from None
    if not view.c_contiguous:
        raise ValueError(f"the memory must be contiguous, but has the strides {view.strides}")
    if "O" in view.format:
        raise ValueError("the memory holds Python objects, which mean nothing in another process")
    whole = memory.view_at(memory.address_of(view) if view.nbytes else 0, view.nbytes, view)
    return whole.toreadonly() if view.readonly else whole


def _checked_bytes(tensor: torch.Tensor) -> torch.Tensor:
    import torch

    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(
            f"expected a dense tensor on a CPU or a CUDA device, not a {type(tensor).__name__} "
            f"with the layout {tensor.layout} on {tensor.device}"
        )
    if tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        raise ValueError("the bytes of a quantized, conjugated or negated view are not its values")
    if not tensor.is_contiguous():
        raise ValueError(
            f"the tensor must be contiguous, but has the shape {tuple(tensor.shape)} and the "
            f"strides {tensor.stride()}"
        )
    check_storage(tensor, tensor.nbytes)
    with torch.utils._python_dispatch._disable_current_modes():
        return raw_bytes(tensor, tensor.nbytes)


def _pinned(size: int) -> torch.Tensor:
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _view_of(raw: torch.Tensor) -> memoryview:
    return memory.view_at(raw.data_ptr(), raw.numel(), raw)
