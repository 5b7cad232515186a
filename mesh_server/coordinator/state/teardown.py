"""Stopping: actors drain their mailboxes, what they own stops, they clean up, and procs exit."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mesh_api.v1.agent_pb2 import Finished, Notice, ProcCommand, Work
from mesh_api.v1.common_pb2 import Failure, Patience
from mesh_server.coordinator.state.alerts import Alerts
from mesh_server.coordinator.state.effects import Effects
from mesh_server.coordinator.state.finishing import Finishing
from mesh_server.coordinator.state.records import (
    ActorMeshRecord,
    ActorRecord,
    AnyMesh,
    Member,
    Phase,
    ProcMeshRecord,
    ProcRecord,
    Stop,
    meshes_under,
)
from mesh_server.model import failures
from mesh_server.model.clock import Clock, Timer
from mesh_server.model.countdown import Callback, when_all
from mesh_server.model.ids import CONTROLLER, ProcId
from mesh_server.model.limits import CLEANUP_SECONDS, FINISH_SECONDS, STOP_SECONDS

PATIENT = Patience(
    drain_seconds=FINISH_SECONDS,
    while_progressing=True,
    cleanup_seconds=FINISH_SECONDS,
    finish_work=True,
    must_finish=True,
)
"""The patience of a clean stop."""

AFTER_FAILURE = Patience(
    drain_seconds=STOP_SECONDS, while_progressing=True, cleanup_seconds=CLEANUP_SECONDS
)
"""The patience for a failed actor, and for the meshes that it owned."""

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
    sender = getattr(request, "sender", None)
    return Stop(reason, patience, ProcId.from_proto(sender) if sender and sender.mesh else None)


def ending_of(mesh: AnyMesh) -> Failure:
    """Return the failure that callers of a stopped mesh get."""
    reason = mesh.stop.reason if mesh.stop else "its proc has ended"
    ending = failures.stopped(mesh.name, reason, of_procs=isinstance(mesh, ProcMeshRecord))
    ending.of_guest = mesh.guest is not None
    return ending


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

    A stop with `finish_work` begins with a `Finishing`.

    Every wait has a deadline, except the wait for the exit of a process that has been killed.
    """

    def __init__(
        self,
        clock: Clock,
        effects: Effects,
        alerts: Alerts,
        find: Callable[[ProcId], ProcRecord | None],
        forget: Callable[[AnyMesh], None],
    ) -> None:
        self._clock = clock
        self._effects = effects
        self._alerts = alerts
        self._find = find
        self._forget = forget
        self._finishing: dict[int, Finishing] = {}
        """The stops that wait, or have waited, for work, by the id of their mesh."""
        self._missed_deadlines = 0
        self._callbacks = _CallbackQueue()

    def stop_mesh(self, mesh: AnyMesh, stop: Stop) -> None:
        """Begin to stop a mesh. Stops that are under way in it get no more time than this one."""
        while mesh.on_stop:
            mesh.on_stop.pop()()
        if not stop.patience.finish_work:
            self._stop_now(mesh, stop)
            return
        self._hurry(mesh, stop.patience)
        if not (mesh.stop or mesh.id in self._finishing):
            sender = self._find(stop.sender) if stop.sender else None
            then = functools.partial(self._stop_now, mesh)
            finishing = Finishing(
                self._clock, self._effects, self._alerts, mesh, stop, sender, then
            )
            self._finishing[mesh.id] = finishing
            finishing.begin()

    def on_finished(self, proc: ProcRecord, finished: Finished) -> None:
        """Pass a proc's reply to the stop that asked for it."""
        if finishing := self._finishing.get(finished.stop):
            finishing.on_finished(proc, finished)

    def on_dropped(self, actor: ActorRecord, work: Work) -> None:
        """Tell the user of work that an actor has given up."""
        if not work.method:
            actor.proc.unresponsive = True
            self._alerts.about(
                actor, "the stop left a thread behind, and will not wait for the exit"
            )
            return
        stops = [each for each in self._finishing.values() if each.includes(actor)]
        is_loss = work.was_accepted and any(each.stop.patience.must_finish for each in stops)
        calls = f"{work.count} unfinished calls" if work.count > 1 else "an unfinished call"
        if not work.has_raised:
            what = f"the stop dropped {calls} of {work.method}()"
            self._alerts.about(actor, what, fails_script=is_loss)
        elif is_loss:  # The proc has logged the traceback.
            what = f"{work.method}() raised, so the script will fail"
            self._alerts.about(actor, what, fails_script=True)

    def _hurry(self, top: AnyMesh, patience: Patience) -> None:
        for mesh in meshes_under(top) if self._finishing else ():
            finishing = self._finishing.get(mesh.id)
            if finishing and finishing.hurry(patience):
                for under in meshes_under(mesh):
                    for member in under.members.values():
                        if member.timer and member.stop is finishing.stop:
                            self._start_deadline(member, finishing.stop)

    def _stop_now(self, mesh: AnyMesh, stop: Stop) -> None:
        if mesh.stop:
            return
        mesh.stop, mesh.is_ending = stop, True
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
        for finishing in self._finishing.values():
            finishing.on_progress(actor)
        if actor.stop is None:
            return
        if actor.phase is Phase.DRAINING and actor.stop.patience.while_progressing:
            self._start_deadline(actor, actor.stop)
        elif actor.phase is Phase.CLEANING and actor.unresponsive:
            actor.unresponsive = False
            self._start_deadline(actor, actor.stop)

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
                self._stop_now(mesh, stop)
            actors = members[:-1] if member is proc else []
            when_ended([*owned, *actors], functools.partial(self._end, member))
        for finishing in list(self._finishing.values()):
            finishing.stop_waiting_for(proc)

    def _stop_owned(self, member: ProcRecord | ActorRecord, stop: Stop) -> None:
        self._stop_in_turn(member.owned.values(), stop, lambda: self._clean(member, stop))

    def _kill_if_stopping(self, mesh: AnyMesh) -> None:
        """Kill the procs of a mesh that was being stopped patiently when its owner died."""
        if isinstance(mesh, ProcMeshRecord) and mesh.stop and mesh.placement:
            for proc in mesh.members.values():
                if proc.phase < Phase.GONE:
                    self._enter(proc, Phase.CLEANING)
                    proc.unresponsive = True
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
                self._stop_now(mesh, stop)
                if not mesh.ended:
                    mesh.on_ended.append(stop_next)
                    return

        def poll() -> None:
            nonlocal timer
            while left and (self._missed_deadlines > missed or stop.patience is HURRIED):
                self._stop_now(left.pop(), stop)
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
            self._start_deadline(actor, stop)
        for actor in actors:
            if actor.phase is Phase.WAITING:
                self._end(actor)

    def _clean(self, member: ProcRecord | ActorRecord, stop: Stop) -> None:
        if member.phase is not Phase.RELEASING:
            return
        self._enter(member, Phase.CLEANING)
        if isinstance(member, ActorRecord):
            self._effects.tell([member.proc], ProcCommand(clean_up=member.mesh.id))
        elif member.id == CONTROLLER:  # The script ends its own process.
            self.on_gone(member)
            return
        elif member.mesh is member.mesh.guest:  # Its process lives on, outside the job.
            self._effects.kill(member)
            return
        else:
            self._effects.tell([member], ProcCommand(exit=True))
        self._start_deadline(member, stop)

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
            self._stop_now(actor_mesh, stop)
        when_ended(actors, lambda: self._end_mesh(mesh))

    def _end(self, member: ProcRecord | ActorRecord) -> None:
        self._enter(member, Phase.ENDED)
        if isinstance(member, ActorRecord):
            member.proc.actors.pop(member.mesh.id, None)
        self._callbacks.run(member.on_ended)

    def _end_mesh(self, mesh: AnyMesh) -> None:
        mesh.ended = True
        if finishing := self._finishing.pop(mesh.id, None):
            finishing.close()
        self._alerts.flush()
        self._forget(mesh)
        self._callbacks.run(mesh.on_ended)

    def _enter(self, member: Member, phase: Phase) -> None:
        member.phase = phase
        if member.timer:
            member.timer.cancel()
            member.timer = None

    def _start_deadline(self, member: ProcRecord | ActorRecord, stop: Stop) -> None:
        """Start, or start again, the time limit of a member that is draining or cleaning."""
        if member.timer:
            member.timer.cancel()
        patience, is_draining = stop.patience, member.phase is Phase.DRAINING
        seconds = patience.drain_seconds if is_draining else patience.cleanup_seconds
        if member.unresponsive or (member.proc.unresponsive and not member.proc.pid):
            seconds = min(seconds, _UNRESPONSIVE_SECONDS)
        member.timer = self._clock.call_later(seconds, lambda: self._miss(member, stop, seconds))

    def _miss(self, member: ProcRecord | ActorRecord, stop: Stop, seconds: float) -> None:
        """Move a member on that has run out of time."""
        self._missed_deadlines += 1
        member.timer, was_responsive = None, not member.unresponsive
        if stop.patience.must_finish and seconds >= stop.patience.cleanup_seconds:
            text = f"gave up on {member.mesh.name!r} after {seconds:g} s (MESH_STOP_TIMEOUT)"
            self._alerts.say(text, member.mesh, fails_script=True)
        if isinstance(member, ProcRecord):
            if was_responsive:
                self._alerts.about(member, f"killed, as it had not exited after {seconds:g} s")
            member.unresponsive = True
            self._effects.kill(member)
        elif member.phase is Phase.DRAINING:
            member.unresponsive = True
            self.release(member, stop)
        else:
            what = f"{member.waiting_for}()" if member.waiting_for else "whatever it had left"
            self._alerts.about(member, f"not done after {seconds:g} s, so the stop dropped {what}")
            member.proc.unresponsive = True
            self.on_cleaned(member)


def _all_generations(mesh: ActorMeshRecord) -> list[ActorRecord]:
    """Return the mesh's actors, and the replaced ones that may still own meshes."""
    replaced = [proc.actors[mesh.id] for proc in mesh.procs.outgoing if mesh.id in proc.actors]
    return [*mesh.members.values(), *replaced]


def _is_owned_within(actors: ActorMeshRecord, procs: ProcMeshRecord) -> bool:
    return isinstance(actors.owner, ActorRecord) and actors.owner.proc.mesh is procs
