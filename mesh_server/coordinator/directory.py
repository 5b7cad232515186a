"""Keeps senders up to date with the proc meshes that they send to."""

from collections.abc import Iterable

from mesh_api.v1.agent_pb2 import ProcCommand, RankStatus, View
from mesh_api.v1.common_pb2 import Failure
from mesh_server.coordinator.condition import Condition
from mesh_server.coordinator.hosts import Hosts
from mesh_server.coordinator.state.records import ProcMeshRecord, ProcRecord
from mesh_server.coordinator.state.teardown import ending_of
from mesh_server.model.ids import LOCAL_HOST

_CONFIRM_SECONDS = 2.0  # A follower that is frozen must not hold up a respawn.


class Directory:
    """Knows who follows each proc mesh, and the latest generation that each has confirmed."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._followers: dict[int, dict[ProcRecord, int]] = {}
        self._followed: dict[ProcRecord, set[int]] = {}
        self._views: dict[int, ProcCommand] = {}
        """Kept until the next `publish`, since every rank of a mesh may ask for the same one."""
        self._news = Condition()

    def follow(self, follower: ProcRecord, mesh: ProcMeshRecord) -> None:
        """Send `follower` the mesh's view, now and whenever it changes."""
        self._followers.setdefault(mesh.id, {})[follower] = 0
        self._followed.setdefault(follower, set()).add(mesh.id)
        if mesh.id not in self._views:
            self._views[mesh.id] = ProcCommand(view=_view_of(mesh, mesh.last_failures))
        self._hosts.tell([follower], self._views[mesh.id])

    def publish(self, mesh: ProcMeshRecord, ranks: Iterable[int]) -> None:
        """Send a mesh's view to its followers, with the fates of just the `ranks` that changed."""
        self._views.pop(mesh.id, None)
        if followers := list(self._followers.get(mesh.id, ())):
            self._hosts.tell(followers, ProcCommand(view=_view_of(mesh, ranks)))
        if mesh.ended:
            for follower in self._followers.pop(mesh.id, ()):
                self._followed[follower].discard(mesh.id)

    def on_seen(self, follower: ProcRecord, view: View) -> None:
        """Record that a follower routes by a view."""
        if follower in self._followers.get(view.mesh, ()):
            self._followers[view.mesh][follower] = view.generation
            self._news.spread()

    def on_exited(self, follower: ProcRecord) -> None:
        """Forget a follower."""
        for mesh in self._followed.pop(follower, ()):
            del self._followers[mesh][follower]
        self._news.spread()

    async def confirmed(self, mesh: ProcMeshRecord) -> None:
        """Wait until every follower knows the mesh's present generation."""
        generation = mesh.generation
        behind = list(self._followers.get(mesh.id, ()))

        def all_know() -> bool:
            seen = self._followers.get(mesh.id, {})
            while behind and seen.get(behind[-1], generation) >= generation:
                behind.pop()
            return not behind

        await self._news.until(all_know, _CONFIRM_SECONDS)


def _view_of(mesh: ProcMeshRecord, ranks: Iterable[int]) -> View:
    if mesh.ended:
        return View(mesh=mesh.id, ended=ending_of(mesh))
    view = View(mesh=mesh.id, generation=mesh.generation, size=len(mesh.members), name=mesh.name)
    if mesh.placement:
        view.hosts.extend(mesh.placement.hosts)
    elif mesh.last_failures:  # It will never be placed, and senders must not wait for that.
        view.hosts.append(LOCAL_HOST)
    indexes: dict[int, int] = {}
    for rank in ranks:
        proc = mesh.members[rank]
        dead, index = proc.failure is not None, _index(view, indexes, mesh.last_failures[rank])
        view.statuses.append(
            RankStatus(rank=rank, generation=proc.id.generation, dead=dead, failure=index)
        )
    return view


def _index(view: View, indexes: dict[int, int], failure: Failure) -> int:
    if id(failure) not in indexes:
        indexes[id(failure)] = len(view.failures)
        view.failures.append(failure)
    return indexes[id(failure)]
