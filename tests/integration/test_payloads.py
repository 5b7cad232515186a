"""Tensors and large buffers on their way between real procs."""

import os
import resource
import warnings
import zlib
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from mesh_client import (
    Actor,
    Channel,
    default_bootstrap_cmd,
    endpoint,
    per_rank,
    this_host,
    this_proc,
)
from mesh_server.transport import codec
from mesh_server.transport.bulk import segments
from support import WAIT, Runner, eventually, values

MIB, GIB = 1 << 20, 1 << 30
WIDTHS = pytest.mark.parametrize("width", [6, 60_000], ids=["inline", "segment"])
DTYPES = "bool uint8 int16 int64 float8_e4m3fn float16 bfloat16 float32 float64 complex64"
VIEWS = {
    "transposed": lambda tensor: tensor.transpose(0, 2),
    "stepped": lambda tensor: tensor[1:, :, ::2],
    "expanded": lambda tensor: tensor[:1].expand(5, -1, -1),
    "scalar": lambda tensor: tensor[1, 2, 3],
    "empty": lambda tensor: tensor[:0],
    "conjugate": lambda tensor: torch.complex(tensor, tensor).conj(),
}
BUFFERS = {
    "tensor": lambda size: torch.ones(size, dtype=torch.uint8),
    "array": lambda size: np.ones(size, np.uint8),
    "bytearray": lambda size: bytearray(b"\1") * size,
}

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Shelf(Actor):
    def __init__(self, *items):
        self.items = list(items)

    @endpoint
    def put(self, item):
        self.items.append(item)

    @endpoint
    def get_item(self, index):
        return self.items[index]

    @endpoint
    def stamp(self, index, byte):
        self.items[index][0] = self.items[index][-1] = byte

    @endpoint
    def ends(self):
        return [ends(item) for item in self.items]


@pytest.fixture(scope="module")
def pair(job):
    yield this_host().spawn_procs({"n": 2})
    assert job == []


@pytest.fixture
def runner(pair):
    return pair.slice(n=0).spawn("runner", Runner)


def ends(buffer):
    return int(buffer[0]), int(buffer[-1])


def same(value):
    return value


def round_trip(runner, value):
    return runner.run.call_one(same, value).get(WAIT)


@WIDTHS
def test_tensors_keep_their_dtype_and_bits(runner, width):
    for name in DTYPES.split():
        sent = torch.randint(0, 100, (20, width)).to(getattr(torch, name))
        back = round_trip(runner, sent)
        assert back.dtype == sent.dtype
        assert torch.equal(back.view(torch.uint8), sent.view(torch.uint8)), name


@WIDTHS
@pytest.mark.parametrize("view", VIEWS)
def test_views_arrive_with_their_values(runner, view, width):
    sent = VIEWS[view](torch.randn(4, 5, width))
    torch.testing.assert_close(round_trip(runner, sent), sent, rtol=0, atol=0)


def test_a_slice_travels_without_its_storage_in_both_directions(runner):
    whole = torch.zeros(1000, 1000)
    arrived = runner.run.call_one(lambda part: part.untyped_storage().nbytes(), whole[7])
    assert arrived.get(WAIT) == 4000
    column = runner.run.call_one(lambda: torch.zeros(1000, 1000)[:, 7]).get(WAIT)
    assert column.untyped_storage().nbytes() == 4000


