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


class ViewPublisher:
    """Knows who follows each proc mesh, and the latest generation that each has confirmed."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._watchers: dict[int, dict[ProcRecord, int]] = {}
        self._watched: dict[ProcRecord, set[int]] = {}
        self._views: dict[int, ProcCommand] = {}
        """Kept until the next `publish`, since every rank of a mesh may ask for the same one."""
        self._changed = Condition()

    def watch(self, watcher: ProcRecord, mesh: ProcMeshRecord) -> None:
        """Send `follower` the mesh's view, now and whenever it changes."""
        self._watchers.setdefault(mesh.id, {})[watcher] = 0
        self._watched.setdefault(watcher, set()).add(mesh.id)
        if mesh.id not in self._views:
            self._views[mesh.id] = ProcCommand(view=_view_of(mesh, mesh.last_failures))
        self._hosts.tell([watcher], self._views[mesh.id])

    def publish(self, mesh: ProcMeshRecord, ranks: Iterable[int]) -> None:
        """Send a mesh's view to its followers, with the fates of just the `ranks` that changed."""
        self._views.pop(mesh.id, None)
        if watchers := list(self._watchers.get(mesh.id, ())):
            self._hosts.tell(watchers, ProcCommand(view=_view_of(mesh, ranks)))
        if mesh.ended:
            for watcher in self._watchers.pop(mesh.id, ()):
                self._watched[watcher].discard(mesh.id)

    def on_seen(self, watcher: ProcRecord, view: View) -> None:
        """Record that a follower routes by a view."""
        if watcher in self._watchers.get(view.mesh, ()):
            self._watchers[view.mesh][watcher] = view.generation
            self._changed.notify_all()

    def on_exited(self, watcher: ProcRecord) -> None:
        """Forget a follower."""
        for mesh in self._watched.pop(watcher, ()):
            del self._watchers[mesh][watcher]
        self._changed.notify_all()

    async def wait_confirmed(self, mesh: ProcMeshRecord) -> None:
        """Wait until every follower knows the mesh's present generation."""
        generation = mesh.generation
        behind = list(self._watchers.get(mesh.id, ()))

        def all_know() -> bool:
            seen = self._watchers.get(mesh.id, {})
            while behind and seen.get(behind[-1], generation) >= generation:
                behind.pop()
            return not behind

        await self._changed.wait_for(all_know, _CONFIRM_SECONDS)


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
        dead, index = (
            proc.failure is not None,
            _failure_index(view, indexes, mesh.last_failures[rank]),
        )
        view.statuses.append(
            RankStatus(rank=rank, generation=proc.id.generation, dead=dead, failure=index)
        )
    return view


def _failure_index(view: View, indexes: dict[int, int], failure: Failure) -> int:
    if id(failure) not in indexes:
        indexes[id(failure)] = len(view.failures)
        view.failures.append(failure)
    return indexes[id(failure)]
