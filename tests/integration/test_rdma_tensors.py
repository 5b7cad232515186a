"""Which tensors can be registered as one-sided buffers, and how their memory is kept."""

import ctypes
import struct
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mesh_client.rdma import RDMAAction, RDMABuffer, TensorBundle
from mesh_client.rdma.local_memory import LocalMemory
from mesh_client.rdma.regions import tensor_region
from mesh_server.model.limits import MIB
from support import WAIT
from support.fuzzing import fuzz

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


@st.composite
def views_of(draw, shape, dtype):
    """A tensor of noise, and a function that gives a view of it with gaps and in any order."""
    order = draw(st.permutations(range(len(shape))))
    cuts = [(draw(st.integers(0, 2)), draw(st.integers(1, 2))) for _ in shape]
    sizes = [start + size * step for size, (start, step) in zip(shape, cuts, strict=True)]
    noise = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    whole = torch.randint(100, [sizes[dim] for dim in order], generator=noise).to(dtype)
    slices = tuple(slice(start, None, step) for start, step in cuts)
    return whole, lambda each: each.permute([order.index(dim) for dim in sorted(order)])[slices]


shapes = st.lists(st.sampled_from([0, 1, 2, 3, 3, 40]), min_size=1, max_size=3)
dtypes = st.sampled_from([torch.uint8, torch.float16, torch.float32, torch.complex128])


@fuzz(100)
@given(st.data(), shapes, dtypes, st.booleans())
def test_a_bundle_copies_as_torch_does_whatever_the_strides(data, shape, dtype, write):
    (theirs, their_view), (ours, our_view) = (data.draw(views_of(shape, dtype)) for _ in range(2))
    expected_theirs, expected_ours = theirs.clone(), ours.clone()
    bundle = TensorBundle({"first": torch.ones(3, dtype=torch.uint8), "x": their_view(theirs)})
    local = {"x": our_view(ours), "first": torch.ones(3, dtype=torch.uint8)}
    if write:
        their_view(expected_theirs).copy_(our_view(ours))
        bundle.write_from(local).get(WAIT)
    else:
        our_view(expected_ours).copy_(their_view(theirs))
        bundle.read_into(local).get(WAIT)
    assert theirs.equal(expected_theirs) and ours.equal(expected_ours)
    bundle.drop().get(WAIT)


@fuzz(150)
@given(st.data(), shapes, dtypes)
def test_a_step_may_begin_and_end_at_any_byte_of_a_strided_tensor(data, shape, dtype):
    whole, view = data.draw(views_of(shape, dtype))
    memory, old = LocalMemory([tensor_region(view(whole), ())]), view(whole).numpy().tobytes()
    start, stop = sorted(data.draw(st.integers(0, len(old))) for _ in range(2))
    memory.read(start, found := memoryview(bytearray(stop - start)))
    assert found == old[start:stop]
    runs, covered = memory.layout.runs(start, stop - start)
    by_address = b"".join(map(ctypes.string_at, runs[::2], runs[1::2]))
    assert by_address == old[start : start + covered] and (covered or start == stop)
    memory.write(start, memoryview(new := bytes(found)[::-1]))
    assert view(whole).numpy().tobytes() == old[:start] + new + old[stop:]


def test_an_expanded_tensor_can_be_read_but_not_written():
    row, copy = torch.arange(3.0), {"x": torch.zeros(2, 3)}
    bundle = TensorBundle({"x": row.expand(2, 3)})
    bundle.read_into(copy).get(WAIT)
    assert copy["x"].tolist() == [[0, 1, 2]] * 2
    with pytest.raises(ValueError, match="'x' cannot be written: in the bundle"):
        bundle.write_from(copy)
    TensorBundle(copy).write_from({"x": (row + 1).expand(2, 3)}).get(WAIT)
    assert copy["x"].tolist() == [[1, 2, 3]] * 2


@pytest.mark.cuda
def test_a_bundle_mixes_devices_and_strides_and_touches_no_other_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    others = [torch._C._cuda_hasPrimaryContext(index) for index in range(last.index)]
    theirs = {"a": torch.randn(2000, 900, device=last).t(), "b": torch.randn(7)}
    ours = {"a": torch.zeros(900, 2000), "b": torch.zeros(14, device=last)[::2]}
    bundle = TensorBundle(theirs)
    with pytest.raises(RuntimeError, match="not resizable"):
        theirs["a"].untyped_storage().resize_(0)
    bundle.read_into(ours).get(WAIT)
    assert all(ours[name].cpu().equal(theirs[name].cpu()) for name in theirs)
    assert others == [torch._C._cuda_hasPrimaryContext(index) for index in range(last.index)]
    bundle.drop().get(WAIT)
    theirs["a"].untyped_storage().resize_(0)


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
