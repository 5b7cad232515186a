"""The entry point of a proc: `python -m mesh_client.worker`, which a host agent runs."""

import asyncio
import os
import sys

from mesh_api.v1.common_pb2 import Failure
from mesh_client.actors.proc_runner import ProcRunner
from mesh_client.monarch import aliases
from mesh_client.telemetry import switch
from mesh_server.agent.executor import ThreadExecutor
from mesh_server.agent.server import ProcServer
from mesh_server.host.processes import template
from mesh_server.host.processes.proc_setup import exit_proc
from mesh_server.host.starter import PROC_VARIABLE
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.loop import io_loop
from mesh_server.transport.unix.main_thread_reader import main_lookout


class WorkerRunner(ProcRunner):
    """The runner of a proc that has a process to itself."""

    server: ProcServer

    def exit(self) -> None:
        """Exit once the last answers have left, on the main thread if no actor is stuck there."""
        sent = self.server.proc.coordinator.start(self.server.flush)
        sent.add_done_callback(
            lambda _: self.executor.serial_executor("exit").submit(lambda: exit_proc(0))
        )

    def abandon(self, failure: Failure) -> None:
        """Exit now: nobody is left to work for."""
        os._exit(1)


async def _join(runner: WorkerRunner, job_dir: JobDirectory, me: ProcId) -> None:
    runner.server = ProcServer(job_dir, me, runner)
    await runner.server.start(main_lookout())


def main() -> None:
    """Become a template if asked to, and then be one proc."""
    template.serve()
    if PROC_VARIABLE not in os.environ:
        sys.exit("mesh_client.worker is started by a host agent, not by hand")
    me, job_dir = ProcId.parse(os.environ.pop(PROC_VARIABLE)), JobDirectory.from_environ(os.environ)
    switch.inherit()
    aliases.inherit()
    executor = ThreadExecutor(main_lookout())
    asyncio.run_coroutine_threadsafe(_join(WorkerRunner(executor), job_dir, me), io_loop()).result()
    executor.work_on_main_thread()


if __name__ == "__main__":
    main()
