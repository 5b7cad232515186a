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
        """Return a view of part of the mesh.

        Args:
            **selections: For each dimension to narrow, an integer, which drops the dimension, or
                a `slice`, which keeps it.

        Raises:
            TypeError: A label is unknown.
            IndexError: An integer is negative or too large.
            ValueError: A slice is empty or runs backwards.

        Example:
            mesh.slice(hosts=0, gpus=slice(0, 4))  # {hosts: 2, gpus: 8} gives {gpus: 4}
        """
        return self._with_shape(self._shape.select(**selections))

    def split(self, /, **arguments: SplitArgument) -> Self:
        """Return a view in which dimensions are replaced by several each.

        Args:
            **arguments: A tuple of new labels for each dimension to replace, and the sizes of the
                new dimensions. One size for each replaced dimension may be left out.

        Raises:
            ValueError: A label is unknown or occurs twice, or the sizes do not fit.

        Example:
            mesh.split(gpus=("dp", "tp"), tp=2)  # {gpus: 8} gives {dp: 4, tp: 2}
        """
        return self._with_shape(self._shape.split(**arguments))

    def flatten(self, name: str) -> Self:
        """Return a view with all dimensions merged into one, labelled `name`.

        Raises:
            ValueError: The members are not evenly spaced, as in some slices.

        Example:
            mesh.flatten("rank")  # {hosts: 2, gpus: 8} gives {rank: 16}
        """
        return self._with_shape(self._shape.flatten(name))

    def rename(self, /, **labels: str) -> Self:
        """Return a view in which dimensions have new labels.

        Raises:
            ValueError: An old label is unknown, or a label would occur twice.

        Example:
            mesh.rename(gpus="tp")  # {gpus: 8} gives {tp: 8}
        """
        return self._with_shape(self._shape.rename(**labels))

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """Return the size of a dimension, the product for several, or by default for all.

        Raises:
            KeyError: A label is unknown.
        """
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
