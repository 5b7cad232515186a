"""The mixed traffic that the controller and every worker send."""

import functools
import importlib
import os
import random
import time
from typing import Any, NamedTuple

import numpy

from chaos.actors import Sink, digest
from chaos.futures import Futures
from chaos.history import History
from chaos.plan import PER_HOST, RANKS, VOLLEY
from mesh_client import Actor, current_rank, endpoint
from mesh_client.rdma import RDMABuffer
from mesh_server.model.limits import MIB

_MOST_PENDING = 200
_PAUSE_SECONDS = 0.1
_SIZES = (100_000, MIB + 1, 3 * MIB)  # Inside a frame, just past that, and in several chunks.


class World(NamedTuple):
    """What a sender needs. The meshes have the one dimension `rank`."""

    history: History
    patience: float
    seed: int
    torch: bool
    addresses: list[str]
    places: list[Any]
    sinks: Any
    borrowers: Any


class Traffic:
    """One sender's messages, on one thread."""

    def __init__(self, world, rank=None):
        """The controller has no rank."""
        self.futures = Futures(world.history, world.patience)
        self.chance = random.Random(f"{world.seed} {rank}")
        self._world, self._rank = world, rank

    def step(self):
        """Send a burst, without waiting for its answers."""
        for _ in range(self.chance.randint(1, 6)):
            self._message()
        luck = self.chance.random()
        if luck < 0.04:
            self._tensor()
        elif luck < 0.12:
            self._lend(self.chance.randrange(RANKS))
        time.sleep(self.chance.uniform(0, 2 * _PAUSE_SECONDS))
        self.futures.collect(_MOST_PENDING)

    def volley(self, rank):
        """Send a rank a row of broadcasts, and wait until it has taken them."""
        send = self._world.sinks.slice(rank=rank).volley.broadcast
        for _ in range(VOLLEY):
            self.futures.send("broadcast", functools.partial(send, os.getpid()), [rank])
        self._call(rank)

    def finish(self):
        """Wait for every future, and until each rank has taken a call and a buffer.

        So every way is known to work again, and no broadcast between survivors is the last message.
        """
        self.futures.collect(0)
        for rank in range(RANKS):
            while not (self._call(rank) and self._lend(rank)):
                time.sleep(_PAUSE_SECONDS)

    def _call(self, rank):
        return self.futures.succeeds(self._send("call_one", range(rank, rank + 1)))

    def _message(self, *payload):
        rank = self.chance.randrange(RANKS)
        host = range(rank - rank % PER_HOST, rank - rank % PER_HOST + PER_HOST)
        column = range(rank % PER_HOST, RANKS, PER_HOST)
        ranks = self.chance.choice([range(rank, rank + 1)] * 3 + [host, column, range(RANKS)])
        adverbs = ["broadcast", "call", "call_one" if len(ranks) == 1 else "call"]
        self._send(self.chance.choice(adverbs), ranks, *payload)

    def _send(self, adverb, ranks, *payload):
        sinks = self._world.sinks.slice(rank=slice(ranks.start, ranks.stop, ranks.step))
        send = getattr(sinks.note, adverb)
        return self.futures.send(adverb, lambda number: send(os.getpid(), number, *payload), ranks)

    def _noise(self):
        generator = numpy.random.default_rng(self.chance.getrandbits(32))
        array = numpy.frombuffer(bytearray(generator.bytes(self.chance.choice(_SIZES))), "uint8")
        return importlib.import_module("torch").from_numpy(array) if self._world.torch else array

    def _tensor(self):
        tensor = self._noise()
        self._message(tensor, digest(tensor))
        tensor[:] = 0

    def _lend(self, rank):
        """Have a rank read and write a buffer, and return whether it could."""
        tensor, history, began = self._noise(), self._world.history, time.monotonic()
        buffer = RDMABuffer(tensor)
        reverse = self._world.borrowers.slice(rank=rank).reverse
        answer = self.futures.ask("lend", lambda: reverse.call_one(buffer, digest(tensor)))
        if is_written := isinstance(answer, int):
            history.record("copy", what="a write", expected=answer, found=digest(tensor))
        if answer is not None:  # So both ends lived, and the buffer was not dropped under it.
            hosts = [self._host(self._rank), self._host(rank)]
            error = None if is_written else repr(answer)
            history.record("transfer", began=began, hosts=hosts, error=error)
        self.futures.ask("drop", buffer.drop)
        return is_written

    def _host(self, rank):
        return "the controller's host" if rank is None else self._world.addresses[rank // PER_HOST]


class Driver(Actor):
    """Sends a worker's traffic, and keeps a nested proc on some host."""

    def __init__(self, world):
        self._world = world
        self._rank = current_rank().rank
        self._traffic = Traffic(world, self._rank)
        self._nested = None

    @endpoint
    def step(self):
        for _ in range(5):
            self._traffic.step()
        if self._nested is None or self._traffic.chance.random() < 0.1:
            self.nest()

    @endpoint
    def volley(self):
        self._traffic.volley((self._rank + PER_HOST) % RANKS)

    @endpoint
    def nest(self):
        self._dismiss()
        self._nested = self._traffic.chance.choice(self._world.places).spawn_procs()

        def spawn():
            nested = self._nested.spawn("nested", Sink, self._world.history, os.getpid())
            return nested.memory.call_one()

        self._traffic.futures.ask("spawn", spawn)

    @endpoint
    def finish(self):
        self._dismiss()
        self._traffic.finish()

    def __supervise__(self, failure):
        """Odd ranks let a failure climb to the controller."""
        handled = self._rank % 2 == 0
        self._world.history.record("failure", report=failure.report(), handled=handled)
        return handled

    def _dismiss(self):
        if self._nested is not None:
            self._world.history.record("dismissed")
            self._traffic.futures.ask("stop", self._nested.stop)
            self._nested = None
