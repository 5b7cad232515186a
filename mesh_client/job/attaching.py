"""Attaches a job's host agents as host meshes and spares, and gets new spares in the background."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from mesh_client.calls.scope import here
from mesh_client.job import lost_hosts
from mesh_client.job.polling import in_daemon_thread, notify
from mesh_client.meshes import spares
from mesh_client.meshes.attach import Dialler
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_client.meshes.placement import HostSet
from mesh_server.model.errors import RefusedError
from mesh_server.model.shape import Shape

_GAP_SECONDS = 0.5  # How long a host that is known to be lost is waited for.


@dataclass
class Group:
    """Host meshes that share spares. Each host is given by its position in the job."""

    meshes: dict[str, list[int]]
    spares: list[int]

    def positions(self) -> list[int]:
        """Return those of the meshes' hosts, and then those of the spares."""
        return [*(at for mesh in self.meshes.values() for at in mesh), *self.spares]

    def without(self, lost: Collection[int]) -> "Group":
        """Return this group with live spares in the place of `lost` hosts, as far as they go."""
        idle = [at for at in self.spares if at not in lost]
        meshes = {
            name: [idle.pop(0) if at in lost and idle else at for at in mesh]
            for name, mesh in self.meshes.items()
        }
        return Group(meshes, idle)

    def uncovered(self, lost: Collection[int]) -> dict[int, str]:
        """Return what to call each of the `lost` hosts for which there is no spare."""
        return {
            at: f"host {index} of {name!r}"
            for name, mesh in self.without(lost).meshes.items()
            for index, at in enumerate(mesh)
            if at in lost
        }


def groups_of(sizes: Mapping[str, int], names: Sequence[Sequence[str]], count: int) -> list[Group]:
    """Number a job's hosts: those of the meshes in order, then `count` spares for each group."""
    meshes, start = {}, 0
    for name, size in sizes.items():
        meshes[name], start = list(range(start, start + size)), start + size
    firsts = (start + index * count for index in range(len(names)))
    return [
        Group({name: meshes[name] for name in group}, list(range(first, first + count)))
        for group, first in zip(names, firsts, strict=True)
    ]


class Attacher:
    """Attaches the hosts of one job.

    Args:
        explain: Asks the scheduler why hosts have ended. None if there is none to ask.
        replace: Tries to start a new host agent at a position, and returns its address or None.
            It may block. None if this process may not do that.
    """

    def __init__(
        self,
        dialler: Dialler,
        explain: lost_hosts.Explain | None,
        replace: Callable[[int], str | None] | None,
    ) -> None:
        self._ctx = here().ctx
        self._dialler = dialler
        self._explain = explain
        self._replace = replace
        self._troubles: dict[int, str] = {}

    def attach(
        self, whole: Group, addresses: Sequence[str], lost: Collection[int]
    ) -> dict[str, HostMesh]:
        """Return the group's host meshes. The host agents at the `lost` positions have ended."""
        ctx, group = self._ctx, whole.without(lost)
        gaps = [at for at in group.positions() if at in lost]
        live = [at for at in group.positions() if at not in lost]
        ids = self._dial(self._dialler, live, addresses)
        ids |= self._dial(self._dialler._replace(timeout=_GAP_SECONDS), gaps, addresses)
        self._answer_for(ids)
        if whole.spares:
            idle = [ids[at] for at in group.spares]
            pool = spares.add_spares(ctx, [each for each in ids.values() if each not in idle], idle)
            if self._replace:
                machines = {at: ids.get(at) for at in whole.positions()}
                spares.keep_supplied(ctx, pool, machines, self._renew)
        return {
            name: HostMesh(
                HostSet(ctx.job, [ids[at] for at in mesh], Shape.from_sizes({"hosts": len(mesh)}))
            )
            for name, mesh in group.meshes.items()
        }

    def keeps(self, group: Group, attached: Mapping[str, HostMesh]) -> bool:
        """Whether a group is attached already, and has spares that keep its host meshes whole."""
        meshes = [attached[name].info for name in group.meshes if name in attached]
        if not (group.spares and meshes) or any(hosts.job != self._ctx.job for hosts in meshes):
            return False
        try:
            spares.add_spares(self._ctx, [each for hosts in meshes for each in hosts.ids], [])
        except RefusedError:  # They have been released.
            return False
        return True

    def _dial(self, dialler: Dialler, at: list[int], addresses: Sequence[str]) -> dict[int, int]:
        chosen = [addresses[position] for position in at]
        ids = self._ctx.run(lambda: dialler.attach(self._ctx, chosen)) if at else []
        return dict(zip(at, ids, strict=True))

    def _answer_for(self, ids: Mapping[int, int]) -> None:
        if explain := self._explain:
            positions = list(ids)
            lost_hosts.answer_for(
                self._ctx, list(ids.values()), lambda asked: explain([positions[i] for i in asked])
            )

    async def _renew(self, position: int) -> int | None:
        replace = self._replace
        try:
            address = await in_daemon_thread(lambda: replace and replace(position))
        except Exception as error:  # The job goes on without that spare.
            if self._troubles.get(position) != str(error):
                notify(f"no new spare yet: {error}")
            self._troubles[position] = str(error)
            return None
        host = await self._dialler.attach_if_answering(self._ctx, address) if address else None
        if host:
            self._answer_for({position: host})
        return host
