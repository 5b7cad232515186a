"""Locks under a signal handler, which runs with all that the code beneath it holds."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator


def ownership(lock: threading.RLock) -> Callable[[], bool]:
    """Return a quick test of whether the calling thread holds `lock`."""
    is_owned: Callable[[], bool] = lock._is_owned  # type: ignore[attr-defined]
    return is_owned


@contextlib.contextmanager
def let_go(locks: Iterable[threading.RLock]) -> Iterator[None]:
    """Release those of `locks` that this thread holds, and take them again in the same order."""
    held = []
    try:
        for lock in locks:
            while ownership(lock)():
                lock.release()
                held.append(lock)
        yield
    finally:
        for lock in held:
            lock.acquire()
