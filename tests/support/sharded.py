"""States whose every element says which version it is of and where it belongs, for the store."""

import itertools
import math
import os

import psutil
import torch
from hypothesis import strategies as st

from mesh_client import context
from mesh_client.store import TensorSlice
from support import WAIT

PRELOAD = ["mesh_client.store.StateStore", "torch.distributed.checkpoint"]
SHAPES = {"wide": (5, 300), "tall": (301, 7)}


def whole(shape, version):
    return torch.arange(math.prod(shape), dtype=torch.float64).view(shape) + 1e6 * version


def cut(tensor, dim, rank, ranks):
    start, stop = (tensor.shape[dim] * each // ranks for each in (rank, rank + 1))
    offset = [start if each == dim else 0 for each in range(tensor.dim())]
    return TensorSlice(tensor.narrow(dim, start, stop - start).clone(), offset, tensor.shape)


def state_of(version, dim, shapes=SHAPES):
    """The running actor's share of a version."""
    point = context().actor_instance.rank
    where = point.rank, point.extent.nelements
    tensors = {name: cut(whole(shape, version), dim, *where) for name, shape in shapes.items()}
    return {**tensors, "step": version}


def publish(store, version, shapes=SHAPES):
    store.publish(state_of(version, 0, shapes), version=version).get(WAIT)


def check(state, version, dim, shapes=SHAPES):
    expected = state_of(version, dim, shapes)
    assert state["step"] == version
    assert all(torch.equal(state[name].tensor, expected[name].tensor) for name in shapes), version
    return version


def pull(store, query=None, shapes=SHAPES):
    """Pull by columns, check every element, and return the version."""
    state = state_of(-1, 1, shapes)
    return check(state, store.pull(state, **query or {}).get(WAIT), 1, shapes)


def _cluster_of(store):
    mesh = store._directory._actors.info.mesh
    return context().actor_instance._ctx.proc.actors[mesh].instance._cluster


def copies_of(store, number):
    """On how many hosts each part of a version is. Call it in the script."""
    [version] = [each for each in _cluster_of(store).catalog.whole.copy() if each.number == number]
    return [len(part.slabs) for part in version.parts.values()]


def keepers(store, *, as_actors=False):
    """By host, the processes of a store's keepers. Call it in the script."""
    running = _cluster_of(store).keepers.running.copy()
    if as_actors:
        return running
    return {
        host: psutil.Process(keeper.pid.call_one().get(WAIT)) for host, keeper in running.items()
    }


def slab_bytes(process):
    """The memory that a keeper's slabs take."""
    total, folder = 0, f"/proc/{process.pid}/fd"
    for name in os.listdir(folder):
        try:
            if "memfd:" in os.readlink(f"{folder}/{name}"):
                total += os.stat(f"{folder}/{name}").st_blocks * 512
        except FileNotFoundError:
            pass
    return total


shapes = st.lists(st.sampled_from([0, 1, 2, 3, 3, 5, 5, 8, 8]), max_size=3).map(tuple)


def block_of(tensor, offset, shape):
    return tensor[tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))]


@st.composite
def blocks(draw, shape):
    """The offset and the shape of any block of a tensor."""
    bounds = [sorted(draw(st.integers(0, size)) for _ in range(2)) for size in shape]
    return tuple(low for low, _ in bounds), tuple(high - low for low, high in bounds)


@st.composite
def grids(draw, shape, most=27):
    """Blocks that cover a tensor: cut along any dimensions, unevenly, and perhaps empty."""
    spans = []
    for size in shape:
        cuts = sorted(draw(st.lists(st.integers(0, size), max_size=min(2, most - 1))))
        most //= len(cuts) + 1
        spans.append([(low, high - low) for low, high in itertools.pairwise([0, *cuts, size])])
    cells = itertools.product(*spans)
    return [(tuple(at for at, _ in cell), tuple(size for _, size in cell)) for cell in cells]
