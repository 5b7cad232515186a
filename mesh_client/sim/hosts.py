"""Simulated machines, and the real host agent that the job has on each."""

import asyncio
from typing import NamedTuple

from mesh_api.v1.host_pb2 import HostCommand, HostEvent
from mesh_client.sim.network import HostLink, Socket, Wire
from mesh_client.sim.procs import Commons, SimLauncher
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.host.agent import HostAgent
from mesh_server.host.logs.log_files import LogFiles
from mesh_server.host.logs.output import OutputSender
from mesh_server.host.network.relay import Relay
from mesh_server.model.ids import LOCAL_HOST

_RETURN_SECONDS = 10.0  # How long a lost host is given to answer when it is needed again.


class Settings(NamedTuple):
    """The arguments of a `SimAllocator`."""

    seed: int
    latency: float
    lease: float


class Cluster:
    """The machines of one job. Like all in this module, it is used on the loop only."""

    def __init__(self, job: Job, commons: Commons, settings: Settings) -> None:
        self.job = job
        self.commons = commons
        self.settings = settings
        self.hosts: dict[int, SimHost] = {}
        self.machines: list[Machine] = []
        self.home = Machine(self, None).boot(LOCAL_HOST)

    def provide(self, count: int) -> list[int]:
        """Return the ids of the first `count` machines' hosts, and add those that are missing."""
        self.machines += [Machine(self, index) for index in range(len(self.machines), count)]
        return [machine.attach().id for machine in self.machines[:count]]

    def wire(self, sender: "SimHost", receiver: "SimHost", purpose: str) -> Wire:
        """Return a new wire, whose jitter depends only on the seed and on what it joins."""
        latency = 0.0 if sender is receiver else self.settings.latency
        seed = f"{self.settings.seed}/{sender.name}/{receiver.name}/{purpose}"
        return Wire(self.commons.pump, (sender, receiver), latency, seed)

    def close(self) -> None:
        """End every host and its procs, and tell the job nothing."""
        for host in self.hosts.values():
            host.lost = host.lost or "was shut down"
            host.disconnect()
        for machine in self.machines:
            machine.restore()


class Machine:
    """Outlives its hosts: one that returns after a loss is a new host to the job."""

    def __init__(self, cluster: Cluster, index: int | None) -> None:
        self.cluster = cluster
        self.index = index
        self.host: SimHost | None = None
        self._outages: dict[object, asyncio.TimerHandle | None] = {}

    def boot(self, host_id: int) -> "SimHost":
        """Return a new host, which cannot join until the machine is reachable."""
        self.host = self.cluster.hosts[host_id] = host = SimHost(self, host_id)
        if self._outages:
            host.keep_from_joining()
        return host

    def attach(self) -> Host:
        """Return the machine's host, or a new one if it has none or that was released."""
        job = self.cluster.job
        if self.host is None or self.host.released:
            return job.add_host(self.boot(job.next_host_id()))
        return self.host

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

    def _end(self, outage: object) -> None:
        del self._outages[outage]
        if not self._outages:
            self.restore()


class SimHost(Host):
    """A host agent and its relay, joined by wires to the coordinator and to other hosts."""

    def __init__(self, machine: Machine, host_id: int) -> None:
        is_home = machine.index is None
        super().__init__(host_id, "sim" if is_home else f"sim-{machine.index}", "127.0.0.1")
        self.machine = machine
        self.held: dict[Wire, None] | None = None
        self._cluster = cluster = machine.cluster
        self._lease: asyncio.TimerHandle | None = None
        self._joining: asyncio.Event | None = None
        self._links: dict[int, HostLink] = {}
        home, commons = self if is_home else cluster.home, cluster.commons
        self._commands = cluster.wire(home, self, "commands")
        self._events = cluster.wire(self, home, "events")
        self.launcher = launcher = SimLauncher(commons)
        self._relay = relay = Relay(commons.pump.loop, host_id)
        socket = Socket(commons.pump, launcher.listening, relay.accept)
        relay.network = launcher.listening[commons.job_dir.link_socket()] = socket
        relay.link_to = self._link_to
        outlet = OutputSender(LogFiles.of(commons.job_dir, commons.pump.on_error), self._report)
        launcher.agent = HostAgent(launcher, relay, outlet, self._report, commons.pump.on_error)

    def send(self, command: HostCommand) -> None:
        """Put a command on the wire."""
        self._commands.post(self.launcher.agent.handle_command, command)

    @property
    def is_joining(self) -> bool:
        """Whether it was dialled during an outage that is not over, and is not given up."""
        return self._joining is not None

    async def joined(self) -> None:
        """Wait until that is over."""
        if self._joining:
            await self._joining.wait()

    def redial(self) -> Host:
        """Return a new host on the same machine."""
        return self.machine.boot(self._cluster.job.next_host_id())

    def disconnect(self) -> None:
        """End its procs, and drop what waited for it."""
        self.launcher.kill_all()
        self._relay.close()
        self.reconnect()

    def keep_from_joining(self) -> None:
        """Begin cut off, with a short time to answer."""
        seconds = min(self._cluster.settings.lease, _RETURN_SECONDS)
        self._joining = asyncio.Event()
        self._hold(seconds, f"did not answer in {seconds:g} s")

    def cut_off(self) -> None:
        """Hold its traffic, and lose it if that lasts for the lease."""
        lease = self._cluster.settings.lease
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
            self._cluster.commons.pump.post(wire.move)

    def _hold(self, seconds: float, fate: str) -> None:
        loop, job = asyncio.get_running_loop(), self._cluster.job
        self.held, self._lease = {}, loop.call_later(seconds, job.lose_host, self, fate)

    def _report(self, event: HostEvent) -> None:
        self._events.post(self._cluster.job.on_host_event, self, event)

    def _link_to(self, host_id: int) -> HostLink:
        if host_id not in self._links:
            other = self._cluster.hosts[host_id]
            wire = self._cluster.wire(self, other, "frames")
            self._links[host_id] = HostLink(wire, other._relay.deliver)
        return self._links[host_id]
