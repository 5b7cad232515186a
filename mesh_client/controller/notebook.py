"""Adapts the script's interrupts and output to IPython and Jupyter."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator


def ipython_shell() -> object:
    """Return the running IPython shell, or None."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def let_interrupts_end_awaits() -> None:
    """In a kernel, make an interrupt end a top-level `await` at once. Call it from a cell.

    ipykernel's handler queues the cancellation without waking its loop, which then sleeps on until
    the awaited call ends. A loop that handles any signal is woken by all of them, so it is given a
    handler that does nothing, for a signal that does nothing by default.
    """
    if "ipykernel" in sys.modules:
        with contextlib.suppress(RuntimeError):  # No loop is running, or not on the main thread.
            asyncio.get_running_loop().add_signal_handler(signal.SIGURG, lambda: None)


def after_each_cell(wait: Callable[[], object]) -> Callable[[], object]:
    """In IPython, call `wait` after every cell. Returns a function that ends this."""
    events = getattr(ipython_shell(), "events", None)
    if events is None:
        return lambda: None

    def hook(result: object) -> None:
        with contextlib.suppress(KeyboardInterrupt), _interrupts_raising():
            wait()

    events.register("post_run_cell", hook)
    return lambda: events.unregister("post_run_cell", hook)


@contextlib.contextmanager
def _interrupts_raising() -> Iterator[None]:
    """Have Ctrl-C raise. After a cell that awaits, ipykernel would only try to cancel that cell."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # A subshell's cells are not on the main thread.
            previous = signal.signal(signal.SIGINT, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGINT, previous or signal.SIG_DFL)
        yield
