"""Pickles values that hold distributed tensors, for the procs that have their shards."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

from mesh_client.tensor.shards import shard
from mesh_client.tensor.stream import Ref
from mesh_server.transport import codec

Reducer = Callable[[Ref], tuple[Any, ...]]

reducer: contextvars.ContextVar[Reducer | None] = contextvars.ContextVar("reducer", default=None)
"""Says what a distributed tensor is pickled as. Without one, it cannot be."""


@contextlib.contextmanager
def reducing(reduce: Reducer) -> Iterator[None]:
    """Set `reducer` within the block."""
    token = reducer.set(reduce)
    try:
        yield
    finally:
        reducer.reset(token)


def pack(value: object, what: str) -> tuple[list[bytes], list[Ref]]:
    """Return a snapshot of `value` for an engine to load, and the distributed tensors in it."""
    refs: list[Ref] = []

    def reduce(ref: Ref) -> tuple[Any, ...]:
        refs.append(ref)
        return shard, (ref.place.stream.name, ref.id)

    with reducing(reduce):
        return codec.flatten(*codec.encode(value, what)), refs
