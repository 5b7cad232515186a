"""The codec: what is decoded equals what was encoded, and shares nothing with it."""

import collections
import dataclasses
import gc
import os
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh_server.transport.bulk import parts, segments
from mesh_server.transport.codec import (
    INLINE_LIMIT,
    encode,
    encode_call,
    flatten,
    load_flat,
)
from support import round_trips
from support.round_trips import MB, receive, run_python, trip

empty_pool = round_trips.empty_pool

SIZES = pytest.mark.parametrize("size", [10, 100_000, 2 * MB], ids=["pickle", "inline", "segment"])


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


def in_shared_memory(buffer):
    address = np.asarray(buffer).ctypes.data
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "memfd:actormesh" in line]
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


def test_large_buffers_are_aligned_and_used_in_place():
    for buffer in trip([np.ones(MB + 1, np.uint8), torch.ones(MB + 3, dtype=torch.uint8)]):
        assert np.asarray(buffer).ctypes.data % 64 == 0 and in_shared_memory(buffer)


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("smalls", "larges"),
    [
        ([100], [MB]),
        ([MB // 16], [2 * MB]),
        ([MB // 16] * 64, [MB]),
        ([MB // 2, MB + 1], [16 * MB] * 2),
        ([MB // 16], [MB] * 32),
    ],
)
def test_only_large_buffers_are_used_in_place(make, smalls, larges):
    small, large = trip(
        [[make(np.ones(size, np.uint8)) for size in sizes] for sizes in (smalls, larges)]
    )
    assert all(map(in_shared_memory, large)) and not any(map(in_shared_memory, small))
    assert [each.sum() for each in small + large] == smalls + larges
    small[0][0] = 2


def sixteen_arrays(make=np.asarray):
    """Return a message, and a function that gives the megabytes in its file."""
    message = encode([make(np.full(4 * MB, number, np.uint8)) for number in range(16)])
    path = f"/proc/self/fd/{segments._pool._files[-1]._fd}"

    def megabytes():
        segments.trim()
        return os.stat(path).st_blocks * 512 / MB

    return message, megabytes


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_a_message_keeps_only_the_memory_of_the_buffers_that_some_receiver_keeps(make):
    message, megabytes = sixteen_arrays(make)
    first = receive(message)[3]
    assert megabytes() >= 64
    second = receive(message)[9:11]
    del message
    assert megabytes() < 24
    assert [set(np.unique(each)) for each in (first, *second)] == [{3}, {9}, {10}]
    del second
    assert megabytes() < 10 and set(np.unique(first)) == {3}
    del first
    assert [set(np.unique(each)) for each in receive(sixteen_arrays()[0])] == [
        {number} for number in range(16)
    ]


def test_a_message_whose_buffers_die_together_leaves_its_pages_to_the_pool():
    message, megabytes = sixteen_arrays()
    arrays = receive(message)
    del message, arrays[0]
    assert megabytes() >= 64
    del arrays
    assert megabytes() >= 64


def test_a_forked_child_keeps_the_buffers_that_its_parent_drops():
    script = """
        import os, numpy as np
        from mesh_server.transport.bulk.segments import trim
        from mesh_server.transport.codec import decode, encode
        data, segment = encode([np.ones(2 << 20, np.uint8) for _ in range(8)])
        arrays = decode(data, segment.map())
        del segment
        reading, writing = os.pipe()
        if not os.fork():
            os.read(reading, 1)
            print(all(each.all() for each in arrays), flush=True)
            os._exit(0)
        del arrays[1:]
        trim()
        os.write(writing, b"x")
        os.wait()
    """
    assert run_python(script).split() == ["True"]


def test_buffers_are_copied_when_no_descriptor_can_be_spared_to_free_them(monkeypatch):
    monkeypatch.setattr(parts, "_MAX_DESCRIPTORS", 0)
    arrays = receive(sixteen_arrays()[0])
    assert not any(map(in_shared_memory, arrays))
    assert [each[-1] for each in arrays] == list(range(16))


def test_a_tensor_that_is_copied_out_of_a_segment_stays_aligned_and_tied():
    tensor = torch.ones(MB // 16 + 1, dtype=torch.uint8)
    one, two, _ = trip([tensor, tensor.view(1, -1), bytes(2 * MB)])
    assert one.data_ptr() == two.data_ptr() and one.data_ptr() % 64 == 0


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
    assert run_python(script).split() == ["7", "set()"]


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
