"""The mixed traffic that the controller and every worker send."""

import importlib
import os
import random
import time
from typing import Any, NamedTuple

import numpy

from chaos.actors import Sink, digest
from chaos.futures import Futures
from chaos.history import History
from chaos.plan import PER_HOST, RANKS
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
    places: list[Any]
    sinks: Any
    borrowers: Any


class Traffic:
    """One sender's messages, on one thread."""

    def __init__(self, world, name):
        self.futures = Futures(world.history, world.patience)
        self.chance = random.Random(f"{world.seed} {name}")
        self._world = world

    def step(self):
        """Send a burst, without waiting for its answers."""
        for _ in range(self.chance.randint(1, 6)):
            self._message()
        luck = self.chance.random()
        if luck < 0.04:
            self._tensor()
        elif luck < 0.06:
            self._buffer()
        time.sleep(self.chance.uniform(0, 2 * _PAUSE_SECONDS))
        self.futures.collect(_MOST_PENDING)

    def finish(self):
        """Reach every rank once more, which shows up a broadcast that was lost, and wait."""
        self._send("call", range(RANKS))
        self.futures.collect(0)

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
        self.futures.send(adverb, lambda number: send(os.getpid(), number, *payload), ranks)

    def _noise(self):
        generator = numpy.random.default_rng(self.chance.getrandbits(32))
        array = numpy.frombuffer(bytearray(generator.bytes(self.chance.choice(_SIZES))), "uint8")
        return importlib.import_module("torch").from_numpy(array) if self._world.torch else array

    def _tensor(self):
        tensor = self._noise()
        self._message(tensor, digest(tensor))
        tensor[:] = 0

    def _buffer(self):
        tensor = self._noise()
        buffer = RDMABuffer(tensor)
        reverse = self._world.borrowers.slice(rank=self.chance.randrange(RANKS)).reverse
        written = self.futures.ask("lend", lambda: reverse.call_one(buffer, digest(tensor)))
        if written is not None:
            self._world.history.record(
                "copy", what="a write", expected=written, found=digest(tensor)
            )
        self.futures.ask("drop", buffer.drop)


class Driver(Actor):
    """Sends a worker's traffic, and keeps a nested proc on some host."""

    def __init__(self, world):
        self._world = world
        self._traffic = Traffic(world, current_rank().rank)
        self._nested = None

    @endpoint
    def step(self):
        for _ in range(5):
            self._traffic.step()
        if self._nested is None or self._traffic.chance.random() < 0.1:
            self._nest()

    @endpoint
    def finish(self):
        self._traffic.finish()

    def __supervise__(self, failure):
        """Odd ranks let a failure climb to the controller."""
        handled = current_rank().rank % 2 == 0
        self._world.history.record("failure", report=failure.report(), handled=handled)
        return handled

    def _nest(self):
        futures, history = self._traffic.futures, self._world.history
        if self._nested is not None:
            history.record("dismissed")
            futures.ask("stop", self._nested.stop)
        self._nested = self._traffic.chance.choice(self._world.places).spawn_procs()

        def spawn():
            return self._nested.spawn("nested", Sink, history, os.getpid()).memory.call_one()

        futures.ask("spawn", spawn)
