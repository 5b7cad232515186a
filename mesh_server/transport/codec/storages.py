"""Decides which bytes of their storages a message's tensors take along, and rebuilds those.

Views of one storage that overlap or touch arrive in one storage, so they stay tied. The rest of
their base stays behind. Which views those are is known only once the whole value is pickled. So
each view reserves an out-of-band buffer, and `Departures.fill` gives the buffers their contents.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from mesh_server.devices.current import proc_device
from mesh_server.transport.bulk import memory

if TYPE_CHECKING:
    import torch

MIN_OUT_OF_BAND = 64 << 10
"""Smaller buffers are copied by the receiver, so they pin no segment."""

RESERVED = bytearray()
"""Stands in for an out-of-band buffer until the value has been pickled."""


class View(NamedTuple):
    """Where a tensor's elements lie in its storage. `offset` and `strides` count elements."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def start(self) -> int:
        """The position of its first byte."""
        return self.offset * self.itemsize

    @property
    def end(self) -> int:
        """The position after its last byte."""
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return self.start if 0 in self.shape else (self.offset + last + 1) * self.itemsize

    @property
    def size(self) -> int:
        """The bytes of its elements, counting an expanded dimension once."""
        size = self.itemsize
        for n, step in zip(self.shape, self.strides, strict=True):
            size *= n if step else min(n, 1)
        return size

    def unexpanded(self) -> View:
        """Return it with one element along each expanded dimension."""
        shape = tuple(n if step else 1 for n, step in zip(self.shape, self.strides, strict=True))
        return self._replace(shape=shape)

    def packed(self) -> View:
        """Return it without gaps, keeping its order of dimensions and its expansions."""
        strides, count = list(self.strides), 1
        for dim in sorted(range(len(strides)), key=lambda dim: (self.strides[dim], -dim)):
            if strides[dim]:
                strides[dim], count = count, count * self.shape[dim]
        return self._replace(strides=tuple(strides), offset=0)

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """Return the tensor that views `storage` in this way."""
        import torch

        tensor = torch.empty(0, dtype=getattr(torch, self.dtype), device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)


class _Place(NamedTuple):
    """Where one view goes on arrival."""

    storage: int
    """A number that the views of one storage share."""
    view: tuple[Any, ...]
    cuda_index: int | None
    scattered_in: int = 0
    """If its buffer holds just its own elements, packed: the bytes of the storage that they go in.
    Otherwise the buffer of the storage's first view is the storage."""


