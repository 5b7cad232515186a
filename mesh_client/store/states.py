"""Takes a nested state apart: into named leaves, and each tensor into a rank's shards."""

import functools
import itertools
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Ints = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class TensorSlice:
    """One shard of a larger tensor, for code that shards by hand.

    Attributes:
        tensor: The shard, with any strides.
        offset: Where its first element lies in the whole tensor, for each dimension.
        full_shape: The shape of the whole tensor.

    Raises:
        ValueError: The shard does not lie within `full_shape`.

    Example:
        TensorSlice(rows, offset=(rank * len(rows), 0), full_shape=(4096, 1024))
    """

    tensor: torch.Tensor
    offset: Sequence[int]
    full_shape: Sequence[int]

    def __post_init__(self) -> None:
        if not isinstance(self.tensor, torch.Tensor) or _is_dtensor(self.tensor):
            raise TypeError(f"a TensorSlice takes a plain tensor, not {type(self.tensor).__name__}")
        for field in ("offset", "full_shape"):
            object.__setattr__(self, field, tuple(map(operator.index, getattr(self, field))))
        offset, shape, full = self.offset, tuple(self.tensor.shape), self.full_shape
        if not len(offset) == len(shape) == len(full) or not all(
            0 <= at <= limit - size for at, size, limit in zip(offset, shape, full, strict=True)
        ):
            raise ValueError(f"a shard of shape {shape} at {offset} does not lie within {full}")


class Index(int):
    """A position in a list, which a path must tell from an integer key of a dict."""


Path = tuple[Any, ...]
"""The keys that lead from the top of a state to a leaf."""


class Leaf(NamedTuple):
    """A tensor, a plain value or an empty dict, and where it is in its state."""

    path: Path
    parent: Any
    value: Any


class Shards(NamedTuple):
    """What one rank has of a tensor."""

    dtype: torch.dtype
    full_shape: Ints
    pieces: list[tuple[Ints, torch.Tensor]]
    """Each shard that has elements, with its offset."""
    is_replica: bool = False
    """Whether a lower rank of a `DTensor`'s mesh has the same pieces."""


def name_of(path: Path) -> str:
    """Return a leaf's name, which is the same as in `torch.distributed.checkpoint`."""
    return ".".join(map(str, path))


def is_tensor(value: object) -> bool:
    """Whether a leaf is a tensor, or a shard of one."""
    return isinstance(value, torch.Tensor | TensorSlice)


def leaves_of(state: object) -> dict[str, Leaf]:
    """Return the leaves of a state by name, or raise if it is no mapping or repeats a name."""
    if not isinstance(state, Mapping):
        raise TypeError(f"a state is a dict, such as a state_dict(), not {type(state).__name__}")
    leaves: dict[str, Leaf] = {}
    for leaf in _walk((), state):
        if leaves.setdefault(name := name_of(leaf.path), leaf) is not leaf:
            raise ValueError(f"{leaves[name].path} and {leaf.path} would both be named {name!r}")
    return leaves


def _walk(path: Path, parent: Any) -> Iterator[Leaf]:
    is_list = isinstance(parent, list)
    for key, value in zip(map(Index, itertools.count()), parent) if is_list else parent.items():  # noqa: B905
        if (isinstance(value, Mapping) and value) or _is_nested_list(value):
            yield from _walk((*path, key), value)
        else:
            yield Leaf((*path, key), parent, value)


def _is_nested_list(value: object) -> bool:
    """A list of plain values is one plain value."""
    return isinstance(value, list) and any(
        is_tensor(item) or isinstance(item, Mapping) or _is_nested_list(item) for item in value
    )


def put(root: dict[Any, Any], path: Path, value: object) -> None:
    """Set a leaf under `root`, with the dicts and lists on the way. What is there stays."""
    parent: Any = root
    for key, following in itertools.zip_longest(path, path[1:], fillvalue=_END):
        if isinstance(parent, list):
            parent.extend([None] * (key + 1 - len(parent)))
        if (parent[key] if isinstance(parent, list) else parent.get(key)) is None:
            parent[key] = value if following is _END else [] if type(following) is Index else {}
        parent = parent[key]


