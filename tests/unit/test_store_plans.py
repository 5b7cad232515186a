"""Any sharding can be read as any other, each element once, through real slabs and no job."""

import contextlib
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mesh_client.store import TensorSlice, pulling
from mesh_client.store.keeper import Place
from mesh_client.store.plans import Contents
from mesh_client.store.publishing import OutgoingPart
from mesh_client.store.slabs import OwnedSlab
from mesh_client.store.targets import Plan, Target
from support.fuzzing import fuzz
from support.sharded import block_of, blocks, grids, shapes, whole

DTYPES = st.sampled_from([torch.float64, torch.float32, torch.int16, torch.complex64])


@contextlib.contextmanager
def published(states):
    """Give the `Contents` of these ranks' states, and a function that pulls from them."""
    parts = list(map(OutgoingPart, states))
    slabs = [OwnedSlab(part.size) for part in parts]
    names = [slab.begin_use() for slab in slabs]
    for part, slab in zip(parts, slabs, strict=True):
        part.write(slab.mapping)
    contents = Contents([part.manifest.pack()[1] for part in parts])

    def pull(into):
        target = Target(into)
        plan = Plan(contents, target.wanted)
        places = {
            rank: [Place(names[rank], box.start, False) for box in boxes]
            for rank, boxes in plan.boxes.items()
        }
        mappings = {name: slab.mapping for name, slab in zip(names, slabs, strict=True)}
        for piece, source in pulling._pairs(plan, target.pieces, places, mappings):
            piece.copy_(source)
        return sum(math.prod(read.box.shape) for read in plan.reads)

    try:
        yield pull
    finally:
        for slab in slabs:
            slab.free()


@st.composite
def strided(draw, tensor):
    """The same values, with the dimensions in any order in memory, and perhaps with gaps."""
    order = draw(st.permutations(range(tensor.dim())))
    step = draw(st.integers(1, 2))
    room = torch.zeros([tensor.shape[dim] * step for dim in order], dtype=tensor.dtype)
    view = room[(slice(None, None, step),) * tensor.dim()]
    return view.permute([order.index(dim) for dim in range(tensor.dim())]).copy_(tensor)


@fuzz(100)
@given(st.data(), shapes, DTYPES)
def test_any_grid_of_shards_is_read_as_any_other(data, shape, dtype):
    full = whole(shape, 0).to(dtype)
    sources = [
        {"w": TensorSlice(data.draw(strided(block_of(full, at, size))), at, shape)}
        for at, size in data.draw(grids(shape).flatmap(st.permutations))
    ]
    with published(sources) as pull:
        for at, size in data.draw(grids(shape)):
            shard = data.draw(strided(torch.full(size, -1, dtype=torch.complex128)))
            bytes_read = pull({"w": TensorSlice(shard, at, shape)})
            assert torch.equal(shard, block_of(full, at, size).to(shard.dtype))
            assert bytes_read == math.prod(size) * dtype.itemsize


@fuzz(150)
@given(st.data(), shapes)
def test_overlapping_shards_come_from_the_lowest_rank_and_a_gap_raises(data, shape):
    offered = data.draw(st.lists(blocks(shape), min_size=1, max_size=6))
    owners, sources = torch.full(shape, -1), []
    for rank, (at, size) in enumerate(offered):
        block = block_of(owners, at, size)
        block.copy_(block.where(block >= 0, rank))
        sources.append({"w": TensorSlice(torch.full(size, rank), at, shape)})
    at, size = data.draw(blocks(shape))
    shard, expected = torch.full(size, -2), block_of(owners, at, size)
    with published(sources) as pull:
        if (expected < 0).any():
            with pytest.raises(ValueError, match="no rank published"):
                pull({"w": TensorSlice(shard, at, shape)})
        else:
            assert pull({"w": TensorSlice(shard, at, shape)}) == shard.nbytes
            assert torch.equal(shard, expected)


def test_tied_weights_are_stored_once_and_other_views_apart():
    weight = torch.arange(1024.0).view(32, 32)
    state = {"a": weight, "b": weight.detach(), "c": weight.t(), "d": weight[:16]}
    assert OutgoingPart(state).size // weight.nbytes == 2
    with published([state]) as pull:
        pull(into := {name: torch.zeros(each.shape) for name, each in state.items()})
    assert all(itertools.starmap(torch.equal, zip(into.values(), state.values(), strict=True)))