class Departures:
    """Collects the views in one message. It is unpickled as `Arrivals`."""

    def __init__(self) -> None:
        self._views: list[View] = []
        self._storages: dict[Hashable, tuple[torch.UntypedStorage, list[int]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Arrivals, (pickle.PickleBuffer(RESERVED),)

    def has(self, storage: torch.UntypedStorage) -> bool:
        """Whether a view of this storage has been added."""
        return storage_key(storage) in self._storages

    def add(self, storage: torch.UntypedStorage, view: View) -> tuple[Any, ...]:
        """Return the arguments of `Arrivals.take` for a view. Pickle them before adding another."""
        index = len(self._views)
        self._views.append(view)
        key = storage_key(storage) if view.size else index
        self._storages.setdefault(key, (storage, []))[1].append(index)
        return self, index, pickle.PickleBuffer(RESERVED)

    def fill(self, buffers: list[memoryview]) -> None:
        """Replace the reserved ones among the pickle's out-of-band buffers."""
        plan: dict[int, tuple[Any, ...]] = {}
        contents = [memoryview(b"")] * len(self._views)
        for storage, indices in self._storages.values():
            for tied in _tied_groups(self._views, indices):
                for index, place, data in _ship(storage, {at: self._views[at] for at in tied}):
                    plan[index], contents[index] = tuple(place), data
        reserved = [at for at, buffer in enumerate(buffers) if buffer.obj is RESERVED]
        for at, data in zip(reserved, [memoryview(pickle.dumps(plan)), *contents], strict=True):
            buffers[at] = data


def storage_key(storage: torch.UntypedStorage) -> tuple[int, int]:
    """Identify a storage's memory, for as long as the storage is kept alive."""
    return storage.data_ptr(), storage.nbytes()


def _tied_groups(views: list[View], indices: list[int]) -> Iterator[list[int]]:
    """Divide the views of one storage into those that must arrive in one storage."""
    if len(indices) == 1:
        yield indices
        return
    runs: list[list[int]] = []
    end = -1
    for index in sorted(indices, key=lambda at: views[at].start):
        if views[index].start > end:
            runs.append([])
        runs[-1].append(index)
        end = max(end, views[index].end)
    for run in runs:
        equal: dict[View, list[int]] = {}
        for index in sorted(run):
            equal.setdefault(views[index], []).append(index)
        if _has_gaps(list(equal)) and _are_interleaved(list(equal)):
            yield from equal.values()
        else:
            yield sorted(run)


def _has_gaps(views: list[View]) -> bool:
    """Whether these views hold fewer bytes than lie between their first and their last."""
    span = max(view.end for view in views) - min(view.start for view in views)
    return span > sum(view.size for view in views)


def _are_interleaved(views: list[View]) -> bool:
    """Whether each view keeps to its own part of some period, as a matrix's columns do.

    They then share no element. False means only that they may.
    """
    for period in {step * views[0].itemsize for step in views[0].strides if step}:
        parts = []
        for view in views:
            inner = tuple(step if step * view.itemsize % period else 0 for step in view.strides)
            width = view._replace(strides=inner).end - view.start
            parts.append((view.start % period, width))
        parts.sort()
        parts.append((parts[0][0] + period, 0))
        if all(at + width <= after for (at, width), (after, _) in itertools.pairwise(parts)):
            return True
    return False


def _ship(
    storage: torch.UntypedStorage, views: dict[int, View]
) -> Iterator[tuple[int, _Place, memoryview]]:
    """Yield the place and the buffer of each view in a tied group, by its index."""
    first, nothing = next(iter(views)), memoryview(b"")
    distinct, cuda_index = list(dict.fromkeys(views.values())), storage.device.index
    is_sparse = _has_gaps(distinct)
    if is_sparse and len(distinct) == 1:
        place = _Place(first, tuple(distinct[0].packed()), cuda_index)
        for index in views:
            yield index, place, _packed_bytes(storage, distinct[0]) if index == first else nothing
        return
    start = min(view.start for view in distinct)
    start -= start % max(view.itemsize for view in distinct)
    size = max(view.end for view in distinct) - start
    for index, view in views.items():
        moved = (*view[:-1], view.offset - start // view.itemsize)
        if is_sparse:
            yield index, _Place(first, moved, cuda_index, size), _packed_bytes(storage, view)
        else:
            data = _bytes_of(storage, start, size) if index == first else nothing
            yield index, _Place(first, moved, cuda_index), data


def _packed_bytes(storage: torch.UntypedStorage, view: View) -> memoryview:
    import torch

    view = view.unexpanded()
    packed = torch.UntypedStorage(view.size, device=storage.device)
    view.packed().on(packed).copy_(view.on(storage))
    return _bytes_of(packed, 0, view.size)


def _bytes_of(storage: torch.UntypedStorage, start: int, size: int) -> memoryview:
    if not size:
        return memoryview(b"")
    if storage.is_cuda:
        storage, start = (
            View("uint8", 1, (size,), (1,), start).on(storage).cpu().untyped_storage(),
            0,
        )
    return memory.view_at(storage.data_ptr() + start, size, storage)


class Arrivals:
    """Rebuilds the views of one message, in the order in which they were pickled."""

    def __init__(self, plan: bytearray | memoryview) -> None:
        self._plan: dict[int, tuple[Any, ...]] = pickle.loads(plan)
        self._storages: dict[int, torch.UntypedStorage] = {}

    def take(self, index: int, data: bytearray | memoryview) -> torch.Tensor:
        """Return a view, given the buffer that it reserved."""
        import torch

        number, fields, cuda_index, scattered_in = self._plan[index]
        view, device = View(*fields), _arrival_device(cuda_index)
        if number == index and scattered_in:
            zeros = torch.zeros(scattered_in, dtype=torch.uint8, device=device)
            self._storages[number] = zeros.untyped_storage()
        elif number == index:
            self._storages[number] = _storage_of(data, device)
        storage = self._storages[number]
        if scattered_in:
            own = view.unexpanded()
            own.on(storage).copy_(own.packed().on(_storage_of(data, device)))
        return view.on(storage)


def _arrival_device(cuda_index: int | None) -> torch.device:
    import torch

    return torch.device("cpu") if cuda_index is None else proc_device()


def _storage_of(data: bytearray | memoryview, device: torch.device) -> torch.UntypedStorage:
    """Wrap a large view of a segment without copying. Copy other data into a resizable storage."""
    import torch

    if not data:
        return torch.UntypedStorage(0, device=device)
    if (isinstance(data, memoryview) and len(data) >= MIN_OUT_OF_BAND) or device.type == "cuda":
        return torch.frombuffer(data, dtype=torch.uint8).to(device).untyped_storage()
    storage = torch.UntypedStorage(len(data), device=device)
    memory.copy(memory.view_at(storage.data_ptr(), len(data), storage), memoryview(data))
    return storage
