"""The job's meshes and who owns each: the entry point to the state machine."""

import itertools
from collections.abc import Sequence

from mesh_api.v1 import supervision_pb2 as events
from mesh_api.v1.agent_pb2 import Alert, ProcCommand, ProcEvent
from mesh_api.v1.allocation_pb2 import Placement, RestartPolicy
from mesh_api.v1.common_pb2 import Casualty, Failure, Owner
from mesh_server.coordinator.state import startup, worlds
from mesh_server.coordinator.state.alerts import Alerts
from mesh_server.coordinator.state.deaths import DeathHandler
from mesh_server.coordinator.state.effects import Effects
from mesh_server.coordinator.state.records import (
    ActorMeshRecord,
    ActorRecord,
    AnyMesh,
    Phase,
    PicklePart,
    ProcMeshRecord,
    ProcRecord,
)
from mesh_server.coordinator.state.restart_policy import RestartDecider
from mesh_server.coordinator.state.teardown import Teardown, ending_of
from mesh_server.model import failures
from mesh_server.model.clock import Clock
from mesh_server.model.errors import RefusedError
from mesh_server.model.host_table import HostTable
from mesh_server.model.ids import CONTROLLER, LOCAL_HOST, ProcId
from mesh_server.model.limits import MAX_PROCS_PER_HOST, REMEMBERED_ENDINGS
from mesh_server.model.recent import Recent
from mesh_server.model.shape import Shape


