"""What happens to a failure that reaches the controller and that nothing handles."""

import contextlib
import signal
import sys
import threading
import traceback
from types import FrameType
from typing import ClassVar

from mesh_client.actors.runner import resolve
from mesh_client.controller.notebook import ipython_shell, let_interrupts_end_awaits
from mesh_client.errors import MeshFailure

_SIGNAL = signal.SIGRTMIN + 7
_TRACEBACK_SECONDS = 0.25


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Print the report and end the script with status 1. A notebook or a REPL is spared.

    It is called for each failure that no owner has handled. Assign another function to change
    that. It runs on a thread of the runtime: if it returns the job goes on, and if it raises the
    script ends.

    Example:
        mesh_client.unhandled_fault_hook = lambda failure: alert(failure.report())
    """
    heading = "unhandled failure\n" if failure.ranks else ""  # A stop from outside has no ranks.
    print(f"actormesh: {heading}{failure.report()}", file=sys.stderr, flush=True)
    if not _is_interactive():
        raise SystemExit(1)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or ipython_shell() is not None


class ScriptExit:
    """Runs the hook, and ends the script from another thread when the hook says so."""

    current: ClassVar["ScriptExit"]
    """The one of this process."""

    def __init__(self) -> None:
        ScriptExit.current = self
        self.status: int | None = None
        """The status that the script must end with, if a hook has raised or a signal has come."""
        self.exiting = threading.Event()
        self._can_interrupt = False

    def prepare(self) -> None:
        """On the main thread, install the signal handlers for `interrupt` and for notebooks."""
        let_interrupts_end_awaits()
        with contextlib.suppress(ValueError):
            signal.signal(_SIGNAL, self._on_signal)
            self._can_interrupt = True

    def run_hook(self, failure: MeshFailure) -> bool:
        """Call the hook that is assigned now. Return False if the script must end."""
        hook = sys.modules["mesh_client"].unhandled_fault_hook
        if hook is unhandled_fault_hook and self._script_dies_of(failure):
            return True
        try:
            resolve(hook(failure))
        except SystemExit as exit:
            if isinstance(exit.code, int | None):
                self.status = exit.code or 0
            else:
                print(exit.code, file=sys.stderr)
                self.status = 1
        except BaseException:
            traceback.print_exc()
            print(f"actormesh: that was while handling\n{failure.report()}", file=sys.stderr)
            self.status = None if _is_interactive() else 1
        return self.status is None

    def interrupt(self, seconds: float) -> bool:
        """Raise `SystemExit` in the main thread. Return whether the script then began to exit."""
        main = threading.main_thread().ident
        if not self._can_interrupt or main is None:
            return self.exiting.is_set()
        signal.pthread_kill(main, _SIGNAL)
        return self.exiting.wait(seconds)

    def _script_dies_of(self, failure: MeshFailure) -> bool:
        """Whether the script ends, within a moment, with this failure as its traceback."""
        self.exiting.wait(_TRACEBACK_SECONDS)
        return getattr(getattr(sys, "last_value", None), "failure", None) is failure

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if (
            self.status is not None
            and threading.main_thread().is_alive()
            and not self.exiting.is_set()
        ):
            raise SystemExit(self.status)
