"""Handles the death of a proc or an actor: tells its owners, or replaces the proc."""

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from mesh_api.v1 import supervision_pb2 as events
from mesh_api.v1.agent_pb2 import Breakdown, Notice, ProcCommand, Supervise
from mesh_api.v1.common_pb2 import Casualty, Failure
from mesh_server.coordinator.state import startup, worlds
from mesh_server.coordinator.state.alerts import Alerts
from mesh_server.coordinator.state.effects import Effects
from mesh_server.coordinator.state.records import (
    ActorMeshRecord,
    ActorRecord,
    AnyMesh,
    Phase,
    ProcMeshRecord,
    ProcRecord,
    Stop,
)
from mesh_server.coordinator.state.restart_policy import Restart
from mesh_server.coordinator.state.teardown import AFTER_FAILURE, Teardown, when_ended
from mesh_server.model import failures
from mesh_server.model.clock import Clock
from mesh_server.model.errors import RefusedError
from mesh_server.model.ids import LOCAL_HOST, ProcId
from mesh_server.model.limits import MAX_CAUSES

FOLD_SECONDS = 0.1
"""How long an actor's failure waits for those of its peers, to be reported as one."""

_ROLLED_BACK = Casualty(summary="was rolled back, because the mesh could not start in full")
_MOVED = Casualty(summary="was moved to a spare host")


