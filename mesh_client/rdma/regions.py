"""The bytes of a tensor or a memoryview, in host memory or on a GPU."""

# Much of torch has no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeAlias

from mesh_client.rdma.anchoring import anchor
from mesh_server.transport.bulk import memory

if TYPE_CHECKING:
    import torch

Data: TypeAlias = "torch.Tensor | memoryview | bytearray | bytes"


class HostRegion:
    """Memory that the kernel can copy."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self.address = memory.address_of(view) if view else 0
        self.size = len(view)
        self.writable = not view.readonly

    def settle(self) -> None:
        """Do nothing: no device is involved."""

    def read(self, offset: int, size: int) -> memoryview:
        """Return a view of some of its bytes."""
        return self._view[offset : offset + size]

    def write(self, offset: int, data: memoryview) -> None:
        """Replace some of its bytes."""
        memory.copy(self._view[offset : offset + len(data)], data)


class CudaRegion:
    """GPU memory. Copies go through pinned memory, on the stream that was current at the start."""

    address = 0
    writable = True

    def __init__(self, raw: torch.Tensor) -> None:
        import torch

        self._raw = raw
        self._stream = torch.cuda.current_stream(raw.device)
        self.size = raw.numel()

    def settle(self) -> None:
        """Wait for the kernels that are queued."""
        self._stream.synchronize()

    def read(self, offset: int, size: int) -> memoryview:
        """Return a copy of some of its bytes."""
        pinned = _pinned(size)
        self._copy(pinned, self._raw[offset : offset + size])
        return _view_of(pinned)

    def write(self, offset: int, data: memoryview) -> None:
        """Replace some of its bytes."""
        pinned = _pinned(len(data))
        memory.copy(_view_of(pinned), data)
        self._copy(self._raw[offset : offset + len(data)], pinned)

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        import torch

        with torch.cuda.stream(self._stream), torch.inference_mode():
            target.copy_(source)


Region: TypeAlias = HostRegion | CudaRegion


def is_tensor(value: object) -> bool:
    """Whether `value` is a tensor, without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def region_of(data: Any, *, lasting: bool = False) -> Region:
    """Return the memory of `data`. With `lasting`, a CPU tensor's cannot be moved."""
    if not is_tensor(data):
        return HostRegion(_bytes_of(data))
    raw = _raw_bytes(data)
    if raw.is_cuda:
        return CudaRegion(raw)
    region = HostRegion(_view_of(raw))
    if lasting:
        anchor(raw, region)
    return region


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


def _raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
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
    storage, size = tensor.untyped_storage(), tensor.nbytes
    start = int(tensor.storage_offset()) * tensor.element_size() if size else 0
    if storage.nbytes() < start + size:
        raise ValueError(
            f"the tensor needs {start + size:,} bytes, but its storage holds {storage.nbytes():,}"
        )
    with torch.utils._python_dispatch._disable_current_modes():
        raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return raw.set_(storage, start, (size,), (1,))


def _pinned(size: int) -> torch.Tensor:
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _view_of(raw: torch.Tensor) -> memoryview:
    return memory.view_at(raw.data_ptr(), raw.numel(), raw)
