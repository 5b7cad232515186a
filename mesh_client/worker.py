"""The entry point of a proc: `python -m mesh_client.worker`, which a host agent runs."""

import asyncio
import os
import sys

from mesh_api.v1.common_pb2 import Failure
from mesh_client import aliasing
from mesh_client.runner import Runner
from mesh_client.telemetry import switch
from mesh_server.agent.executor import ThreadExecutor
from mesh_server.agent.server import AgentServer
from mesh_server.host.processes import template
from mesh_server.host.processes.settling import exit_proc
from mesh_server.host.starter import PROC_VARIABLE
from mesh_server.model.ids import ProcId
from mesh_server.model.site import Site
from mesh_server.transport.lookout import main_lookout
from mesh_server.transport.loop import io_loop


class WorkerRunner(Runner):
    """The runner of a proc that has a process to itself."""

    server: AgentServer

    def exit(self) -> None:
        """Exit once the last answers have left, on the main thread if no actor is stuck there."""
        sent = self.server.proc.services.start(self.server.flush)
        sent.add_done_callback(lambda _: self.executor.strand("exit").submit(lambda: exit_proc(0)))

    def abandon(self, failure: Failure) -> None:
        """Exit now: nobody is left to work for."""
        os._exit(1)


async def _join(runner: WorkerRunner, site: Site, me: ProcId) -> None:
    runner.server = AgentServer(site, me, runner)
    await runner.server.start(main_lookout())


def main() -> None:
    """Become a template if asked to, and then be one proc."""
    template.serve()
    if PROC_VARIABLE not in os.environ:
        sys.exit("mesh_client.worker is started by a host agent, not by hand")
    me, site = ProcId.parse(os.environ.pop(PROC_VARIABLE)), Site.from_environ(os.environ)
    switch.inherit()
    aliasing.inherit()
    executor = ThreadExecutor(main_lookout())
    asyncio.run_coroutine_threadsafe(_join(WorkerRunner(executor), site, me), io_loop()).result()
    executor.work_on_main_thread()


if __name__ == "__main__":
    main()
