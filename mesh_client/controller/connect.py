"""Connects the controller to its coordinator. Only this part of the controller loads gRPC."""

import asyncio

from mesh_client.actors.proc_runner import ProcRunner
from mesh_client.calls.future import start_on
from mesh_client.controller.coordinator_process import CoordinatorProcess
from mesh_client.controller.printer import Printer
from mesh_server.agent.server import ProcServer
from mesh_server.model import failures
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.job_directory import JobDirectory


def join(
    job_dir: JobDirectory,
    coordinator: CoordinatorProcess,
    runner: ProcRunner,
    loop: asyncio.AbstractEventLoop,
) -> tuple[ProcServer, Printer]:
    """Become the job's first proc once `coordinator` listens, and print the others' output."""

    async def attach() -> ProcServer:
        server = ProcServer(job_dir, CONTROLLER, runner)
        await server.start(owns_process=True)
        return server

    coordinator.wait_until_listening()
    server = start_on(loop, attach).get()
    while not server.proc.started.wait(0.1):
        if server.proc.closed:
            raise RuntimeError(failures.report(server.proc.closed))
    return server, Printer(job_dir.grpc_socket())