def test_a_model_is_trained_elsewhere_and_comes_back_with_its_weights_tied(runner):
    def train(model):
        model(torch.ones(600)).sum().backward()
        with torch.no_grad():
            model[0].weight -= model[0].weight.grad
        return model

    model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600))
    model[1].weight = model[0].weight
    trained = runner.run.call_one(train, model).get(WAIT)
    assert trained[0].weight is trained[1].weight and trained[0].weight.requires_grad
    torch.testing.assert_close(trained[0].weight, train(model)[0].weight, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", BUFFERS)
def test_nobody_sees_a_later_change_to_a_large_buffer(pair, kind):
    shelves, sent = pair.spawn("shelves", Shelf), BUFFERS[kind](4 * MIB)
    shelves.put.broadcast(sent)
    sent[0] = sent[-1] = 2
    shelves.slice(n=0).stamp.call_one(0, 3).get(WAIT)
    back = shelves.slice(n=1).get_item.call_one(0).get(WAIT)
    shelves.slice(n=1).stamp.call_one(0, 4).get(WAIT)
    assert ends(back) == (1, 1)
    back[0] = back[-1] = 5
    assert (ends(sent), values(shelves.ends.call())) == ((2, 2), [[(3, 3)], [(4, 4)]])


def test_ranks_that_are_given_the_same_item_each_keep_their_own_changes(pair):
    shelves = pair.split(n=("dp", "tp"), dp=1).spawn("shelves", Shelf)
    shelves.put.call(per_rank([np.ones(8 * MIB, np.uint8)], dim="dp")).get(WAIT)
    shelves.slice(tp=0).stamp.call_one(0, 3).get(WAIT)
    assert values(shelves.ends.call()) == [[(3, 3)], [(1, 1)]]


def test_a_receiver_and_its_fork_each_keep_their_own_changes(runner):
    def change_on_both_sides(array):
        array[0] = 1
        gate, opener = os.pipe()
        if not (child := os.fork()):
            os.read(gate, 1)
            array[-1] = 3
            os._exit(int(array[:2].sum()))
        array[1] = 2
        os.write(opener, b"x")
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), array[[0, 1, -1]].tolist()

    sent = np.zeros(8 * MIB, np.uint8)
    assert runner.run.call_one(change_on_both_sides, sent).get(WAIT) == (1, [1, 2, 0])
    assert not sent.any()


def test_a_large_tensor_is_a_copy_within_one_process(job):
    shelf, sent = this_proc().spawn("shelf", Shelf), BUFFERS["tensor"](4 * MIB)
    shelf.put.broadcast(sent)
    shelf.stamp.call_one(0, 2).get(WAIT)
    assert ends(sent) == (1, 1)
    shelf.get_item.call_one(0).get(WAIT).fill_(3)
    assert shelf.ends.call_one().get(WAIT) == [(2, 2)]
    shelf.stop().get(WAIT)


def test_later_messages_overwrite_nothing_that_is_kept_or_unread(pair, runner):
    def filled(byte):
        return torch.full((2 * MIB,), byte, dtype=torch.uint8)

    shelves, unread = pair.spawn("shelves", Shelf), []
    for byte in range(24):
        shelves.slice(n=slice(byte % 2, 2)).put.broadcast(filled(byte))
        unread.append(runner.run.call_one(filled, byte))
        round_trip(runner, filled(255))
    stamps = [(byte, byte) for byte in range(24)]
    assert values(shelves.ends.call()) == [stamps[::2], stamps]
    assert [ends(future.get(WAIT)) for future in unread] == stamps


def test_a_tensor_outlives_the_proc_that_made_it(new_procs):
    with new_procs() as proc:
        made = proc.spawn("maker", Runner).run.call_one(torch.arange, MIB).get(WAIT)
    assert torch.equal(made, torch.arange(MIB))


def test_a_large_tensor_goes_from_proc_to_proc_and_on_through_a_port(pair):
    runners, (port, receiver) = pair.spawn("runners", Runner), Channel.open()

    def add_and_pass_on(tensor):
        runners.slice(n=1).run.broadcast(lambda got: port.send(got.mul_(2)), tensor.add_(1))

    runners.slice(n=0).run.broadcast(add_and_pass_on, torch.arange(MIB))
    assert torch.equal(receiver.recv().get(WAIT), (torch.arange(MIB) + 1) * 2)


def test_a_constructor_takes_large_arguments_as_a_snapshot(pair):
    weights, noise = torch.arange(5 * MIB), os.urandom(5 * MIB)
    shelves = pair.spawn("shelves", Shelf, weights, noise)
    weights.zero_()
    shelves.slice(n=0).stamp.call_one(0, -1).get(WAIT)
    assert torch.equal(shelves.slice(n=1).get_item.call_one(0).get(WAIT), torch.arange(5 * MIB))
    assert values(shelves.get_item.call(1)) == [noise, noise]


