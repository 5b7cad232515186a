"""Replaces the default action of signals, in a process that also runs the user's code.

To that code a signal still has `SIG_DFL`, so a library that asks before it installs a handler, or
that calls the previous one, does what it does under `python`. The user's handler always wins.
"""

import _signal  # type: ignore[import-not-found]
import asyncio
import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterable, Mapping

Action = Callable[[signal.Signals], object]

_PROBE = signal.SIGRTMIN + 5
_PROBE_SECONDS = 0.5
_CHECK_SECONDS = 1.0

_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))


class _Handler(int):
    """A signal handler that equals 0, which `signal.getsignal` takes for `SIG_DFL`."""

    def __call__(self, number: int, frame: object) -> None:
        if _current:
            _current.actions[signal.Signals(number)](signal.Signals(number))


_HANDLER = _Handler()


class _Watch:
    """Does for the actions what a Python handler alone cannot.

    Python runs handlers on the main thread, and never while that is stuck in C code, as in a
    collective. So the loop hears of each signal through the wakeup descriptor, and sends the main
    thread a probe. If there is no response, the loop runs the action itself.
    """

    def __init__(
        self, actions: Mapping[signal.Signals, Action], loop: asyncio.AbstractEventLoop
    ) -> None:
        self.actions = actions
        self._loop = loop
        self._main = threading.get_ident()
        self._responses = 0
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def start(self) -> None:
        signal.signal(_PROBE, self._on_probe)
        self._take_defaults()
        self._loop.call_soon_threadsafe(self._loop.add_reader, self._reader, self._on_wakeup)
        self._loop.call_soon_threadsafe(self._check)

    def close_in_child(self) -> None:
        for number in filter(_is_ours, self.actions):
            signal.signal(number, signal.SIG_DFL)
        if (other := signal.set_wakeup_fd(-1)) != self._writer:
            signal.set_wakeup_fd(other)
        os.close(self._reader)
        os.close(self._writer)

    def _take_defaults(self) -> None:
        for number in self.actions:
            if not _c_handler(number):
                _signal.signal(number, _HANDLER)
        if (other := signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other, warn_on_full_buffer=False)

    def _check(self) -> None:
        """Take back a signal whose temporary handler has been replaced by `SIG_DFL`."""
        if not all(map(_c_handler, self.actions)):
            self._probe()
        self._loop.call_later(_CHECK_SECONDS, self._check)

    def _probe(self) -> None:
        if _c_handler(_PROBE):
            signal.pthread_kill(self._main, _PROBE)

    def _on_probe(self, number: int, frame: object) -> None:
        self._responses += 1
        self._take_defaults()

    def _on_wakeup(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for number in self.actions.keys() & set(os.read(self._reader, 4096)):
                if _is_ours(number):
                    due = signal.Signals(number), self._responses
                    self._loop.call_later(_PROBE_SECONDS, self._act_if_stuck, *due)
                    self._probe()

    def _act_if_stuck(self, number: signal.Signals, responses: int) -> None:
        if responses == self._responses and number in self.actions:
            self.actions[number](number)


_current: _Watch | None = None
_forking = threading.local()


def replace(actions: Mapping[signal.Signals, Action], loop: asyncio.AbstractEventLoop) -> None:
    """Run `actions[signal]` whenever a signal comes that is neither handled nor ignored.

    An action runs as a signal handler does, or on `loop` if the main thread is stuck. It may run
    more than once for one signal. Children get the system's defaults. Only the first call on the
    main thread has an effect.
    """
    global _current
    if _current is None and threading.current_thread() is threading.main_thread():
        _current = _Watch(actions, loop)
        _current.start()


def give_back(numbers: Iterable[int]) -> None:
    """Return these signals to the system's default actions, for good. It needs the main thread."""
    if _current:
        given_back = _current.actions.keys() & set(numbers)
        _current.actions = {n: each for n, each in _current.actions.items() if n not in given_back}
        for number in filter(_is_ours, given_back):
            signal.signal(number, signal.SIG_DFL)


def _is_ours(number: int) -> bool:
    return _signal.getsignal(number) is _HANDLER


def _before_fork() -> None:
    """Hold signals back, so that one for a new child waits until that has its defaults."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _current.actions if _current else ())


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    global _current
    if watch := _current:
        _current = None
        watch.close_in_child()
    _after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
