"""The reshaping that every kind of mesh supports."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from mesh_server.model.extent import Extent
from mesh_server.model.shape import Selection, Shape, SplitArgument


class Mesh(ABC):
    """A grid with named dimensions. Reshaping returns a new view of the same members."""

    _shape: Shape

    @abstractmethod
    def _with_shape(self, shape: Shape) -> Self:
        """Return a view of the members at the ranks of `shape`, which derives from `_shape`."""

    def slice(self, /, **selections: Selection) -> Self:
        """Narrow the named dimensions, as in `slice(hosts=0, gpus=slice(0, 4))`.

        An integer drops its dimension and a slice keeps it. Raises `TypeError` for an unknown
        label, `IndexError` for an integer that is negative or too large, and `ValueError` for
        a slice that is empty or runs backwards.
        """
        return self._with_shape(self._shape.select(**selections))

    def split(self, /, **arguments: SplitArgument) -> Self:
        """Replace dimensions by several each, as in `split(gpus=("dp", "tp"), tp=2)`.

        One size for each replaced dimension may be left out, and is worked out.
        """
        return self._with_shape(self._shape.split(**arguments))

    def flatten(self, name: str) -> Self:
        """Merge all dimensions into one. The members must be evenly spaced, or `ValueError`."""
        return self._with_shape(self._shape.flatten(name))

    def rename(self, /, **labels: str) -> Self:
        """Give dimensions new labels, as in `rename(gpus="tp")`."""
        return self._with_shape(self._shape.rename(**labels))

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """Return the size of a dimension, the product for several, or by default for all."""
        if dim is None:
            return len(self._shape)
        labels = [dim] if isinstance(dim, str) else dim
        return math.prod(self._shape.extent[label] for label in labels)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each dimension by its label, outermost first."""
        return dict(self._shape.extent)

    @property
    def extent(self) -> Extent:
        """The labels with their sizes."""
        return self._shape.extent

    def __len__(self) -> int:
        return len(self._shape)