class DeathHandler:
    """Records each failure, and asks the mesh's `RestartDecider` whether to restart.

    After a restart no owner is told. Otherwise each owner that is affected is told exactly once.
    """

    def __init__(self, clock: Clock, effects: Effects, alerts: Alerts, teardown: Teardown) -> None:
        self._clock = clock
        self._effects = effects
        self._alerts = alerts
        self._teardown = teardown
        self._ids = itertools.count(1)

    def on_proc_exited(self, proc: ProcRecord, cause: Casualty) -> None:
        """Handle the exit of a proc's process, which is a failure unless it was told to exit."""
        was_healthy = proc.failure is None and not proc.unresponsive
        if proc.stop and was_healthy and cause.summary.startswith("was killed"):
            # Its threads may have been saving. A crash, though, tends to come after they have.
            is_loss = proc.stop.patience.must_finish and "SIGKILL" in cause.summary
            self._alerts.about(proc, f"it {cause.summary} while exiting", fails_script=is_loss)
        is_success = cause.HasField("exit_code") and cause.exit_code == 0
        if is_success and proc.mesh.may_exit and proc.can_fail:
            self._finish(proc)
        self._fail_procs(proc.mesh, {proc: cause})
        self._teardown.on_gone(proc)

    def on_procs_lost(
        self,
        procs: Iterable[ProcRecord],
        cause: Casualty,
        *,
        is_harmless: bool = False,
        has_spare: bool = False,
    ) -> None:
        """Fail procs whose host was lost or never found, with one failure for each mesh.

        If that `is_harmless`, the user and later callers are told, but no owner is. If the host
        `has_spare`, they can be restarted. That is free if it only repeats a restart that the loss
        has cut short.
        """
        by_mesh = _by_mesh(procs, cause)
        for mesh, causes in by_mesh.items():
            self._fail_procs(
                mesh,
                causes,
                has_host=False,
                has_spare=has_spare,
                is_harmless=is_harmless,
                is_free=all(proc.restarts and not proc.pid for proc in causes if proc.can_fail),
            )
        for proc in itertools.chain.from_iterable(by_mesh.values()):
            self._teardown.on_gone(proc)

    def move(self, procs: Iterable[ProcRecord], summary: str) -> None:
        """Restart live procs on the spare that has taken their host's place, free of charge."""
        for mesh, causes in _by_mesh(procs, Casualty(summary=summary)).items():
            if mesh.restart_decider.max_restarts and not mesh.is_ending:
                self._fail_procs(mesh, causes, is_free=True)

    def on_breakdown(self, proc: ProcRecord, breakdown: Breakdown) -> None:
        """Handle a live proc's report that it, or one of its actors, has failed."""
        unhandled = breakdown.cause if breakdown.HasField("cause") else None
        if not breakdown.actor_mesh:
            self._fail_procs(proc.mesh, {proc: breakdown.casualty}, unhandled)
        elif actor := proc.actors.get(breakdown.actor_mesh):
            self._fail_actor(actor, breakdown.casualty, unhandled)

    def respawn(
        self, mesh: ProcMeshRecord, procs: Sequence[ProcRecord], *, everything: bool
    ) -> None:
        """Replace the `procs` that have failed, hold a failed actor or should move, or all."""
        if mesh.stop or mesh.placement is None:
            raise RefusedError(f"proc mesh {mesh.name!r} is stopping, or was never placed on hosts")
        broken = {proc: failure for proc in procs if (failure := _failure_in(proc))}
        healthy = [proc for proc in procs if proc not in broken] if everything else []
        if healthy:
            cause = Casualty(summary="was replaced by respawn(all=True)")
            failure = self._new_failure(mesh, [self._casualty(proc, cause) for proc in healthy])
            broken |= dict.fromkeys(healthy, failure)
        leaving = (p for p in procs if self._effects.successor_of(p.host) != p.host)
        broken = self._as_moved(mesh, [proc for proc in leaving if proc not in broken]) | broken
        if broken:
            self._replace(mesh, broken)

    def report_now(self, mesh: ActorMeshRecord) -> None:
        """Report the actor failures that wait to be folded into one, if there are any."""
        if mesh.report_timer:
            mesh.report_timer.cancel()
        failure, mesh.unreported, mesh.report_timer = mesh.unreported, None, None
        if failure:
            self._report([mesh], failure)

    def _finish(self, proc: ProcRecord) -> None:
        """Record that a proc's program has ended well. Only those who call it are told."""
        mesh, rank = proc.mesh, proc.id.rank
        ending = failures.stopped(mesh.name, f"rank {rank} has exited", of_procs=True)
        mesh.last_failures[rank] = proc.failure = ending
        for actor in proc.actors.values():
            actor.failure = actor.failure or ending
        self._effects.announce(mesh, events.EVENT_KIND_EXITED, [rank])
        self._publish(mesh, [rank])

    def _fail_procs(
        self,
        mesh: ProcMeshRecord,
        causes: Mapping[ProcRecord, Casualty],
        unhandled: Failure | None = None,
        *,
        has_host: bool = True,
        has_spare: bool = False,
        is_harmless: bool = False,
        is_free: bool = False,
    ) -> None:
        """Fail procs together, skipping those that have already failed or are meant to end.

        `unhandled` is an earlier failure that they did not handle, if that is why they failed.
        """
        procs = [proc for proc in causes if proc.can_fail]
        if not procs:
            return
        restart = mesh.restart_decider.on_procs_failed(
            is_stopping=mesh.is_ending,
            has_host=has_host or has_spare,
            was_starting=any(map(_is_starting, procs)),
            is_free=is_free,
        )
        is_incomplete = not (mesh.stop or all(proc.rank_has_run for proc in procs))
        if is_incomplete and has_host and restart is Restart.NONE:
            procs = _roll_back(mesh, procs)
        elif is_incomplete and not has_host:  # The other ranks go on, so never roll them back.
            for proc in procs:
                proc.rank_has_run = True
        casualties = [self._casualty(proc, causes.get(proc, _ROLLED_BACK)) for proc in procs]
        failure = self._new_failure(mesh, casualties, unhandled)
        actor_meshes = [a.mesh for proc in procs for a in proc.actors.values() if a.can_fail]
        for proc in procs:
            self._mark_failed(proc, failure)
        ranks = [proc.id.rank for proc in procs]
        self._effects.announce(mesh, events.EVENT_KIND_FAILED, ranks, failure)
        if is_harmless:
            self._alerts.say(f"while the job was ending, {failures.report(failure)}")
            self._publish(mesh, ranks)
            return
        self._excuse_survivors(actor_meshes)
        if restart is Restart.NONE:
            self._report([mesh, *actor_meshes], failure)
            self._publish(mesh, ranks)
        else:
            self._restart(mesh, restart, procs, failure)

    def _fail_actor(self, actor: ActorRecord, cause: Casualty, unhandled: Failure | None) -> None:
        """Record an actor's failure. It is reported once the actor has cleaned up."""
        if not actor.can_own:
            return
        mesh, casualty = actor.mesh, self._casualty(actor, cause)
        actor.failure = failure = self._new_failure(mesh, [casualty], unhandled)
        restart = mesh.procs.restart_decider.on_actor_failed(
            is_stopping=mesh.is_ending or mesh.procs.is_ending,
            shares_owner=_shares_owner(mesh),
            was_starting=_is_starting(actor.proc),
        )
        if restart is Restart.NONE:
            self._add_to_report(actor, failure)
            self._effects.tell(
                [actor.proc], ProcCommand(close_mailbox=Notice(mesh=mesh.id, failure=failure))
            )
        self._excuse_survivors([mesh])
        self._effects.announce(mesh, events.EVENT_KIND_FAILED, [casualty.rank], failure)
        self._teardown.release(actor, Stop(f"its owner, {mesh.name!r}, failed", AFTER_FAILURE))
        if restart is not Restart.NONE:
            self._restart(mesh.procs, restart, [actor.proc], failure)
        self._effects.changed(mesh)

    def _excuse_survivors(self, meshes: Iterable[ActorMeshRecord]) -> None:
        """Keep stops from waiting for the other ranks' calls: they may be in a collective."""
        for mesh in dict.fromkeys(meshes):
            procs = [each.proc for each in mesh.members.values() if each.can_own]
            self._effects.tell(procs, ProcCommand(excuse=mesh.id))

    def _add_to_report(self, actor: ActorRecord, failure: Failure) -> None:
        mesh = actor.mesh
        if mesh.unreported and mesh.unreported.cause.id != failure.cause.id:
            self.report_now(mesh)  # One report has room for one root cause.
        if mesh.unreported:
            failure.id = mesh.unreported.id
            mesh.unreported.casualties.extend(failure.casualties)
        else:
            mesh.unreported = Failure()
            mesh.unreported.CopyFrom(failure)
            actor.on_ended.append(functools.partial(self._report_soon, mesh))

    def _report_soon(self, mesh: ActorMeshRecord) -> None:
        if not mesh.ended and mesh.unreported and not mesh.report_timer:
            mesh.report_timer = self._clock.call_later(FOLD_SECONDS, lambda: self.report_now(mesh))

    def _report(self, meshes: Sequence[AnyMesh], failure: Failure) -> None:
        """Send a failure to the supervisors of these meshes, once to each."""
        told = set()
        for mesh in meshes:
            owner = _supervisor_of(mesh)
            if owner and owner not in told:
                told.add(owner)
                command = Supervise(
                    owner=owner.mesh.id if isinstance(owner, ActorRecord) else 0,
                    proc_mesh=mesh.procs.id if mesh.procs.owner is owner else 0,
                    failure=failure,
                )
                self._effects.tell([owner.proc], ProcCommand(supervise=command))

    def _restart(
        self, mesh: ProcMeshRecord, restart: Restart, failed: Sequence[ProcRecord], failure: Failure
    ) -> None:
        procs = mesh.members.values() if restart is Restart.WHOLE_MESH else failed
        ranks = failures.name_ranks(proc.id.rank for proc in procs)
        self._alerts.say(f"restarting {ranks} of {mesh.name!r}: {failures.report(failure)}", mesh)
        self._replace(mesh, dict.fromkeys(procs, failure))

    def _replace(self, mesh: ProcMeshRecord, replaced: Mapping[ProcRecord, Failure]) -> None:
        """Replace procs with a new generation.

        Senders are told at once. The new procs are launched only when the old ones, and everything
        that those owned, have ended.
        """
        replaced = {**self._follow_hosts(mesh, replaced), **replaced}
        mesh.generation += 1
        for old, failure in replaced.items():
            self._mark_failed(old, failure)
        successors = [_next_generation(old) for old in replaced]
        self._effects.expect(mesh, successors)
        ranks = [new.id.rank for new in successors]
        self._effects.announce(mesh, events.EVENT_KIND_RESTARTING, ranks)
        self._publish(mesh, ranks)
        for old in replaced:
            mesh.outgoing.add(old)
            when_ended([old], functools.partial(mesh.outgoing.remove, old))
        when_ended(mesh.outgoing.copy(), lambda: startup.launch(self._effects, mesh, successors))

    def _follow_hosts(
        self, mesh: ProcMeshRecord, replaced: Collection[ProcRecord]
    ) -> dict[ProcRecord, Failure]:
        """Point the placement at the hosts that have taken the place of those of `replaced`.

        A host's ranks stay together, so its live procs must be replaced too. They are returned.
        """
        if mesh.placement is None:
            return {}
        table, name = mesh.host_table, self._effects.host_name
        left: list[ProcRecord] = []
        for old in sorted({table.host_of(proc.id.rank) for proc in replaced}):
            if (new := self._effects.successor_of(old)) == old:
                continue
            here = [proc for rank, proc in mesh.members.items() if table.host_of(rank) == old]
            left += [proc for proc in here if proc.can_fail and proc not in replaced]
            mesh.placement.hosts[:] = [new if host == old else host for host in table.hosts]
            if name(new) != name(old):  # Otherwise the same machine has come back.
                ranks, detail = [proc.id.rank for proc in here], f"from {name(old)} to {name(new)}"
                self._effects.announce(mesh, events.EVENT_KIND_MOVED, ranks, detail=detail)
        return self._as_moved(mesh, left)

    def _as_moved(
        self, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]
    ) -> dict[ProcRecord, Failure]:
        """Return live procs, each with the failure that its calls get when it is moved."""
        casualties = [self._casualty(proc, _MOVED) for proc in procs]
        return dict.fromkeys(procs, self._new_failure(mesh, casualties)) if procs else {}

    def _mark_failed(self, proc: ProcRecord, failure: Failure) -> None:
        """Fail a proc and its actors. Kill it once any actors that failed first have cleaned up."""
        proc.mesh.last_failures[proc.id.rank] = proc.failure or failure
        if proc.failure is None:
            proc.failure = failure
            cleaning = [actor for actor in proc.actors.values() if actor.failure]
            for actor in proc.actors.values():
                actor.failure = actor.failure or failure
            worlds.on_failed(self._effects, proc)
            when_ended(cleaning, lambda: self._kill(proc))

    def _kill(self, proc: ProcRecord) -> None:
        if proc.phase < Phase.GONE:
            self._effects.kill(proc)

    def _publish(self, mesh: ProcMeshRecord, ranks: Sequence[int]) -> None:
        self._effects.publish(mesh, ranks)
        self._effects.changed(mesh)
        for actors in mesh.actor_meshes.values():
            self._effects.changed(actors)

    def _new_failure(
        self, mesh: AnyMesh, casualties: Sequence[Casualty], cause: Failure | None = None
    ) -> Failure:
        return Failure(
            id=next(self._ids),
            mesh_name=mesh.name,
            of_procs=isinstance(mesh, ProcMeshRecord),
            casualties=casualties,
            cause=cause.cause if cause and _depth(cause) >= MAX_CAUSES else cause,
        )

    def _casualty(self, member: ProcRecord | ActorRecord, cause: Casualty) -> Casualty:
        proc = member.proc
        point = member.mesh.shape.point_of(proc.id.rank)
        actors = proc.actors.values() if member is proc else ()
        casualty = Casualty(
            rank=point.rank,
            coordinates=str(point) if len(point) else "",
            host=self._effects.host_name(proc.host) if proc.mesh.placement else "",
            pid=proc.pid,
            actors=[actor.mesh.name for actor in actors],
        )
        casualty.MergeFrom(cause)
        return casualty