class Ownership:
    """Creates meshes, and holds each until it has ended.

    Its `teardown` stops meshes, and its `deaths` handles the failures of their members.
    """

    def __init__(self, clock: Clock, effects: Effects) -> None:
        self.meshes: dict[int, AnyMesh] = {}
        self.alerts = Alerts(clock, self._send_alert)
        self.teardown = Teardown(clock, effects, self.alerts, self._live_proc, self._forget)
        self.deaths = DeathHandler(clock, effects, self.alerts, self.teardown)
        self._clock = clock
        self._effects = effects
        self._ids = itertools.count(1)
        self._endings: Recent[int, Failure] = Recent(REMEMBERED_ENDINGS)

    def add_builtin(self, name: str) -> ProcMeshRecord:
        """Add a mesh of one proc on the local host, which nobody owns and nobody launches."""
        mesh = self._add_procs(None, name, Shape.unity(), None)
        self.place(mesh, Placement(hosts=[LOCAL_HOST]))
        return mesh

    def add_guest(self, placement: Placement, *, is_remote: bool) -> ProcMeshRecord:
        """Add a mesh of one proc that nobody launches, and whose end concerns nobody else."""
        root = self._live_proc(CONTROLLER)
        if root is None or root.mesh.is_ending:
            raise RefusedError("it is ending")
        mesh = self._add_procs(root, "guest", Shape.unity(), None)
        mesh.guest, mesh.is_remote = mesh, is_remote
        mesh.shared = mesh.may_exit = True
        self.place(mesh, placement)
        return mesh

    def add_procs(
        self,
        owner: Owner,
        name: str,
        shape: Shape,
        bootstrap: Sequence[PicklePart] = (),
        restart: RestartPolicy | None = None,
    ) -> ProcMeshRecord:
        """Add a proc mesh. Its procs wait until it is placed."""
        mesh = self._add_procs(self._owner(owner), name or "procs", shape.renumbered(), restart)
        mesh.is_named = bool(name)
        mesh.pieces = list(bootstrap)
        return mesh

    def place(
        self, mesh: ProcMeshRecord, placement: Placement, devices: Sequence[Sequence[int]] = ()
    ) -> None:
        """Give a mesh its hosts and GPUs, and launch it. `check_placement` must have passed."""
        if mesh.stop or mesh.placement or mesh.last_failures:
            return
        mesh.placement, mesh.devices = placement, devices
        procs, table = list(mesh.members.values()), mesh.host_table
        for proc in procs:
            proc.host = table.host_of(proc.id.rank)
        self._effects.expect(mesh, procs)
        startup.launch(self._effects, mesh, procs)
        self._effects.publish(mesh)

    def fail_to_place(self, mesh: ProcMeshRecord, error: str) -> None:
        """Fail the procs of a mesh for which no hosts were found."""
        if not mesh.placement:
            cause = Casualty(summary=f"could not be placed: {error}")
            self.deaths.on_procs_lost(mesh.members.values(), cause)

    def add_actors(
        self,
        owner: Owner,
        name: str,
        procs: ProcMeshRecord,
        shape: Shape,
        constructor: Sequence[PicklePart] = (),
        *,
        is_async: bool = False,
        shared: bool = False,
    ) -> ActorMeshRecord:
        """Add an actor mesh. Each actor is constructed as soon as its proc has been launched."""
        if procs.stop:
            raise RefusedError(failures.report(ending_of(procs)))
        selected = self.select(procs, shape)
        if shared and selected[0].failure:
            raise RefusedError(failures.report(selected[0].failure))
        mesh = ActorMeshRecord(
            id=next(self._ids),
            name=name,
            owner=selected[0] if shared else self._owner(owner),
            shape=shape,
            pieces=list(constructor),
            procs=procs,
            is_async=is_async,
            shared=shared,
        )
        for proc in selected:
            mesh.members[proc.id.rank] = actor = ActorRecord(
                mesh=mesh, proc=proc, failure=proc.failure
            )
            if proc.failure:
                actor.phase = Phase.ENDED
            else:
                proc.actors[mesh.id] = actor
        procs.actor_meshes[mesh.id], procs.last_actor_mesh = mesh, mesh.id
        if not procs.is_named and not name.startswith("_"):
            procs.name, procs.is_named = name, True
        self._register(mesh)
        startup.construct(self._effects, mesh, mesh.members.values())
        return mesh

    def procs(self, mesh_id: int) -> ProcMeshRecord:
        """Return a proc mesh, or raise `RefusedError` with the reason why it has ended."""
        mesh = self.meshes.get(mesh_id)
        if not isinstance(mesh, ProcMeshRecord):
            raise RefusedError(failures.report(self.ending(mesh_id)))
        return mesh

    def select(self, mesh: ProcMeshRecord, ranks: Shape) -> list[ProcRecord]:
        """Return the current procs at some ranks, or raise `ValueError` if the mesh lacks one."""
        if ranks.ndslice[-1] >= len(mesh.members) or len(ranks) > len(mesh.members):
            raise ValueError(f"{ranks} reaches outside {mesh.shape.extent} of {mesh.name!r}")
        return [mesh.members[rank] for rank in ranks.ndslice]

    def ending(self, mesh_id: int) -> Failure:
        """Return why a mesh that is no longer in `meshes` has ended."""
        return self._endings.get(mesh_id) or failures.stopped("", "it has ended")

    def on_event(self, proc: ProcRecord, event: ProcEvent) -> None:
        """Handle an event that a proc reports about itself or its actors."""
        kind = event.WhichOneof("kind")
        if kind == "hello":
            proc.pid = event.hello.pid
            proc.rank_has_run |= proc.can_fail
        elif kind == "started":
            self._on_started(proc.actors.get(event.started) if event.started else proc)
        elif kind == "entered_world":
            worlds.on_entered(self._effects, proc, event.entered_world)
        elif kind == "failed":
            self.deaths.on_breakdown(proc, event.failed)
        elif kind == "progress" and event.progress in proc.actors:
            self.teardown.on_progress(proc.actors[event.progress])
        elif kind == "drained" and event.drained in proc.actors:
            self.teardown.on_drained(proc.actors[event.drained])
        elif kind == "ended" and event.ended in proc.actors:
            self.teardown.on_cleaned(proc.actors[event.ended])
        elif kind == "finished":
            self.teardown.on_finished(proc, event.finished)
        elif kind == "waiting_for" and (actor := proc.actors.get(event.waiting_for.actor_mesh)):
            actor.waiting_for = event.waiting_for.method
        elif kind == "dropped" and (actor := proc.actors.get(event.dropped.actor_mesh)):
            self.teardown.on_dropped(actor, event.dropped)

    def _add_procs(
        self,
        owner: ProcRecord | ActorRecord | None,
        name: str,
        shape: Shape,
        restart: RestartPolicy | None,
    ) -> ProcMeshRecord:
        decider = RestartDecider(restart or RestartPolicy(), self._clock)
        mesh = ProcMeshRecord(
            id=next(self._ids), name=name, owner=owner, shape=shape, restart_decider=decider
        )
        mesh.members = {
            rank: ProcRecord(mesh=mesh, id=ProcId(mesh.id, rank)) for rank in shape.ndslice
        }
        self._register(mesh)
        return mesh

    def _register(self, mesh: AnyMesh) -> None:
        self.meshes[mesh.id] = mesh
        mesh.starting = set(mesh.members)
        if mesh.owner:
            mesh.owner.owned[mesh.id], mesh.guest = mesh, mesh.owner.mesh.guest
        self._effects.announce(mesh, events.EVENT_KIND_CREATED)

    def _live_proc(self, proc_id: ProcId) -> ProcRecord | None:
        mesh = self.meshes.get(proc_id.mesh)
        proc = mesh.members.get(proc_id.rank) if isinstance(mesh, ProcMeshRecord) else None
        return proc if proc and proc.id == proc_id and proc.phase < Phase.GONE else None

    def _send_alert(self, alert: Alert, guest: ProcMeshRecord | None) -> None:
        if script := self._live_proc(guest.members[0].id if guest else CONTROLLER):
            self._effects.tell([script], ProcCommand(alert=alert))

    def _owner(self, owner: Owner) -> ProcRecord | ActorRecord:
        proc = self._live_proc(ProcId.from_proto(owner.proc))
        member = proc.actors.get(owner.actor_mesh) if proc and owner.actor_mesh else proc
        if member is None or not member.can_own:
            raise RefusedError("an actor or proc that has failed or is ending cannot make a mesh")
        return member

    def _on_started(self, member: ProcRecord | ActorRecord | None) -> None:
        if member is None or member.failure:
            return
        member.phase = max(member.phase, Phase.RUNNING)
        mesh = member.mesh
        mesh.starting.discard(member.proc.id.rank)
        if not mesh.starting:
            self._effects.announce(mesh, events.EVENT_KIND_READY)
        self._effects.changed(mesh)

    def _forget(self, mesh: AnyMesh) -> None:
        del self.meshes[mesh.id]
        mesh.pieces.clear()  # The record itself is in cycles, and waits for the collector.
        self._endings[mesh.id] = ending = ending_of(mesh)
        if isinstance(mesh, ActorMeshRecord):
            self.deaths.report_now(mesh)
            del mesh.procs.actor_meshes[mesh.id]
        else:
            self._effects.publish(mesh)
        if mesh.owner:
            del mesh.owner.owned[mesh.id]
        self._effects.announce(mesh, events.EVENT_KIND_STOPPED, failure=ending)
        self._effects.changed(mesh)


def check_placement(shape: Shape, placement: Placement) -> None:
    """Raise `ValueError` unless the ranks of `shape` divide among the hosts within the limit."""
    hosts = len(placement.hosts)
    if not hosts or len(shape) % hosts:
        raise ValueError(f"{shape.extent} cannot be divided equally among {hosts} hosts")
    if (per_host := HostTable(placement.hosts, len(shape)).ranks_per_host) > MAX_PROCS_PER_HOST:
        raise ValueError(
            f"{shape.extent} would put {per_host} procs on one host; "
            f"the limit is {MAX_PROCS_PER_HOST}"
        )
    if len(placement.programs) not in (0, 1, len(shape)):
        raise ValueError(f"{len(placement.programs)} programs were given for {len(shape)} procs")
