"""The codec: what is decoded equals what was encoded, and shares nothing with it."""

import collections
import dataclasses
import gc
import os
import pickle
import subprocess
import sys
import textwrap
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

from mesh_server.transport.codec import (
    INLINE_LIMIT,
    decode,
    encode,
    encode_call,
    flatten,
    load_flat,
)
from mesh_server.transport.segments import trim

MB = 1 << 20
SIZES = pytest.mark.parametrize("size", [10, 100_000, 2 * MB], ids=["pickle", "inline", "segment"])
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def _empty_pool():
    yield
    trim(idle_seconds=0)


def receive(message):
    data, segment = message
    assert type(data) is bytes and len(data) <= INLINE_LIMIT
    return decode(data, segment and segment.map())


def trip(value):
    return receive(encode(value))


def wire_size(value):
    return sum(map(len, flatten(*encode(value))))


def run(script, stdin=b"", **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.check_output(command, input=stdin, env=os.environ | environment).decode()


def describe_elsewhere(value, expression, prelude="", **environment):
    script = f"""
        import pickle, sys; {prelude}
        from mesh_server.transport.codec import load_flat
        value = load_flat(pickle.load(sys.stdin.buffer))
        print({expression})
    """
    return run(script, pickle.dumps(flatten(*encode(value))), **environment).strip()


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)
values = st.recursive(
    scalars | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(deadline=None, max_examples=50)
@given(st.lists(values, max_size=3).map(tuple), st.dictionaries(st.text(), values, max_size=3))
def test_plain_values(args, kwargs):
    assert receive(encode_call(args, kwargs)) == (args, kwargs)
    assert encode_call(args, kwargs) == encode((args, kwargs))
    assert tuple(map(trip, args)) == args


@pytest.mark.parametrize(
    "make",
    [
        lambda: os.urandom(3 * MB),
        lambda: bytearray(os.urandom(3 * MB)),
        lambda: "é" * MB,
        lambda: list(range(400_000)),
        lambda: 1 << (9 * MB),
    ],
    ids=["bytes", "bytearray", "str", "list", "int"],
)
def test_large_pickles_go_in_a_segment(make):
    value = make()
    assert encode(value)[1] is not None
    copy = trip(value)
    assert type(copy) is type(value) and copy == value
    assert receive(encode_call((), {"value": value})) == ((), {"value": value})


def test_many_short_arguments_go_in_a_segment():
    args = tuple(os.urandom(1000) for _ in range(2000))
    assert receive(encode_call(args, {})) == (args, {})


def test_sizes_around_the_inline_limit():
    inline = set()
    for size in range(INLINE_LIMIT - 400, INLINE_LIMIT + 1, 8):
        assert trip(bytes(size)) == bytes(size)
        message = encode(np.ones(size, np.uint8))
        assert receive(message).sum() == size
        inline.add(message[1] is None)
    assert inline == {True, False}


@SIZES
@pytest.mark.parametrize("kind", [np.zeros, torch.zeros, bytearray])
def test_a_message_is_a_snapshot_and_each_receiver_has_its_own(kind, size):
    value = kind(size)
    message = encode(value)
    value[0] = 1
    one, two = receive(message), receive(message)
    one[1] = 2
    assert (list(one[:2]), list(two[:2]), list(value[:2])) == ([0, 2], [0, 0], [1, 0])


@SIZES
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("order", ["C", "F"])
def test_read_only_arrays_arrive_writable(size, step, order):
    array = np.arange(size).reshape((2, -1), order=order)[:, ::step]
    array.flags.writeable = False
    copy = trip(array)
    assert copy.flags.writeable
    np.testing.assert_array_equal(copy, array)


def test_large_buffers_are_aligned_and_used_in_place():
    data, segment = encode([np.ones(MB + 1, np.uint8), torch.ones(MB + 3, dtype=torch.uint8)])
    memory = segment.map()
    start = np.frombuffer(memory, np.uint8).ctypes.data
    array, tensor = decode(data, memory)
    for address in (array.ctypes.data, tensor.data_ptr()):
        assert address % 64 == 0
        assert start <= address < start + len(memory)


@pytest.mark.parametrize("kind", [np.ones, torch.ones])
def test_only_large_buffers_keep_the_mapping(kind):
    data, segment = encode([kind(100), kind(MB)])
    memory = segment.map()
    mapping = weakref.ref(memory.obj)
    small, large = decode(data, memory)
    del memory, segment
    assert mapping() is not None and large.sum() == MB
    del large
    assert mapping() is None and small.sum() == 100


def test_encoding_keeps_no_reference_to_the_value():
    tensor = torch.ones(MB)
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        encode([tensor, tensor[::2]])
        del tensor
        assert alive() is None
    finally:
        gc.enable()


@SIZES
def test_flat_pieces(size):
    array = np.arange(size)
    pieces = flatten(*encode({"array": array}))
    assert all(type(piece) is bytes and len(piece) <= MB for piece in pieces)
    load_flat(pieces)["array"][0] = 5
    np.testing.assert_array_equal(load_flat(pieces)["array"], array)


def test_a_reducer_may_encode():
    class Sealed:
        def __reduce__(self):
            return load_flat, (flatten(*encode(torch.full((MB,), 2))),)

    before, inner, after = trip([torch.full((MB,), 1), Sealed(), torch.full((MB,), 3)])
    assert [part.unique().item() for part in (before, inner, after)] == [1, 2, 3]


def test_damaged_messages_are_named():
    in_segment, packed = flatten(*encode(bytes(2 * MB))), encode(np.ones(20_000))[0]
    for pieces, complaint in [
        ([], "no pieces"),
        ([b""], "not an encoded value"),
        ([b"text"], "not an encoded value: it starts with b'text'"),
        (in_segment[:1], "shared memory is missing"),
        (in_segment[:-1], "cut short"),
        ([packed[:-1]], "cut short"),
        ([packed[:10]], "cut short"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            load_flat(pieces)


def test_the_codec_imports_neither_torch_nor_numpy():
    script = """
        import sys
        from mesh_server.transport.codec import encode, flatten, load_flat
        print(load_flat(flatten(*encode([lambda: 7, bytes(2 << 20)])))[0]())
        print({"torch", "numpy"} & set(sys.modules))
    """
    assert run(script).split() == ["7", "set()"]


def test_tensors_need_no_numpy():
    prelude = "import warnings; warnings.simplefilter('ignore'); sys.modules['numpy'] = None; "
    prelude += "from mesh_server.transport.codec import encode, flatten"
    expression = "[int(t.sum()) for t in load_flat(flatten(*encode(value)))]"
    tensors = [torch.ones(3), torch.ones(MB)]
    assert describe_elsewhere(tensors, expression, prelude) == f"[3, {MB}]"


class Database:
    def __init__(self):
        self.itself = [self]
        self.lock = threading.Lock()


class Forgetful(Database):
    def __getstate__(self):
        return {"rows": (row for row in ())}


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


class Refuser:
    def __reduce__(self):
        raise RuntimeError("not today")


def capturing(lock):
    return lambda: lock


def local_instance(lock):
    return type("Local", (), {"method": capturing(lock)})()


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("value", "where"),
    [
        (LOCK, ", a _thread.lock: "),
        ({"db": Database()}, "['db'].lock, a _thread.lock: "),
        ([1, (2, {LOCK})], "[1][1] (a member), a _thread.lock"),
        ({LOCK: 1}, " (a key), a _thread.lock"),
        (collections.OrderedDict(a=Slotted(LOCK)), "['a'].held, a _thread.lock"),
        (Forgetful(), ".rows, a generator"),
        (capturing(LOCK), " -> captured 'lock', a _thread.lock"),
        (lambda: [LOCK for _ in "a"], " -> global 'LOCK', a _thread.lock"),
        (local_instance(LOCK), ".__class__.method -> captured 'lock', a _thread.lock"),
        ([Refuser()], f"[0], a {__name__}.Refuser: not today"),
    ],
    ids=range(10),
)
def test_what_cannot_be_pickled_is_named(value, where):
    for root, attempt in [
        ("the result", lambda: encode(value, what="the result")),
        ("argument 2", lambda: encode_call(([], value), {})),
        ("argument 'config'", lambda: encode_call((1,), {"config": value})),
    ]:
        with pytest.raises(TypeError) as caught:
            attempt()
        assert str(caught.value).startswith(f"cannot pickle {root}{where}")


def test_a_value_nested_too_deeply_is_named():
    value = []
    for _ in range(100_000):
        value = [value]
    with pytest.raises(TypeError, match=r"cannot pickle the value, a list: .*recursion"):
        encode(value)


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
def test_cuda_tensors_arrive_on_their_device(layout, width):
    whole = torch.randn(2, 3, 4, width, device=f"cuda:{torch.cuda.device_count() - 1}")
    tensor = LAYOUTS.get(layout, lambda t: t[..., 1::3])(whole)
    copy = trip(tensor)
    assert copy.device == tensor.device and torch.equal(copy, tensor)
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


@pytest.mark.cuda
@needs_cuda
def test_a_missing_cuda_device_becomes_the_current_one(monkeypatch):
    sent_from = torch.cuda.device_count() - 1
    message = encode(torch.ones(3, device=f"cuda:{sent_from}"))
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: sent_from)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        copy = receive(message)
    assert copy.device.index == torch.cuda.current_device() and copy.sum() == 3
