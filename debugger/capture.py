"""Redirects what one thread prints, and leaves the output of other threads alone."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_lock = threading.Lock()
_targets: dict[int, dict[str, Any]] = {}
_NAMES = ("stdout", "displayhook")


class _PerThreadProxy:
    """Replaces an attribute of `sys`, and forwards to this thread's target or to the original.

    Code that keeps a reference to it after the capture has ended gets the original.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.original = getattr(sys, name)

    def _target(self) -> Any:
        return _targets.get(threading.get_ident(), {}).get(self._name, self.original)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._target(), attribute)

    def __call__(self, value: object) -> None:
        self._target()(value)


@contextlib.contextmanager
def captured(stdout: object, displayhook: Callable[[object], None]) -> Iterator[None]:
    """Give this thread alone another `sys.stdout` and `sys.displayhook`. It may be nested."""
    thread = threading.get_ident()
    with _lock:
        is_outermost = thread not in _targets
        if not _targets:
            for name in _NAMES:
                setattr(sys, name, _PerThreadProxy(name))
        _targets.setdefault(thread, {"stdout": stdout, "displayhook": displayhook})
    try:
        yield
    finally:
        with _lock:
            if is_outermost:
                del _targets[thread]
            if not _targets:
                for name in _NAMES:
                    if isinstance(proxy := getattr(sys, name), _PerThreadProxy):
                        setattr(sys, name, proxy.original)
