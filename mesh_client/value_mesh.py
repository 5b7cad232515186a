"""The results of a call, arranged like the actors that gave them."""

from collections.abc import Iterator, Sequence
from typing import Generic, Self, TypeVar

from mesh_server.model.extent import Point
from mesh_server.model.mesh import Mesh
from mesh_server.model.shape import Shape

T_co = TypeVar("T_co", covariant=True)


class ValueMesh(Mesh, Generic[T_co]):
    """One value for each point of a mesh. Iteration gives `(point, value)` pairs in rank order.

    `values` holds them in the row-major order of `shape`. It is not copied, and slices share
    it, so the caller must not change it afterwards.
    """

    def __init__(self, shape: Shape, values: Sequence[T_co]) -> None:
        if len(values) != len(shape):
            raise ValueError(f"{shape.extent} needs {len(shape)} values, not {len(values)}")
        # In this mesh and in every view of it, a rank of `_shape` is an index into `_values`.
        self._shape = shape.renumbered()
        self._values = values

    def _with_shape(self, shape: Shape) -> Self:
        view = object.__new__(type(self))
        view._shape, view._values = shape, self._values
        return view

    def item(self, /, **coordinates: int) -> T_co:
        """Return the value at one point. `KeyError` unless exactly the dimensions are named."""
        if coordinates.keys() != set(self.extent):
            raise KeyError(
                f"item() needs one coordinate for each dimension of {self.extent}, "
                f"not {coordinates}"
            )
        selected = self._shape.select(**coordinates)
        if selected.labels:
            raise TypeError(f"item() takes integers, not {coordinates}; slice() takes ranges")
        return self._values[selected.ndslice.offset]

    def get(self, rank: int) -> T_co:
        """Return the value of one rank. The ranks count from 0, in a slice too."""
        if not 0 <= rank < len(self):
            raise ValueError(f"rank {rank} is out of range for {self.extent}")
        return self.item(**Point(rank, self.extent))

    def values(self) -> list[T_co]:
        """Return the values in rank order."""
        return [self._values[rank] for rank in self._shape.ndslice]

    def items(self) -> Iterator[tuple[Point, T_co]]:
        """Yield each point with its value. The ranks count from 0, in a slice too."""
        for position, rank in enumerate(self._shape.ndslice):
            yield Point(position, self.extent), self._values[rank]

    def __iter__(self) -> Iterator[tuple[Point, T_co]]:
        return self.items()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ValueMesh):
            return NotImplemented
        return self.extent == other.extent and self.values() == other.values()

    def __hash__(self) -> int:
        return hash((self.extent, *self.values()))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._shape, self.values())

    def __repr__(self) -> str:
        return f"ValueMesh({self.extent}, {self.values()})"
