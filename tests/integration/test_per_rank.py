"""Arguments that give each rank an item of its own."""

import contextlib
import os
import re
import secrets
import threading
from pathlib import Path

import pytest
import torch

from mesh_client import Actor, Channel, current_rank, endpoint, per_rank, send, this_host
from support import WAIT, Runner, values


class Keeper(Actor):
    def __init__(self, *args, **kwargs):
        self.kept = [(args, kwargs)]

    @endpoint
    def keep(self, *args, **kwargs):
        self.kept.append((args, kwargs))
        return args, kwargs

    @endpoint
    def firsts(self):
        return [args[0] for args, _ in self.kept if args]

    @endpoint
    def built_with(self):
        return self.kept[0]

    @endpoint(explicit_response_port=True)
    def bounce(self, port, item):
        port.send(item)


@pytest.fixture(scope="module")
def grid(job):
    yield this_host().spawn_procs({"y": 2, "x": 2})
    assert job == []


@pytest.fixture
def keepers(grid):
    return grid.spawn("keepers", Keeper)


def test_own_and_shared_arguments_mix_in_any_position(keepers):
    future = keepers.keep.call(per_rank(range(4)), "all", None, a=0.5, b=per_rank(list("wxyz")))
    assert values(future) == [
        ((rank, "all", None), {"a": 0.5, "b": letter}) for rank, letter in enumerate("wxyz")
    ]


@pytest.mark.parametrize("repeats", [1, 2 << 20])
def test_an_item_of_a_dimension_goes_to_every_rank_at_its_index(keepers, repeats):
    rows = per_rank([bytearray(b"a" * repeats), bytearray(b"b" * repeats)], dim="y")
    assert [args[0][-1:] for args, _ in values(keepers.keep.call(rows))] == [b"a", b"a", b"b", b"b"]


def test_dimensions_mix_and_must_fit(keepers):
    both = keepers.keep.call(per_rank([0, 1], dim="x"), per_rank(range(4), dim=("x", "y")))
    assert [args for args, _ in values(both)] == [(0, 0), (1, 2), (0, 1), (1, 3)]
    with pytest.raises(ValueError, match=r"got 4 items for \{x: 2\}"):
        keepers.keep.call(per_rank(range(4), dim="x"))
    with pytest.raises(ValueError, match=r"dim='y', but the ranks are \{x: 2\}"):
        keepers.slice(y=0).keep.call(per_rank(range(2), dim="y"))


def test_items_follow_the_ranks_of_the_called_slice(keepers):
    keepers.slice(x=1).keep.broadcast(per_rank(["top", "bottom"]))
    keepers.slice(y=1, x=0).keep.call_one(per_rank(["alone"]))
    assert values(keepers.firsts.call()) == [[], ["top"], ["alone"], ["bottom"]]


def test_items_stay_with_their_messages_across_adverbs(keepers):
    adverbs = [keepers.keep.call, keepers.keep.broadcast, keepers.keep.stream]
    for step in range(60):
        adverbs[step % 3](per_rank((step, rank) for rank in range(4)) if step % 2 else step)
    assert values(keepers.firsts.call()) == [
        [(step, rank) if step % 2 else step for step in range(60)] for rank in range(4)
    ]


def test_items_work_with_response_ports_and_send(keepers):
    assert values(keepers.bounce.call(per_rank([5, 6, 7, 8]))) == [5, 6, 7, 8]
    port, receiver = Channel.open()
    send(keepers.bounce, (), {"item": per_rank([1, 2, 3, 4])}, port)
    assert sorted(receiver.recv().get(WAIT) for _ in range(4)) == [1, 2, 3, 4]


def test_a_constructor_takes_items(grid):
    keepers = grid.slice(x=1).spawn("keepers", Keeper, per_rank([1, 2]), 0, k=per_rank([3, 4]))
    assert values(keepers.built_with.call()) == [((1, 0), {"k": 3}), ((2, 0), {"k": 4})]


