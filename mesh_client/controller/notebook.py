"""What a job needs in order to be at home in a Jupyter kernel."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator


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
    """In IPython, end every cell with `wait`, which an interrupt cuts short. Return the undoing."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    events = getattr(get_ipython(), "events", None)
    if events is None:
        return lambda: None

    def hook(result: object) -> None:
        with contextlib.suppress(KeyboardInterrupt), _interrupts_raising():
            wait()

    events.register("post_run_cell", hook)
    return lambda: events.unregister("post_run_cell", hook)


@contextlib.contextmanager
def _interrupts_raising() -> Iterator[None]:
    """After a cell that awaits, ipykernel's handler would only try to cancel that cell."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # A subshell's cells are not on the main thread.
            previous = signal.signal(signal.SIGINT, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGINT, previous or signal.SIG_DFL)
        yield
