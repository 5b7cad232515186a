"""The codec keeps a tensor's dtype, layout, class and device, and sends only its own bytes."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

from mesh_server.transport.codec import encode
from support import round_trips
from support.round_trips import MB, describe_elsewhere, receive, trip, wire_size

empty_pool = round_trips.empty_pool

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_tensors_need_no_numpy():
    prelude = "import warnings; warnings.simplefilter('ignore'); sys.modules['numpy'] = None; "
    prelude += "from mesh_server.transport.codec import encode, flatten"
    expression = "[int(t.sum()) for t in load_flat(flatten(*encode(value)))]"
    tensors = [torch.ones(3), torch.ones(MB)]
    assert describe_elsewhere(tensors, expression, prelude) == f"[3, {MB}]"


def assert_same(copy, tensor):
    assert type(copy) is type(tensor)
    assert copy.requires_grad == tensor.requires_grad
    torch.testing.assert_close(copy, tensor, rtol=0, atol=0)


DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("size", [16, 2 * MB])
def test_every_dtype_that_is_not_quantized(size):
    raw = torch.randint(0, 2, (size,), dtype=torch.uint8)
    for dtype in (dtype for dtype in DTYPES if not str(dtype).startswith("torch.q")):
        copy = trip(raw.view(dtype))
        assert copy.dtype is dtype
        assert torch.equal(copy.view(torch.uint8), raw)


LAYOUTS = {
    "scalar": lambda t: t[1, 2, 3, 4],
    "empty": lambda t: t[:, :0],
    "row": lambda t: t[1],
    "transposed": lambda t: t.transpose(0, 3),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "expanded": lambda t: t[1, 1, 1].expand(1000, -1),
    "overlapping": lambda t: t.flatten().unfold(0, 3, 1),
    "conjugate": lambda t: torch.complex(t, t).conj(),
    "negated": lambda t: torch._neg_view(t),
}


@pytest.mark.parametrize("width", [5, 20_000])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_without_gaps_are_kept(layout, width):
    tensor = LAYOUTS[layout](torch.randn(2, 3, 4, width))
    copy = trip(tensor)
    assert (copy.stride(), copy.is_conj(), copy.is_neg()) == (
        tensor.stride(),
        tensor.is_conj(),
        tensor.is_neg(),
    )
    assert torch.equal(copy, tensor)


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 20)), max_size=4), st.integers(0, 9))
def test_any_strides(dimensions, offset):
    shape, strides = [n for n, _ in dimensions], [step for _, step in dimensions]
    tensor = torch.arange(300).as_strided(shape, strides, offset)
    copy = trip(tensor)
    assert_same(copy, tensor)
    assert copy.untyped_storage().nbytes() <= tensor.numel() * tensor.element_size()


def test_a_slice_does_not_drag_its_storage():
    whole = torch.randn(1000, 1000, dtype=torch.complex64)
    for part in (whole[5, :9], whole[::200, 3], whole.conj()[:9, 0].imag, whole[:4, :1].conj()):
        for tensor in (part, part.expand(1000, *part.shape)):
            assert_same(trip(tensor), tensor)
            assert wire_size(tensor) < 600


def test_a_slice_keeps_its_order_of_dimensions():
    images = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    assert trip(images[:, :, 2:6, 2:6]).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("size", [0, 10, 100_000])
def test_small_tensors_can_be_resized(size):
    assert trip(torch.ones(size)).resize_(size + 1000)[:size].sum() == size


def test_the_receivers_default_device_is_ignored():
    message = encode([torch.ones(0), torch.ones(2), torch.ones(MB)])
    with torch.device("meta"):
        assert {tensor.device.type for tensor in receive(message)} == {"cpu"}


def test_a_result_of_autograd_arrives_as_a_leaf():
    copy = trip(torch.ones(3, requires_grad=True) * 2)
    (copy * copy).sum().backward()
    assert copy.is_leaf and copy.grad.tolist() == [4, 4, 4]


@pytest.mark.parametrize("width", [4, 600])
def test_a_module_arrives_with_its_weights_tied_and_trains(width):
    model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Linear(width, width))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    copy = trip(model)
    assert copy[1].weight is copy[0].weight
    for theirs, ours in zip(copy.parameters(), model.parameters(), strict=True):
        assert_same(theirs, ours)
    copy(torch.ones(width)).sum().backward()
    torch.optim.SGD(copy.parameters(), lr=1).step()
    assert not torch.equal(copy[0].weight, model[0].weight)

    state = trip(model.state_dict())
    state["0.weight"].zero_()
    assert not state["1.weight"].any()


def test_tied_views_stay_tied_and_empty_tensors_stay_apart():
    whole = torch.ones(4, 4)
    copy, transposed, column, same_column = trip([whole, whole.T, whole[:, 0], whole[:, 0]])
    copy[0, 1] = column[2] = 5
    assert transposed[1, 0] == same_column[2] == 5
    one, two = trip([torch.ones(0), torch.ones(0)])
    assert one.resize_(4).data_ptr() != two.resize_(4).data_ptr()


def storages_of(tensors):
    return len({tensor.untyped_storage().data_ptr() for tensor in tensors})


views = st.tuples(
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 2, 3, 8, 16])), max_size=3),
    st.integers(0, 40),
    st.sampled_from([torch.uint8, torch.int16, torch.int32]),
)


@settings(deadline=None, derandomize=True, max_examples=300)
@given(st.lists(views | st.just(([(800, 1)], 0, torch.uint8)), min_size=2, max_size=4))
def test_a_write_through_any_view_reaches_the_others_as_it_does_in_the_sender(layouts):
    base = torch.arange(200, dtype=torch.int32) * 0x01010101
    ours = [
        base.view(dtype).as_strided([n for n, _ in dims], [step for _, step in dims], offset)
        for dims, offset, dtype in layouts
    ]
    theirs = trip(ours)
    for number, pair in enumerate(zip(ours, theirs, strict=True)):
        assert [each.tolist() for each in theirs] == [each.tolist() for each in ours]
        for tensor in pair:
            tensor.fill_(number + 250)
    assert [each.tolist() for each in theirs] == [each.tolist() for each in ours]


@pytest.mark.parametrize("size", [8, MB])
@pytest.mark.parametrize("step", [1, -1])
def test_parameters_stay_views_of_their_flat_buffer_which_is_sent_once(size, step):
    flat = torch.zeros(size)
    sent = [flat, *(torch.nn.Parameter(part.view(2, -1)) for part in flat.chunk(2))]
    copy, *parameters = trip(sent[::step])[::step]
    copy += 1
    assert [each.sum().item() for each in parameters] == [size / 2] * 2
    assert wire_size(sent[::step]) < flat.nbytes + 2000


def test_small_views_of_one_base_leave_it_behind():
    whole = torch.randn(1000, 1000)
    for parts, storages in [
        ([whole[0], whole[-1]], 2),
        ([whole[:, 0], whole[:, 7]], 2),
        ([whole[:, 3], whole[500]], 1),
        ([whole[9, :-1], whole[9, 1:]], 1),
    ]:
        copies = trip(parts)
        torch.testing.assert_close(copies, parts, rtol=0, atol=0)
        assert storages_of(copies) == storages and wire_size(parts) < 10_000


def test_torchs_constants_arrive_where_no_module_holds_their_names():
    kinds = torch.dtype, torch.layout, torch.memory_format, torch.qscheme
    constants = [value for value in vars(torch).values() if isinstance(value, kinds)]
    assert trip(constants) == constants
    assert describe_elsewhere(constants, "value") == str(constants)


class Tagged(torch.Tensor):
    pass


class Frozen(torch.nn.Parameter):
    pass


class Stateful(torch.Tensor):
    def __getstate__(self):
        return {"saved": self.label}

    def __setstate__(self, state):
        self.label = state["saved"] + "!"


@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter, Tagged, Frozen])
def test_subclasses_and_attributes(kind):
    tensor = torch.Tensor._make_subclass(kind, torch.randn(1000, 1000)[:3, :2], True)
    tensor.extra = {"owner": tensor, "mask": torch.ones(2)}
    copy = trip(tensor)
    assert_same(copy, tensor)
    assert copy.is_leaf and copy.extra["owner"] is copy and copy.extra["mask"].tolist() == [1, 1]
    assert wire_size(tensor) < 1000


def test_subclasses_that_take_part_in_pickling():
    stateful = torch.ones(2).as_subclass(Stateful)
    stateful.label = "a"
    assert trip(stateful).label == "a!"
    assert type(trip(torch.nn.UninitializedParameter())) is torch.nn.UninitializedParameter
    wrapper = trip(TwoTensor(torch.ones(2), torch.zeros(2)))
    assert (wrapper.a.tolist(), wrapper.b.tolist()) == ([1, 1], [0, 0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_sparse_tensors(layout, requires_grad):
    tensor = torch.eye(5).to_sparse(layout=layout).requires_grad_(requires_grad)
    copy = trip(tensor)
    assert_same(copy, tensor)
    alive = weakref.ref(copy)
    del copy
    gc.collect()
    assert alive() is None


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantized_tensors():
    weights = torch.randn(300, 300)
    whole = torch.quantize_per_tensor(weights, 0.1, 3, torch.qint8)
    scales, zeros = torch.rand(300) + 0.1, torch.zeros(300, dtype=torch.long)
    for tensor in (
        whole,
        whole[3],
        torch.quantize_per_channel(weights, scales, zeros, 0, torch.quint8),
    ):
        assert torch.equal(trip(tensor), tensor)
    assert wire_size(whole[3]) < 2000


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    rows = [torch.randn(2, 3), torch.randn(4, 3)]
    copy = trip(torch.nested.nested_tensor(rows, layout=layout))
    assert copy.is_nested and copy.layout is layout
    assert all(torch.equal(*pair) for pair in zip(copy.unbind(), rows, strict=True))


def test_meta_tensors():
    copy = trip(torch.nn.Linear(3, 1 << 30, device="meta")).weight
    assert copy.is_meta and copy.shape == (1 << 30, 3) and type(copy) is torch.nn.Parameter


def test_a_tensor_whose_storage_was_freed_is_named():
    tensor = torch.ones(100)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match=r"\['w'\], a torch.Tensor: .* 400 bytes, .* holds 0"):
        encode({"w": tensor})


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("width", [5, 20_000])
@pytest.mark.parametrize("layout", [*LAYOUTS, "gaps"])
def test_cuda_tensors_arrive_on_the_current_device(layout, width):
    whole = torch.randn(2, 3, 4, width, device=f"cuda:{torch.cuda.device_count() - 1}")
    tensor = LAYOUTS.get(layout, lambda t: t[..., 1::3])(whole)
    copy = trip(tensor)
    assert copy.device.index == torch.cuda.current_device() and copy.cpu().equal(tensor.cpu())
    assert layout == "gaps" or copy.stride() == tensor.stride()


@pytest.mark.cuda
@needs_cuda
def test_cuda_parameters_stay_tied():
    weight = torch.nn.Parameter(torch.ones(600, 600, device="cuda", dtype=torch.bfloat16))
    copy, detached = trip([weight, weight.detach()])
    assert_same(copy, weight)
    assert copy.data_ptr() == detached.data_ptr()


@pytest.mark.cuda
@needs_cuda
def test_cuda_tensors_arrive_on_the_cpu_where_there_is_no_cuda():
    dense = torch.ones(3, device="cuda")
    tensors = [dense, torch.ones(MB, device="cuda"), dense.to_sparse()]
    expression = "[(t.device.type, int(t.sum())) for t in value]"
    described = describe_elsewhere(tensors, expression, CUDA_VISIBLE_DEVICES="")
    assert described == str([("cpu", 3), ("cpu", MB), ("cpu", 3)])
