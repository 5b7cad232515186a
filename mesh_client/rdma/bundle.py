"""One handle for many named tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from mesh_client.calls.future import Future
from mesh_client.rdma.regions import is_tensor, region_of
from mesh_client.rdma.transfer import TIMEOUT, Copy, RemoteBuffer, Transfer

if TYPE_CHECKING:
    from torch import Tensor

_SHOWN = 8


class TensorBundle:
    """Like `RDMABuffer`, but one handle for many named tensors.

    Args:
        tensors: Contiguous tensors by name, such as a `state_dict()`. They are not copied.

    Example:
        bundle = TensorBundle(model.state_dict())  # Return it from an endpoint. Then, in any proc:
        bundle.read_into(replica.state_dict()).get()
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._descriptions = _describe(tensors)
        if not tensors:
            raise ValueError("a bundle needs at least one tensor")
        for name, tensor in tensors.items():
            with _naming(name):
                region_of(tensor)  # Nothing is registered unless all of it can be.
        self._buffers = {name: RemoteBuffer.register(tensor) for name, tensor in tensors.items()}
        self._first = next(iter(self._buffers.values()))

    def size(self) -> int:
        """Return the length of all its tensors, in bytes."""
        return sum(buffer.size for buffer in self._buffers.values())

    @property
    def owner(self) -> str:
        """The `actor_id` of the actor that made it."""
        return self._first.owner

    def read_into(self, dst: Mapping[str, Tensor], *, timeout: float = TIMEOUT) -> Future[None]:
        """Copy every tensor, or none if names, shapes or dtypes differ: that is a `ValueError`."""
        return self._submit(RemoteBuffer.plan_read, dst, timeout)

    def write_from(self, src: Mapping[str, Tensor], *, timeout: float = TIMEOUT) -> Future[None]:
        """Overwrite every tensor, after the same checks."""
        return self._submit(RemoteBuffer.plan_write, src, timeout)

    def drop(self, *, timeout: float = TIMEOUT) -> Future[None]:
        """End the bundle for every handle. Once that is done, nothing touches its tensors."""
        return Transfer(self._first.job, timeout).start_drops(list(self._buffers.values()))

    def __repr__(self) -> str:
        return f"TensorBundle({len(self._buffers)} tensors, {self.size():,} bytes of {self.owner})"

    def _submit(
        self,
        plan: Callable[[RemoteBuffer, Tensor], Copy],
        tensors: Mapping[str, Tensor],
        timeout: float,
    ) -> Future[None]:
        self._check(_describe(tensors))
        copies = []
        for name, buffer in self._buffers.items():
            with _naming(name):
                copies.append(plan(buffer, tensors[name]))
        return Transfer(self._first.job, timeout).start_copies([copies])

    def _check(self, given: dict[str, str]) -> None:
        problems = [
            f"{name!r} is {self._descriptions.get(name, 'absent')} in the bundle, "
            f"but {given.get(name, 'absent')} here"
            for name in self._descriptions | given
            if self._descriptions.get(name) != given.get(name)
        ]
        if problems:
            more = f"; and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
            raise ValueError("; ".join(problems[:_SHOWN]) + more)


def _describe(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"expected a mapping such as a state_dict(), not {type(tensors).__name__}")
    for name, value in tensors.items():
        if not is_tensor(value):
            raise TypeError(f"{name!r} is not a tensor, but {type(value).__name__}")
    return {name: f"{each.dtype}{list(each.shape)}" for name, each in tensors.items()}


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name!r}: {error}") from None
