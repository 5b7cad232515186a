"""Progress messages and polling delays, for a job that waits for its machines."""

import sys
from collections.abc import Iterator


def notify(message: str) -> None:
    """Print a line for the user on stderr."""
    print(f"actormesh: {message}", file=sys.stderr, flush=True)


class ProgressPrinter:
    """Prints a progress message only when it differs from the previous one."""

    def __init__(self) -> None:
        self._shown = ""

    def update(self, message: str) -> bool:
        """Print `message` unless it is the same as last time, and return whether it was printed."""
        is_new, self._shown = message != self._shown, message
        if is_new:
            notify(message)
        return is_new


def backoff(growth: float, longest: float) -> Iterator[float]:
    """Yield the seconds to sleep between polls, each `growth` times the last, up to `longest`."""
    delay = 0.1
    while True:
        yield delay
        delay = min(growth * delay, longest)
