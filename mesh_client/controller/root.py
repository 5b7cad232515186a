"""The script's proc in a job, real or simulated: it gets unhandled failures, and ends the job."""

import asyncio
import atexit
import contextlib
import ctypes
import logging
import os
import sys
import threading
import traceback
from abc import abstractmethod

from mesh_api.v1.allocation_pb2 import ReleaseRequest
from mesh_api.v1.common_pb2 import Failure, Patience
from mesh_client.actors.proc_runner import ProcRunner, run_exit_hooks
from mesh_client.controller.fault_hook import ScriptExit
from mesh_client.meshes import lifecycle
from mesh_server.agent.executor import ThreadExecutor
from mesh_server.host.processes.proc_setup import flush_files
from mesh_server.model import failures
from mesh_server.model.errors import UnreachableError
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.limits import STOP_SECONDS
from mesh_server.transport import waiting

AFTER_SUCCESS = Patience(drain_seconds=3, while_progressing=True, cleanup_seconds=STOP_SECONDS)
_UNWIND_SECONDS = 10.0  # What the script gets to act on its SystemExit, before it is ended anyway.
LAST_OUTPUT_SECONDS = 5.0  # What the last failure handlers, and the last output, get at the end.


class RootProc(ProcRunner):
    """The runner of a job's first proc, which is the root of the tree of owners."""

    def __init__(self) -> None:
        super().__init__(ThreadExecutor(), is_controller=True)
        _script_exit.prepare()
        # Made now, because no thread can start once the interpreter is exiting.
        self._supervisor = self.executor.serial_executor("mesh-supervisor")

    def close(self, patience: Patience) -> None:
        """Stop every mesh, report the failures that are left, and leave the job."""
        try:
            with contextlib.suppress(UnreachableError):
                self.scope.ctx.run(lambda: self._stop_everything(patience))
            self._finish_supervising()
            self._finish_printing()
        finally:
            self._leave(failures.stopped("", "the job has ended"))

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

        async def ask(patience: Patience) -> None:
            request = ReleaseRequest(
                mesh=CONTROLLER.mesh, reason="the job has ended", patience=patience
            )
            await ctx.proc.coordinator.allocation.Release(request)

        await lifecycle.stop_in_order(ctx, None, patience, ask)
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
running: list[RootProc] = []
"""The jobs that this process must end, oldest first."""


def end_jobs(patience: Patience) -> None:
    """End every job of this process, newest first."""
    while running:
        running.pop().close(patience)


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
    with contextlib.suppress(KeyboardInterrupt):  # A second Ctrl-C skips the cleanup.
        end_jobs(
            lifecycle.AFTER_ERROR if _script_raised() or _script_exit.status else AFTER_SUCCESS
        )
    if (
        _script_exit.status
    ):  # The script may have swallowed its SystemExit, or ended before it came.
        libc = ctypes.CDLL(None)  # C's exit handlers run last, so Python still ends in full.
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(_script_exit.status), None)


def _after_fork() -> None:
    _script_exit.status = None
    while running:
        running.pop().disown()


os.register_at_fork(after_in_child=_after_fork)
