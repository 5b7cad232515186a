"""Keeps pools of spares warm, and has a spare take the place of a host.

A spare takes a place by becoming that host's `successor`. Every id in a handle leads there from
then on, and `state/deaths.py` starts each rank's next generation there.
"""

import asyncio
import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from mesh_api.v1.host_pb2 import HeldPort, HoldPort, HostCommand
from mesh_server.coordinator.condition import Condition
from mesh_server.coordinator.hosts import Host, Hosts
from mesh_server.coordinator.spares.workspace_copy import HOST_ERRORS, bring_up_to_date
from mesh_server.coordinator.state import devices, spares, synced_code, worlds
from mesh_server.coordinator.state.ownership import Ownership
from mesh_server.coordinator.state.records import ProcMeshRecord, WorldRecord
from mesh_server.coordinator.world_addresses import find_addresses
from mesh_server.model.errors import RefusedError, UnreachableError
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.transport.tasks import Tasks

_NONE_LEFT = "no spare is left"
_SYNC_JOIN_SECONDS = 10.0  # How long a sync waits for a spare that has not answered yet.


class SparePools:
    """The spares of one job. A host's `pool` says which spares may take its place.

    Not thread-safe: use it on the coordinator's loop.
    """

    def __init__(self, hosts: Hosts, ownership: Ownership, tasks: Tasks) -> None:
        self._hosts = hosts
        self._ownership = ownership
        self._tasks = tasks
        self._pool_ids = itertools.count(1)
        self._locks: dict[Host, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        """One for each host. It is held while that host's workspace or place is being filled."""
        self._world_lock = asyncio.Lock()
        self._taken: set[Host] = set()
        """The spares that are being prepared for a place."""
        self._awaited_ports: set[tuple[Host, int, int]] = set()
        self._obstacles: dict[Host, str] = {}
        self._faulty_machines: set[str] = set()
        self._changed = Condition()

    def add(self, pool: int, ids: Iterable[int], spare_ids: Iterable[int]) -> int:
        """Carry out `Spares.AddSpares`, and return the pool's id."""
        hosts = [self._hosts.latest(each) for each in ids]
        new = [self._hosts.machine(each) for each in spare_ids]
        if any(host.id == LOCAL_HOST for host in [*hosts, *new]):
            raise ValueError("the script's own host can neither be a spare nor have one")
        if released := next((host for host in hosts if host.released), None):
            raise RefusedError(f"host {released.name} {released.lost or 'is being released'}")
        if not (hosts or self.is_in_use(pool)):
            raise RefusedError("the hosts of these spares have been released")
        new = [each for each in new if not each.pool and each not in hosts]
        if busy := next((each for each in new if each.procs), None):
            raise ValueError(f"{busy.name} cannot be a spare, as the job has procs there")
        pools = {pool, *(host.pool for host in hosts)} - {0}
        if len(pools) > 1:
            raise ValueError("these hosts have different spares already")
        pool = pools.pop() if pools else next(self._pool_ids)
        for host in [*hosts, *new]:
            host.pool, host.is_spare = pool, host in new
            host.watch_closely()
        for spare in new:
            self._tasks.start(self._welcome(spare))
        return pool

    def is_in_use(self, pool: int) -> bool:
        """Whether a pool has hosts that have not been released."""
        return bool(self._places(pool))

    async def wait_gone(self, pool: int, ids: Sequence[int]) -> list[int]:
        """Carry out `Spares.WaitGone`. A host counts only once its scheduler has said why."""
        while self.is_in_use(pool):
            machines = {each: self._hosts.machine(each) for each in ids}
            if gone := [each for each, host in machines.items() if _is_wanted_back(host)]:
                return gone
            await self._changed.wait()
        return []

    def left_over(self, released: Collection[Host]) -> list[Host]:
        """Return the hosts that should be released with these.

        Those are the ones whose place they took, and the spares that have no host left to wait for.
        """
        ended = {
            pool for pool in {host.pool for host in released} - {0} if not self.is_in_use(pool)
        }
        present = (h for h in self._hosts.hosts.values() if h.lost is None and not h.released)
        return [h for h in present if h.pool in ended or self._hosts.latest(h.id) in released]

    def on_change(self) -> None:
        """Note that a host has been lost or released."""
        self._changed.notify_all()

    def on_port_held(self, host: Host, held: HeldPort) -> None:
        """Note a host's reply to a `HoldPort`."""
        self._awaited_ports.discard((host, held.mesh, held.world))
        self._changed.notify_all()

    def on_placed(self, mesh: ProcMeshRecord) -> None:
        """Have the spares of a new mesh's hosts start the templates that its procs come from."""
        for pool in {self._hosts.hosts[host].pool for host in mesh.host_table.hosts} - {0}:
            for spare in self._idle(pool):
                self._hosts.warm(spare, mesh)

    async def on_synced(self, host: Host) -> None:
        """Pass a sync of `host` on to its spares. A spare's trouble does not fail the sync."""
        passing = (self._tasks.start(self._pass_on(host, each)) for each in self._idle(host.pool))
        await asyncio.shield(asyncio.gather(*passing))

    def explain(self, host: Host, reason: str) -> str:
        """Return the `reason` for a host's end, followed by its spare, or why it has none."""
        if host.spare:
            return f"{reason}; spare {host.spare.name} has taken its place"
        return f"{reason}; {self._obstacles[host]}" if host in self._obstacles else reason

    async def fill(self, ids: Iterable[int]) -> None:
        """Try to put spares in the place of those of these hosts that are lost or draining."""
        for each in ids:
            while (host := self._hosts.latest(each)).pool:
                await host.settled()
                if host.inquiry:
                    await asyncio.wait([host.inquiry])
                if host.lost is not None or host.is_draining:
                    await asyncio.shield(self._tasks.start(self.replace(host)))
                if host.successor is None:
                    break

    async def replace(self, host: Host, *, is_faulty: bool = False) -> None:
        """Make a spare the `successor` of `host`. If none can be, `explain` says why."""
        if host.is_spare or not host.pool:
            return
        async with self._locks[host]:
            refused: dict[Host, str] = {}
            while host.successor is None and not host.released:
                spare = self._choose(host, refused, is_faulty=is_faulty)
                if spare is None:
                    self._obstacles[host] = self._why_none(host, refused)
                    return
                self._taken.add(spare)
                try:
                    await self._take_over(host, spare)
                except (*HOST_ERRORS, ValueError) as error:
                    refused[spare] = str(error)
                finally:
                    self._taken.discard(spare)
            if is_faulty and host.successor:
                self._faulty_machines.add(host.name)

    def _choose(self, host: Host, refused: Iterable[Host], *, is_faulty: bool) -> Host | None:
        candidates = [
            spares.Candidate(
                each.id,
                len(each.capacity.gpus),
                each.is_joining,
                each.name in self._faulty_machines,
            )
            for each in self._idle(host.pool)
            if each not in refused and each not in self._taken
        ]
        chosen = spares.choose(candidates, self._gpus_needed(host), for_faulty=is_faulty)
        return None if chosen is None else self._hosts.hosts[chosen]

    def _why_none(self, host: Host, refused: dict[Host, str]) -> str:
        for spare in self._idle(host.pool):
            if spare in refused:
                return f"{_NONE_LEFT} but {spare.name}, which cannot be used: {refused[spare]}"
            if spare not in self._taken and len(spare.capacity.gpus) < self._gpus_needed(host):
                return f"{_NONE_LEFT} but {spare.name}, which has too few GPUs"
        return _NONE_LEFT

    async def _take_over(self, host: Host, spare: Host) -> None:
        """Prepare `spare`, and then make it the successor of `host` in one step."""
        if not await _joins(spare, spare.lease):
            raise UnreachableError("it has not answered yet")
        if len(spare.capacity.gpus) < self._gpus_needed(host):
            raise RefusedError("it has too few GPUs")
        await host.fenced()
        async with self._locks[spare]:
            await bring_up_to_date(spare, host.synced, self._hosts.hosts.values())
            async with self._world_lock:  # The addresses for one move depend on those before it.
                moves = [await self._prepare_world(*w, host, spare) for w in self._worlds_on(host)]
                await spare.settled()
                if spare.lost is not None or spare.is_draining or spare.released:
                    raise UnreachableError("it has left the job")
                if host.successor or host.released:
                    return
                host.successor, spare.is_spare = spare, False
                for move in moves:
                    move()
        self._hosts.note(f"spare {spare.name} has taken the place of {host.name}")

    async def _prepare_world(
        self, mesh: ProcMeshRecord, world: WorldRecord, host: Host, spare: Host
    ) -> Callable[[], None]:
        """Find a world's new addresses and ports, and return the function that applies them."""
        now = dict.fromkeys(self._hosts.latest(mesh.members[rank].host) for rank in world.ranks)
        after = [spare if each is host else each for each in now]
        given = "" if after[0] is spare else world.given_address
        if after[0] is spare and world.holds_port:
            key = spare, mesh.id, world.settings.id
            self._awaited_ports.add(key)
            order = HoldPort(mesh=mesh.id, rank=world.ranks[0], world=world.settings.id)
            order.port = world.settings.master_port
            spare.send(HostCommand(hold_port=order))
            await self._changed.wait_for(lambda: key not in self._awaited_ports or spare.lost)
            self._awaited_ports.discard(key)
        addresses = await find_addresses(after, given, world.address_family)
        return functools.partial(worlds.on_moved, world, *addresses, is_leader=after[0] is spare)

    async def _welcome(self, spare: Host) -> None:
        """Warm a new spare, and then use it for a place that has had to do without one."""
        await spare.joined()
        if spare.lost is not None:
            return
        self._hosts.note(f"{spare.name} is a spare")
        async with self._locks[spare]:
            await self._warm(spare)
        for host in self._places(spare.pool):
            if host.lost is not None or host.is_draining:
                await self.replace(host)
            elif host.is_redialled and host.is_joining and spare.is_spare:
                self._hosts.lose_host(host, "had not come back")
                await self.replace(host)

    async def _pass_on(self, host: Host, spare: Host) -> None:
        if await _joins(spare, _SYNC_JOIN_SECONDS):
            async with self._locks[spare]:
                if spare.synced.lacks(host.synced):  # One sync ends on each of many hosts.
                    await self._warm(spare)

    async def _warm(self, spare: Host) -> None:
        """Give a spare the code and the templates. The caller must hold its lock."""
        if spare not in self._idle(spare.pool):
            return
        wanted = synced_code.merged(host.synced for host in self._places(spare.pool))
        try:
            await bring_up_to_date(spare, wanted, self._hosts.hosts.values())
        except HOST_ERRORS as error:  # It is tried again when the spare is needed.
            self._hosts.note(text := f"spare {spare.name} lacks the synced code: {error}")
            if isinstance(error, RefusedError):  # Waiting will not mend that.
                self._ownership.alerts.say(text)
        for mesh in self._placed_meshes():
            self._hosts.warm(spare, mesh)

    def _places(self, pool: int) -> list[Host]:
        """Return the hosts that a pool's spares stand by for."""
        hosts = (host for host in self._hosts.hosts.values() if pool and host.pool == pool)
        return [host for host in hosts if not (host.is_spare or host.successor or host.released)]

    def _idle(self, pool: int) -> list[Host]:
        hosts = (host for host in self._hosts.hosts.values() if host.pool == pool and host.is_spare)
        return [h for h in hosts if h.lost is None and not (h.is_draining or h.released or h.procs)]

    def _placed_meshes(self) -> list[ProcMeshRecord]:
        meshes = self._ownership.meshes.values()
        return [m for m in meshes if isinstance(m, ProcMeshRecord) and m.placement and not m.stop]

    def _worlds_on(self, host: Host) -> list[tuple[ProcMeshRecord, WorldRecord]]:
        found = (
            (mesh, world)
            for mesh in self._placed_meshes()
            for rank, world in mesh.worlds.items()
            if self._hosts.latest(mesh.members[rank].host) is host
        )
        return list(dict.fromkeys(found))

    def _gpus_needed(self, host: Host) -> int:
        held = devices.holdings(self._placed_meshes(), self._hosts.successor_of)
        return max(held.get(host.id, ()), default=-1) + 1


def _is_wanted_back(host: Host) -> bool:
    return host.is_gone and not host.released


async def _joins(host: Host, seconds: float) -> bool:
    """Return whether a host has joined, or been given up, within this time."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(host.joined(), seconds)
    return not host.is_joining
