"""Lets the main thread read the Unix links itself while it waits.

A hand-off between threads costs more than the rest of a call. So an idle worker takes its own
calls, and a script that waits for replies takes those. The I/O loop watches the same sockets. Both
wait with `EPOLLEXCLUSIVE` and this reader is registered first, so the kernel wakes the main thread
alone when that is waiting, and the loop when it is not.
"""

import os
import select
import threading
import time
from collections.abc import Callable

from mesh_server.transport.unix.link import Poller, UnixLink

MAX_EVENTS = 64
"""How many sockets one poll reports."""

PAUSE_SECONDS = 0.002
"""The I/O loop stops watching the links while the main thread returns to them this often. It would
otherwise be woken for each frame that arrives between two waits, and compete for the GIL."""

_SPIN_SECONDS = 200e-6
_LONGEST_POLL_SECONDS = 3600.0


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
        self._short_wait_ended = 0.0
        """When the last wait ended, or zero if it was a long one."""
        self._resume_loop: Callable[[], object] | None = None
        self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.poll.register(self._eventfd, select.EPOLLIN | select.EPOLLET)

    def wake(self) -> None:
        """End the current or the next `wait_once`. Any thread may call."""
        if self.may_sleep:
            os.eventfd_write(self._eventfd, 1)

    def wait_once(self, seconds: float | None) -> None:
        """Sleep until something happens or `seconds` pass, and deliver the frames that came."""
        try:
            ready = self._poll(seconds and min(seconds, _LONGEST_POLL_SECONDS))
            self.may_sleep = False
            while ready:
                for descriptor, _ in ready:
                    if link := self.links.get(descriptor):
                        link.read_ahead()
                ready = self.poll.poll(0, MAX_EVENTS) if len(ready) == MAX_EVENTS else []
            self.may_sleep = True
        except BaseException:
            self._hand_over()
            raise

    def is_in_system_call(self) -> bool:
        """Whether the caller is a finalizer that the collector has run inside a link's read."""
        return self.poller.main_thread_has_lock and threading.get_ident() == self.thread

    def leave_links_to_loop(self) -> None:
        """Have the I/O loop read the links from now on, for a wait that does not read them."""
        if self.in_use and threading.get_ident() == self.thread:
            self._hand_over()
        self._short_wait_ended = 0.0
        if resume := self._resume_loop:
            resume()
            self._resume_loop = None

    def may_loop_pause(self, resume: Callable[[], object]) -> bool:
        """Whether the I/O loop may stop watching the links. `resume` is called if it is needed."""
        self._resume_loop = resume  # First, so that no `leave_links_to_loop` falls in between.
        if time.perf_counter() - self._short_wait_ended < PAUSE_SECONDS:
            return True
        self._resume_loop = None
        return False

    def _hand_over(self) -> None:
        """Have the loop deliver what an interrupted wait has found: the kernel told it alone."""
        for link in list(self.links.values()):
            link.leave_to_loop()

    def _poll(self, seconds: float | None) -> list[tuple[int, int]]:
        """Wait for events. After a short wait it spins first: a thread that has slept is slow."""
        ready: list[tuple[int, int]] = []
        start = time.perf_counter()
        if seconds == 0:  # No wait at all, so it says nothing of how long the next will be.
            self._short_wait_ended = self._short_wait_ended and start
            return self.poll.poll(0, MAX_EVENTS)
        while self._short_wait_ended and not ready and time.perf_counter() - start < _SPIN_SECONDS:
            ready = self.poll.poll(0, MAX_EVENTS)
            if not ready:
                os.sched_yield()
        ready = ready or self.poll.poll(seconds, MAX_EVENTS)
        end = time.perf_counter()
        self._short_wait_ended = end if end - start < _SPIN_SECONDS else 0.0
        return ready


current: MainThreadReader | None = None
"""The process's reader, once it has had Unix links. It is never closed, not even with its job."""


def attach(poller: Poller) -> MainThreadReader:
    """Return the process's reader, which reads the links of `poller` from now on."""
    global current
    reader = current or MainThreadReader()
    reader.poller = poller
    current = reader
    return reader
