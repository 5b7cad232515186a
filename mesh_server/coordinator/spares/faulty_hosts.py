"""Looks into each death on a host that has spares, and sets the host aside if it is faulty."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Iterable

from mesh_api.v1.host_pb2 import HostEvent
from mesh_server.coordinator.hosts import Host, Hosts
from mesh_server.coordinator.spares.pools import SparePools
from mesh_server.coordinator.state.deaths import DeathHandler
from mesh_server.coordinator.state.records import ProcMeshRecord, ProcRecord
from mesh_server.coordinator.state.spares import DeathCounter
from mesh_server.coordinator.state.teardown import when_ended
from mesh_server.model.clock import Clock
from mesh_server.transport.tasks import Tasks

_SPREAD_SECONDS = 0.05  # How far apart the reports of one incident may come.
_SET_ASIDE = "was set aside, because its ranks kept dying"

Deliver = Callable[[Host, ProcRecord, HostEvent], None]


class FaultyHosts:
    """Holds back the report of a death until it is known where the replacement should start.

    A proc that is killed just before its host agent then counts as part of that host's loss, and
    costs no restart of its own. Deaths that one causes on other hosts are counted with it.
    """

    def __init__(
        self, hosts: Hosts, pools: SparePools, deaths: DeathHandler, clock: Clock, tasks: Tasks
    ) -> None:
        self._hosts = hosts
        self._pools = pools
        self._deaths = deaths
        self._clock = clock
        self._tasks = tasks
        self._held: dict[ProcRecord, list[HostEvent]] = {}
        self._counters = weakref.WeakKeyDictionary[ProcMeshRecord, DeathCounter]()

    def on_proc_event(
        self, host: Host, proc: ProcRecord, event: HostEvent, deliver: Deliver
    ) -> None:
        """Pass a proc's event to `deliver`, now or later, but always in order."""
        if proc in self._held:
            self._held[proc].append(event)
        elif host.pool and proc.can_fail and _is_death(proc, event):
            self._held[proc] = [event]
            counter = self._counters.setdefault(proc.mesh, DeathCounter(self._clock))
            if not proc.mesh.guest:  # A guest's bugs must not move the job's ranks.
                counter.on_death(host.id, proc.restarts)
            self._tasks.start(self._examine(host, proc, deliver))
        else:
            deliver(host, proc, event)

    def on_lost(self, host: Host) -> None:
        """Forget the deaths in the meshes of a lost host, whose trouble may have caused them."""
        for proc in host.procs.values():
            self._counters.pop(proc.mesh, None)

    @contextlib.asynccontextmanager
    async def leaving(self, mesh: ProcMeshRecord, ids: Iterable[int]) -> AsyncIterator[None]:
        """Give spares to those of these hosts that are faulty, for a respawn within the block."""
        with contextlib.ExitStack() as afterwards:
            for host in dict.fromkeys(map(self._hosts.latest, ids)):
                if await self._replace_if_faulty(host, mesh):
                    afterwards.callback(self._vacate, host)
            yield

    def _vacate(self, host: Host) -> None:
        """Move the procs that are left on a faulty host, and then take it out of the job."""
        self._deaths.move(list(host.procs.values()), f"was moved, as its host {_SET_ASIDE}")
        leave = functools.partial(self._hosts.lose_host, host, _SET_ASIDE)
        when_ended(host.procs.values(), lambda: self._clock.call_later(0, leave))

    async def _examine(self, host: Host, proc: ProcRecord, deliver: Deliver) -> None:
        mesh, is_set_aside = proc.mesh, False
        await asyncio.sleep(_SPREAD_SECONDS)
        await host.settled()
        if proc.can_fail and mesh.restart_decider.has_restarts_left():
            is_set_aside = await self._replace_if_faulty(host, mesh)
        for event in self._held.pop(proc):
            if host.lost is None and proc.id in host.procs:  # Or else it fails with its host.
                deliver(host, proc, event)
        if is_set_aside:
            self._vacate(host)

    async def _replace_if_faulty(self, host: Host, mesh: ProcMeshRecord) -> bool:
        """Give a faulty host's place to a spare, unless that would end procs for good."""
        counter = self._counters.get(mesh)
        if host.successor or host.lost or not (counter and counter.is_faulty(host.id)):
            return False
        others = {proc.mesh for proc in host.procs.values() if proc.can_fail} - {mesh}
        can_go_on = all(
            each.restart_decider.max_restarts or each.is_auxiliary or each.guest for each in others
        )
        if mesh.is_ending or not can_go_on:
            return False
        await self._pools.replace(host, is_faulty=True)
        if (spare := self._hosts.latest(host.id)) is host:
            return False
        counter.on_set_aside(host.id, spare.id)
        return True


def _is_death(proc: ProcRecord, event: HostEvent) -> bool:
    """Whether a proc or its actor has failed by itself, and not of another's failure."""
    if event.HasField("exited"):
        return not proc.mesh.may_exit
    return event.said.HasField("failed") and not event.said.failed.HasField("cause")
