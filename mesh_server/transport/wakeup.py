"""Schedules a callback on another thread, once for many requests, without a lock."""

from collections.abc import Callable


class Wakeup:
    """Has `schedule` run `callback`. Each `request` is followed by a run that starts after it.

    Any thread may request, and so may a signal handler or a finalizer that interrupts another
    request. A plain "already scheduled" flag would not allow that: code that is interrupted
    between setting the flag and scheduling would keep the callback from everyone else.
    """

    __slots__ = ("_callback", "_next_run", "_schedule")

    def __init__(
        self, schedule: Callable[[Callable[[], None]], object], callback: Callable[[], object]
    ) -> None:
        self._schedule = schedule
        self._callback = callback
        self._next_run = [False]
        """Whether the next run is scheduled. Each run gets a new list: a late mark is harmless."""

    def request(self) -> None:
        """Schedule the callback, unless a run that has not started is scheduled already."""
        is_scheduled = self._next_run
        if not is_scheduled[0]:
            self._schedule(self._run)
            is_scheduled[0] = True

    def _run(self) -> None:
        self._next_run = [False]
        self._callback()
