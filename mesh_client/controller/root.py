"""The script's proc in a job, real or simulated: it gets unhandled failures, and ends the job."""

import asyncio
import atexit
import contextlib
import ctypes
import logging
import os
import signal
import sys
import threading
import traceback
from abc import abstractmethod

from mesh_api.v1.agent_pb2 import Alert, ProcEvent
from mesh_api.v1.allocation_pb2 import ReleaseRequest
from mesh_api.v1.common_pb2 import Failure, Patience
from mesh_client.actors.proc_runner import ProcRunner, run_exit_hooks
from mesh_client.controller import script_report
from mesh_client.controller.fault_hook import ScriptExit
from mesh_client.controller.notebook import ipython_shell
from mesh_client.meshes import lifecycle
from mesh_server.agent.executor import ThreadExecutor
from mesh_server.agent.proc import Pickles, Proc
from mesh_server.history.setting import history_is_enabled
from mesh_server.host.processes.proc_setup import flush_files
from mesh_server.model import failures
from mesh_server.model.errors import UnreachableError
from mesh_server.model.ids import CONTROLLER
from mesh_server.transport import waiting

_UNWIND_SECONDS = 10.0  # What the script gets to act on its SystemExit, before it is ended anyway.
LAST_OUTPUT_SECONDS = 5.0  # What the last failure handlers, and the last output, get at the end.


class RootProc(ProcRunner):
    """The runner of a job's first proc, which is the root of the tree of owners."""

    def __init__(self) -> None:
        super().__init__(ThreadExecutor(), is_controller=True)
        _script_exit.prepare()
        lifecycle.patience_for(None)  # A bad setting must raise now, and not at the script's end.
        history_is_enabled()
        # Made now, because no thread can start once the interpreter is exiting.
        self._supervisor = self.executor.serial_executor("mesh-supervisor")

    def start(self, proc: Proc, bootstrap: Pickles) -> None:
        """Start as any proc does, and print the coordinator's alerts."""
        proc.on_command("alert", _show_alert)
        super().start(proc, bootstrap)
        proc.emit(ProcEvent(script=script_report.of_start()))

    def close(self, patience: Patience | None = None) -> None:
        """Stop every mesh, report the failures that are left, and leave the job.

        Without a `patience` this is a clean end. Ctrl-C then hurries it, and is raised afterwards.
        """
        if patience is None:
            self.scope.ctx.unread.on_lost_work = _fail_script
        try:
            self._wind_up(patience or lifecycle.patience_for(None))
        except KeyboardInterrupt:
            if patience is None:
                self._wind_up(lifecycle.AFTER_ERROR)
            raise
        finally:
            self._leave(failures.stopped("", "the job has ended"))

    def _wind_up(self, patience: Patience) -> None:
        reported = self._ending()
        self.scope.ctx.proc.emit(reported)
        with contextlib.suppress(UnreachableError):
            self.scope.ctx.run(lambda: self._stop_everything(patience))
        self._finish_supervising()
        if (ending := self._ending()) != reported:  # Work that the stop has lost fails the script.
            self.scope.ctx.proc.emit(ending)
        self._finish_printing()

    def _ending(self) -> ProcEvent:
        has_raised = _script_exit.exiting.is_set() and _script_raised() and not ipython_shell()
        error = sys.last_value if has_raised else None
        report = script_report.of_end(error, _script_exit.status or _status_of_loss or None)
        return ProcEvent(script=report)

    def _exit(self) -> None:
        """Do nothing: only the script ends its process."""

    def disown(self) -> None:
        """In a forked child, leave the job to the parent."""

    def _finish_printing(self) -> None:
        """Wait for the last output of the job's procs."""

    @abstractmethod
    def _leave(self, ending: Failure) -> None:
        """End the proc's calls with `ending`, and free all that the job holds."""

    async def _stop_everything(self, patience: Patience) -> None:
        ctx = self.scope.ctx
        route = ctx.router.routes.get(CONTROLLER.mesh)
        sender = await lifecycle.late_sender(ctx, None)
        request = ReleaseRequest(
            mesh=CONTROLLER.mesh, reason="the job has ended", patience=patience, sender=sender
        )
        request.busy_hosts.extend(ctx.router.routes.busy_hosts())
        if not ctx.proc.closed:
            await ctx.proc.coordinator.allocation.Release(request)
        while not route.ended:  # That report comes after the last failure, on the same stream.
            await asyncio.sleep(0.001)
        self._run_end_hooks()

    def _finish_supervising(self) -> None:
        supervisor, done = self._supervisor, waiting.Flag()
        if supervisor and threading.current_thread().name != "mesh-supervisor":

            def finish() -> None:
                supervisor.close()
                done.set()

            supervisor.submit(finish)
            done.wait(LAST_OUTPUT_SECONDS)

    def _on_unhandled(self, failure: Failure, error: BaseException | None) -> None:
        if error:
            traceback.print_exception(error)
        if _script_exit.status is not None or (_script_exit.exiting.is_set() and _script_raised()):
            return  # The script is already ending, and has said why.
        goes_on = _script_exit.run_hook(self.scope.ctx.failures.get(failure))
        if not (goes_on or _script_exit.interrupt(_UNWIND_SECONDS)):
            print(
                f"actormesh: ending a script that ran on for {_UNWIND_SECONDS:g} s", file=sys.stderr
            )
            end_jobs(lifecycle.AFTER_ERROR)
            _exit_now()


_script_exit = ScriptExit()
_status_of_loss = 0
"""The script's exit status if a clean stop has given up on some work, or seen it raise."""
running: list[RootProc] = []
"""The jobs that this process must end, oldest first."""


def end_jobs(patience: Patience | None = None) -> None:
    """End every job of this process, newest first."""
    while running:
        running.pop().close(patience)


def _fail_script() -> None:
    global _status_of_loss
    _status_of_loss = 1


def _show_alert(alert: Alert) -> None:
    if alert.fails_script:
        _fail_script()
    with contextlib.suppress(OSError, ValueError):  # stderr was closed.
        print(f"actormesh: {alert.text}", file=sys.stderr, flush=True)


def _script_raised() -> bool:
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _exit_now() -> None:
    run_exit_hooks()
    logging.shutdown()
    flush_files()
    os._exit(_script_exit.status or 0)


@atexit.register
def _at_exit() -> None:
    _script_exit.exiting.set()
    has_failed, status = _script_raised() or _script_exit.status, 0
    try:
        end_jobs(lifecycle.AFTER_ERROR if has_failed else None)
    except KeyboardInterrupt:  # After an error, or a second time, it skips the cleanup.
        status = 0 if has_failed else 128 + signal.SIGINT
    # The script may have swallowed its SystemExit, or ended before it came.
    if status := _script_exit.status or status or (0 if has_failed else _status_of_loss):
        libc = ctypes.CDLL(None)  # C's exit handlers run last, so Python still ends in full.
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(status), None)


def _after_fork() -> None:
    global _status_of_loss
    _status_of_loss = 0
    _script_exit.status = None
    while running:
        running.pop().disown()


os.register_at_fork(after_in_child=_after_fork)
