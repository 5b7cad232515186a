"""`per_rank`: arguments that differ from rank to rank."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar, cast

from mesh_client.value_mesh import ValueMesh
from mesh_server.agent.router import Payload
from mesh_server.transport import codec

T = TypeVar("T")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class PerRank:
    """One item for each rank, as `per_rank` returns it."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values

    def __reduce__(self) -> NoReturn:
        raise TypeError("per_rank(...) must be a whole argument of a call, not a part of one")


def per_rank(values: Iterable[T] | ValueMesh[T]) -> T:
    """As a whole argument of a call or a spawn, give each rank its own item and send it no other.

    It is typed as one item, since that is what the endpoint or constructor receives.

    Args:
        values: One item for each rank, in rank order. The call raises `ValueError` if the number
            of items is not the number of ranks.

    Raises:
        TypeError: `values` is a string, a mapping or a set.

    Example:
        trainers.load.call(per_rank(["shard0.bin", "shard1.bin"]))
    """
    if isinstance(values, Mapping | str | bytes | set | frozenset):
        raise TypeError(
            f"per_rank needs one item for each rank in order, not a {type(values).__name__}"
        )
    return cast(T, PerRank(values.values() if isinstance(values, ValueMesh) else list(values)))


def split(
    args: tuple[Any, ...], kwargs: dict[str, Any], size: int
) -> tuple[Arguments, list[Payload]]:
    """Return the arguments that all ranks share, and each rank's own, encoded."""
    everything: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    own = {key: value.values for key, value in everything if type(value) is PerRank}
    if not own:
        return (args, kwargs), []
    for values in own.values():
        if len(values) != size:
            raise ValueError(f"per_rank got {len(values)} items for {size} ranks")
    items = [
        codec.encode({key: values[rank] for key, values in own.items()}, f"per_rank's item {rank}")
        for rank in range(size)
    ]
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
