"""Lets the main thread read the Unix links itself while it waits.

A hand-off between threads costs more than the rest of a call. So an idle worker takes its own
calls, and a script that waits for replies takes those. The I/O loop watches the same sockets. Both
wait with `EPOLLEXCLUSIVE` and this reader is registered first, so the kernel wakes the main thread
alone when that is waiting, and the loop when it is not.
"""

import collections
import os
import select
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from mesh_server.transport.unix.link import Poller, UnixLink

T = TypeVar("T")

MAX_EVENTS = 64
"""How many sockets one poll reports."""

PAUSE_SECONDS = 0.002
"""The I/O loop stops watching the links while the main thread returns to them this often. It would
otherwise be woken for each frame that arrives between two waits, and compete for the GIL."""

_SPIN_SECONDS = 200e-6
_MOST_PENALTY = 512
_LONGEST_POLL_SECONDS = 3600.0

_now = time.perf_counter


class MainThreadReader:
    """A `waiting.Waiter` for the main thread, which delivers frames while it waits."""

    poller: Poller
    """That of the proc which this process is."""

    def __init__(self) -> None:
        self.links: dict[int, UnixLink] = {}
        self.poll = select.epoll()
        self.thread = threading.main_thread().ident
        self.in_use = False
        """Set during a wait. A signal handler that waits in turn then sleeps elsewhere, and cannot
        swallow a wake-up that is meant for the wait that it has interrupted."""
        self.may_sleep = False
        """Whether a waiter might sleep without checking its predicate again."""
        self._read_before = self._last_read = 0.0
        """When this reader last looked at the links, and when it did before that."""
        self._waits_before_spin = 1
        """How many short waits must pass before one begins by spinning."""
        self._penalty = 0
        """Doubles with each spin that is in vain, and falls by one with every other."""
        self._resume_loop: Callable[[], object] | None = None
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.poll.register(self._eventfd, select.EPOLLIN | select.EPOLLET)

    def wake(self) -> None:
        """End the current or the next `wait_once`. Any thread may call."""
        if self.may_sleep:
            os.eventfd_write(self._eventfd, 1)

    def wait_once(self, seconds: float | None) -> None:
        """Sleep until something happens or `seconds` pass, and deliver the frames that came.

        After a short wait it spins first, because a thread that has slept is slow.
        """
        try:
            start = _now()
            ready = None if self._waits_before_spin or seconds == 0 else self._spin(start)
            if not ready:
                ready = self.poll.poll(seconds and min(seconds, _LONGEST_POLL_SECONDS), MAX_EVENTS)
            end = _now()
            if end - start >= _SPIN_SECONDS:
                self._waits_before_spin = self._waits_before_spin or self._back_off()
            elif self._waits_before_spin and seconds != 0:
                self._waits_before_spin -= 1
            self._read_before, self._last_read = self._last_read, end
            self.may_sleep = False
            while True:
                for descriptor, _ in ready:
                    if link := self.links.get(descriptor):
                        link.read_ahead()
                if len(ready) < MAX_EVENTS:
                    break
                ready = self.poll.poll(0, MAX_EVENTS)
            self.may_sleep = True
        except BaseException:
            self._hand_over()
            raise

    def read(self, has_work: Callable[[], object], seconds: float | None) -> None:
        """Do `wait_once` as a whole wait, which does not sleep if the caller `has_work`."""
        try:
            self.in_use = self.may_sleep = True
            self.wait_once(0 if has_work() else seconds)
        finally:
            self.in_use = self.may_sleep = False

    def is_in_system_call(self) -> bool:
        """Whether the caller is a finalizer that the collector has run inside a link's read."""
        return self.poller.main_thread_has_lock and threading.get_ident() == self.thread

    def leave_links_to_loop(self) -> None:
        """Have the I/O loop read the links from now on, for a wait that does not read them."""
        if self.in_use and threading.get_ident() == self.thread:
            self._hand_over()
        self._read_before = self._last_read = 0.0
        if resume := self._resume_loop:
            resume()
            self._resume_loop = None

    def may_loop_pause(self, resume: Callable[[], object]) -> bool:
        """Whether the I/O loop may stop watching the links. `resume` is called if it is needed."""
        self._resume_loop = resume  # First, so that no `leave_links_to_loop` falls in between.
        if _now() - self._read_before < PAUSE_SECONDS:
            return True
        self._resume_loop = None
        return False

    def _hand_over(self) -> None:
        """Have the loop deliver what an interrupted wait has found: the kernel told it alone."""
        for link in list(self.links.values()):
            link.leave_to_loop()

    def _spin(self, start: float) -> list[tuple[int, int]]:
        while not (ready := self.poll.poll(0, MAX_EVENTS)) and _now() - start < _SPIN_SECONDS:
            os.sched_yield()
        if self._penalty:
            self._penalty -= 1
        return ready

    def _back_off(self) -> int:
        """Spin ever more rarely while it fails: on a busy machine it only costs others a core."""
        self._penalty = min(2 * self._penalty + 2, _MOST_PENALTY)
        return self._penalty // 2


class ReadingQueue(Generic[T]):
    """Like `queue.SimpleQueue`, but the main thread reads the links while it waits in `get`."""

    def __init__(self, reader: MainThreadReader) -> None:
        self._reader = reader
        self._items: collections.deque[T] = collections.deque()

    def put(self, item: T, /) -> None:
        """Add an item. Any thread may call."""
        self._items.append(item)
        if self._reader.may_sleep:
            self._reader.wake()

    def get(self) -> T:
        """Wait for an item, and take it. Only the main thread may call, outside any other wait."""
        while not self._items:
            self._reader.read(self._items.__len__, None)
        return self._items.popleft()


current: MainThreadReader | None = None
"""The process's reader, once it has had Unix links. It is never closed, not even with its job."""


def attach(poller: Poller) -> MainThreadReader:
    """Return the process's reader, which reads the links of `poller` from now on."""
    global current
    reader = current or MainThreadReader()
    reader.poller = poller
    current = reader
    return reader
