"""The time by which a transfer must be done."""

import math
import time

_LONGEST_TIMEOUT = 1e6


class Deadline:
    """`timeout` seconds from now. `ValueError` unless that is a positive number."""

    def __init__(self, timeout: float) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout must be a positive number of seconds, not {timeout!r}")
        self.timeout = timeout
        self.time = time.monotonic() + min(timeout, _LONGEST_TIMEOUT)

    def seconds_left(self) -> float:
        """Return the time that is left, or raise `TimeoutError` if there is none."""
        if (left := self.time - time.monotonic()) <= 0:
            raise TimeoutError
        return left
