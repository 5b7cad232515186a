"""The hosts of a job, and the commands that go to them."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from mesh_api.v1.agent_pb2 import ProcCommand, Start, World
from mesh_api.v1.allocation_pb2 import Capacity, Placement
from mesh_api.v1.common_pb2 import Piece
from mesh_api.v1.host_pb2 import Expect, HoldPort, HostCommand, Launch, Tell
from mesh_server.coordinator.inquiries import Inquiries
from mesh_server.coordinator.state.records import AnyMesh, ProcMeshRecord, ProcRecord
from mesh_server.coordinator.state.synced_code import SyncedCode
from mesh_server.model.errors import RefusedError
from mesh_server.model.ids import LOCAL_HOST, ProcId
from mesh_server.model.limits import CHUNK, LEASE_SECONDS
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport.bulk.segments import Segment


class Host(ABC):
    """The coordinator's handle on one host agent.

    A lost host stays lost. If its machine is needed again, `redial` makes a new `Host` with a
    new id, which becomes this one's `successor`. So does a spare that takes this host's place.
    """

    def __init__(self, host: int, name: str, address: str) -> None:
        self.id = host
        self.name = name
        self.address = address
        self.procs: dict[ProcId, ProcRecord] = {}
        """The procs assigned to this host, of any generation, that have not exited."""
        self.lost: str | None = None
        """Why the host left the job, worded to follow its name: "was lost: ...". Or else None."""
        self.released = False
        """Whether the job gave the host up on purpose, so that its procs did not fail."""
        self.had_broadcasts = False
        """Whether an actor elsewhere has sent it messages whose end no reply would show."""
        self.inquiry: asyncio.Task[None] | None = None
        """Asks its scheduler why it was lost, looks for a spare, and then fails its procs."""
        self.is_gone = False
        """Whether it is lost, and nothing more is to be found out about that."""
        self.is_draining = False
        self.successor: Host | None = None
        self.is_redialled = False
        """Whether it is a later connection to the machine of a host that was lost."""
        self.pool = 0
        """The id of the pool of spares that it is in or may draw on. Zero for none."""
        self.is_spare = False
        self.synced = SyncedCode()
        self.lease = LEASE_SECONDS
        self.capacity = Capacity()
        """What it can give to procs. Empty until it has joined."""
        self.controller_ip = ""
        """The address at which it sees the controller's machine, if it was dialled over TCP."""

    @abstractmethod
    def send(self, command: HostCommand) -> None:
        """Send a command to the host agent. Commands arrive in the order sent."""

    @property
    def is_joining(self) -> bool:
        """Whether the coordinator is still waiting for the host agent's first response."""
        return False

    @property
    def spare(self) -> "Host | None":
        """The spare that has taken its place, if one has."""
        return self.successor if self.successor and not self.successor.is_redialled else None

    async def joined(self) -> None:
        """Wait until the host agent has responded, or the coordinator has given up on it."""
        return

    def introduce(self, other: "Host") -> None:
        """Tell this host how to dial `other`, if it needs to be told."""
        return

    def probe(self, other: "Host") -> None:
        """Have this host dial `other` once, and report `probe_failed` if it gets no answer."""
        return

    async def settled(self) -> None:
        """If the host agent's connection has just broken, wait to see whether it has died."""
        return

    def watch_closely(self) -> None:
        """Notice at once if the host agent dies, since a spare could then take over."""
        return

    async def fenced(self) -> None:
        """If the host is lost, wait until none of its procs can be running any more."""
        return

    async def ask_workspace(self, method: str, request: Any) -> Any:
        """Make a `Workspace` call to the host agent."""
        raise RefusedError(f"host {self.name} has no workspace")

    def redial(self) -> "Host":
        """Return a new host for the same machine, now that this one is lost."""
        raise RefusedError(f"host {self.name} {self.lost}")

    def disconnect(self) -> None:
        """Close the connections to this host, which has just been lost."""
        return

    async def leave(self, *, shutdown: bool) -> bool:
        """Tell the host agent to drop the job and, with `shutdown`, to exit.

        Returns False if the host agent did not respond, and so may still be running.
        """
        return True


