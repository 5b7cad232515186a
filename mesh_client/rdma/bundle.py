"""One handle for many named tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from mesh_client.calls.future import Future
from mesh_client.rdma import transfer
from mesh_client.rdma.buffer import RDMABuffer
from mesh_client.rdma.regions import is_tensor, region_of
from mesh_client.rdma.transfer import TIMEOUT, Move

if TYPE_CHECKING:
    from torch import Tensor

_SHOWN = 8


class TensorBundle:
    """Lends out named tensors, such as a `state_dict()`, as an `RDMABuffer` does one."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._forms = _forms_of(tensors)
        if not tensors:
            raise ValueError("a bundle needs at least one tensor")
        for name, tensor in tensors.items():
            with _naming(name):
                region_of(tensor)  # Nothing is lent unless all of it can be.
        self._buffers = {name: RDMABuffer(tensor) for name, tensor in tensors.items()}
        self._first = next(iter(self._buffers.values()))

    def size(self) -> int:
        """Return the length of all its tensors, in bytes."""
        return sum(buffer.size() for buffer in self._buffers.values())

    @property
    def owner(self) -> str:
        """The `actor_id` of the actor that made it."""
        return self._first.owner

    def read_into(self, dst: Mapping[str, Tensor], *, timeout: float = TIMEOUT) -> Future[None]:
        """Copy every tensor, or none if names, shapes or dtypes differ: that is a `ValueError`."""
        return self._submit(RDMABuffer._reading, dst, timeout)

    def write_from(self, src: Mapping[str, Tensor], *, timeout: float = TIMEOUT) -> Future[None]:
        """Overwrite every tensor, after the same checks."""
        return self._submit(RDMABuffer._writing, src, timeout)

    def drop(self, *, timeout: float = TIMEOUT) -> Future[None]:
        """End the bundle for every handle. Once that is done, nothing touches its tensors."""
        ids = [buffer._id for buffer in self._buffers.values()]
        return transfer.drop(self._first._proc(), ids, self.owner, timeout)

    def __repr__(self) -> str:
        return f"TensorBundle({len(self._buffers)} tensors, {self.size():,} bytes of {self.owner})"

    def _submit(
        self,
        plan: Callable[[RDMABuffer, Tensor], Move],
        tensors: Mapping[str, Tensor],
        timeout: float,
    ) -> Future[None]:
        self._check(_forms_of(tensors))
        moves = []
        for name, buffer in self._buffers.items():
            with _naming(name):
                moves.append(plan(buffer, tensors[name]))
        return transfer.submit(self._first._proc(), [moves], timeout)

    def _check(self, given: dict[str, str]) -> None:
        problems = [
            f"{name!r} is {self._forms.get(name, 'absent')} in the bundle, "
            f"but {given.get(name, 'absent')} here"
            for name in self._forms | given
            if self._forms.get(name) != given.get(name)
        ]
        if problems:
            more = f"; and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
            raise ValueError("; ".join(problems[:_SHOWN]) + more)


def _forms_of(tensors: Mapping[str, Tensor]) -> dict[str, str]:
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
