"""A `with` block of torch's around a `yield` holds for that stream alone."""

import asyncio
import itertools

import pytest
import torch

from mesh_client import Actor, concurrent_endpoint, endpoint, this_host
from support import WAIT

PLAIN = True, False, torch.float32
BLOCKS = {
    "no_grad": (lambda: torch.no_grad(), (False, False, torch.float32)),
    "inference": (lambda: torch.inference_mode(), (False, True, torch.float32)),
    "autocast": (lambda: torch.autocast("cpu"), (True, False, torch.bfloat16)),
    "half": (lambda: torch.autocast("cpu", torch.float16), (True, False, torch.float16)),
}


class Model(Actor):
    def __init__(self):
        self.weight = torch.ones(1, 1, requires_grad=True)

    def observe(self):
        output = self.weight @ self.weight
        return output.requires_grad, output.is_inference(), output.dtype

    def double(self):
        self.weight.data *= 2
        with torch.autocast("cpu"):
            return (self.weight @ torch.ones(1, 1)).item() / self.weight.item()

    @endpoint
    def run(self, method):
        return getattr(self, method)()

    @endpoint
    def tokens(self, block, count):
        with block():
            for _ in range(count):
                yield self.observe()
        yield self.observe()


class AsyncModel(Model):
    @endpoint
    async def run(self, method):
        return getattr(self, method)()

    @concurrent_endpoint
    async def tokens(self, block, count):
        with block():
            for _ in range(count):
                await asyncio.sleep(0)
                yield self.observe()
        yield self.observe()


@pytest.fixture(scope="module")
def procs(job):
    with this_host().spawn_procs() as procs:
        yield procs


@pytest.mark.parametrize("kind", [Model, AsyncModel])
def test_streams_and_calls_that_run_in_between_keep_their_own_modes(procs, kind):
    model, count = procs.spawn("model", kind), 200  # More than a generator runs ahead.
    for first, second in itertools.product(BLOCKS.values(), repeat=2):
        streams = [model.tokens.iter(block, count) for block, _ in (first, second)]
        assert [next(each) for each in streams] == [first[1], second[1]]
        assert model.run.call_one("observe").get(WAIT) == PLAIN
        assert model.run.call_one("double").get(WAIT) == 1
        assert list(streams[0]) == [first[1]] * (count - 1) + [PLAIN]
        assert list(itertools.islice(streams[1], 70)) == [second[1]] * 70
        streams[1].close()
        assert model.run.call_one("observe").get(WAIT) == PLAIN
    model.stop().get(WAIT)