def _by_mesh(
    procs: Iterable[ProcRecord], cause: Casualty
) -> dict[ProcMeshRecord, dict[ProcRecord, Casualty]]:
    groups: dict[ProcMeshRecord, dict[ProcRecord, Casualty]] = {}
    for proc in procs:
        groups.setdefault(proc.mesh, {})[proc] = cause
    return groups


def _is_starting(proc: ProcRecord) -> bool:
    """Whether a replacement is still in its bootstrap, or in the constructors that it repeats."""
    repeated = [actor for actor in proc.actors.values() if actor.generation]
    return bool(proc.restarts) and any(each.phase < Phase.RUNNING for each in [proc, *repeated])


def _shares_owner(mesh: ActorMeshRecord) -> bool:
    """Whether the actors and their procs have the same owner, who may thus replace both."""
    return mesh.owner is mesh.procs.owner and not mesh.shared


def _roll_back(mesh: ProcMeshRecord, never_ran: Sequence[ProcRecord]) -> list[ProcRecord]:
    """Return the procs to fail when a mesh cannot start in full: `never_ran`, then all others."""
    for proc in mesh.members.values():
        proc.rank_has_run = False
    return list(dict.fromkeys(p for p in [*never_ran, *mesh.members.values()] if p.can_fail))


def _depth(failure: Failure) -> int:
    return 1 + (_depth(failure.cause) if failure.HasField("cause") else 0)


