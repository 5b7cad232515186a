"""The bytes of one tensor or memoryview, in host memory or on a GPU."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from mesh_server.transport.bulk import memory
from mesh_server.transport.bulk.layout import HOST, Piece, SharedFile
from mesh_server.transport.codec.tensors import check_storage, raw_bytes

if TYPE_CHECKING:
    import torch

Data: TypeAlias = "torch.Tensor | memoryview | bytearray | bytes"

Order: TypeAlias = tuple[int, ...]
"""A tensor's dimensions as its bytes travel, outermost first. Empty for row-major."""

_MIN_LONG_RUN = 512  # With shorter runs, torch gathers faster than the kernel does.
_FEW_RUNS = 64


class Region:
    """Contiguous host memory. It keeps `holder`, the view or the storage, alive."""

    __slots__ = ("holder", "piece", "writable")

    file: SharedFile | None = None
    """The file that it lies in, if other processes can map that."""

    def __init__(self, piece: Piece, holder: Any, writable: bool) -> None:
        self.piece = piece
        self.holder = holder
        self.writable = writable

    @property
    def has_long_runs(self) -> bool:
        """Whether it is worth copying run by run."""
        piece = self.piece
        return piece.run >= _MIN_LONG_RUN or piece.size <= _FEW_RUNS * piece.run

    def synchronize(self) -> None:
        """Wait for the work that a device has queued."""

    def copy(self, offset: int, view: memoryview, *, write: bool) -> None:
        """Copy some of its bytes to `view`, or with `write` from there."""
        own = memory.view_at(self.piece.address + offset, len(view), self.holder)
        memory.copy(*((own, view) if write else (view, own)))


class StridedRegion(Region):
    """A tensor whose bytes torch gathers and scatters."""

    __slots__ = ("_runs", "_word")

    def __init__(self, piece: Piece, tensor: torch.Tensor, writable: bool) -> None:
        import torch

        super().__init__(piece, tensor.untyped_storage(), writable)
        counts, strides = zip(*piece.dims, (piece.run, 1), strict=True)
        with torch.utils._python_dispatch._disable_current_modes():
            self._runs = raw_bytes(tensor, piece.extent).as_strided(counts, strides)
        self._word = {2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}.get(
            tensor.element_size(), torch.uint8
        )

    def copy(self, offset: int, view: memoryview, *, write: bool) -> None:
        import torch

        address = memory.address_of(view)
        with torch.inference_mode():
            for box in _boxes(self._runs, offset, offset + len(view)):
                flat = memory.view_at(address, box.numel(), view)
                address += len(flat)
                # Torch copies whole elements several times faster than their bytes.
                words = box.view(self._word) if box.shape[-1] == self.piece.run else box
                self._copy_box(words, torch.frombuffer(flat, dtype=words.dtype), write)

    def _copy_box(self, box: torch.Tensor, flat: torch.Tensor, write: bool) -> None:
        if write:
            box.copy_(flat.view(box.shape))
        else:
            flat.view(box.shape).copy_(box)


class CudaRegion(StridedRegion):
    """GPU memory. Copies go through pinned memory, on the stream that was current at the start."""

    __slots__ = ("_stream",)

    def __init__(self, piece: Piece, tensor: torch.Tensor, writable: bool) -> None:
        import torch

        super().__init__(piece, tensor, writable)
        self._stream = torch.cuda.current_stream(tensor.device)

    def synchronize(self) -> None:
        with self._on_its_device():
            self._stream.synchronize()

    def _copy_box(self, box: torch.Tensor, flat: torch.Tensor, write: bool) -> None:
        import torch

        with self._on_its_device():
            pinned = torch.empty(flat.shape, dtype=flat.dtype, device="cpu", pin_memory=True)
            super()._copy_box(box, pinned.copy_(flat) if write else pinned, write)
            if not write:
                flat.copy_(pinned)

    @contextlib.contextmanager
    def _on_its_device(self) -> Iterator[None]:
        """A new thread starts on device 0, where even pinning memory would create a context."""
        import torch

        with torch.cuda.device(self.piece.device), torch.cuda.stream(self._stream):
            yield


