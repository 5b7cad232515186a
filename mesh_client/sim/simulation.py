"""One simulated job, from its coordinator to the proc that stands for the script."""

import asyncio
import os
import random
import shutil
from collections.abc import Callable, Sequence
from typing import NoReturn, ParamSpec, TypeVar

from mesh_api.v1.common_pb2 import Failure
from mesh_client.calls import scope
from mesh_client.calls.future import Future, start_on
from mesh_client.controller import root
from mesh_client.sim.executor import SharedExecutor
from mesh_client.sim.faults import Fault, draw
from mesh_client.sim.hosts import Cluster
from mesh_client.sim.network import CallbackQueue
from mesh_client.sim.procs import SharedParts, SimProc
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.recording.recorder import Recorder
from mesh_server.coordinator.services import registration
from mesh_server.history.setting import history_is_enabled
from mesh_server.model.errors import RefusedError
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.shape import Shape
from mesh_server.transport.grpc import rpc
from mesh_server.transport.loop import io_loop
from mesh_server.transport.tasks import Tasks

P = ParamSpec("P")
T = TypeVar("T")


class Simulation(root.RootProc):
    """A job that runs on this process's I/O loop. Other threads go through `on_loop`."""

    owns_process = False

    def __init__(self, seed: int, latency: float, lease: float, spares: int) -> None:
        self._job_dir = JobDirectory.create(os.urandom(4).hex())
        super().__init__()
        self.job = self._job_dir.job
        self.log: list[Fault] = []
        self._random = random.Random(f"{seed}/faults")
        self._tasks = Tasks(self._on_error)
        start_on(io_loop(), lambda: self._open(seed, latency, lease, spares)).get()
        self.controller.proc.started.wait()

    def abort(self, failure: Failure) -> None:
        """Treat the loss of the root's own host as a failure that nothing handled."""
        self._on_supervisor(lambda: self._on_unhandled(failure, None))

    def on_loop(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """From another thread, call `work` on the I/O loop, and return its result."""

        async def run() -> T:
            return work(*args, **kwargs)

        return self.scope.ctx.run(run)

    def cause(self, fault: Fault, mesh: int = 0) -> None:
        """Make a fault happen now. `mesh` is the proc mesh of a rank to kill."""
        machines = self.cluster.machines
        if not 0 <= fault.host < len(machines):
            raise ValueError(f"host {fault.host} is out of range for {len(machines)} hosts")
        machine = machines[fault.host]
        self.log.append(fault)
        if fault.kind == "partition":
            machine.cut_off(fault.seconds)
        elif fault.kind == "lose_host":
            machine.crash(fault.seconds)
        elif fault.kind == "restore_host":
            machine.restore()
        elif machine.host:
            for proc, worker in list(machine.host.launcher.workers.items()):
                if (proc.mesh, proc.rank) == (mesh, fault.rank):
                    worker.kill()

    def kill(self, mesh: int, ranks: Shape) -> None:
        """Kill some procs of a mesh."""
        for host, rank in self._places(mesh, ranks):
            self.cause(Fault("kill_proc", host, rank), mesh)

    def inject(
        self, mesh: int, ranks: Shape, count: int, kinds: Sequence[str], gap: float, outage: float
    ) -> Future[list[Fault]]:
        """Draw faults now, and cause them in turn, `gap` seconds apart on average."""
        places = self._places(mesh, ranks)
        plan = [
            (self._random.uniform(0, 2 * gap), draw(self._random, kinds, places, outage))
            for _ in range(count)
        ]
        playing = self._tasks.start(self._play(plan, mesh))
        return self.scope.ctx.start(lambda: playing)

    def _on_error(self, error: BaseException) -> None:
        """Fail the script's own proc, because the runtime's code has raised."""
        self.controller.proc.on_error(error)

    async def _open(self, seed: int, latency: float, lease: float, spares: int) -> None:
        job, path = Job(self._job_dir.job, os.getpid(), self._on_error), self._job_dir.grpc_socket()
        self._server = rpc.local_server(path, rpc.COORDINATOR_SERVICES)
        registration.add_services(job, self._server, _refuse_real_hosts)
        shared = SharedParts(
            self._job_dir, CallbackQueue(self._on_error), rpc.local_channel(path), SharedExecutor()
        )
        self.cluster = cluster = Cluster(job, shared, seed, latency, lease, spares)
        self._recorder = Recorder(job, is_simulated=True) if history_is_enabled() else None
        job.begin(cluster.local_host)
        await self._server.start()
        self._tasks.start(self._serve_until_dismissed(job))
        expected = asyncio.Event()  # The host agent must hear of the controller before it attaches.
        shared.callbacks.post(expected.set)
        await expected.wait()
        self.controller = SimProc(cluster.local_host.launcher, CONTROLLER, self)

    async def _serve_until_dismissed(self, job: Job) -> None:
        """After `mesh stop`, go out of reach as a real coordinator does by its exit."""
        await job.exit_requested.wait()
        await asyncio.shield(self._server.stop(None))

    def _leave(self, ending: Failure) -> None:
        try:
            self.scope.ctx.run(lambda: self._shut_down(ending))
        finally:
            scope.process_scopes.pop(self.job, None)
            shutil.rmtree(self._job_dir.path, ignore_errors=True)

    async def _shut_down(self, ending: Failure) -> None:
        if self._recorder:
            await asyncio.sleep(0)  # For the script's last report to arrive.
            await self._recorder.close()
        self.controller.close(ending)
        self.cluster.close()
        self.cluster.shared.executor.close()
        await self._tasks.close()
        await self.cluster.shared.channel.close()
        await self._server.stop(None)

    def _places(self, mesh: int, ranks: Shape) -> list[tuple[int, int]]:
        cluster, ownership = self.cluster, self.cluster.job.ownership
        places = []
        for proc in ownership.select(ownership.procs(mesh), ranks):
            index = cluster.hosts[proc.host].machine.index
            if index is None:
                raise ValueError(f"proc mesh {proc.mesh.name!r} is not on simulated hosts")
            places.append((index, proc.id.rank))
        return places

    async def _play(self, plan: Sequence[tuple[float, Fault]], mesh: int) -> list[Fault]:
        loop, all_over = asyncio.get_running_loop(), 0.0
        for pause, fault in plan:
            await asyncio.sleep(pause)
            self.cause(fault, mesh)
            all_over = max(all_over, loop.time() + (fault.seconds or 0))
        await asyncio.sleep(all_over - loop.time())
        return [fault for _, fault in plan]


def _refuse_real_hosts(*_: object) -> NoReturn:
    raise RefusedError("a simulated proc cannot attach to real hosts")
