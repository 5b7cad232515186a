"""The coordinator's process, which is also the job's local host agent.

The controller starts it with the job directory in its environment. It writes a line to stdout when
it listens, and ends the job when stdin closes. A bug of its own ends the job too: it prints the
traceback and exits with code 1.
"""

import asyncio
import contextlib
import functools
import os
import shutil
import signal
import socket
import sys
import traceback

from mesh_api.v1 import workspace_pb2_grpc
from mesh_api.v1.host_pb2 import HostCommand
from mesh_server.coordinator import remote_host
from mesh_server.coordinator.draining import DrainingJob
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.recording.recorder import Recorder
from mesh_server.coordinator.services import registration, workspace
from mesh_server.coordinator.services.endpoints import Gateway
from mesh_server.history.setting import history_is_enabled
from mesh_server.host.capacity import measure_capacity
from mesh_server.host.processes import signals
from mesh_server.host.processes.launcher import ProcessLauncher
from mesh_server.host.services import HostServices
from mesh_server.host.workspace.service import WorkspaceService
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.model.job_directory import JobDirectory
from mesh_server.transport.grpc import rpc
from mesh_server.transport.loop import keep_trimming
from mesh_server.transport.tasks import ErrorHandler, own_callbacks

_PARENT_POLL_SECONDS = 0.25


class LocalHost(Host):
    """The coordinator's own machine, whose host agent runs in this process."""

    def __init__(
        self, job: Job, job_dir: JobDirectory, processes: ProcessLauncher, on_error: ErrorHandler
    ) -> None:
        super().__init__(LOCAL_HOST, socket.gethostname(), "127.0.0.1")
        self.capacity = measure_capacity()
        loop, gateway = asyncio.get_running_loop(), Gateway(job_dir, job.ownership)
        self.services = HostServices(
            job_dir,
            LOCAL_HOST,
            processes,
            lambda request, _: gateway.call(request),
            lambda event: loop.call_soon(job.on_host_event, self, event),
            on_error,
        )

    def send(self, command: HostCommand) -> None:
        self.services.agent.handle_command(command)


async def _until_the_controller_ends(job: DrainingJob) -> None:
    """Wait until stdin closes, the script's process is gone, or the job is told to stop.

    A child that the script forked natively may keep stdin open, so the parent's pid is polled too.
    """
    loop, ended, parent = asyncio.get_running_loop(), job.exit_requested, job.script_pid
    loop.add_reader(sys.stdin.fileno(), ended.set)
    for number in signals.ENDING:
        if signal.getsignal(number) != signal.SIG_IGN:
            loop.add_signal_handler(number, job.on_signal, number)
    for number in signals.WARNING:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.SIG_IGN)
    signals.unblock()
    while not ended.is_set() and os.getppid() == parent:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), _PARENT_POLL_SECONDS)
    loop.remove_reader(sys.stdin.fileno())


async def serve(job_dir: JobDirectory, processes: ProcessLauncher) -> None:
    """Serve one job until its controller ends, and then exit."""
    exit_code = 0

    def fail(error: BaseException) -> None:
        nonlocal exit_code
        exit_code = 1
        job.exit_requested.set()
        trace = "".join(traceback.format_exception(error))
        with contextlib.suppress(OSError):
            sys.stderr.write(f"actormesh: internal error in the job's coordinator:\n{trace}")
            sys.stderr.flush()

    job = DrainingJob(job_dir.job, os.getppid(), fail)
    own_callbacks(fail)
    job.check_room = processes.check_room
    keep_trimming(asyncio.get_running_loop())
    local = LocalHost(job, job_dir, processes, fail)
    server, channel = local.services.server, rpc.local_channel(job_dir.grpc_socket())
    parts = remote_host.CoordinatorParts(job, local.services, channel, fail)
    registration.add_services(job, server, functools.partial(remote_host.attach, parts))
    route = functools.partial(workspace.route, job, local.services.mirror)
    workspace_pb2_grpc.add_WorkspaceServicer_to_server(WorkspaceService(route), server)
    recorder = Recorder(job) if history_is_enabled() else None
    job.begin(local)
    await server.start()
    try:
        with contextlib.suppress(BrokenPipeError):
            os.write(sys.stdout.fileno(), b"\n")
        await _until_the_controller_ends(job)
        if recorder:
            recorder.end()  # The procs that are killed next have not failed.
        if exit_code:  # Or the script would be told that its procs were killed, and blame them.
            await server.stop(None)
        present = [host for host in job.hosts.values() if host.lost is None and not host.is_joining]
        await asyncio.gather(
            local.services.close(),
            *([recorder.close()] if recorder else []),
            *(host.leave(shutdown=False) for host in present),
        )
    finally:
        shutil.rmtree(job_dir.path, ignore_errors=True)
    os._exit(exit_code)  # Nothing is left to flush, and the controller waits for this exit.