def test_the_answers_of_one_call_can_be_the_items_of_the_next(grid):
    runners = grid.spawn("runners", Runner)
    pids = runners.run.call(os.getpid).get(WAIT)
    assert values(runners.run.call(lambda pid: pid == os.getpid(), per_rank(pids))) == [True] * 4


def test_an_actor_scatters_to_a_mesh_in_which_it_shares_a_proc(grid, keepers):
    runner = grid.slice(y=0, x=1).spawn("runner", Runner)
    bounced = runner.run.call_one(lambda: values(keepers.bounce.call(per_rank(range(4)))))
    assert bounced.get(WAIT) == [0, 1, 2, 3]


@pytest.mark.parametrize("width", [3, 200_000], ids=["inline", "segment"])
def test_each_chunk_of_a_batch_comes_without_the_rest(grid, width):
    def describe(chunk):
        rows = [2 * current_rank().rank, 2 * current_rank().rank + 1]
        return chunk[:, -1].tolist() == rows, chunk.untyped_storage().nbytes()

    batch = torch.arange(8.0).repeat_interleave(width).view(8, width)
    seen = values(grid.spawn("runners", Runner).run.call(describe, per_rank(batch.chunk(4))))
    assert seen == [(True, batch.nbytes // 4)] * 4


def tagged(tag, size):
    return [tag + str(rank).encode() + tag + bytes(size) for rank in range(4)]


def tags_in_memory(tag):
    """The ranks whose items from `tagged` are anywhere in this process, freed buffers included."""
    pattern, found = re.compile(tag + rb"(\d)" + tag), set()
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, permissions, *_ = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            if permissions.startswith("rw") or "memfd" in line:
                with contextlib.suppress(OSError):  # Another thread has just unmapped it.
                    found.update(pattern.findall(os.pread(memory.fileno(), end - start, start)))
    return sorted(map(int, found))


@pytest.mark.parametrize("size", [0, 2 << 20], ids=["inline", "segment"])
def test_no_byte_of_an_item_reaches_another_rank(grid, size):
    tag = secrets.token_hex(8).encode()
    keepers = grid.spawn("keepers", Keeper, per_rank(tagged(tag, size)))
    keepers.keep.broadcast(per_rank(tagged(tag, size)))
    keepers.keep.call().get(WAIT)
    searchers = grid.slice(y=1).spawn("searchers", Runner)
    assert values(searchers.run.call(tags_in_memory, tag)) == [[2], [3]]


def test_the_search_finds_items_that_every_rank_was_sent(grid):
    tag = secrets.token_hex(8).encode()
    searcher = grid.slice(y=0, x=0).spawn("searcher", Runner)
    found = searcher.run.call_one(lambda _: tags_in_memory(tag), tagged(tag, 2 << 20))
    assert found.get(WAIT) == [0, 1, 2, 3]


def test_misuse_is_named_and_sends_nothing(grid, keepers):
    with pytest.raises(ValueError, match="3 items for 4 ranks"):
        keepers.keep.call(per_rank(range(4)), per_rank(range(3)))
    with pytest.raises(ValueError, match="5 items for 4 ranks"):
        grid.spawn("keepers", Keeper, per_rank(range(5)))
    with pytest.raises(TypeError, match="whole argument"):
        keepers.keep.call([per_rank(range(4))])
    with pytest.raises(TypeError, match="item 2"):
        keepers.keep.call(per_rank([0, 1, threading.Lock(), 3]))
    keepers.keep.broadcast("clean")
    assert values(keepers.firsts.call()) == [["clean"]] * 4


@pytest.mark.parametrize("items", ["abcd", b"abcd", {1, 2}, {0: "a"}], ids=repr)
def test_text_and_unordered_collections_are_refused(items):
    with pytest.raises(TypeError, match=type(items).__name__):
        per_rank(items)
