"""One handle for many named tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

from mesh_client.calls.future import Future
from mesh_client.rdma.regions import Region, is_tensor, memory_order, tensor_region
from mesh_client.rdma.registering import register
from mesh_client.rdma.transfer import TIMEOUT, Backend, Transfer

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
_Description = tuple[str, tuple[int, ...]]
"""A dtype's name, and a shape."""

_SHOWN = 8


class TensorBundle:
    """Like `RDMABuffer`, but one handle for many named tensors.

    Args:
        tensors: Dense tensors by name, such as a `state_dict()`. They are not copied. Here and in
            transfers they may have any strides, as a column shard or a transposed weight has.

    Raises:
        ValueError: There is no tensor, or one is sparse, quantized or without memory.

    Example:
        bundle = TensorBundle(model.state_dict())  # Return it from an endpoint. Then, in any proc:
        bundle.read_into(replica.state_dict()).get()
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        _check_types(tensors)
        if not tensors:
            raise ValueError("a bundle needs at least one tensor")
        # Elements travel in the order in which the owner keeps them. The other side rearranges.
        self._orders = dict(
            zip(tensors, _each(tensors, lambda name: memory_order(tensors[name])), strict=True)
        )
        self._descriptions = _describe(tensors)
        regions = self._regions(tensors)
        self._overlapping = _first_overlapping(tensors, regions)
        self._remote = register(regions)

    def size(self) -> int:
        """Return the length of all its tensors, in bytes."""
        return self._remote.size

    @property
    def owner(self) -> str:
        """The `actor_id` of the actor that made it."""
        return self._remote.owner

    @property
    def backend(self) -> Backend:
        """The path that transfers take from this proc. `BufferLostError` if that finds it gone."""
        return Transfer(self._remote.job).backend(self._remote)

    def read_into(self, dst: Mapping[str, Tensor], *, timeout: float = TIMEOUT) -> Future[None]:
        """Copy every tensor, or none if names, shapes or dtypes differ: that is a `ValueError`."""
        self._check(dst)
        regions = self._regions(dst)
        _refuse_overlapping(_first_overlapping(self._orders, regions), "here")
        return Transfer(self._remote.job, timeout).start_copies([self._remote.plan_read(regions)])

    def write_from(self, src: Mapping[str, Tensor], *, timeout: float = TIMEOUT) -> Future[None]:
        """Overwrite every tensor, after the same checks."""
        self._check(src)
        _refuse_overlapping(self._overlapping, "in the bundle")
        copy = self._remote.plan_write(self._regions(src))
        return Transfer(self._remote.job, timeout).start_copies([copy])

    def drop(self, *, timeout: float = TIMEOUT) -> Future[None]:
        """End the bundle for every handle. Once that is done, nothing touches its tensors."""
        return Transfer(self._remote.job, timeout).start_drop(self._remote)

    def __repr__(self) -> str:
        return f"TensorBundle({len(self._orders)} tensors, {self.size():,} bytes of {self.owner})"

    def _regions(self, tensors: Mapping[str, Tensor]) -> list[Region]:
        orders = self._orders
        return _each(orders, lambda name: tensor_region(tensors[name], orders[name]))

    def _check(self, tensors: Mapping[str, Tensor]) -> None:
        _check_types(tensors)
        if (given := _describe(tensors)) == self._descriptions:
            return
        problems = [
            f"{name!r} is {_text(self._descriptions.get(name))} in the bundle, "
            f"but {_text(given.get(name))} here"
            for name in self._descriptions | given
            if self._descriptions.get(name) != given.get(name)
        ]
        more = f"; and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
        raise ValueError("; ".join(problems[:_SHOWN]) + more)


def _check_types(tensors: Mapping[str, Tensor]) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a mapping such as a state_dict(), not {type(tensors).__name__}")
    for name, value in tensors.items():
        if not is_tensor(value):
            raise TypeError(f"{name!r} is not a tensor, but {type(value).__name__}")


def _describe(tensors: Mapping[str, Tensor]) -> dict[str, _Description]:
    """Use no class of torch's, so that a proc that only passes the handle on need not import it."""
    return {name: (str(each.dtype), tuple(each.shape)) for name, each in tensors.items()}


def _text(description: _Description | None) -> str:
    return f"{description[0]}{list(description[1])}" if description else "absent"


def _each(names: Iterable[str], function: Callable[[str], T]) -> list[T]:
    """Return `function` of each name. A `ValueError` gets the name in its message."""
    results = []
    for name in names:
        try:
            results.append(function(name))
        except ValueError as error:
            raise ValueError(f"{name!r}: {error}") from None
    return results


def _first_overlapping(names: Iterable[str], regions: list[Region]) -> str | None:
    pairs = zip(names, regions, strict=True)
    return next((name for name, region in pairs if not region.writable), None)


def _refuse_overlapping(name: str | None, where: str) -> None:
    if name is not None:
        raise ValueError(
            f"{name!r} cannot be written: {where}, its elements share memory, as after expand()"
        )
