"""The settings of the fuzz tests."""

import os

from hypothesis import HealthCheck, settings

_LONGER = int(os.environ.get("FUZZ_TIMES", "0"))


def fuzz(examples):
    """Try the same examples in every run or, with `FUZZ_TIMES=N`, N times as many random ones."""
    return settings(
        max_examples=examples * (_LONGER or 1),
        derandomize=not _LONGER,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