class Hosts(ABC):
    """The job's hosts by id. It turns the `Effects` on procs into one command for each host."""

    def __init__(self) -> None:
        self.hosts: dict[int, Host] = {}
        self.inquiries = Inquiries()
        self.is_recorded = False
        """Whether the job keeps a history."""
        self.next_host_id = itertools.count(LOCAL_HOST + 1).__next__

    @abstractmethod
    def lose_host(self, host: Host, reason: str) -> None:
        """Take a host out of the job and fail its procs."""

    @abstractmethod
    def note(self, text: str) -> None:
        """Record an event about the spares."""

    def add_host(self, host: Host) -> Host:
        """Make `host` part of the job."""
        self.hosts[host.id] = host
        return host

    def latest(self, host_id: int) -> Host:
        """Return the host with this id or, if another has its place now, that one."""
        host = self.machine(host_id)
        while host.successor:
            host = host.successor
        return host

    def machine(self, host_id: int) -> Host:
        """Return the host with this id or, if its machine was dialled again, the latest."""
        if host_id not in self.hosts:
            raise ValueError(f"the job has no host with the id {host_id}")
        host = self.hosts[host_id]
        while host.successor and host.successor.is_redialled:
            host = host.successor
        return host

    def usable(self, host_id: int) -> Host:
        """Return `latest(host_id)`, dialling the machine again if that host is lost.

        Raises `RefusedError` if the host was released.
        """
        host = self.latest(host_id)
        if host.released:
            raise RefusedError(f"host {host.name} {host.lost or 'is being released'}")
        if host.lost is not None:
            host.successor = again = self.add_host(host.redial())
            again.is_redialled, again.pool, again.synced = True, host.pool, host.synced
            self.inquiries.hand_over(host.id, again.id)
            if again.pool:
                again.watch_closely()
        return host.successor or host

    def host_name(self, host: int) -> str:
        return self.hosts[host].name

    def successor_of(self, host: int) -> int:
        return self.latest(host).id

    def warm(self, spare: Host, mesh: ProcMeshRecord) -> None:
        """Have a spare start the templates of `mesh`, if it may have to take over some ranks."""
        procs = [proc for proc in mesh.members.values() if self.hosts[proc.host].pool == spare.pool]
        if procs and mesh.placement and mesh.placement.programs:
            one_host = procs[: mesh.host_table.ranks_per_host]
            order = _launch_command(mesh, mesh.placement, spare, one_host)
            order.ClearField("procs")
            spare.send(HostCommand(warm=order))

    def expect(self, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]) -> None:
        groups = self._by_host(procs)
        for host in self._hosts_of(mesh):
            here = groups.get(host, [])
            host.procs.update({proc.id: proc for proc in here})
            ranks = [proc.id.rank for proc in here]
            expect = Expect(mesh=mesh.id, generation=mesh.generation, ranks=ranks, name=mesh.name)
            host.send(HostCommand(expect=expect))

    def launch(self, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]) -> None:
        for host, here in self._by_host(procs).items():
            if mesh.placement and mesh.placement.programs:
                host.send(HostCommand(launch=_launch_command(mesh, mesh.placement, host, here)))
            start = Start(
                mesh_name=mesh.name,
                shape=shape_to_proto(mesh.shape),
                host=host.id,
                host_name=host.name,
                host_address=host.address,
                post_mortem=mesh.post_mortem,
                is_recorded=self.is_recorded,
                hosts=mesh.host_table.hosts,
                devices=_devices_of(mesh, here[0]),
            )
            for start.restarts, group in itertools.groupby(here, lambda proc: proc.restarts):
                self.tell(list(group), ProcCommand(start=start))

    def tell(self, procs: Sequence[ProcRecord], command: ProcCommand) -> None:
        """Send a command to procs. It crosses the network once for each host."""
        for host, here in self._by_host(procs).items():
            ids = [proc.id.to_proto() for proc in here]
            host.send(HostCommand(tell=Tell(procs=ids, command=command)))

    def send_pickle(self, mesh: AnyMesh, procs: Sequence[ProcRecord]) -> None:
        by_rank = {proc.id.rank: proc for proc in procs}
        for piece in mesh.pieces if procs else ():
            if isinstance(piece, Segment):
                self._send_segment(piece, procs)
            elif not piece.HasField("rank"):
                self.tell(procs, ProcCommand(piece=piece))
            elif piece.rank in by_rank:
                self.tell([by_rank[piece.rank]], ProcCommand(piece=piece))

    def kill(self, proc: ProcRecord) -> None:
        self.hosts[proc.host].send(HostCommand(kill=proc.id.to_proto()))

    def hold_port(self, leader: ProcRecord, world: World) -> None:
        mesh, rank = leader.id.mesh, leader.id.rank
        order = HoldPort(mesh=mesh, rank=rank, world=world.id, port=world.master_port)
        self.hosts[leader.host].send(HostCommand(hold_port=order))

    def forget(self, mesh: ProcMeshRecord) -> None:
        """Tell a mesh's hosts that it has ended."""
        for host in self._hosts_of(mesh):
            host.send(HostCommand(forget=mesh.id))

    def _send_segment(self, segment: Segment, procs: Sequence[ProcRecord]) -> None:
        """Send local procs the path of the shared memory, and remote procs its bytes."""
        local = [proc for proc in procs if proc.host == LOCAL_HOST]
        remote = [proc for proc in procs if proc.host != LOCAL_HOST]
        self.tell(local, ProcCommand(piece=Piece(path=segment.path, bulk=segment.size)))
        for data in segment.chunks(CHUNK) if remote else ():
            self.tell(remote, ProcCommand(piece=Piece(data=data, bulk=segment.size)))

    def _hosts_of(self, mesh: ProcMeshRecord) -> list[Host]:
        return [self.hosts[host] for host in dict.fromkeys(mesh.host_table.hosts)]

    def _by_host(self, procs: Sequence[ProcRecord]) -> dict[Host, list[ProcRecord]]:
        groups: dict[Host, list[ProcRecord]] = {}
        for proc in procs:
            groups.setdefault(self.hosts[proc.host], []).append(proc)
        return groups


def _launch_command(
    mesh: ProcMeshRecord, placement: Placement, host: Host, procs: Sequence[ProcRecord]
) -> Launch:
    programs = placement.programs
    is_spawner_host = placement.HasField("surroundings") and placement.surroundings.host == host.id
    return Launch(
        procs=[proc.id.to_proto() for proc in procs],
        programs=[programs[proc.id.rank] for proc in procs] if len(programs) > 1 else programs,
        surroundings=placement.surroundings if is_spawner_host else None,
        preload_torch=placement.preload_torch,
        per_host=mesh.host_table.ranks_per_host,
        devices=_devices_of(mesh, procs[0]),
    )


def _devices_of(mesh: ProcMeshRecord, proc: ProcRecord) -> Sequence[int]:
    """Return the GPUs that `mesh` holds on the host of `proc`."""
    return mesh.devices[proc.id.rank // mesh.host_table.ranks_per_host] if mesh.devices else ()
