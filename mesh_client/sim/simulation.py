"""One simulated job, from its coordinator to the proc that stands for the script."""

import asyncio
import os
import random
import shutil
from collections.abc import Callable, Sequence
from typing import NoReturn, TypeVar

from mesh_api.v1.common_pb2 import Failure
from mesh_client.calls import scope
from mesh_client.calls.future import Future, start_on
from mesh_client.controller import root
from mesh_client.sim.executor import SharedExecutor
from mesh_client.sim.faults import Fault, draw
from mesh_client.sim.hosts import Cluster, Settings
from mesh_client.sim.network import Pump
from mesh_client.sim.procs import Attachment, Commons
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.services import registration
from mesh_server.model.errors import RefusedError
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.shape import Shape
from mesh_server.transport.grpc import rpc
from mesh_server.transport.loop import io_loop
from mesh_server.transport.tasks import Tasks

T = TypeVar("T")


class Simulation(root.RootProc):
    """Runs on the process's I/O loop. Its public methods are for any other thread."""

    owns_process = False

    def __init__(self, seed: int, latency: float, lease: float) -> None:
        self._job_dir = JobDirectory.create(os.urandom(4).hex())
        super().__init__()
        self.job = self._job_dir.job
        self.log: list[Fault] = []
        self._chance = random.Random(f"{seed}/faults")
        self._tasks = Tasks(self._on_error)
        start_on(io_loop(), lambda: self._open(Settings(seed, latency, lease))).get()
        self._attachment.proc.started.wait()

    def abort(self, failure: Failure) -> None:
        """Treat the loss of the root's own host as a failure that nothing handled."""
        self._on_supervisor(lambda: self._on_unhandled(failure, None))

    def provide(self, count: int) -> list[int]:
        """Return the ids of the first `count` hosts."""
        return self._on_loop(lambda: self._cluster.provide(count))

    def frames(self) -> tuple[int, int]:
        """Return how many frames the root has sent and received."""
        socket = self._attachment.socket
        return self._on_loop(lambda: (socket.sent, socket.received))

    def cause(self, fault: Fault) -> None:
        """Do something to a host now."""
        self._on_loop(lambda: self._cause(fault))

    def kill(self, mesh: int, ranks: Shape) -> None:
        """Kill some procs of a mesh."""

        def kill() -> None:
            for host, rank in self._places(mesh, ranks):
                self._cause(Fault("kill_proc", host, rank), mesh)

        self._on_loop(kill)

    def inject(
        self, mesh: int, ranks: Shape, count: int, kinds: Sequence[str], pace: tuple[float, float]
    ) -> Future[list[Fault]]:
        """Draw faults now, and cause them in turn. `pace` is the mean gap and longest outage."""
        chance, (interval, outage) = self._chance, pace

        def begin() -> asyncio.Task[list[Fault]]:
            places = self._places(mesh, ranks)
            plan = [
                (chance.uniform(0, 2 * interval), draw(chance, kinds, places, outage))
                for _ in range(count)
            ]
            return self._tasks.start(self._play(plan, mesh))

        playing = self._on_loop(begin)
        return self.scope.ctx.start(lambda: playing)

    def _on_error(self, error: BaseException) -> None:
        """Fail the script's own proc, because the runtime's code has raised."""
        self._attachment.proc.on_error(error)

    def _on_loop(self, work: Callable[[], T]) -> T:
        async def run() -> T:
            return work()

        return self.scope.ctx.run(run)

    async def _open(self, settings: Settings) -> None:
        job, path = Job(self._job_dir.job, os.getpid(), self._on_error), self._job_dir.grpc_socket()
        self._server = rpc.local_server(path, rpc.COORDINATOR_SERVICES)
        registration.add_services(job, self._server, _refuse_real_hosts)
        commons = Commons(
            self._job_dir, Pump(self._on_error), rpc.local_channel(path), SharedExecutor()
        )
        self._cluster = cluster = Cluster(job, commons, settings)
        job.begin(cluster.home)
        await self._server.start()
        self._tasks.start(self._serve_until_dismissed(job))
        expected = asyncio.Event()
        commons.pump.post(expected.set)
        await expected.wait()
        self._attachment = Attachment(cluster.home.launcher, CONTROLLER, self)

    async def _serve_until_dismissed(self, job: Job) -> None:
        """After `mesh stop`, go out of reach as a real coordinator does by its exit."""
        await job.exit_requested.wait()
        await asyncio.shield(self._server.stop(None))

    def _leave(self, ending: Failure) -> None:
        try:
            self.scope.ctx.run(lambda: self._shut(ending))
        finally:
            scope.process_scopes.pop(self.job, None)
            shutil.rmtree(self._job_dir.path, ignore_errors=True)

    async def _shut(self, ending: Failure) -> None:
        self._attachment.close(ending)
        self._cluster.close()
        self._cluster.commons.executor.close()
        await self._tasks.close()
        await self._cluster.commons.channel.close()
        await self._server.stop(None)

    def _places(self, mesh: int, ranks: Shape) -> list[tuple[int, int]]:
        cluster, ownership = self._cluster, self._cluster.job.ownership
        places = []
        for proc in ownership.select(ownership.procs(mesh), ranks):
            index = cluster.hosts[proc.host].machine.index
            if index is None:
                raise ValueError(f"proc mesh {proc.mesh.name!r} is not on simulated hosts")
            places.append((index, proc.id.rank))
        return places

    async def _play(self, plan: Sequence[tuple[float, Fault]], mesh: int) -> list[Fault]:
        loop, mended = asyncio.get_running_loop(), 0.0
        for pause, fault in plan:
            await asyncio.sleep(pause)
            self._cause(fault, mesh)
            mended = max(mended, loop.time() + (fault.seconds or 0))
        await asyncio.sleep(mended - loop.time())
        return [fault for _, fault in plan]

    def _cause(self, fault: Fault, mesh: int = 0) -> None:
        machines = self._cluster.machines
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


def _refuse_real_hosts(*_: object) -> NoReturn:
    raise RefusedError("a simulated proc cannot attach to real hosts")
