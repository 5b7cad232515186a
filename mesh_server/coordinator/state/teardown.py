"""Stopping: actors drain their mailboxes, what they own stops, they clean up, and procs exit."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mesh_api.v1.agent_pb2 import Notice, ProcCommand
from mesh_api.v1.common_pb2 import Failure, Patience
from mesh_server.coordinator.state.effects import Effects
from mesh_server.coordinator.state.records import (
    ActorMeshRecord,
    ActorRecord,
    AnyMesh,
    Member,
    Phase,
    ProcMeshRecord,
    ProcRecord,
    Stop,
)
from mesh_server.model import failures
from mesh_server.model.clock import Clock, Timer
from mesh_server.model.countdown import Callback, when_all
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.limits import STOP_SECONDS

PATIENT = Patience(drain_seconds=STOP_SECONDS, while_progressing=True, cleanup_seconds=STOP_SECONDS)
HURRIED = Patience(drain_seconds=0.25, cleanup_seconds=1.0)
"""The patience for the meshes that a dead proc owned, which must go within two seconds."""

_POLL_SECONDS = 0.25
_UNRESPONSIVE_SECONDS = 0.5  # The next deadline of a member that has already missed one.


def requested_stop(request: Any, reason: str, default: Patience) -> Stop:
    """Return the stop for a request with an optional `patience` field, or raise `ValueError`."""
    patience = request.patience if request.HasField("patience") else default
    for seconds in (patience.drain_seconds, patience.cleanup_seconds):
        if not 0 <= seconds < math.inf:
            raise ValueError(f"patience must be a finite number of seconds, not {seconds}")
    return Stop(reason, patience)


def ending_of(mesh: AnyMesh) -> Failure:
    """Return the failure that callers of a stopped mesh get."""
    reason = mesh.stop.reason if mesh.stop else "its proc has ended"
    return failures.stopped(mesh.name, reason, of_procs=isinstance(mesh, ProcMeshRecord))


def when_ended(things: Iterable[Member | AnyMesh], then: Callback) -> None:
    """Call `then` once all the members and meshes have ended; now, if they already have."""
    when_all([thing.on_ended.append for thing in things if not _has_ended(thing)], then)


def _has_ended(thing: Member | AnyMesh) -> bool:
    return thing.phase is Phase.ENDED if isinstance(thing, Member) else thing.ended


class _CallbackQueue:
    """Runs callbacks in order and never nested, so a long chain of owners needs no recursion."""

    def __init__(self) -> None:
        self._due: collections.deque[Callback] = collections.deque()
        self._is_running = False

    def run(self, callbacks: list[Callback]) -> None:
        """Empty `callbacks`, and run them before the outermost call returns."""
        self._due.extend(callbacks)
        callbacks.clear()
        if self._is_running:
            return
        self._is_running = True
        try:
            while self._due:
                self._due.popleft()()
        finally:
            self._is_running = False


class Teardown:
    """Moves procs and actors through the phases of a stop.

    Every wait has a deadline, except the wait for the exit of a process that has been killed.
    """

    def __init__(self, clock: Clock, effects: Effects, forget: Callable[[AnyMesh], None]) -> None:
        self._clock = clock
        self._effects = effects
        self._forget = forget
        self._missed_deadlines = 0
        self._callbacks = _CallbackQueue()

    def stop_mesh(self, mesh: AnyMesh, stop: Stop) -> None:
        """Begin to stop a mesh, unless that has begun."""
        if mesh.stop:
            return
        mesh.stop = stop
        if isinstance(mesh, ActorMeshRecord):
            self._drain(mesh, stop)
            when_ended(_all_generations(mesh), lambda: self._end_mesh(mesh))
        elif mesh.owner is None:  # The controller's actors are among what the controller owns.
            self._stop_procs(mesh, stop)
        else:
            # Actors that others here own are left to their owners, which must drain first.
            top_level = [m for m in mesh.actor_meshes.values() if not _is_owned_within(m, mesh)]
            self._stop_in_turn(top_level, stop, lambda: self._stop_procs(mesh, stop))

    def release(self, member: ProcRecord | ActorRecord, stop: Stop) -> None:
        """Stop what a member owns, and then have it clean up or exit."""
        if member.phase < Phase.RELEASING:
            member.stop = stop
            self._enter(member, Phase.RELEASING)
            self._callbacks.run([lambda: self._stop_owned(member, stop)])

    def on_drained(self, actor: ActorRecord) -> None:
        """Release an actor whose mailbox is now empty."""
        if actor.phase is Phase.DRAINING and actor.stop:
            self.release(actor, actor.stop)

    def on_progress(self, actor: ActorRecord) -> None:
        """Extend the deadline of a stopping actor that has reported progress."""
        if actor.stop is None:
            return
        if actor.phase is Phase.DRAINING and actor.stop.patience.while_progressing:
            self._await_drain(actor, actor.stop)
        elif actor.phase is Phase.CLEANING and actor.unresponsive:
            actor.unresponsive = False
            self._await_cleanup(actor, actor.stop)

    def on_cleaned(self, actor: ActorRecord) -> None:
        """End an actor whose cleanup is over, or has run out of time."""
        if actor.phase is Phase.CLEANING:
            if actor.failure is None:
                notice = Notice(mesh=actor.mesh.id, failure=ending_of(actor.mesh))
                self._effects.tell([actor.proc], ProcCommand(close_mailbox=notice))
            self._end(actor)

    def on_gone(self, proc: ProcRecord) -> None:
        """Stop all that an exited proc and its actors owned, and then mark them as ended."""
        if proc.phase >= Phase.GONE:
            return
        members: list[ProcRecord | ActorRecord] = [*proc.actors.values(), proc]
        for member in members:
            self._enter(member, Phase.GONE)
        stop = Stop(f"its owner, in proc mesh {proc.mesh.name!r}, has ended", HURRIED)
        for member in members:
            owned = list(member.owned.values())
            for mesh in owned:
                self._kill_if_stopping(mesh)
                self.stop_mesh(mesh, stop)
            actors = members[:-1] if member is proc else []
            when_ended([*owned, *actors], functools.partial(self._end, member))

    def _stop_owned(self, member: ProcRecord | ActorRecord, stop: Stop) -> None:
        self._stop_in_turn(member.owned.values(), stop, lambda: self._clean(member, stop))

    def _kill_if_stopping(self, mesh: AnyMesh) -> None:
        """Kill the procs of a mesh that was being stopped patiently when its owner died."""
        if isinstance(mesh, ProcMeshRecord) and mesh.stop and mesh.placement:
            for proc in mesh.members.values():
                if proc.phase < Phase.GONE:
                    self._enter(proc, Phase.CLEANING)
                    self._effects.kill(proc)

    def _stop_in_turn(self, meshes: Iterable[AnyMesh], stop: Stop, then: Callback) -> None:
        """Stop meshes newest first, so that a cleanup can still call what was there before it.

        Once something has missed a deadline, or if the owner is dead, the rest stop together.
        """
        everything = sorted(meshes, key=lambda mesh: (not mesh.shared, mesh.id))
        left, missed = everything.copy(), self._missed_deadlines
        timer: Timer

        def stop_next() -> None:
            while left:
                mesh = left.pop()
                self.stop_mesh(mesh, stop)
                if not mesh.ended:
                    mesh.on_ended.append(stop_next)
                    return

        def poll() -> None:
            nonlocal timer
            while left and (self._missed_deadlines > missed or stop.patience is HURRIED):
                self.stop_mesh(left.pop(), stop)
            if left:
                timer = self._clock.call_later(_POLL_SECONDS, poll)

        timer = self._clock.call_later(_POLL_SECONDS, poll)
        stop_next()
        when_ended(everything, lambda: timer.cancel())
        when_ended(everything, then)

    def _drain(self, mesh: ActorMeshRecord, stop: Stop) -> None:
        actors = list(mesh.members.values())
        running = [actor for actor in actors if Phase.WAITING < actor.phase < Phase.DRAINING]
        notice = Notice(mesh=mesh.id, failure=ending_of(mesh))
        self._effects.tell([actor.proc for actor in running], ProcCommand(drain=notice))
        for actor in running:
            actor.stop = stop
            self._enter(actor, Phase.DRAINING)
            self._await_drain(actor, stop)
        for actor in actors:
            if actor.phase is Phase.WAITING:
                self._end(actor)

    def _await_drain(self, actor: ActorRecord, stop: Stop) -> None:
        def give_up() -> None:
            actor.unresponsive = True
            self.release(actor, stop)

        self._set_deadline(actor, stop.patience.drain_seconds, give_up)

    def _clean(self, member: ProcRecord | ActorRecord, stop: Stop) -> None:
        if member.phase is not Phase.RELEASING:
            return
        self._enter(member, Phase.CLEANING)
        if isinstance(member, ActorRecord):
            self._effects.tell([member.proc], ProcCommand(clean_up=member.mesh.id))
            self._await_cleanup(member, stop)
        elif member.id == CONTROLLER:  # The script ends its own process.
            self.on_gone(member)
        else:
            self._effects.tell([member], ProcCommand(exit=True))
            seconds = _cleanup_seconds(member, stop)
            self._set_deadline(member, seconds, lambda: self._effects.kill(member))

    def _await_cleanup(self, actor: ActorRecord, stop: Stop) -> None:
        def give_up() -> None:
            actor.proc.unresponsive = True
            self.on_cleaned(actor)

        self._set_deadline(actor, _cleanup_seconds(actor, stop), give_up)

    def _stop_procs(self, mesh: ProcMeshRecord, stop: Stop) -> None:
        procs = list(mesh.members.values())
        for proc in procs:
            if proc.phase is not Phase.WAITING:
                self.release(proc, stop)
            elif mesh.placement:
                self._enter(proc, Phase.CLEANING)
                self._effects.kill(proc)
            else:
                self.on_gone(proc)
        when_ended([*procs, *mesh.outgoing], lambda: self._end_procs(mesh, stop))

    def _end_procs(self, mesh: ProcMeshRecord, stop: Stop) -> None:
        actors: Sequence[AnyMesh] = list(mesh.actor_meshes.values())
        for actor_mesh in actors:
            self.stop_mesh(actor_mesh, stop)
        when_ended(actors, lambda: self._end_mesh(mesh))

    def _end(self, member: ProcRecord | ActorRecord) -> None:
        self._enter(member, Phase.ENDED)
        if isinstance(member, ActorRecord):
            member.proc.actors.pop(member.mesh.id, None)
        self._callbacks.run(member.on_ended)

    def _end_mesh(self, mesh: AnyMesh) -> None:
        mesh.ended = True
        self._forget(mesh)
        self._callbacks.run(mesh.on_ended)

    def _enter(self, member: Member, phase: Phase) -> None:
        member.phase = phase
        if member.timer:
            member.timer.cancel()
            member.timer = None

    def _set_deadline(self, member: Member, seconds: float, expired: Callback) -> None:
        if member.timer:
            member.timer.cancel()

        def miss() -> None:
            self._missed_deadlines += 1
            expired()

        member.timer = self._clock.call_later(seconds, miss)


def _cleanup_seconds(member: Member, stop: Stop) -> float:
    seconds = stop.patience.cleanup_seconds
    return min(seconds, _UNRESPONSIVE_SECONDS) if member.unresponsive else seconds


def _all_generations(mesh: ActorMeshRecord) -> list[ActorRecord]:
    """Return the mesh's actors, and the replaced ones that may still own meshes."""
    replaced = [proc.actors[mesh.id] for proc in mesh.procs.outgoing if mesh.id in proc.actors]
    return [*mesh.members.values(), *replaced]


def _is_owned_within(actors: ActorMeshRecord, procs: ProcMeshRecord) -> bool:
    return isinstance(actors.owner, ActorRecord) and actors.owner.proc.mesh is procs
