"""The boxes of a `ByteBundle` name the same bytes on each path that a transfer can take."""

import pytest
import torch

from mesh_client.rdma.byte_bundle import Box, _regions
from mesh_client.rdma.local_memory import LocalMemory
from mesh_client.store.slabs import OwnedSlab
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.bulk.layout import Layout
from mesh_server.transport.bulk.registrations import Registration, RegistrationFile

DENSE = [Box.of_range(100, 50), Box(300, (4, 1, 10), (10, 999, 1))]
STRIDED = [Box(1000, (3, 1100, 2), (5000, 4, 1)), Box.of_range(64, 3)]


@pytest.fixture
def slab():
    made = OwnedSlab(20_000)
    made.mapping.view(torch.uint8, 0, (made.size,)).random_(generator=torch.Generator())
    yield made
    made.free()


@pytest.mark.parametrize("boxes", [DENSE, STRIDED])
def test_the_owner_the_kernel_and_a_mapping_give_the_same_bytes(slab, boxes, tmp_path):
    views = [slab.mapping.view(torch.uint8, *box).flatten() for box in boxes]
    expected = bytes(torch.cat(views).tolist())[7:-1]
    local = LocalMemory(_regions(slab.mapping.bytes, slab.file, boxes, writable=True))
    by_owner, by_kernel = (memoryview(bytearray(len(expected))) for _ in range(2))
    local.read(7, by_owner)
    file = RegistrationFile(directory := JobDirectory("job", tmp_path, True), 0, ProcId(3, 0))
    file.publish(local.layout, writable=False, is_on_host=True)
    with Registration(directory, file.name) as buffer:
        assert buffer.copy(7, Layout.of_view(by_kernel), 0, len(expected), write=False)
        mapped = buffer.mapped(7, len(expected))
    assert by_owner == expected == by_kernel
    assert b"".join(mapped) == expected if boxes is DENSE else mapped is None


def test_a_box_must_lie_within_its_file(slab):
    with pytest.raises(ValueError, match="reaches outside"):
        _regions(slab.mapping.bytes, slab.file, [Box(0, (2, 8), (slab.size, 1))], writable=False)
