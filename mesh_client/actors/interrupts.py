"""Raises `asyncio.CancelledError` in the thread of an endpoint that a stop has cut off."""

import asyncio
import ctypes
import signal
import threading
from collections.abc import Callable

from mesh_server.transport import waiting

_WAKE_SIGNAL = signal.SIGRTMIN + 6
_raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc


def prepare_this_thread() -> None:
    """Let an interrupt end a sleep or a read. That is possible only on the main thread."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(_WAKE_SIGNAL, _on_wake_signal)


def interrupt(
    thread: int, listeners: waiting.Listeners, is_in_endpoint: Callable[[], bool]
) -> bool:
    """Raise in `thread` as Ctrl-C would, if it `is_in_endpoint`, and return whether it was.

    Native code sees the exception only once it has returned. `is_in_endpoint` must call nothing,
    so that the GIL is kept from that test until the exception is set.
    """
    target, error = ctypes.c_ulong(thread), ctypes.py_object(asyncio.CancelledError)
    if not is_in_endpoint():
        return False
    _raise_in_thread(target, error)
    waiting.notify(listeners)
    is_main = thread == threading.main_thread().ident
    if is_main and signal.getsignal(_WAKE_SIGNAL) is _on_wake_signal:
        signal.pthread_kill(thread, _WAKE_SIGNAL)
    return True


def _on_wake_signal(*_: object) -> None:
    """Do nothing: running any Python is enough to raise what `interrupt` has left."""
