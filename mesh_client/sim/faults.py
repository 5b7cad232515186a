"""The faults of a simulation, as plain values."""

import random
from collections.abc import Sequence
from typing import NamedTuple

KINDS = ("partition", "lose_host", "kill_proc")


class Fault(NamedTuple):
    """One entry of `SimAllocator.fault_log`. `kind` is the name of the method that causes it."""

    kind: str
    host: int
    rank: int | None = None
    """Of a killed proc, within its whole mesh."""
    seconds: float | None = None
    """How long the host stays unreachable. None is until it is restored."""


def draw(
    rng: random.Random, kinds: Sequence[str], places: Sequence[tuple[int, int]], outage: float
) -> Fault:
    """Choose a fault for one of `places`, each a host and a rank."""
    kind, (host, rank) = rng.choice(kinds), rng.choice(places)
    if kind == "kill_proc":
        return Fault(kind, host, rank)
    return Fault(kind, host, seconds=rng.uniform(0, outage))
