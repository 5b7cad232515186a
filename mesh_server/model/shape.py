"""Strided views of a set of ranks. Except for iteration, no cost grows with the count of ranks."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from mesh_server.model.extent import Extent, Point, as_int, as_size

Selection: TypeAlias = int | slice
"""What to keep of a dimension: one coordinate, or a range of them."""

SplitArgument: TypeAlias = Sequence[str] | int
"""The labels that replace a dimension, or the size of one of those new dimensions."""


def _row_major_strides(sizes: Sequence[int], innermost: int = 1) -> list[int]:
    return [innermost * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


class Slice:
    """A strided set of ranks: `offset + sum(coordinate * stride)`, in row-major order.

    Dimensions must nest: each stride steps over all that the smaller strides can reach. So no
    rank occurs twice, and division finds a rank's position.

    Args:
        offset: The first rank.
        sizes: The size of each dimension, outermost first.
        strides: How far the rank moves for one step in each dimension.

    Raises:
        ValueError: The dimensions overlap, the two lengths differ, or a number is out of range.

    Example:
        >>> list(Slice(offset=1, sizes=[2, 2], strides=[4, 1]))
        [1, 2, 5, 6]
    """

    __slots__ = ("_axes", "_length", "_offset", "_sizes", "_strides")

    def __init__(self, *, offset: int, sizes: Iterable[int], strides: Iterable[int]) -> None:
        self._offset = offset
        self._sizes = tuple(sizes)
        self._strides = tuple(strides)
        if len(self._sizes) != len(self._strides):
            raise ValueError(f"{self} needs one stride for each size")
        if offset < 0 or min(self._sizes + self._strides, default=1) < 1:
            raise ValueError(f"{self} needs an offset of 0 or more, and positive sizes and strides")
        self._length = math.prod(self._sizes)
        self._axes = self._nested_axes()

    def _nested_axes(self) -> list[tuple[int, int, int]]:
        """Return (stride, size, positions per step) of each axis longer than 1, widest first."""
        axes = zip(self._strides, self._sizes, _row_major_strides(self._sizes), strict=True)
        long_axes = sorted(axis for axis in axes if axis[1] > 1)
        reach = 0
        for stride, size, _ in long_axes:
            if stride <= reach:
                raise ValueError(f"the dimensions of {self} overlap")
            reach += stride * (size - 1)
        return long_axes[::-1]

    @property
    def offset(self) -> int:
        """The first rank."""
        return self._offset

    @property
    def sizes(self) -> list[int]:
        """The size of each dimension, outermost first."""
        return list(self._sizes)

    @property
    def strides(self) -> list[int]:
        """How far the rank moves for one step in each dimension."""
        return list(self._strides)

    def index(self, rank: int) -> int:
        """Return the position of `rank`, or raise `ValueError` if it is not in this slice."""
        position = self._find(rank)
        if position is None:
            raise ValueError(f"rank {rank} is not in {self}")
        return position

    def _find(self, rank: int) -> int | None:
        rest, position = rank - self._offset, 0
        for stride, size, weight in self._axes:
            coordinate, rest = divmod(rest, stride)
            if not 0 <= coordinate < size:
                return None
            position += coordinate * weight
        return None if rest else position

    def __contains__(self, rank: int) -> bool:
        return self._find(rank) is not None

    def __getitem__(self, position: int) -> int:
        if not -self._length <= position < self._length:
            raise IndexError(f"position {position} is out of range for {self}")
        rank = self._offset
        for stride, size, weight in self._axes:
            rank += position // weight % size * stride
        return rank

    def __iter__(self) -> Iterator[int]:
        ranks: Iterable[int] = (self._offset,)
        for size, stride in zip(self._sizes, self._strides, strict=True):
            if size > 1:
                ranks = _step_from(ranks, size, stride)
        return iter(ranks)

    def __len__(self) -> int:
        return self._length

    def _key(self) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
        return self._offset, self._sizes, self._strides

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Slice) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[object, ...]:
        return _restore_slice, self._key()

    def __repr__(self) -> str:
        return f"Slice(offset={self._offset}, sizes={self.sizes}, strides={self.strides})"


def _step_from(starts: Iterable[int], size: int, stride: int) -> Iterator[int]:
    rows = (range(start, start + size * stride, stride) for start in starts)
    return itertools.chain.from_iterable(rows)


def _restore_slice(offset: int, sizes: Iterable[int], strides: Iterable[int]) -> Slice:
    return Slice(offset=offset, sizes=sizes, strides=strides)


class _Dimension(NamedTuple):
    label: str
    size: int
    stride: int


class Shape:
    """The layout of a mesh or of a view of one: a `Slice` with a label for each dimension.

    Its ranks are *base* ranks: those of the whole mesh from which the view was taken. Its
    points count from 0 within the view.

    Args:
        labels: A different string for each dimension of `ndslice`.
        ndslice: The base ranks.

    Example:
        >>> shape = Shape.from_sizes({"hosts": 2, "gpus": 4}).select(gpus=1)
        >>> shape.labels, shape.ranks()
        (['hosts'], [1, 5])
    """

    __slots__ = ("_extent", "_ndslice", "_renumbered")

    def __init__(self, labels: Iterable[str], ndslice: Slice) -> None:
        self._extent = Extent(labels, ndslice.sizes)
        self._ndslice = ndslice
        self._renumbered: Shape | None = None

    @staticmethod
    def from_sizes(sizes: Mapping[str, int]) -> "Shape":
        """Return the shape with these dimensions whose ranks run from 0 without gaps."""
        if not isinstance(sizes, Mapping):
            raise TypeError(f"sizes must be a mapping such as {{'gpus': 8}}, not {sizes!r}")
        checked = [as_size(size, label) for label, size in sizes.items()]
        return Shape(sizes, Slice(offset=0, sizes=checked, strides=_row_major_strides(checked)))

    @staticmethod
    def single(rank: int) -> "Shape":
        """Return the shape with no dimensions that holds only `rank`."""
        return _shape_of(rank, [])

    @staticmethod
    def unity() -> "Shape":
        """Return the shape with no dimensions that holds only rank 0."""
        return Shape.single(0)

    @property
    def labels(self) -> list[str]:
        """The labels, outermost dimension first."""
        return self._extent.labels

    @property
    def ndslice(self) -> Slice:
        """The base ranks."""
        return self._ndslice

    @property
    def extent(self) -> Extent:
        """The labels with their sizes."""
        return self._extent

    def ranks(self) -> list[int]:
        """Return the base ranks in row-major order."""
        return list(self._ndslice)

    def point_of(self, rank: int) -> Point:
        """Return the position of the base rank `rank`; `ValueError` if it is not in this shape."""
        return Point(self._ndslice.index(rank), self._extent)

    def renumbered(self) -> "Shape":
        """Return the shape with the same extent whose ranks run from 0 without gaps."""
        if self._renumbered is None:
            self._renumbered = Shape.from_sizes(self._extent)
        return self._renumbered

    def select(self, /, **selections: Selection) -> "Shape":
        """Narrow the named dimensions: an integer drops its dimension and a slice keeps it.

        Raises `TypeError` for an unknown label, `IndexError` for an integer that is negative or
        too large, and `ValueError` for a slice that is empty or runs backwards.
        """
        self._require(selections, TypeError)
        offset, kept = self._ndslice.offset, []
        for label, size, stride in self._dimensions():
            selection = selections.get(label, slice(None))
            if isinstance(selection, slice):
                chosen = self._range(label, selection)
                step = chosen.step if len(chosen) > 1 else 1
                kept.append(_Dimension(label, len(chosen), stride * step))
                offset += chosen.start * stride
            else:
                coordinate = as_int(selection, f"the coordinate in {label!r}")
                if not 0 <= coordinate < size:
                    raise IndexError(f"{label}={coordinate} is out of range for {self._extent}")
                offset += coordinate * stride
        return _shape_of(offset, kept)

    def split(self, /, **arguments: SplitArgument) -> "Shape":
        """Replace dimensions by several each, as in `split(gpus=("dp", "tp"), tp=2)`.

        One size for each replaced dimension may be left out. Raises `ValueError` if a label is
        unknown or the sizes do not fit.
        """
        parts, sizes = _sort_split_arguments(arguments)
        self._require(parts, ValueError)
        unused = sizes.keys() - itertools.chain.from_iterable(parts.values())
        if unused:
            raise ValueError(f"sizes were given for {sorted(unused)}, which no split creates")
        dimensions = []
        for old in self._dimensions():
            dimensions += _split(old, parts[old.label], sizes) if old.label in parts else [old]
        return _shape_of(self._ndslice.offset, dimensions)

    def flatten(self, name: str) -> "Shape":
        """Merge all dimensions into one. The ranks must be evenly spaced, or `ValueError`."""
        long = [dimension for dimension in self._dimensions() if dimension.size > 1]
        for outer, inner in itertools.pairwise(long):
            if outer.stride != inner.stride * inner.size:
                raise ValueError(
                    f"cannot flatten this slice, {self._extent}: "
                    f"it skips ranks between one {outer.label!r} and the next"
                )
        merged = _Dimension(name, len(self), long[-1].stride if long else 1)
        return _shape_of(self._ndslice.offset, [merged])

    def rename(self, /, **labels: str) -> "Shape":
        """Give dimensions new labels, all at once, as in `rename(gpus="tp")`."""
        self._require(labels, ValueError)
        return Shape([labels.get(label, label) for label in self._extent], self._ndslice)

    def _dimensions(self) -> Iterator[_Dimension]:
        return map(_Dimension, self._extent, self._ndslice.sizes, self._ndslice.strides)

    def _require(self, labels: Iterable[str], error: type[Exception]) -> None:
        for label in labels:
            if label not in self._extent:
                raise error(f"{self._extent} has no dimension {label!r}")

    def _range(self, label: str, selection: slice) -> range:
        chosen = range(self._extent[label])[selection]
        if chosen.step < 0:
            raise ValueError(f"{label}={selection} runs backwards; the step must be positive")
        if not chosen:
            raise ValueError(f"{label}={selection} selects nothing from {self._extent}")
        return chosen

    def __len__(self) -> int:
        return self._extent.nelements

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Shape):
            return NotImplemented
        return self._ndslice == other._ndslice and self._extent == other._extent

    def __hash__(self) -> int:
        return hash((self._extent, self._ndslice))

    def __reduce__(self) -> tuple[object, ...]:
        return Shape, (self.labels, self._ndslice)

    def __repr__(self) -> str:
        return f"Shape({self.labels}, {self._ndslice})"


def _shape_of(offset: int, dimensions: Sequence[_Dimension]) -> Shape:
    labels, sizes, strides = zip(*dimensions, strict=True) if dimensions else ((), (), ())
    return Shape(labels, Slice(offset=offset, sizes=sizes, strides=strides))


def _sort_split_arguments(
    arguments: Mapping[str, SplitArgument],
) -> tuple[dict[str, Sequence[str]], dict[str, int]]:
    """Return the new labels of each replaced dimension, and the sizes given for new labels."""
    parts: dict[str, Sequence[str]] = {}
    sizes: dict[str, int] = {}
    for label, argument in arguments.items():
        if isinstance(argument, str):
            raise TypeError(f"{label}={argument!r} must be a tuple of labels, or a size")
        if isinstance(argument, Sequence):
            parts[label] = argument
        else:
            sizes[label] = as_size(argument, label)
    return parts, sizes


def _split(old: _Dimension, labels: Sequence[str], given: Mapping[str, int]) -> list[_Dimension]:
    known = {label: given[label] for label in labels if label in given}
    missing = [label for label in labels if label not in given]
    problem = f"cannot split {old.label!r}, of size {old.size}, into {list(labels)}"
    if len(missing) > 1:
        raise ValueError(f"{problem}: give sizes for all but one of {missing}")
    inferred = old.size // math.prod(known.values())
    sizes = [known.get(label, inferred) for label in labels]
    if math.prod(sizes) != old.size:
        raise ValueError(f"{problem} with sizes {known}")
    return list(map(_Dimension, labels, sizes, _row_major_strides(sizes, old.stride)))
