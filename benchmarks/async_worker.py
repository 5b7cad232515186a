"""What an async worker does, on any system: it answers calls, and times its calls to another."""

import asyncio
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks.job import check
from benchmarks.timing import SAMPLING_SECONDS

Echo = Callable[[int], Awaitable[int]]


async def time_calls(echo: Echo, at_once: int) -> float:
    """Return the median seconds of one awaited call, or of a `gather` of `at_once` calls."""
    arguments = list(range(at_once))

    async def one(serial: int) -> None:
        check(await echo(serial), serial)

    async def many(_: int) -> None:
        check(await asyncio.gather(*map(echo, arguments)), arguments)

    action, warm_ups, at_least = (one, 300, 500) if at_once == 1 else (many, 1, 3)
    serials = itertools.count()
    for serial in itertools.islice(serials, warm_ups):
        await action(serial)
    samples: list[float] = []
    deadline = time.monotonic() + SAMPLING_SECONDS
    while len(samples) < at_least or time.monotonic() < deadline:
        start = time.perf_counter()
        await action(next(serials))
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


class AsyncWorker:
    """Each adapter makes an actor of this class, with an endpoint for each public method."""

    async def echo(self, value: int) -> int:
        """Return the argument."""
        return value

    async def time_calls(self, callee: Any, verb: str, at_once: int) -> float:
        """Time calls to another such worker. `verb` is the system's method that sends one."""
        return await time_calls(getattr(callee.echo, verb), at_once)
