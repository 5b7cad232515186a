"""Progress messages and polling delays, for a job that waits for its machines."""

import sys
import time
from collections.abc import Callable

_FIRST_DELAY = 0.1


def notify(message: str) -> None:
    """Print a line for the user on stderr."""
    print(f"actormesh: {message}", file=sys.stderr, flush=True)


class Poller:
    """Sleeps between polls, each time `growth` times as long, up to `longest` seconds."""

    def __init__(self, growth: float, longest: float, *, restart_on_progress: bool = False) -> None:
        self._growth = growth
        self._longest = longest
        self._restart_on_progress = restart_on_progress
        self._delay = _FIRST_DELAY
        self._shown = ""

    def wait(self, progress: str = "", until: Callable[[], bool] = lambda: False) -> bool:
        """Print `progress` if it is new, and sleep. Returns True early once `until()` does."""
        if progress and progress != self._shown:
            notify(progress)
            self._shown = progress
            if self._restart_on_progress:
                self._delay = _FIRST_DELAY
        deadline = time.monotonic() + self._delay
        self._delay = min(self._growth * self._delay, self._longest)
        while not (is_done := until()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return is_done
