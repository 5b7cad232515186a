"""What a pool adds to a call."""

import importlib
import itertools
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.job import Job, check
from benchmarks.timing import seconds

REPLICAS = 2
_TURNS, _CALLS = 21, 500


def route_in_round_trips(job: Job, key: str | None = None) -> float:
    """A request through a pool, as a multiple of a `call_one` that reaches the same replicas.

    Calls that stay on one replica are quicker, since it polls. So those that a pool without a key
    is compared with rotate, as its requests do.
    """
    workers: Any = job.workers(REPLICAS)
    pool = importlib.import_module("mesh_client.pool").Pool(workers.actors)
    replicas = [workers.actors.slice(procs=rank) for rank in range(REPLICAS)]
    if key is not None:
        home = pool.pid.options(key=key).route(False).get()
        replicas = [each for each in replicas if each.pid.call_one(False).get() == home]
    direct = [each.echo.call_one for each in replicas]
    routed = [pool.echo.options(key=key).route]
    ratios = [seconds(_call, routed) / seconds(_call, direct) for _ in range(1 + _TURNS)]
    return statistics.median(ratios[1:])


def _call(ways: list[Callable[[int], Any]]) -> None:
    for serial, send in zip(range(_CALLS), itertools.cycle(ways)):
        check(send(serial).get(), serial)
