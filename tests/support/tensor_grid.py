"""The `grid` fixture, and ways to look at the tensors on it."""

import pytest

import mesh_client
from mesh_client.tensor import fetch_shard
from support import WAIT


@pytest.fixture(scope="module")
def grid(job):
    procs = mesh_client.this_host().spawn_procs({"row": 2, "col": 2})
    yield procs
    procs.stop().get(WAIT)
    assert job == []


def shards(tensor):
    mesh = tensor.mesh
    points = [mesh_client.Point(rank, mesh.extent) for rank in range(len(mesh))]
    return [fetch_shard(tensor, point).get(WAIT).tolist() for point in points]


def ranks(mesh):
    return mesh.rank_tensor(list(mesh.extent))
