"""Simulated machines, the real host agent on each, and the wires between them."""

import asyncio
import collections
import random
from collections.abc import Callable
from typing import Any

from mesh_api.v1.endpoints_pb2 import Frame
from mesh_api.v1.host_pb2 import HostCommand, HostEvent
from mesh_client.sim.network import Socket, Step
from mesh_client.sim.procs import SharedParts, SimLauncher
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.host.agent import HostAgent
from mesh_server.host.capacity import measure_capacity
from mesh_server.host.logs.log_files import LogFiles
from mesh_server.host.logs.output import OutputSender
from mesh_server.host.network.relay import Relay
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.link import Link

_RETURN_SECONDS = 10.0  # How long a lost host is given to answer when it is needed again.


class Cluster:
    """The machines of one job. Like all in this module, it is used on the loop only."""

    def __init__(
        self, job: Job, shared: SharedParts, seed: int, latency: float, lease: float, spares: int
    ) -> None:
        self.job = job
        self.shared = shared
        self.seed = seed
        self.latency = latency
        self.lease = lease
        self._spares = spares
        self._spare_machines: list[Machine] = []
        self._pool = 0
        self.hosts: dict[int, SimHost] = {}
        self.machines: list[Machine] = []
        self.local_host = Machine(self, None).boot(LOCAL_HOST)

    def provide(self, count: int) -> list[int]:
        """Return the ids of the first `count` machines' hosts, and add those that are missing."""
        ordinary = [machine for machine in self.machines if machine not in self._spare_machines]
        ordinary += self._add_machines(count - len(ordinary))
        ids = [machine.attach().id for machine in ordinary[:count]]
        if self._spares:
            self._spare_machines = self._spare_machines or self._add_machines(self._spares)
            spares = [machine.attach().id for machine in self._spare_machines]
            pool = self._pool if self.job.spares.is_in_use(self._pool) else 0
            self._pool = self.job.spares.add(pool, ids, spares)
        return ids

    def on_restored(self, machine: "Machine") -> None:
        """Make a spare of a machine that has come back, and is no longer needed in its place."""
        host = machine.host
        is_free = host and host.lost and (host.is_spare or host.spare)
        if is_free and self.job.spares.is_in_use(self._pool):
            again = self.job.add_host(machine.boot(self.job.next_host_id()))
            self.job.spares.add(self._pool, [], [again.id])

    def _add_machines(self, count: int) -> list["Machine"]:
        new = [Machine(self, len(self.machines) + offset) for offset in range(count)]
        self.machines += new
        return new

    def close(self) -> None:
        """End every host and its procs, and tell the job nothing."""
        self._pool = 0
        for host in self.hosts.values():
            host.lost = host.lost or "was shut down"
            host.disconnect()
        for machine in self.machines:
            machine.restore()


class Machine:
    """What a fault hits. A machine that returns after a loss is a new host to the job."""

    def __init__(self, cluster: Cluster, index: int | None) -> None:
        self.cluster = cluster
        self.index = index
        self.host: SimHost | None = None
        self._place: int | None = None
        self._outages: dict[object, asyncio.TimerHandle | None] = {}

    def boot(self, host_id: int) -> "SimHost":
        """Return a new host, which cannot join until the machine is reachable."""
        self.host = self.cluster.hosts[host_id] = host = SimHost(self, host_id)
        if self._outages:
            host.keep_from_joining()
        return host

    def attach(self) -> Host:
        """Return the host in the machine's place, or a new one if none is there any more."""
        job = self.cluster.job
        if self._place is None or job.latest(self._place).released:
            self._place = job.add_host(self.boot(job.next_host_id())).id
        return job.latest(self._place)

    def cut_off(self, seconds: float | None) -> None:
        """Hold all traffic for a time, or until `restore`. Outages may overlap."""
        outage, later = object(), asyncio.get_running_loop().call_later
        self._outages[outage] = None if seconds is None else later(seconds, self._end, outage)
        if self.host:
            self.host.cut_off()

    def crash(self, seconds: float | None) -> None:
        """Lose the host now, and stay unreachable for a time, or until `restore`."""
        self.cut_off(seconds)
        if self.host and self.host.lost is None:
            self.cluster.job.lose_host(self.host, "was lost: it crashed in the simulation")

    def restore(self) -> None:
        """End every outage."""
        for timer in filter(None, self._outages.values()):
            timer.cancel()
        self._outages.clear()
        if self.host:
            self.host.reconnect()
        self.cluster.on_restored(self)

    def _end(self, outage: object) -> None:
        del self._outages[outage]
        if not self._outages:
            self.restore()