def test_a_bootstrap_may_hold_a_large_value(new_procs):
    noise = os.urandom(5 * MIB)
    procs = new_procs(bootstrap=lambda: os.environ.update(CHECKSUM=str(zlib.crc32(noise))))
    seen = procs.spawn("runner", Runner).run.call_one(os.getenv, "CHECKSUM")
    assert seen.get(WAIT) == str(zlib.crc32(noise))


@pytest.mark.skipif(psutil.virtual_memory().available < 10 * GIB, reason="needs 10 GiB of memory")
def test_a_payload_past_2_gib_goes_and_comes_back(new_procs):
    size = 2 * GIB + 12_345
    marks = [*range(0, size, 99_991), size - 1]
    sent = np.zeros(size, np.uint8)
    sent[marks] = np.arange(len(marks)) % 255 + 1
    back = new_procs().spawn("runner", Runner).run.call_one(same, sent).get(2 * WAIT)
    assert back.shape == (size,) and np.count_nonzero(back) == len(marks)
    assert np.array_equal(back[marks], sent[marks])
    del back
    segments.trim(0)


def test_an_actor_holds_thousands_of_mapped_tensors_with_few_descriptors(new_procs, monkeypatch):
    def ration_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    monkeypatch.setattr(codec, "INLINE_LIMIT", 1024)  # A segment each, without gigabytes of them.
    proc = new_procs(bootstrap=ration_descriptors)
    shelf = proc.spawn("shelf", Shelf)
    for first in range(0, 3000, 50):
        puts = [shelf.put.call_one(torch.full((10_000,), n)) for n in range(first, first + 50)]
        puts[-1].get(WAIT)
    assert shelf.ends.call_one().get(WAIT) == [(number, number) for number in range(3000)]
    maps = proc.spawn("runner", Runner).run.call_one(Path("/proc/self/maps").read_text)
    assert maps.get(WAIT).count("memfd:") >= 3000


@pytest.mark.cuda
@needs_cuda
@WIDTHS
def test_cuda_tensors_stay_on_their_device_between_procs(pair, width):
    def pass_on(tensor):
        doubled = runners.slice(n=1).run.call_one(torch.mul, tensor, 2).get(WAIT)
        return tensor.device, doubled

    runners = pair.spawn("runners", Runner)
    sent = torch.randn(4, 5, width, device="cuda", dtype=torch.bfloat16).transpose(0, 1)[:, 1:]
    device, doubled = runners.slice(n=0).run.call_one(pass_on, sent).get(WAIT)
    assert device == doubled.device == sent.device and torch.equal(doubled, sent * 2)


@pytest.mark.cuda
@needs_cuda
def test_a_cuda_tensor_arrives_on_the_cpu_of_a_proc_without_cuda(new_procs):
    hidden = default_bootstrap_cmd().with_env({"CUDA_VISIBLE_DEVICES": ""})
    runner = new_procs(bootstrap_command=hidden).spawn("runner", Runner)
    for size in (3, MIB):
        back = round_trip(runner, torch.arange(size, device="cuda"))
        assert back.device.type == "cpu" and torch.equal(back, torch.arange(size))


def start_cuda():
    torch.zeros(1, device="cuda")


def pretend_to_start_cuda():
    torch.cuda.is_initialized = lambda: True


STARTS = pytest.mark.parametrize(
    "start", [pytest.param(start_cuda, marks=[pytest.mark.cuda, needs_cuda]), pretend_to_start_cuda]
)


@STARTS
def test_a_cuda_variable_that_is_set_too_late_is_warned_of(new_procs, capsys, start):
    def bootstrap():
        start()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,63"

    def shown():
        output.append(capsys.readouterr().err)
        return "CUDA_VISIBLE_DEVICES after CUDA had started" in "".join(output)

    output = []
    assert new_procs(bootstrap=bootstrap).initialized.get(WAIT)
    eventually(shown)


@STARTS
def test_a_cuda_variable_that_is_set_in_time_is_not(new_procs, start):
    def bootstrap():
        warnings.simplefilter("error", RuntimeWarning)
        os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
        start()
        os.environ.update(CUDA_LAUNCH_BLOCKING="1", NOT_FOR_CUDA="1")

    assert new_procs(bootstrap=bootstrap).initialized.get(WAIT)
