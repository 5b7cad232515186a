"""The entry point of a proc: `python -m mesh_client.worker`, which a host agent runs."""

import contextlib
import functools
import os
import signal
import sys

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.supervision_pb2 import ReportSignalRequest
from mesh_client.actors.proc_runner import ProcRunner
from mesh_client.calls import features
from mesh_client.calls.future import start_on
from mesh_server.agent.executor import ThreadExecutor
from mesh_server.agent.server import ProcServer
from mesh_server.host.processes import default_actions, signals, template
from mesh_server.host.processes.interpreter_exit import exit_proc
from mesh_server.host.starter import PROC_VARIABLE
from mesh_server.model.errors import UnreachableError
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import STOP_SECONDS
from mesh_server.transport.loop import io_loop


class WorkerRunner(ProcRunner):
    """The runner of a proc that has a process to itself."""

    async def join(self, job_dir: JobDirectory, me: ProcId) -> None:
        """Listen, and attach to the host agent."""
        self._server = ProcServer(job_dir, me, self)
        signals.unblock()  # Each actor's thread, and all that it starts, inherits this one's mask.
        await self._server.start(owns_process=True)

    def on_signal(self, number: signal.Signals) -> None:
        """Tell the coordinator, which knows whether the whole host was signalled, and decides."""
        proc = self._server.proc
        request = ReportSignalRequest(proc=proc.id.to_proto(), signal=number.name)

        async def report() -> None:
            with contextlib.suppress(UnreachableError):
                await proc.coordinator.supervision.ReportSignal(request)

        proc.loop.call_soon_threadsafe(lambda: proc.tasks.start(report()))

    def abort(self, failure: Failure) -> None:
        """Exit at once."""
        os._exit(1)

    def _exit(self) -> None:
        """Exit once the last replies have left, on the main thread if no actor is stuck there."""

        def flush() -> None:
            if not self._server.proc.closed:
                start_on(self._server.proc.loop, self._server.flush).exception(STOP_SECONDS)

        async def flush_and_exit() -> None:
            await self._server.flush()
            is_stuck = hasattr(self, "scope") and self.scope.ctx.has_stuck_thread
            end = functools.partial(exit_proc, 0, flush, has_stuck_thread=is_stuck)
            self.executor.serial_executor("exit").submit(end)

        self._server.proc.tasks.start(flush_and_exit())


def main() -> None:
    """Become a template if asked to, and then be one proc."""
    features.install_built_in()  # Before the template forks, so that no proc pays for the imports.
    template.serve()
    if PROC_VARIABLE not in os.environ:
        sys.exit("mesh_client.worker is started by a host agent, not by hand")
    me, job_dir = ProcId.parse(os.environ.pop(PROC_VARIABLE)), JobDirectory.from_environ(os.environ)
    features.inherit()
    executor = ThreadExecutor(use_main_thread=True)
    runner = WorkerRunner(executor)
    actions: dict[signal.Signals, default_actions.Action] = {
        **dict.fromkeys(signals.ENDING, runner.on_signal),
        **dict.fromkeys(signals.WARNING, lambda _: None),
    }
    default_actions.replace(actions, io_loop())
    start_on(io_loop(), lambda: runner.join(job_dir, me)).get()
    signals.unblock()
    executor.work_on_main_thread()


if __name__ == "__main__":
    main()