class SimHost(Host):
    """A host agent and its relay, joined by wires to the coordinator and to other hosts."""

    def __init__(self, machine: Machine, host_id: int) -> None:
        is_local = machine.index is None
        super().__init__(host_id, "sim" if is_local else f"sim-{machine.index}", "127.0.0.1")
        self.machine = machine
        self.capacity = measure_capacity()
        self.held: dict[Wire, None] | None = None
        """The wires that wait for it, in order, or None while it is reachable."""
        self._cluster = cluster = machine.cluster
        self._lease: asyncio.TimerHandle | None = None
        self._joining: asyncio.Event | None = None
        self._links: dict[int, HostLink] = {}
        local, shared = self if is_local else cluster.local_host, cluster.shared
        self._commands = Wire(local, self, "commands")
        self._events = Wire(self, local, "events")
        self.launcher = launcher = SimLauncher(shared)
        self.relay = relay = Relay(shared.callbacks.loop, host_id, self._report)
        socket = Socket(shared.callbacks, launcher.listening, relay.accept)
        relay.network = launcher.listening[shared.job_dir.link_socket()] = socket
        relay.link_to = self._link_to
        output = OutputSender(LogFiles.of(shared.job_dir, shared.callbacks.on_error), self._report)
        launcher.agent = HostAgent(launcher, relay, output, self._report, shared.callbacks.on_error)

    def send(self, command: HostCommand) -> None:
        self._commands.post(self.launcher.agent.handle_command, command)

    @property
    def is_joining(self) -> bool:
        return self._joining is not None

    async def joined(self) -> None:
        if self._joining:
            await self._joining.wait()

    def redial(self) -> Host:
        return self.machine.boot(self._cluster.job.next_host_id())

    def disconnect(self) -> None:
        self.launcher.kill_all()
        self.launcher.agent.release_ports()
        self.relay.close()
        self.reconnect()

    def keep_from_joining(self) -> None:
        """Begin cut off, with a short time to answer."""
        seconds = min(self._cluster.lease, _RETURN_SECONDS)
        self._joining = asyncio.Event()
        self._hold(seconds, f"did not answer in {seconds:g} s")

    def cut_off(self) -> None:
        """Hold its traffic, and lose it if that lasts for the lease."""
        lease = self._cluster.lease
        if self.held is None and self.lost is None:
            self._hold(lease, f"was lost: it was silent for its lease of {lease:g} s")

    def reconnect(self) -> None:
        """Let what was held go on, in order."""
        held, self.held = self.held, None
        if self._lease:
            self._lease.cancel()
        if self._joining:
            self._joining.set()
        self._lease = self._joining = None
        for wire in held or ():
            self._cluster.shared.callbacks.post(wire.move)

    def _hold(self, seconds: float, reason: str) -> None:
        loop, job = asyncio.get_running_loop(), self._cluster.job
        self.held, self._lease = {}, loop.call_later(seconds, job.lose_host, self, reason)

    def _report(self, event: HostEvent) -> None:
        self._events.post(self._cluster.job.on_host_event, self, event)

    def _link_to(self, host_id: int) -> "HostLink":
        if host_id not in self._links:
            other = self._cluster.hosts[host_id]
            self._links[host_id] = HostLink(Wire(self, other, "frames"), other.relay.deliver)
        return self._links[host_id]


class Wire:
    """One direction between two hosts. It keeps order, and drops steps only if a host is lost."""

    def __init__(self, sender: SimHost, receiver: SimHost, purpose: str) -> None:
        cluster = sender.machine.cluster
        self._callbacks = cluster.shared.callbacks
        self._ends = sender, receiver
        self._latency = 0.0 if sender is receiver else cluster.latency
        # The delays depend only on the seed and on what the wire joins.
        seed = f"{cluster.seed}/{sender.name}/{receiver.name}/{purpose}"
        self._jitter = random.Random(seed) if self._latency else None
        self._steps: collections.deque[tuple[float, Step]] = collections.deque()

    def post(self, step: Callable[..., object], *args: Any) -> None:
        """Have a step run at the far end, after half to one and a half times the latency."""
        delay = self._latency * self._jitter.uniform(0.5, 1.5) if self._jitter else 0.0
        self._steps.append((delay and self._callbacks.loop.time() + delay, (step, args)))
        if len(self._steps) == 1:
            self._callbacks.post(self.move)

    def move(self) -> None:
        """Run the steps that are due, unless a host is cut off."""
        steps, loop = self._steps, self._callbacks.loop
        while steps and self._is_open():
            due, (step, args) = steps[0]
            if due and due > loop.time():
                loop.call_later(max(due - loop.time(), 0.001), self.move)
                return
            steps.popleft()
            self._callbacks.run_now(step, args)

    def _is_open(self) -> bool:
        for end in self._ends:
            if end.lost is not None:
                self._steps.clear()
                return False
            if end.held is not None:
                end.held[self] = None
                return False
        return True


class HostLink(Link):
    """The sending end of a link between two relays. Used on the loop only."""

    def __init__(self, wire: Wire, deliver: Callable[[Frame, Segment | None], None]) -> None:
        super().__init__()
        self._wire = wire
        self._deliver = deliver

    def send(self, frame: bytes, segment: Segment | None = None) -> None:
        self._wire.post(self._deliver, Frame.FromString(frame), segment)

    def connect(self, address: str) -> None:
        """Do nothing: the wire already leads there."""

    @property
    def flushed(self) -> bool:
        """Always true: the wire holds the frames."""
        return True

    def _release(self) -> None:
        pass
