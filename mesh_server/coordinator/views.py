"""Sends procs the views by which they route messages.

A view of a proc mesh gives its hosts, its generation, and the ranks that have died or been
replaced. A proc watches each mesh that it sends to.
"""

from collections.abc import Iterable

from mesh_api.v1.agent_pb2 import ProcCommand, View
from mesh_server.coordinator.condition import Condition
from mesh_server.coordinator.hosts import Hosts
from mesh_server.coordinator.state.records import ProcMeshRecord, ProcRecord
from mesh_server.coordinator.state.teardown import ending_of
from mesh_server.model.ids import LOCAL_HOST

_CONFIRM_SECONDS = 2.0  # A watcher that is frozen must not hold up a respawn.


class ViewPublisher:
    """Tracks which procs watch each proc mesh, and the last generation that each has confirmed."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._watchers: dict[int, dict[ProcRecord, int]] = {}
        self._watched: dict[ProcRecord, set[int]] = {}
        self._views: dict[int, ProcCommand] = {}
        """Full views, cached until the next `publish`, since many procs ask for the same one."""
        self._changed = Condition()

    def watch(self, watcher: ProcRecord, mesh: ProcMeshRecord) -> None:
        """Send `watcher` the mesh's view, now and whenever it changes."""
        self._watchers.setdefault(mesh.id, {})[watcher] = 0
        self._watched.setdefault(watcher, set()).add(mesh.id)
        if mesh.id not in self._views:
            self._views[mesh.id] = ProcCommand(view=_view_of(mesh, mesh.last_failures))
        self._hosts.tell([watcher], self._views[mesh.id])

    def publish(self, mesh: ProcMeshRecord, ranks: Iterable[int]) -> None:
        """Send a mesh's view to its watchers, with the status of only the `ranks` that changed."""
        self._views.pop(mesh.id, None)
        if watchers := list(self._watchers.get(mesh.id, ())):
            self._hosts.tell(watchers, ProcCommand(view=_view_of(mesh, ranks)))
        if mesh.ended:
            for watcher in self._watchers.pop(mesh.id, ()):
                self._watched[watcher].discard(mesh.id)

    def on_seen(self, watcher: ProcRecord, view: View) -> None:
        """Record a watcher's confirmation that it now routes by `view`."""
        if watcher in self._watchers.get(view.mesh, ()):
            self._watchers[view.mesh][watcher] = view.generation
            self._changed.notify_all()

    def on_exited(self, watcher: ProcRecord) -> None:
        """Forget a watcher whose process has exited."""
        for mesh in self._watched.pop(watcher, ()):
            del self._watchers[mesh][watcher]
        self._changed.notify_all()

    async def wait_confirmed(self, mesh: ProcMeshRecord) -> None:
        """Wait until every watcher has confirmed the mesh's generation, or for a short timeout."""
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
    view.is_relayed = mesh.is_remote
    if mesh.placement:
        view.hosts.extend(mesh.placement.hosts)
    elif mesh.last_failures:  # It will never be placed, and senders must not wait for that.
        view.hosts.append(LOCAL_HOST)
    indexes: dict[int, int] = {}  # By `id`, so that a failure that ranks share is sent once.
    for rank in ranks:
        proc, failure = mesh.members[rank], mesh.last_failures[rank]
        if (index := indexes.setdefault(id(failure), len(indexes))) == len(view.failures):
            view.failures.append(failure)
        dead = proc.failure is not None
        view.statuses.add(rank=rank, generation=proc.id.generation, dead=dead, failure=index)
    return view
