"""Looking a result up by its rank."""

import pytest

from mesh_client import Shape, ValueMesh


def test_get_counts_ranks_within_a_slice():
    column = ValueMesh(Shape.from_sizes({"hosts": 3, "gpus": 2}), "abcdef").slice(gpus=1)
    assert [column.get(rank) for rank in range(3)] == ["b", "d", "f"]
    for rank in (-1, 3):
        with pytest.raises(ValueError, match=f"rank {rank} is out of range for {{hosts: 3}}"):
            column.get(rank)
