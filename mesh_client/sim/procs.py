"""Real procs that have no process: how they join a simulated host, and how they end."""

import os
from typing import NamedTuple

import grpc

from mesh_api.v1.agent_pb2 import Contact, ProcCommand, ProcEvent
from mesh_api.v1.allocation_pb2 import Program
from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.host_pb2 import Launch
from mesh_client.actors.proc_runner import ProcRunner
from mesh_client.sim.executor import SharedExecutor
from mesh_client.sim.network import Pump, Socket
from mesh_server.agent.coordinator_client import CoordinatorClient
from mesh_server.agent.proc import Proc
from mesh_server.host.agent import HostAgent
from mesh_server.host.processes.process import Observer
from mesh_server.model import failures
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory

_FLUSH_POLL_SECONDS = 0.001
_ENDED = failures.stopped("", "its proc has ended")


class Commons(NamedTuple):
    """What all the procs of a simulation share."""

    job_dir: JobDirectory
    pump: Pump
    channel: grpc.aio.Channel
    executor: SharedExecutor


class Attachment:
    """A proc, with its socket and its control pipe to a host agent."""

    def __init__(self, launcher: "SimLauncher", me: ProcId, runner: ProcRunner) -> None:
        job_dir, self._pump, channel, _ = launcher.commons
        self._agent = launcher.agent
        self.proc = Proc(me, job_dir, runner, CoordinatorClient(me, channel), self._emit)
        self.socket = Socket(self._pump, launcher.listening, self.proc.peers.accept)
        self.proc.peers.network = launcher.listening[str(me)] = self.socket
        contact = Contact(proc=me.to_proto(), address=str(me), pid=os.getpid())
        self._slot = self._agent.attach(contact, self._tell)

    def close(self, ending: Failure) -> None:
        """End the proc's calls with `ending`. Nothing more is heard from it."""
        self.socket.listening.pop(str(self.proc.id), None)
        self.proc.close(ending)

    def _emit(self, event: ProcEvent) -> None:
        if not self.proc.closed:
            self._pump.post(self._agent.on_proc_event, self._slot, event)

    def _tell(self, command: ProcCommand) -> None:
        self._pump.post(self._obey, command)

    def _obey(self, command: ProcCommand) -> None:
        if not self.proc.closed:
            self.proc.handle_command(command)


class _Worker(ProcRunner):
    owns_process = False

    def __init__(self, launcher: "SimLauncher", me: ProcId, observer: Observer) -> None:
        super().__init__(launcher.commons.executor)
        self.pid = os.getpid()
        self._launcher = launcher
        self._observer = observer
        self._attachment = Attachment(launcher, me, self)

    def _exit(self) -> None:
        proc = self._attachment.proc
        if proc.closed or proc.flushed:
            self._end("exited with code 0")
        else:
            proc.loop.call_later(_FLUSH_POLL_SECONDS, self._exit)

    def abort(self, failure: Failure) -> None:
        self._end("lost its host agent")

    def kill(self) -> None:
        self._end("was killed in the simulation")

    def _end(self, summary: str) -> None:
        if self._launcher.workers.pop(self._attachment.proc.id, None):
            self._attachment.close(_ENDED)
            self._launcher.commons.pump.post(self._observer.on_exit, summary, "")


class SimLauncher:
    """The `Launcher` of one simulated host. A proc's program and environment count for nothing."""

    agent: HostAgent

    def __init__(self, commons: Commons) -> None:
        self.commons = commons
        self.listening: dict[str, Socket] = {}
        self.workers: dict[ProcId, _Worker] = {}

    def launch(self, proc: ProcId, program: Program, order: Launch, observer: Observer) -> _Worker:
        """Start a proc in this process."""
        self.workers[proc] = worker = _Worker(self, proc, observer)
        return worker

    def kill_all(self) -> None:
        """End every proc now."""
        for worker in list(self.workers.values()):
            worker.kill()

    async def close(self) -> None:
        """End every proc."""
        self.kill_all()