def _failure_in(proc: ProcRecord) -> Failure | None:
    """Return the failure of a proc, or that of an actor in it which a new proc would mend."""
    meshes = (m for m in proc.mesh.actor_meshes.values() if _shares_owner(m) and not m.stop)
    found = (actor.failure for mesh in meshes if (actor := mesh.members.get(proc.id.rank)))
    return proc.failure or next(filter(None, found), None)


def _next_generation(old: ProcRecord) -> ProcRecord:
    """Put a new proc record in the place of `old`, with a new record for each of its actors."""
    mesh, rank = old.mesh, old.id.rank
    host = mesh.host_table.host_of(rank) if mesh.placement else LOCAL_HOST
    new = ProcRecord(mesh=mesh, id=ProcId(mesh.id, rank, mesh.generation), host=host)
    new.restarts, new.rank_has_run = old.restarts + 1, old.rank_has_run
    mesh.members[rank] = new
    mesh.starting.add(rank)
    for actors in mesh.actor_meshes.values():
        if rank in actors.members and not actors.stop:
            generation = actors.members[rank].generation + 1
            actor = ActorRecord(mesh=actors, proc=new, generation=generation)
            actors.members[rank] = new.actors[actors.id] = actor
            actors.starting.add(rank)
    return new


def _supervisor_of(mesh: AnyMesh) -> ProcRecord | ActorRecord | None:
    """Return whom to tell of a mesh's failure: its nearest owner that is not being stopped."""
    while (owner := mesh.owner) and not mesh.shared:
        if owner.can_own or _is_root(owner):
            return owner
        if owner.failure:  # Its own failure is the one to report.
            break
        mesh = owner.mesh
    return None


def _is_root(owner: ProcRecord | ActorRecord) -> bool:
    return owner.mesh.owner is None
