"""States whose every element says which version it is of and where it belongs, for the store."""

import math
import os

import psutil
import torch

from mesh_client import context
from mesh_client.store import TensorSlice
from support import WAIT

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


def keepers(store):
    """By host, the processes of a store's keepers. Call it in the script."""
    mesh = store._directory._actors.info.mesh
    directory = context().actor_instance._ctx.proc.actors[mesh].instance
    running = dict(directory._cluster.keepers.running)
    return {
        host: psutil.Process(keeper.run.call_one(os.getpid).get(WAIT))
        for host, keeper in running.items()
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
