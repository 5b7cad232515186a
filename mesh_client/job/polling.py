"""Progress messages and polling delays, for a job that waits for its machines."""

import asyncio
import concurrent.futures
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_FIRST_DELAY = 0.1
_VERDICT_SECONDS = 3.0


def notify(message: str) -> None:
    """Print a line for the user on stderr."""
    print(f"actormesh: {message}", file=sys.stderr, flush=True)


def await_verdict(ask: Callable[[], T], is_final: Callable[[T], bool]) -> T:
    """Ask a scheduler until its answer is final, or for 3 s. It may hear of a death after we do."""
    poller, deadline = Poller(growth=2.0, longest=1.0), time.monotonic() + _VERDICT_SECONDS
    while not is_final(answer := ask()) and time.monotonic() < deadline:
        poller.wait()
    return answer


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """Call a scheduler. An executor's thread would hold up the script's exit while that hangs."""
    answer: concurrent.futures.Future[T] = concurrent.futures.Future()

    def ask() -> None:
        if answer.set_running_or_notify_cancel():
            try:
                answer.set_result(work())
            except Exception as error:
                answer.set_exception(error)

    threading.Thread(target=ask, name="mesh-scheduler", daemon=True).start()
    return await asyncio.wrap_future(answer)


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
