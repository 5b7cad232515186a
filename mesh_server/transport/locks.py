"""Locks under a signal handler, which runs with all that the code beneath it holds."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence


def ownership(lock: threading.RLock) -> Callable[[], bool]:
    """Return a quick test of whether the calling thread holds `lock`."""
    is_owned: Callable[[], bool] = lock._is_owned  # type: ignore[attr-defined]
    return is_owned


@contextlib.contextmanager
def let_go(locks: Sequence[threading.RLock]) -> Iterator[None]:
    """Release those of `locks` that this thread holds, and take them again in the same order."""
    with contextlib.ExitStack() as stack:
        for lock in reversed(locks):
            if ownership(lock)():  # As a `Condition` does, so that no interrupt ends the taking.
                stack.callback(lock._acquire_restore, lock._release_save())  # type: ignore[attr-defined]
        yield
