"""Ends the job in order when SIGTERM or SIGHUP reaches a script that has no handler for it."""

import atexit
import contextlib
import os
import signal
import threading

from mesh_api.v1.allocation_pb2 import ReleaseRequest
from mesh_api.v1.common_pb2 import Patience
from mesh_client.actors import hooks
from mesh_client.actors.proc_runner import run_exit_hooks
from mesh_client.calls.future import Future
from mesh_client.controller import root
from mesh_client.controller.fault_hook import ScriptExit
from mesh_client.controller.notebook import ipython_shell
from mesh_client.meshes import lifecycle
from mesh_server.host.processes import default_actions, linux, signals
from mesh_server.host.processes.proc_setup import flush_files
from mesh_server.model.ids import CONTROLLER
from mesh_server.transport.loop import io_loop

_UNWIND_SECONDS = 5.0  # What the script gets to act on its SystemExit.
# For a script that had ended cleanly: half of the time that a scheduler allows goes to its work.
_WHILE_EXITING = Patience(
    drain_seconds=signals.GONE_SECONDS / 2, cleanup_seconds=signals.GONE_SECONDS, finish_work=True
)


class _Termination:
    """Raises `SystemExit` in the script, so that it ends as after an error and dies of the signal.

    If the script cannot or will not exit, another thread ends the job.
    """

    job: root.RootProc
    """The script's latest job."""

    def __init__(self) -> None:
        self._signal: signal.Signals | None = None
        self._ender = threading.Lock()
        """Taken for good by the thread that ends the job."""

    def on_signal(self, number: signal.Signals) -> None:
        """Begin to end the script. Later signals change nothing."""
        if self._signal:
            return
        self._signal, script, main = number, ScriptExit.current, threading.main_thread()
        script.status = 128 + number
        is_in_script = threading.current_thread() is main and main.is_alive()
        can_unwind = is_in_script and self.job in root.running and ipython_shell() is None
        stopping = None if self.job in root.running else self._hurry(number)
        timer = threading.Timer(_UNWIND_SECONDS * can_unwind, self._take_over, [number, stopping])
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # The interpreter is already exiting.
            timer.start()
        if can_unwind:
            raise SystemExit(script.status)

    def before_jobs_end(self) -> None:
        """Leave the job's end to the main thread. If another has begun it, never return."""
        self._ender.acquire()

    def after_jobs_end(self) -> None:
        """Have the process die of the signal, once Python has ended in full."""
        if self._signal:
            linux.at_c_exit("_exit", 128 + self._signal)
            linux.at_c_exit("raise", self._signal)
            linux.at_c_exit("fflush", 0)

    def _hurry(self, number: signal.Signals) -> Future[object] | None:
        """Shorten the wait of an ending that is under way."""
        ctx, reason = self.job.scope.ctx, f"the script got {number.name}"
        if ctx.proc.closed:
            return None
        request = ReleaseRequest(mesh=CONTROLLER.mesh, reason=reason, patience=_WHILE_EXITING)

        async def ask() -> None:
            with contextlib.suppress(ConnectionError):
                await ctx.proc.coordinator.allocation.Release(request)

        return ctx.start(ask)

    def _take_over(self, number: signal.Signals, stopping: Future[object] | None) -> None:
        if self._ender.acquire(blocking=False):
            try:
                if stopping:
                    stopping.exception()
                root.end_jobs(lifecycle.AFTER_ERROR)
                run_exit_hooks()
                flush_files()
            finally:
                linux.restore_default_action(number)
                signal.raise_signal(number)
                os._exit(128 + number)  # A container's first process cannot die of its own signal.


_termination = _Termination()
atexit.register(lambda: _termination.before_jobs_end())
hooks.before_exit.register(lambda: _termination.after_jobs_end())


def install(job: root.RootProc) -> None:
    """Take SIGTERM and SIGHUP whenever the script has no handler. It needs the main thread."""
    _termination.job = job
    default_actions.replace(dict.fromkeys(signals.ENDING, _termination.on_signal), io_loop())


def _after_fork() -> None:
    global _termination
    _termination = _Termination()


os.register_at_fork(after_in_child=_after_fork)
