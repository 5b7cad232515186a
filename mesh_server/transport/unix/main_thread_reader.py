"""Lets the main thread read the lanes itself while it has nothing else to do.

A hand-off between threads costs more than the rest of a call. So an idle worker takes its own
CALLs, and a thread that waits for answers takes those. The I/O loop watches the same sockets. Both
wait with `EPOLLEXCLUSIVE` and the lookout is registered first, so the kernel wakes the main thread
alone when that is waiting, and the loop when it is not.
"""

import functools
import os
import select
import threading
import time
from collections.abc import Callable, Sized
from typing import TypeVarTuple

from mesh_server.transport.unix.link import Taker, UnixLink

Arguments = TypeVarTuple("Arguments")

AT_ONCE = 64
"""How many sockets one poll reports."""

REST_SECONDS = 0.002
"""The loop leaves the lanes to a main thread that comes back to them this often. It would
otherwise be woken for each frame that comes between two waits, and fight for the GIL."""

_SPIN_SECONDS = 200e-6
_LONGEST_POLL_SECONDS = 3600.0


class MainThreadReader:
    """Only the main thread may wait on it. Any thread may rouse it."""

    take: Taker
    """Is offered the answers that `sleep` finds."""

    def __init__(self) -> None:
        self.lanes: dict[int, UnixLink] = {}
        self.poll = select.epoll()
        self.thread = threading.main_thread().ident
        self.is_delivering: Callable[[], bool] = bool
        """Whether the calling thread is in the middle of reading a lane, so that no other can."""
        self._is_taken = False
        """Set before a waiter looks at what it waits for. A signal handler that waits in turn
        then goes elsewhere, and cannot swallow the rousing that is meant for that waiter."""
        self._brisk_at = 0.0  # When the last wait ended, if it was short.
        self._end_rest: Callable[[], object] | None = None
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.poll.register(self._bell, select.EPOLLIN | select.EPOLLET)

    def rouse(self) -> None:
        """End the current or the next wait."""
        os.eventfd_write(self._bell, 1)

    def idle_until(self, jobs: Sized) -> None:
        """Deliver the CALLs that arrive, until `jobs` is not empty."""
        self._is_taken = True
        while not jobs:
            self._watch(None, None)
        self._is_taken = False

    def lend(
        self, wait: Callable[["MainThreadReader", *Arguments], None], *args: *Arguments
    ) -> bool:
        """Call `wait(self, *args)`, which may `sleep`. False if the running code may not."""
        if threading.get_ident() != self.thread:
            return False
        if self._is_taken:
            self._hand_over()
            return False
        try:
            self._is_taken = True
            wait(self, *args)
        finally:
            self._is_taken = False
        return True

    def sleep(self, seconds: float | None) -> None:
        """Wait until something happens or `seconds` pass, and offer the answers to `take`."""
        self._watch(seconds and min(seconds, _LONGEST_POLL_SECONDS), self.take)

    def lets_loop_rest(self, end_rest: Callable[[], object]) -> bool:
        """Whether the loop may rest now. `end_rest` is called if somebody then needs it."""
        self._end_rest = end_rest  # First, so that no `need_loop` falls between.
        if time.perf_counter() - self._brisk_at < REST_SECONDS:
            return True
        self._end_rest = None
        return False

    def need_loop(self) -> None:
        """Have the loop read at once, for a wait that is not on the lookout. From any thread."""
        self._brisk_at = 0.0
        if end_rest := self._end_rest:
            self._end_rest = None
            end_rest()

    def _hand_over(self) -> None:
        """Have the loop deliver what a wait that was cut into has found: it alone was told."""
        for lane in list(self.lanes.values()):
            lane.hand_over()

    def _watch(self, seconds: float | None, take: Taker | None) -> None:
        try:
            ready = self._wait(seconds)
            while ready:
                for descriptor, _ in ready:
                    if lane := self.lanes.get(descriptor):
                        lane.read_answers(take) if take else lane.read_calls()
                ready = self.poll.poll(0, AT_ONCE) if len(ready) == AT_ONCE else []
        except BaseException:
            self._hand_over()
            raise

    def _wait(self, seconds: float | None) -> list[tuple[int, int]]:
        """While messages follow each other closely it polls: a thread that has slept is slow."""
        ready: list[tuple[int, int]] = []
        start = time.perf_counter()
        while self._brisk_at and not ready and time.perf_counter() - start < _SPIN_SECONDS:
            ready = self.poll.poll(0, AT_ONCE)
            if not ready:
                os.sched_yield()
        ready = ready or self.poll.poll(seconds, AT_ONCE)
        end = time.perf_counter()
        self._brisk_at = end if end - start < _SPIN_SECONDS else 0.0
        return ready


@functools.cache
def main_lookout() -> MainThreadReader:
    """Return the process's one lookout. It outlasts a job, so no wait finds it closed."""
    return MainThreadReader()
