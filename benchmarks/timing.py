"""How one action is timed."""

import itertools
import statistics
import time
from collections.abc import Callable

SAMPLING_SECONDS = 1.0


def seconds(action: Callable[..., object], *args: object) -> float:
    """Time `action(*args)` once."""
    start = time.perf_counter()
    action(*args)
    return time.perf_counter() - start


def median_seconds(action: Callable[[int], object], *, warm_ups: int, at_least: int) -> float:
    """Time `action(serial)` for `SAMPLING_SECONDS`, or longer until there are enough samples."""
    serials = itertools.count()
    for serial in itertools.islice(serials, warm_ups):
        action(serial)
    samples: list[float] = []
    deadline = time.monotonic() + SAMPLING_SECONDS
    while len(samples) < at_least or time.monotonic() < deadline:
        samples.append(seconds(action, next(serials)))
    return statistics.median(samples)