_END: Any = object()


def shards_of(name: str, value: Any) -> Shards:
    """Return the pieces of a tensor, a `DTensor` or a `TensorSlice`. They share its memory."""
    if isinstance(value, TensorSlice):
        local, offset, full = value.tensor, tuple(value.offset), tuple(value.full_shape)
    elif _is_dtensor(value):
        return _dtensor_shards(name, value)
    else:
        local, offset, full = value, (0,) * value.dim(), tuple(value.shape)
    local = _checked(name, local)
    return Shards(local.dtype, full, [(offset, local)] if local.numel() else [])


def _checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        raise ValueError(f"{name!r} is on the meta device, and has no memory; use to_empty() first")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise ValueError(f"{name!r} is sparse, nested or quantized; the store takes dense tensors")
    return tensor.detach()


def _is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _dtensor_shards(name: str, tensor: Any) -> Shards:
    mesh, placements, full = tensor.device_mesh, tensor.placements, tuple(tensor.shape)
    if any(each.is_partial() for each in placements):
        raise ValueError(f"{name!r} has a Partial placement; redistribute() it first")
    if (coordinate := mesh.get_coordinate()) is None:
        return Shards(tensor.dtype, full, [])
    with torch.no_grad():
        local = _checked(name, tensor.to_local())
    spans = _spans(full, tuple(mesh.shape), tuple(coordinate), placements)
    if local.numel() or all(spans):
        expected = tuple(sum(size for _, _, size in each) for each in spans)
        if expected != local.shape:
            raise ValueError(
                f"{name!r} has a local shard of shape {tuple(local.shape)}, "
                f"but its placements {placements} give {expected}"
            )
    pieces = []
    for corner in itertools.product(*spans):
        piece = narrowed(local, [each[1] for each in corner], [each[2] for each in corner])
        pieces.append((tuple(each[0] for each in corner), piece))
    is_replica = any(at and each.is_replicate() for at, each in zip(coordinate, placements))  # noqa: B905
    return Shards(local.dtype, full, pieces, is_replica)


@functools.lru_cache(maxsize=1024)
def _spans(
    full: Ints, mesh_shape: Ints, coordinate: Ints, placements: tuple[Any, ...]
) -> list[list[tuple[int, int, int]]]:
    """For each dimension, return the runs of indices that a rank has: where each starts in the
    whole tensor, where it starts in the local one, and its length.

    torch's own function gives one offset, which is wrong for a strided shard with several runs.
    """
    held = [[range(size)] for size in full]
    for placement, count, at in zip(placements, mesh_shape, coordinate, strict=True):
        if not placement.is_replicate():
            groups = int(getattr(placement, "split_factor", 1))
            runs = held[placement.dim]
            held[placement.dim] = [
                run
                for group in range(groups)
                for run in _chunk(_chunk(runs, groups, group), count, at)
            ]
    spans = []
    for runs in held:
        sizes = [len(run) for run in runs if run]
        starts = itertools.accumulate(sizes, initial=0)
        spans.append(list(zip((run.start for run in runs if run), starts, sizes, strict=False)))
    return spans


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """Return one of the chunks that `torch.chunk` would make of these indices."""
    size = -(-sum(map(len, runs)) // count)
    start, chunk = index * size, []
    for run in runs:
        chunk.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return chunk


def narrowed(tensor: torch.Tensor, offset: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    """Return the view of a tensor that starts at `offset` and has `shape`."""
    for dim, (start, size, whole) in enumerate(zip(offset, shape, tensor.shape, strict=True)):
        if size != whole:
            tensor = tensor.narrow(dim, start, size)
    return tensor
