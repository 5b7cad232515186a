"""Weight sync: 256 MB from 2 trainers that shard by rows to 2 generators that shard by columns."""

import functools
import importlib
import statistics
from typing import Any

from benchmarks import bundles
from benchmarks.job import Job
from benchmarks.timing import seconds
from benchmarks.worker import new_memory

_WARM_UPS = 8  # A store's slabs are new, and their pages cold, for its first few versions.
_TURNS = 7


def step(job: Job, name: str, between_hosts: bool = False) -> float:
    """The store's "publish" or "pull"."""
    return statistics.median(turn[name] for turn in _turns(between_hosts))


def step_in_floors(job: Job, name: str, between_hosts: bool = False) -> float:
    """That, as a multiple of a memcpy or, between hosts, of the same bytes on a bare socket."""
    return statistics.median(turn[name] / turn["floor"] for turn in _turns(between_hosts))


def rival(job: Job, name: str, between_hosts: bool = False) -> float:
    """A whole sync by "gloo" or by "checkpoint"."""
    return _rival(name, between_hosts)


def sync_in_rivals(job: Job, name: str, between_hosts: bool = False) -> float:
    """The store's publish and pull together, as a multiple of that."""
    ours = statistics.median(turn["publish"] + turn["pull"] for turn in _turns(between_hosts))
    return ours / _rival(name, between_hosts)


@functools.cache
def _crew(between_hosts: bool) -> Any:
    return importlib.import_module("benchmarks.adapters.mesh_store").Crew(between_hosts)


@functools.cache
def _turns(between_hosts: bool) -> list[dict[str, float]]:
    """The steps and their floor take turns, since the machine's speed drifts."""
    crew = _crew(between_hosts)
    floor = bundles._bare_socket(tls=False) if between_hosts else _memcpy()
    actions = {"publish": crew.publish, "pull": crew.pull, "floor": floor}
    turns = []
    for serial in range(_WARM_UPS + _TURNS):
        with crew.checked():
            turns.append({name: seconds(action, serial) for name, action in actions.items()})
    return turns[_WARM_UPS:]


@functools.cache
def _rival(name: str, between_hosts: bool) -> float:
    crew, times = _crew(between_hosts), []
    for _ in range(4):
        with crew.checked():
            times.append(seconds(getattr(crew, f"sync_by_{name}")))
    return statistics.median(times[1:])


def _memcpy() -> bundles.Action:
    source, target = new_memory(), new_memory()

    def copy(_: int) -> None:
        target[:] = source

    return copy
