"""Time as an interface, so that tests can script it. An asyncio loop is a `Clock`."""

from collections.abc import Callable
from typing import Protocol


class Timer(Protocol):
    """A callback that has not run yet."""

    def cancel(self) -> None:
        """Keep it from running. Harmless after it has run."""


class Clock(Protocol):
    """Tells the time, and runs callbacks on the thread that owns it."""

    def time(self) -> float:
        """Return seconds since an arbitrary moment."""

    def call_later(self, delay: float, callback: Callable[[], object]) -> Timer:
        """Run `callback` after `delay` seconds."""