def is_tensor(value: object) -> bool:
    """Whether `value` is a tensor, without importing torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def contiguous_region(data: Any) -> Region:
    """Return the memory of a tensor or a memoryview, or raise `ValueError` if it has gaps."""
    if not is_tensor(data):
        return _view_region(data)
    region = tensor_region(data, ())
    if not data.is_contiguous():
        raise ValueError(
            f"the tensor must be contiguous, but has the shape {tuple(data.shape)} and the "
            f"strides {data.stride()}; a TensorBundle takes such tensors"
        )
    return region


def memory_order(tensor: torch.Tensor) -> Order:
    """Return the order in which a tensor's runs are longest. Expanded dimensions come first."""
    _check_plain(tensor)
    if tensor.is_contiguous():
        return ()
    strides = tensor.stride()
    return tuple(sorted(range(len(strides)), key=lambda dim: -(strides[dim] or math.inf)))


def tensor_region(tensor: torch.Tensor, order: Order) -> Region:
    """Return a tensor's memory, with its elements in `order`."""
    _check_plain(tensor)
    size, device = tensor.nbytes, HOST if tensor.is_cpu else tensor.get_device()
    if not size or (not order and tensor.is_contiguous()):
        piece = Piece(tensor.data_ptr(), size, size, (), device if size else HOST)
        check_storage(tensor, size)
    else:
        piece = Piece(tensor.data_ptr(), size, *_runs_of(tensor, order), device)
        check_storage(tensor, piece.extent)
    if piece.device == HOST and not piece.dims:
        return Region(piece, tensor.untyped_storage(), True)
    kind = StridedRegion if device == HOST else CudaRegion
    return kind(piece, tensor, not _may_overlap(piece))


def _runs_of(tensor: torch.Tensor, order: Order) -> tuple[int, tuple[tuple[int, int], ...]]:
    """Return a piece's `run` and `dims`, merging the dimensions that continue each other."""
    width, shape, strides = tensor.element_size(), tensor.shape, tensor.stride()
    dims = [(width, 1)]
    for dim in reversed(order or range(len(shape))):
        count, stride = shape[dim], strides[dim] * width
        if stride == dims[-1][0] * dims[-1][1]:
            dims[-1] = dims[-1][0] * count, dims[-1][1]
        elif count > 1:
            dims.append((count, stride))
    return dims[0][0], tuple(reversed(dims[1:]))


def _may_overlap(piece: Piece) -> bool:
    """Whether two elements can share an address, as after `expand` or `unfold`."""
    reach = piece.run
    for count, stride in sorted(piece.dims, key=lambda dim: dim[1]):
        if stride < reach:
            return True
        reach += (count - 1) * stride
    return False


def _boxes(whole: torch.Tensor, start: int, stop: int) -> Sequence[torch.Tensor]:
    """Cut a range of a tensor's elements, counted in row-major order, into a few views."""
    row = math.prod(whole.shape[1:])
    (first, skipped), (last, extra) = divmod(start, row), divmod(stop, row)
    if first == last:
        return _boxes(whole[first], skipped, extra) if skipped < extra else []
    head = _boxes(whole[first], skipped, row) if skipped else []
    rows = whole[first + bool(skipped) : last]
    tail = _boxes(whole[last], 0, extra) if extra else []
    return [*head, *([rows] if len(rows) else []), *tail]


def _view_region(data: Any) -> Region:
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"expected a tensor or a memoryview, not {type(data).__name__}") from None
    if not view.c_contiguous:
        raise ValueError(f"the memory must be contiguous, but has the strides {view.strides}")
    if "O" in view.format:
        raise ValueError("the memory holds Python objects, which mean nothing in another process")
    size = view.nbytes
    return Region(
        Piece(memory.address_of(view) if size else 0, size, size), view, not view.readonly
    )


def _check_plain(tensor: torch.Tensor) -> None:
    torch = sys.modules["torch"]  # An import statement would cost a tenth of a bundle's checks.
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    if is_wrapper or not is_dense or not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(
            f"expected a dense tensor on a CPU or a CUDA device, not a {type(tensor).__name__} "
            f"with the layout {tensor.layout} on {tensor.device}"
        )
    if tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        raise ValueError("the bytes of a quantized, conjugated or negated view are not its values")
