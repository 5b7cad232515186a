"""Connects the controller to its coordinator. Only this part of the controller loads gRPC."""

import asyncio

from mesh_client.coordinator_process import CoordinatorProcess
from mesh_client.printer import Printer
from mesh_client.runner import Runner
from mesh_server.agent.server import AgentServer
from mesh_server.model import failures
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.site import Site
from mesh_server.transport.lookout import main_lookout


def join(
    site: Site, coordinator: CoordinatorProcess, runner: Runner, loop: asyncio.AbstractEventLoop
) -> tuple[AgentServer, Printer]:
    """Become the job's first proc once `coordinator` listens, and print the others' output."""

    async def attach() -> AgentServer:
        server = AgentServer(site, CONTROLLER, runner)
        await server.start(main_lookout())
        return server

    coordinator.wait_until_listening()
    server = asyncio.run_coroutine_threadsafe(attach(), loop).result()
    while not server.proc.placed.wait(0.1):
        if server.proc.closed:
            raise RuntimeError(failures.report(server.proc.closed))
    return server, Printer(site.grpc_socket())
