"""The script's side of a job: it starts the coordinator on first use, and ends it at exit."""

import os
import shutil
import threading

from mesh_api.v1.common_pb2 import Failure
from mesh_client.calls import scope
from mesh_client.calls.future import Future, finished
from mesh_client.controller import root, submitted, termination
from mesh_client.controller.coordinator_process import CoordinatorProcess
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.loop import io_loop, refuse_forked

_lock = threading.RLock()


class Controller(root.RootProc):
    """The script's proc in a real job. It starts the job's coordinator, and ends it."""

    def __init__(self) -> None:
        super().__init__()
        self._job_dir = JobDirectory.create(submitted.new_job_id())
        self._coordinator = CoordinatorProcess(self._job_dir)
        try:
            # Imported here so that gRPC loads while the coordinator starts, and not before.
            from mesh_client.controller.connect import join

            self._server, self._printer = join(self._job_dir, self._coordinator, self, io_loop())
            submitted.announce(self._job_dir)
        except BaseException:
            self._coordinator.end()
            raise

    def abort(self, failure: Failure) -> None:
        """Treat the loss of the coordinator, or a bug of ours, as an unhandled failure."""
        shutil.rmtree(self._job_dir.path, ignore_errors=True)
        self._on_supervisor(lambda: self._on_unhandled(failure, None))

    def disown(self) -> None:
        """In a forked child, leave the job to the parent."""
        self._coordinator.disown()

    def _finish_printing(self) -> None:
        if self._server.proc.closed:  # It could not end the job, so the output would never end.
            self._coordinator.end()
        self._printer.finish(root.LAST_OUTPUT_SECONDS)

    def _leave(self, ending: Failure) -> None:
        self.scope.ctx.run(lambda: self._server.stop(ending))
        scope.process_scopes.pop(self._job_dir.job, None)
        scope.outermost = None
        self._coordinator.end()


def start_job() -> scope.Scope:
    """Start this process's job, unless another thread just has, and return the script's scope."""
    with _lock:
        while scope.outermost is None:
            refuse_forked()
            root.running.append(controller := Controller())
            termination.install(controller)
        return scope.outermost


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """End the job and any simulation, as the script's end would. Later use starts a new job.

    It blocks until that is done, and returns a finished future.

    Args:
        host_timeout: Has no effect. Monarch's programs pass it.

    Raises:
        RuntimeError: It was called in a proc, and not in the script.
    """
    refuse_forked()
    if scope.outermost and not any(each.scope is scope.outermost for each in root.running):
        raise RuntimeError("only the controller can end the job")
    root.end_jobs()
    return finished(None)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
