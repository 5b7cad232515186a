"""A part is one rank's share of a version, in one slab. Its manifest says what lies where."""

import hashlib
import math
import pickle
from typing import NamedTuple

import torch

from mesh_client.store.slabs import ALIGNMENT, aligned
from mesh_client.store.states import Ints, Path
from mesh_server.transport import codec


class Chunk(NamedTuple):
    """A shard of a tensor, which lies contiguous in its slab from the byte `start`."""

    offset: Ints
    shape: Ints
    start: int


class Entry(NamedTuple):
    """What a part has of one name. A plain value has no `dtype`."""

    path: Path
    dtype: torch.dtype | None = None
    full_shape: Ints = ()
    chunks: tuple[Chunk, ...] = ()


class Manifest:
    """The entries of a part. Its tensors come first in the slab, and then all its plain values.

    Values change in size from one version to the next, so nothing here depends on their sizes.
    """

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.values_start = ALIGNMENT
        self.omits_empty_dicts = False
        """True for a checkpoint, since torch saves none."""

    def reserve(self, dtype: torch.dtype, shape: Ints) -> int:
        """Make room for a chunk, and return where it starts."""
        start = self.values_start
        self.values_start = aligned(start + math.prod(shape) * dtype.itemsize)
        return start

    def pack(self) -> tuple[bytes, bytes]:
        """Return its digest, and itself as bytes."""
        data = pickle.dumps(self)
        return hashlib.sha256(data).digest(), data


def pack_values(values: dict[str, object]) -> bytes:
    """Return a part's plain values as bytes. `TypeError` names one that cannot be pickled."""
    pickles = {
        name: codec.flatten(*codec.encode(each, repr(name))) for name, each in values.items()
    }
    return pickle.dumps(pickles)


class Values:
    """The plain values of a part. Only those that are asked for are unpickled."""

    def __init__(self, data: memoryview | bytes) -> None:
        self._pickles = pickle.loads(data)

    def get(self, name: str) -> object:
        """Return a new copy of a value."""
        return codec.load_flat(self._pickles[name])
