"""One job: the state machine, joined to its hosts and to the clients that wait on it."""

import asyncio
import time
from collections.abc import Iterable, Sequence

from mesh_api.v1.agent_pb2 import ProcCommand, ProcEvent, View
from mesh_api.v1.common_pb2 import Failure, Piece
from mesh_api.v1.host_pb2 import HostEvent
from mesh_api.v1.logs_pb2 import Writing
from mesh_api.v1.supervision_pb2 import Event, EventKind
from mesh_server.coordinator.directory import Directory
from mesh_server.coordinator.feed import Feed
from mesh_server.coordinator.hosts import Host, Hosts
from mesh_server.coordinator.ownership import Ownership
from mesh_server.coordinator.teardown import ending_of, when_ended
from mesh_server.coordinator.tree import AnyMesh, Proc, ProcMesh, Stop
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import MIB


class Job(Hosts):
    """Carries out the state machine's `Effects`. Everything here runs on one loop."""

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self.ownership = Ownership(self._loop, self)
        self.directory = Directory(self)
        self.events: Feed[Event] = Feed(4 * MIB)
        self.output: Feed[Writing] = Feed(32 * MIB)
        self._changes: dict[int, asyncio.Event] = {}
        self._staged: dict[ProcId, dict[int, list[Piece]]] = {}

    def begin(self, local: Host) -> None:
        """Take the local host, and expect the controller and the gateway on it."""
        self.by_id[local.id] = local
        controller = self.ownership.add_builtin("controller")
        controller.on_ended += [self.events.close, self.output.close]
        self.ownership.add_builtin("gateway")

    def on_host_event(self, host: Host, event: HostEvent) -> None:
        """Act on what a host agent reports."""
        proc = host.procs.get(ProcId.from_proto(event.proc))
        if proc is None:
            return
        if event.HasField("said"):
            self._on_said(proc, event.said)
        elif event.HasField("output"):
            writing = Writing(mesh=proc.mesh.id, mesh_name=proc.mesh.name, rank=proc.id.rank)
            writing.descriptor, writing.data = event.output.descriptor, event.output.data
            self.output.append(writing)
        elif event.HasField("exited"):
            self._drop(host, proc)
            self.ownership.on_exited(proc, event.exited)

    def stage(self, proc: ProcId, key: int, pieces: Iterable[Piece]) -> None:
        """Hold pieces for a later request."""
        self._staged.setdefault(proc, {}).setdefault(key, []).extend(pieces)

    def unstage(self, proc: ProcId, key: int, rest: Iterable[Piece]) -> list[Piece]:
        """Return the pieces that were held under a key, followed by `rest`."""
        return [*self._staged.get(proc, {}).pop(key, ()), *rest]

    async def stop(self, mesh: AnyMesh, stop: Stop) -> None:
        """Stop a mesh, and wait until it has ended."""
        ended = asyncio.Event()
        self.ownership.teardown.stop_mesh(mesh, stop)
        when_ended([mesh], ended.set)
        await ended.wait()

    async def ready(self, mesh: AnyMesh, ranks: Iterable[int]) -> Failure | None:
        """Wait until these ranks of a mesh run, or return why one never will."""
        wanted = set(ranks) & mesh.members.keys()
        while True:
            if failure := next(filter(None, (mesh.members[r].failure for r in wanted)), None):
                return failure
            if mesh.starting.isdisjoint(wanted):
                return None
            if mesh.ended:
                return ending_of(mesh)
            await self._changes.setdefault(mesh.id, asyncio.Event()).wait()

    async def ready_again(self, mesh: ProcMesh, ranks: Sequence[int]) -> Failure | None:
        """Wait until replaced procs and their actors run, and every sender can reach them."""
        failure = await self.ready(mesh, ranks)
        for actors in list(mesh.actor_meshes.values()):
            starting = actors.starting.intersection(ranks)
            renewed = [rank for rank in starting if actors.members[rank].generation]
            failure = failure or await self.ready(actors, () if actors.stop else renewed)
        await self.directory.confirmed(mesh)
        return failure

    def publish(self, mesh: ProcMesh) -> None:
        """Send a mesh's view to those who follow it."""
        self.directory.publish(mesh)
        if mesh.ended:
            self.forget(mesh)

    def announce(
        self,
        mesh: AnyMesh,
        kind: "EventKind.ValueType",
        ranks: Sequence[int] = (),
        failure: Failure | None = None,
    ) -> None:
        """Add an event to the feed."""
        procs = mesh if isinstance(mesh, ProcMesh) else mesh.procs
        event = Event(kind=kind, time=time.time(), ranks=ranks, failure=failure)
        event.mesh, event.mesh_name, event.proc_mesh = mesh.id, mesh.name, procs.id
        self.events.append(event)

    def changed(self, mesh: AnyMesh) -> None:
        """Wake those who wait for `mesh` to be ready."""
        if change := self._changes.pop(mesh.id, None):
            change.set()

    def _on_said(self, proc: Proc, event: ProcEvent) -> None:
        if event.HasField("seen"):
            self.directory.on_seen(proc, event.seen)
        elif not event.HasField("watch"):
            self.ownership.on_event(proc, event)
        elif isinstance(mesh := self.ownership.meshes.get(event.watch), ProcMesh):
            self.directory.follow(proc, mesh)
        else:
            view = View(mesh=event.watch, ended=self.ownership.ending(event.watch))
            self.tell([proc], ProcCommand(view=view))

    def _drop(self, host: Host, proc: Proc) -> None:
        del host.procs[proc.id]
        self._staged.pop(proc.id, None)
        self.directory.on_exited(proc)
