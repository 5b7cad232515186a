"""A registered tensor stays where its handles look for it."""

import copy
import pickle
import struct
from multiprocessing.reduction import ForkingPickler

import pytest

from mesh_client.rdma import RDMABuffer
from support import WAIT

# Under another name, so that the job's template does not load it.
tensors = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("job")


def floats(buffer):
    buffer.read_into(data := bytearray(buffer.size())).get(WAIT)
    return struct.unpack("2f", data)


@pytest.mark.parametrize("move", [lambda each: each.share_memory_(), ForkingPickler.dumps])
def test_it_cannot_move_to_shared_memory_until_its_last_buffer_is_dropped(move):
    tensor = tensors.arange(4.0)
    for buffer, held in (RDMABuffer(tensor[:2]), (0, 1)), (RDMABuffer(tensor[2:]), (2, 3)):
        with pytest.raises(RuntimeError, match="registered as an RDMABuffer"):
            move(tensor)
        assert floats(buffer) == held
        buffer.drop().get(WAIT)
    assert tensor.share_memory_().is_shared() and tensor.tolist() == [0, 1, 2, 3]


def test_one_that_is_shared_already_and_a_copy_are_free_to():
    shared, plain = tensors.zeros(2).share_memory_(), tensors.zeros(2)
    buffers = RDMABuffer(shared), RDMABuffer(plain)
    for each in shared, copy.deepcopy(plain), pickle.loads(pickle.dumps(plain)):
        assert each.share_memory_().fill_(7).is_shared()
    assert list(map(floats, buffers)) == [(7, 7), (0, 0)]
