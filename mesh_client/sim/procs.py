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
from mesh_client.sim.network import CallbackQueue, Socket
from mesh_server.agent.coordinator_client import CoordinatorClient
from mesh_server.agent.proc import Proc
from mesh_server.host.agent import HostAgent
from mesh_server.host.processes.process import Observer
from mesh_server.model import failures
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory

_FLUSH_POLL_SECONDS = 0.001
_ENDED = failures.stopped("", "its proc has ended")


class SharedParts(NamedTuple):
    """What all the procs of a simulation share."""

    job_dir: JobDirectory
    callbacks: CallbackQueue
    channel: grpc.aio.Channel
    executor: SharedExecutor


class SimProc:
    """A real `Proc`, joined in memory to its host's agent and relay."""

    def __init__(self, launcher: "SimLauncher", me: ProcId, runner: ProcRunner) -> None:
        job_dir, self._callbacks, channel, _ = launcher.shared
        self._agent = launcher.agent
        self.proc = Proc(me, job_dir, runner, CoordinatorClient(me, channel), self._emit)
        self.socket = Socket(self._callbacks, launcher.listening, self.proc.peers.accept)
        self.proc.peers.network = launcher.listening[str(me)] = self.socket
        contact = Contact(proc=me.to_proto(), address=str(me), pid=os.getpid())
        self._slot = self._agent.attach(contact, self._tell)

    def close(self, ending: Failure) -> None:
        """End the proc's calls with `ending`. Nothing more is heard from it."""
        self.socket.listening.pop(str(self.proc.id), None)
        self.proc.close(ending)

    def _emit(self, event: ProcEvent) -> None:
        if not self.proc.closed:
            self._callbacks.post(self._agent.on_proc_event, self._slot, event)

    def _tell(self, command: ProcCommand) -> None:
        self._callbacks.post(self._obey, command)

    def _obey(self, command: ProcCommand) -> None:
        if not self.proc.closed:
            self.proc.handle_command(command)


class _SimWorker(ProcRunner):
    """Runs a proc's actors, and stands for its process towards the host agent."""

    owns_process = False

    def __init__(self, launcher: "SimLauncher", me: ProcId, observer: Observer) -> None:
        super().__init__(launcher.shared.executor)
        self.pid = os.getpid()
        self._launcher = launcher
        self._observer = observer
        self._sim_proc = SimProc(launcher, me, self)

    def _exit(self) -> None:
        proc = self._sim_proc.proc
        if proc.closed or proc.flushed:
            self._end("exited with code 0")
        else:
            proc.loop.call_later(_FLUSH_POLL_SECONDS, self._exit)

    def abort(self, failure: Failure) -> None:
        self._end("lost its host agent")

    def kill(self) -> None:
        self._end("was killed in the simulation")

    def _end(self, summary: str) -> None:
        if self._launcher.workers.pop(self._sim_proc.proc.id, None):
            self._sim_proc.close(_ENDED)
            self._launcher.shared.callbacks.post(self._observer.on_exit, summary, "")


class SimLauncher:
    """The `Launcher` of one simulated host. A proc's program and environment are ignored."""

    agent: HostAgent

    def __init__(self, shared: SharedParts) -> None:
        self.shared = shared
        self.listening: dict[str, Socket] = {}
        self.workers: dict[ProcId, _SimWorker] = {}

    def launch(
        self, proc: ProcId, program: Program, order: Launch, observer: Observer
    ) -> _SimWorker:
        self.workers[proc] = worker = _SimWorker(self, proc, observer)
        return worker

    def warm(self, order: Launch) -> None:
        """Do nothing, since there are no templates."""

    def kill_all(self) -> None:
        """End every proc now."""
        for worker in list(self.workers.values()):
            worker.kill()

    async def close(self) -> None:
        self.kill_all()
