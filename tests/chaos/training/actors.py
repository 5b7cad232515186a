"""Trainers whose state shows, in every element, which step and which life of theirs wrote it."""

import importlib
import os

import psutil
import torch
import torch.distributed as dist

from chaos.training.checker import LIVES, RANKS
from mesh_client import Actor, context, current_rank, endpoint
from mesh_client.spmd import device_mesh
from mesh_client.store import TensorSlice

_WIDTHS = {"small": 16, "large": 1 << 18}


def pattern(name, first, rows):
    """What these rows of a tensor hold besides the stamp, so that a misplaced element shows."""
    width = _WIDTHS[name]
    return torch.arange(first * width, (first + rows) * width).view(rows, width) << 32


def blank(first=0, rows=RANKS):
    return {name: pattern(name, first, rows) for name in _WIDTHS}


def stamps_in(tensors, plain, first=0):
    found = {plain}
    for name, tensor in tensors.items():
        found.update((tensor - pattern(name, first, len(tensor))).unique().tolist())
    return sorted(found)[:8]


def announce(history):
    """A trainer's bootstrap. It does the slow import, so that the next fault meets the restore."""
    importlib.import_module("torch.distributed.checkpoint")
    agent = psutil.Process().parent().ppid()
    life = context().actor_instance.generation
    history.record("born", process=os.getpid(), rank=current_rank().rank, life=life, agent=agent)


class Trainer(Actor):
    def __init__(self, history, store):
        device_mesh("cpu")
        self._store, self._rank = store, current_rank().rank
        self._life = context().actor_instance.generation
        self._rows, self._publishing = blank(self._rank, 1), None
        state = self._state(0)
        self._done = store.restore(state).get() or 0
        stamps = stamps_in(self._rows, state["stamp"], self._rank)
        history.record("restored", life=self._life, version=self._done, stamps=stamps)

    @endpoint
    def step(self):
        dist.all_reduce(torch.ones(1))
        if self._publishing:
            self._publishing.get()
        self._done += 1
        stamp = self._done * LIVES + self._life
        for name, rows in self._rows.items():
            rows.copy_(pattern(name, self._rank, 1) + stamp)
        self._publishing = self._store.publish(self._state(stamp), version=self._done)
        return self._done, self._life

    def _state(self, stamp):
        slices = {
            name: TensorSlice(rows, (self._rank, 0), (RANKS, _WIDTHS[name]))
            for name, rows in self._rows.items()
        }
        return {**slices, "stamp": stamp}
