"""Keeps a job from ending, or its script from exiting, while a new spare is being started."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

from mesh_client.actors import hooks

_WAIT_SECONDS = 10.0

_open: "weakref.WeakSet[Renewals]" = weakref.WeakSet()


class Renewals:
    """The background starts of one job. One that was cut short would leave a host agent behind."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        """Hold it to change the job's addresses, or to save them."""
        self.is_closed = False
        self._running = 0
        _open.add(self)

    def __reduce__(self) -> tuple[type["Renewals"], tuple[()]]:
        return Renewals, ()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Have `close` wait for the block. Check `is_closed` within it."""
        with self.lock:
            self._running += 1
        try:
            yield
        finally:
            with self.lock:
                self._running -= 1
                self.lock.notify_all()

    def close(self) -> None:
        """Wait a short while for the starts that are under way, and allow no more."""
        with self.lock:
            self.lock.wait_for(lambda: not self._running, _WAIT_SECONDS)
            self.is_closed = True


def _close_all() -> None:
    for renewals in list(_open):
        renewals.close()


hooks.before_exit.register(_close_all)
os.register_at_fork(after_in_child=_open.clear)
