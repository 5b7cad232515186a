"""Which tensors can be registered as one-sided buffers, and how their memory is kept."""

import struct
import weakref

import pytest
import torch

from mesh_client.rdma import RDMAAction, RDMABuffer, TensorBundle
from mesh_server.model.limits import MIB
from support import WAIT

pytestmark = pytest.mark.usefixtures("job")


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "int64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_any_contiguous_tensor_works(dtype, shape):
    whole = torch.ones(3, *shape, dtype=getattr(torch, dtype))
    buffer, copy = RDMABuffer(whole[1]), torch.zeros_like(whole[1])
    assert buffer.size() == copy.nbytes
    buffer.write_from(copy).get(WAIT)
    assert whole[0].all() and not whole[1].any() and whole[2].all()
    whole.fill_(1)
    buffer.read_into(copy).get(WAIT)
    assert copy.all()


def test_a_registered_tensor_is_kept_in_place_until_the_drop():
    tensor = torch.nn.Parameter(torch.arange(4.0))
    buffer, storage = RDMABuffer(tensor), weakref.ref(tensor.untyped_storage())
    with pytest.raises(RuntimeError, match="not resizable"):
        storage().resize_(0)
    del tensor
    copy = bytearray(buffer.size())
    buffer.read_into(copy).get(WAIT)
    assert copy == struct.pack("4f", 0, 1, 2, 3)
    buffer.drop().get(WAIT)
    assert storage() is None


def test_an_action_follows_a_tensor_whose_memory_has_moved():
    buffer, target = RDMABuffer(torch.ones(2)), torch.zeros(2)
    action = RDMAAction().read_remote(target, buffer)
    target.resize_(1 << 16).zero_()
    action.submit().get(WAIT)
    assert target[:3].tolist() == [1, 1, 0]
    target.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage holds 0"):
        action.submit()
    buffer.drop().get(WAIT)


def test_tensors_without_plain_bytes_are_refused():
    freed, eye = torch.ones(4), torch.eye(2)
    freed.untyped_storage().resize_(0)
    for tensor in freed, eye.t(), eye.to_sparse(), eye.to("meta"), eye.cfloat().conj():
        with pytest.raises(ValueError):
            RDMABuffer(tensor)


def test_a_bundle_checks_everything_before_it_copies():
    bundle, first = TensorBundle({"a": torch.ones(2), "b": torch.ones(2, 3)}), torch.zeros(2)
    for others, words in [
        ({}, "'b' .* absent here"),
        ({"b": torch.zeros(2, 3), "c": first}, "'c' is absent in the bundle"),
        ({"b": torch.zeros(3, 2)}, r"'b' .*\[2, 3\] in the bundle, but .*\[3, 2\] here"),
        ({"b": torch.zeros(2, 3, dtype=torch.int32)}, "'b' .*float32.*int32"),
        ({"b": torch.zeros(3).expand(2, 3)}, "'b' cannot be written: here"),
    ]:
        with pytest.raises(ValueError, match=words):
            bundle.read_into({"a": first, **others})
    assert not first.any()


@pytest.mark.cuda
@pytest.mark.parametrize("devices", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_cuda_tensors_are_staged(devices):
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    registered, local = (torch.randn(5 * MIB + 1, device=device) for device in devices)
    buffer, expected = RDMABuffer(registered), registered.cpu() * 2
    assert buffer.backend == ("shared_memory" if registered.is_cuda else "process_vm")
    buffer.read_into(local).get(WAIT)
    buffer.write_from(local * 2).get(WAIT)
    assert registered.cpu().equal(expected)
    buffer.drop().get(WAIT)
