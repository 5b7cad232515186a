"""The script's side of a job: it starts the coordinator on first use, and ends it at exit."""

import asyncio
import atexit
import contextlib
import logging
import os
import shutil
import sys
import threading
import traceback

from mesh_api.v1.allocation_pb2 import ReleaseRequest
from mesh_api.v1.common_pb2 import Failure, Patience
from mesh_client import lifetime, scope
from mesh_client.coordinator_process import CoordinatorProcess
from mesh_client.faults import Fate
from mesh_client.future import Future, finished
from mesh_client.runner import Runner
from mesh_server.agent.executor import ThreadExecutor
from mesh_server.host.processes.settling import flush_files
from mesh_server.model import failures
from mesh_server.model.errors import UnreachableError
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.limits import STOP_SECONDS
from mesh_server.model.site import Site
from mesh_server.transport.loop import io_loop, loop_has_started

_AFTER_SUCCESS = Patience(drain_seconds=3, while_progressing=True, cleanup_seconds=STOP_SECONDS)
_UNWIND_SECONDS = 5.0  # What the script gets to act on its SystemExit, before it is ended anyway.
_LAST_WORDS_SECONDS = 5.0


class Controller(Runner):
    """One job, from the start of its coordinator to that process's exit."""

    def __init__(self, fate: Fate) -> None:
        super().__init__(ThreadExecutor())
        self._fate = fate
        self._supervisor = self.executor.strand("mesh-supervisor")  # None can start at exit.
        self._site = Site.create(os.urandom(4).hex())
        self._coordinator = CoordinatorProcess(self._site)
        try:
            # Imported here so that gRPC loads while the coordinator starts, and not before.
            from mesh_client.joining import join

            self._server, self._printer = join(self._site, self._coordinator, self, io_loop())
        except BaseException:
            self._coordinator.end()
            raise

    def close(self, patience: Patience) -> None:
        """Stop every mesh, report the failures that are left, and end the coordinator."""
        services = self._server.proc.services
        try:
            with contextlib.suppress(UnreachableError):
                services.start(lambda: self._stop_everything(patience)).result()
            self._finish_supervising()
            self._printer.finish(_LAST_WORDS_SECONDS)
        finally:
            ending = failures.stopped("", "the job has ended")
            services.start(lambda: self._server.stop(ending)).result()
            scope.process_scopes.pop(self._site.job, None)
            scope.outermost = None
            self._coordinator.end()

    def exit(self) -> None:
        """Do nothing: only the script ends its process."""

    def abandon(self, failure: Failure) -> None:
        """Treat the loss of the coordinator as a failure that nothing handled."""
        shutil.rmtree(self._site.directory, ignore_errors=True)
        self._on_supervisor(lambda: self._on_unhandled(failure, None))

    def disown(self) -> None:
        """In a forked child, leave the job to the parent."""
        self._coordinator.disown()

    async def _stop_everything(self, patience: Patience) -> None:
        home = self.scope.home
        route = home.router.route(CONTROLLER.mesh)

        async def ask(patience: Patience) -> None:
            request = ReleaseRequest(
                mesh=CONTROLLER.mesh, reason="the job has ended", patience=patience
            )
            await home.proc.services.allocation.Release(request)

        await lifetime.stop_in_order(home, None, patience, ask)
        while not route.ended:  # That news comes after the last failure, on the same stream.
            await asyncio.sleep(0.001)

    def _finish_supervising(self) -> None:
        supervisor, done = self._supervisor, threading.Event()
        if supervisor and threading.current_thread().name != "mesh-supervisor":

            def finish() -> None:
                supervisor.close()
                done.set()

            supervisor.submit(finish)
            done.wait(_LAST_WORDS_SECONDS)

    def _on_unhandled(self, failure: Failure, error: BaseException | None) -> None:
        if error:
            traceback.print_exception(error)
        fate = self._fate
        if fate.status is not None or (fate.exiting.is_set() and _script_raised()):
            return  # The script is already ending, and has said why.
        goes_on = fate.run_hook(self.scope.home.failures.get(failure))
        if not (goes_on or fate.interrupt(_UNWIND_SECONDS)):
            _end_job(lifetime.AFTER_ERROR)
            _exit_now(fate)


_lock = threading.RLock()
_fate = Fate()
_running: list[Controller] = []


def here() -> scope.Scope:
    """Return the scope of the running code, starting a job if this process has none."""
    if found := scope.current.get():
        return found
    with _lock:
        while scope.outermost is None:
            scope.refuse_forked()
            _fate.prepare()
            _running.append(Controller(_fate))
        return scope.outermost


def shutdown_context() -> Future[None]:
    """End the job, as the end of the script would. A later `this_host()` starts a new one."""
    scope.refuse_forked()
    if not _running and scope.outermost:
        raise RuntimeError("only the controller can end the job")
    _end_job(_AFTER_SUCCESS)
    return finished(None)


def _end_job(patience: Patience) -> None:
    while _running:
        _running.pop().close(patience)


def _script_raised() -> bool:
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def _exit_now(fate: Fate) -> None:
    logging.shutdown()
    flush_files()
    os._exit(fate.status or 0)


@atexit.register
def _at_exit() -> None:
    _fate.exiting.set()
    with contextlib.suppress(KeyboardInterrupt):  # A second Ctrl-C skips the cleanup.
        _end_job(lifetime.AFTER_ERROR if _script_raised() or _fate.status else _AFTER_SUCCESS)
    if _fate.status and not _fate.delivered:
        _exit_now(_fate)


def _after_fork() -> None:
    global _lock
    _lock, _fate.status = threading.RLock(), None
    scope.forked |= loop_has_started()  # The loop and gRPC outlast a job, but not a fork.
    while _running:
        _running.pop().disown()


os.register_at_fork(after_in_child=_after_fork)
