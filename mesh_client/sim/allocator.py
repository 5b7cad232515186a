"""The allocator of simulated hosts. It loads the simulation, and so gRPC, on first use."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mesh_client.calls.future import Future, finished
from mesh_client.controller import root
from mesh_client.meshes.allocation import Allocator, AllocSpec, Provision
from mesh_client.meshes.allocators import Setup, mesh_from
from mesh_client.meshes.hosts_and_procs import HostMesh, ProcMesh
from mesh_client.meshes.placement import HostSet
from mesh_client.sim.faults import KINDS, Fault
from mesh_server.model.limits import LEASE_SECONDS
from mesh_server.model.shape import Shape
from mesh_server.transport.loop import refuse_forked

if TYPE_CHECKING:
    from mesh_client.sim.simulation import Simulation


class SimAllocator(Allocator):
    """Runs procs on simulated hosts inside this process, as a job of their own.

    A hop between hosts takes `latency` seconds on average, and a host that is cut off for `lease`
    seconds is lost. Hosts are numbered from 0, and an allocation takes the first that it needs.
    `seed` fixes the delays and the injected faults. A host or time out of range is a `ValueError`.
    `spares` more hosts, numbered after those of the first allocation, take over from lost ones.

    Example:
        sim = SimAllocator(seed=7, latency=0.001)
        procs = sim.allocate(AllocSpec(hosts=4, gpus=8)).spawn_procs()
        sim.partition(2, seconds=1)
    """

    def __init__(
        self, seed: int = 0, latency: float = 0.0, lease: float = LEASE_SECONDS, spares: int = 0
    ) -> None:
        _check_seconds(latency=latency, lease=lease)
        if not lease:
            raise ValueError("lease must be more than 0 seconds")
        if type(spares) is not int or spares < 0:
            raise ValueError(f"spares must be a number of hosts, 0 or more, not {spares!r}")
        self._settings = seed, latency, lease, spares
        self._lock = threading.Lock()
        self._latest: Callable[[], Simulation | None] = lambda: None
        """A weak reference: gRPC keeps a thread for as long as an ended simulation is held."""
        self._log: list[Fault] = []

    async def provide(self, spec: AllocSpec) -> Provision:
        """Return the first hosts of the simulation."""
        simulation = self._running()
        ids = simulation.on_loop(simulation.cluster.provide, spec.hosts)
        shape = Shape.from_sizes({"hosts": spec.hosts})
        return Provision(HostMesh(HostSet(simulation.job, ids, shape)))

    def partition(self, host: int, seconds: float | None = None) -> None:
        """Hold a host's traffic for `seconds`, or until restored. Past the lease it is lost."""
        self._cause(Fault("partition", host, seconds=seconds))

    def lose_host(self, host: int, seconds: float | None = None) -> None:
        """Crash a host, which the job learns at once. It is down as long as a partition lasts."""
        self._cause(Fault("lose_host", host, seconds=seconds))

    def restore_host(self, host: int) -> None:
        """Make a host reachable again. If it was lost, `respawn()` can now refill it."""
        self._cause(Fault("restore_host", host))

    def kill_proc(self, procs: ProcMesh) -> None:
        """Kill the procs of a mesh or slice, with no cleanup, once they have started."""
        simulation = self._simulation_of(procs)
        simulation.on_loop(simulation.kill, procs.info.mesh, procs.shape)

    def inject_faults(
        self,
        procs: ProcMesh,
        count: int,
        *,
        kinds: Sequence[str] = KINDS,
        interval: float = 0.1,
        outage: float = 1.0,
    ) -> Future[list[Fault]]:
        """Cause `count` faults, drawn from the seed, to these procs and their hosts.

        They come `interval` seconds apart on average, and each keeps a host away for up to
        `outage` seconds. The future gives them when the last is over.
        """
        _check_seconds(interval=interval, outage=outage)
        if not kinds or not set(kinds) <= set(KINDS):
            raise ValueError(f"kinds must be a list of some of {KINDS}, not {kinds!r}")
        if count < 0:
            raise ValueError(f"count must not be negative, but is {count}")
        simulation = self._simulation_of(procs)
        return simulation.on_loop(
            simulation.inject, procs.info.mesh, procs.shape, count, sorted(kinds), interval, outage
        )

    @property
    def fault_log(self) -> list[Fault]:
        """The faults of the latest simulation so far, in order."""
        return list(self._log)

    def frame_counts(self) -> tuple[int, int]:
        """Return how many frames the controller has sent, and received, on its links."""
        simulation = self._running()
        socket = simulation.controller.socket
        return simulation.on_loop(lambda: (socket.sent, socket.received))

    def shutdown(self) -> Future[None]:
        """End the simulation, as `shutdown_context` would. A later `allocate` starts a new one."""
        refuse_forked()
        with self._lock:
            simulation = self._current()
            if simulation is None:
                return finished(None)
            root.running.remove(simulation)
        simulation.close()
        return finished(None)

    def _job(self) -> str:
        refuse_forked()
        with self._lock:
            simulation = self._current()
            if simulation is None:
                from mesh_client.sim.simulation import Simulation

                new = Simulation(*self._settings)
                simulation, self._latest, self._log = new, weakref.ref(new), new.log
                root.running.append(new)
            return simulation.job

    def _cause(self, fault: Fault) -> None:
        _check_seconds(seconds=fault.seconds or 0)
        simulation = self._running()
        simulation.on_loop(simulation.cause, fault)

    def _current(self) -> "Simulation | None":
        simulation = self._latest()
        return simulation if simulation in root.running else None

    def _running(self) -> "Simulation":
        refuse_forked()
        if simulation := self._current():
            return simulation
        raise RuntimeError("this allocator has no simulation running; allocate() starts one")

    def _simulation_of(self, procs: ProcMesh) -> "Simulation":
        simulation = self._running()
        if procs.info.job != simulation.job:
            raise ValueError(f"{procs} does not belong to this allocator's simulation")
        procs.initialized.exception()
        return simulation


def _check_seconds(**given: float) -> None:
    for name, seconds in given.items():
        if not 0 <= seconds < math.inf:
            raise ValueError(f"{name} must be a finite time of 0 s or more, not {seconds!r}")


def sim_proc_mesh(
    *,
    gpus: int | None = None,
    hosts: int = 1,
    setup: Setup | None = None,
    seed: int = 0,
    latency: float = 0.0,
) -> ProcMesh:
    """Like `proc_mesh`, on the hosts of a new simulation inside this process."""
    return mesh_from(SimAllocator(seed, latency), gpus, hosts, setup)
