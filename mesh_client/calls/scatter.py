"""`per_rank`: arguments that differ from rank to rank."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

from mesh_client.value_mesh import ValueMesh
from mesh_server.agent.router import Payload
from mesh_server.model.extent import Extent, Point
from mesh_server.transport import codec

T = TypeVar("T")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class PerRank:
    """One item for each rank, as `per_rank` returns it."""

    def __init__(self, values: Sequence[Any], dims: Sequence[str] | None = None) -> None:
        self.values = values
        self.dims = dims

    def positions(self, extent: Extent) -> Sequence[int]:
        """Return the position of each rank's item, or raise `ValueError` if they do not fit."""
        count, size = len(self.values), extent.nelements
        if self.dims is None:
            if count != size:
                raise ValueError(f"per_rank got {count} items for {size} ranks")
            return range(size)
        if unknown := [dim for dim in self.dims if dim not in extent]:
            raise ValueError(f"per_rank got dim={unknown[0]!r}, but the ranks are {extent}")
        if count != math.prod(extent[dim] for dim in self.dims):
            along = Extent(self.dims, [extent[dim] for dim in self.dims])
            raise ValueError(f"per_rank got {count} items for {along}")
        points, positions = [Point(rank, extent) for rank in range(size)], [0] * size
        for dim in self.dims:
            positions = [at * extent[dim] + p[dim] for at, p in zip(positions, points, strict=True)]
        return positions

    def __reduce__(self) -> NoReturn:
        raise TypeError("per_rank(...) must be a whole argument of a call, not a part of one")


def per_rank(values: Iterable[T] | ValueMesh[T], dim: str | Sequence[str] | None = None) -> T:
    """As a whole argument of a call or a spawn, give each rank its own item and send it no other.

    It is typed as one item, since that is what the endpoint or constructor receives.

    Args:
        values: One item for each rank, in rank order. The call raises `ValueError` if the number
            of items is not the number of ranks.
        dim: A dimension, or several in row-major order. There is then one item for each index
            along it, which all the ranks at that index get.

    Raises:
        TypeError: `values` is a string, a mapping or a set.

    Example:
        trainers.load.call(per_rank(["shard0.bin", "shard1.bin"]))
        trainers.step.call(per_rank(batch.chunk(4), dim="dp"))  # On {dp: 4, tp: 2}.
    """
    if isinstance(values, Mapping | str | bytes | set | frozenset):
        raise TypeError(
            f"per_rank needs one item for each rank in order, not a {type(values).__name__}"
        )
    dims = None if dim is None else [dim] if isinstance(dim, str) else list(dim)
    if dims and len(set(dims)) < len(dims):
        raise ValueError(f"per_rank got a dimension twice in {dim!r}")
    items = values.values() if isinstance(values, ValueMesh) else list(values)
    return cast(T, PerRank(items, dims))


def split(
    args: tuple[Any, ...], kwargs: dict[str, Any], extent: Extent
) -> tuple[Arguments, list[Payload]]:
    """Return the arguments that all ranks share, and each rank's own, encoded."""
    everything: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    own = {key: value for key, value in everything if type(value) is PerRank}
    if not own:
        return (args, kwargs), []
    by_rank = list(zip(*(each.positions(extent) for each in own.values()), strict=True))
    encoded: dict[tuple[int, ...], Payload] = {}  # Ranks with the same items share one pickle.
    for positions in dict.fromkeys(by_rank):
        chosen = {key: own[key].values[at] for key, at in zip(own, positions, strict=True)}
        encoded[positions] = codec.encode(chosen, f"per_rank's item {max(positions)}")
    items = [encoded[positions] for positions in by_rank]
    shared_args = tuple(None if index in own else value for index, value in enumerate(args))
    shared_kwargs = {name: None if name in own else value for name, value in kwargs.items()}
    return (shared_args, shared_kwargs), items


def join(arguments: Arguments, own: Mapping[int | str, Any]) -> Arguments:
    """Undo `split` for one rank."""
    args, kwargs = arguments
    return (
        tuple(own.get(index, value) for index, value in enumerate(args)),
        {name: own.get(name, value) for name, value in kwargs.items()},
    )
