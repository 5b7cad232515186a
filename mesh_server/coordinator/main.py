"""The coordinator's process, which is also the job's local host agent.

The controller starts it with the site in its environment. It writes a line to stdout when it
listens, and ends the job when stdin closes.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
import sys

from mesh_api.v1 import agent_pb2_grpc, endpoints_pb2_grpc
from mesh_api.v1.endpoints_pb2 import CallRequest, CallResponse
from mesh_api.v1.host_pb2 import HostCommand, HostEvent
from mesh_server.coordinator import services
from mesh_server.coordinator.gateway import Gateway
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.host.agent import HostAgent
from mesh_server.host.processes.launcher import ProcessLauncher
from mesh_server.host.server import AgentService
from mesh_server.host.starter import Launcher, ProcessStarter
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.model.site import Site
from mesh_server.transport import rpc
from mesh_server.transport.stream import StreamNetwork

_PARENT_POLL_SECONDS = 0.25


class _Endpoints(StreamNetwork):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(lambda link: None)
        self._gateway = gateway

    @rpc.handler
    async def Call(self, request: CallRequest, context: rpc.Context) -> CallResponse:
        return await self._gateway.call(request)


def _join_local_host(job: Job, launcher: Launcher) -> HostAgent:
    loop = asyncio.get_running_loop()

    def report(event: HostEvent) -> None:
        loop.call_soon(job.on_host_event, host, event)

    def send(command: HostCommand) -> None:
        agent.obey(command)

    agent = HostAgent(launcher, report)
    host = Host(LOCAL_HOST, socket.gethostname(), "127.0.0.1", send)
    job.begin(host)
    return agent


async def _until_the_controller_ends() -> None:
    """Its pipe says so at once. A child that it forked natively may keep that open, so poll too."""
    loop, ended, parent = asyncio.get_running_loop(), asyncio.Event(), os.getppid()
    loop.add_reader(sys.stdin.fileno(), ended.set)
    loop.add_signal_handler(signal.SIGTERM, ended.set)
    while not ended.is_set() and os.getppid() == parent:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), _PARENT_POLL_SECONDS)
    loop.remove_reader(sys.stdin.fileno())


async def serve(site: Site, processes: ProcessLauncher) -> None:
    """Serve one job until its controller ends, and then exit."""
    job = Job()
    agent = _join_local_host(job, ProcessStarter(site, processes))
    server = rpc.local_server(site.grpc_socket(), [*services.NAMES, "Agent", "Endpoints"])
    services.add_services(job, server)
    agent_pb2_grpc.add_AgentServicer_to_server(AgentService(agent, site), server)
    endpoints = _Endpoints(Gateway(site, job.ownership))
    endpoints_pb2_grpc.add_EndpointsServicer_to_server(endpoints, server)
    await server.start()
    try:
        with contextlib.suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), b"\n")
        await _until_the_controller_ends()
        await agent.close()
    finally:
        shutil.rmtree(site.directory, ignore_errors=True)
    os._exit(0)  # Nothing is left to flush, and the controller waits for this exit.
