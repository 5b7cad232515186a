"""The named dimensions of a mesh, and positions within them."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import SupportsIndex


def as_int(value: object, what: str) -> int:
    """Return `value` as a plain int. NumPy's integers pass; bools and floats do not."""
    if isinstance(value, bool) or not isinstance(value, int | SupportsIndex):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    return operator.index(value)


def as_size(value: object, label: str) -> int:
    """Return `value` as the size of the dimension `label`: a positive int."""
    size = as_int(value, f"the size of {label!r}")
    if size < 1:
        raise ValueError(f"the size of {label!r} must be at least 1, not {size}")
    return size


def _check_labels(labels: tuple[str, ...]) -> None:
    for position, label in enumerate(labels):
        if not isinstance(label, str):
            raise TypeError(f"a dimension's label must be a string, not {label!r}")
        if label in labels[:position]:
            raise ValueError(f"the label {label!r} occurs twice in {list(labels)}")


class Extent(Mapping[str, int]):
    """An ordered mapping from the labels of a mesh's dimensions to their sizes.

    Two extents are equal only if their dimensions come in the same order, because the order
    decides the ranks.

    Args:
        labels: A different string for each dimension, outermost first.
        sizes: A positive integer for each label.

    Raises:
        TypeError: A label is not a string, or a size is not an integer.
        ValueError: A label occurs twice, a size is below 1, or the two lengths differ.

    Example:
        >>> extent = Extent(["hosts", "gpus"], [2, 8])
        >>> extent["gpus"], extent.nelements
        (8, 16)
    """

    __slots__ = ("_nelements", "_sizes")

    def __init__(self, labels: Iterable[str], sizes: Iterable[int]) -> None:
        labels, sizes = tuple(labels), tuple(sizes)
        if len(labels) != len(sizes):
            raise ValueError(f"the labels {list(labels)} do not match the sizes {list(sizes)}")
        _check_labels(labels)
        self._sizes = dict(zip(labels, map(as_size, sizes, labels), strict=True))
        self._nelements = math.prod(self._sizes.values())

    @property
    def labels(self) -> list[str]:
        """The labels, outermost dimension first."""
        return list(self._sizes)

    @property
    def sizes(self) -> list[int]:
        """The sizes, outermost dimension first."""
        return list(self._sizes.values())

    @property
    def nelements(self) -> int:
        """The number of points: the product of the sizes, so 1 with no dimensions."""
        return self._nelements

    def __getitem__(self, label: str) -> int:
        if label not in self._sizes:
            raise KeyError(f"{self} has no dimension {label!r}")
        return self._sizes[label]

    def __contains__(self, label: object) -> bool:
        return label in self._sizes

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Extent):
            return self._sizes == other._sizes and self.labels == other.labels
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash(tuple(self._sizes.items()))

    def __reduce__(self) -> tuple[object, ...]:
        return Extent, (self.labels, self.sizes)

    def __str__(self) -> str:
        return "{" + ", ".join(f"{label}: {size}" for label, size in self._sizes.items()) + "}"

    def __repr__(self) -> str:
        return f"Extent({self.labels}, {self.sizes})"


class Point(Mapping[str, int]):
    """A position in an extent, as a mapping from labels to coordinates.

    Args:
        rank: The position as one number, in row-major order: the last dimension changes fastest.
        extent: The dimensions.

    Raises:
        ValueError: `rank` is out of range.

    Example:
        >>> point = Point(11, Extent(["hosts", "gpus"], [2, 8]))
        >>> dict(point)
        {'hosts': 1, 'gpus': 3}
    """

    __slots__ = ("_extent", "_rank")

    def __init__(self, rank: int, extent: Extent) -> None:
        if not 0 <= rank < extent.nelements:
            raise ValueError(f"rank {rank} is out of range for {extent}")
        self._rank = operator.index(rank)
        self._extent = extent

    @property
    def rank(self) -> int:
        """The position as one number, from 0 to `extent.nelements - 1`."""
        return self._rank

    @property
    def extent(self) -> Extent:
        """The dimensions in which this point lies."""
        return self._extent

    def size(self, label: str) -> int:
        """Return the size of the dimension `label`. Raises `KeyError` if there is none."""
        return self._extent[label]

    def __getitem__(self, label: str) -> int:
        size = self._extent[label]
        inner_sizes = self._extent.sizes[self._extent.labels.index(label) + 1 :]
        return self._rank // math.prod(inner_sizes) % size

    def __iter__(self) -> Iterator[str]:
        return iter(self._extent)

    def __len__(self) -> int:
        return len(self._extent)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Point):
            return self._rank == other._rank and self._extent == other._extent
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash((self._rank, self._extent))

    def __reduce__(self) -> tuple[object, ...]:
        return Point, (self._rank, self._extent)

    def __str__(self) -> str:
        return ", ".join(f"{label}={coordinate}" for label, coordinate in self.items())

    def __repr__(self) -> str:
        coordinates = (f"{label}={self[label]}/{size}" for label, size in self._extent.items())
        return f"Point({', '.join([f'rank={self._rank}', *coordinates])})"
