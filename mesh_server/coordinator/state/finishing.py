"""The first part of a stop: wait until the actors have finished all the work that they accepted.

A message may send others, to actors that were idle. So the coordinator asks in rounds. A proc
replies once its actors are idle and what they have sent has arrived, and says whether they sent
anything. After a round in which nobody did, no work is left.
"""

from collections.abc import Callable

from mesh_api.v1 import agent_pb2
from mesh_api.v1.agent_pb2 import Finish, Finished, ProcCommand, ProcSet
from mesh_api.v1.common_pb2 import Patience
from mesh_server.coordinator.state.alerts import Alerts, rank_of
from mesh_server.coordinator.state.effects import Effects
from mesh_server.coordinator.state.records import (
    ActorMeshRecord,
    ActorRecord,
    AnyMesh,
    Phase,
    ProcMeshRecord,
    ProcRecord,
    Stop,
    meshes_under,
)
from mesh_server.model import failures
from mesh_server.model.clock import Clock, Timer
from mesh_server.model.limits import CONSTRUCTOR_SECONDS
from mesh_server.model.wire import shape_to_proto

EXPLAIN_SECONDS = 3.0
"""How long a clean stop waits before it says what for."""

_STUCK_SECONDS = 10.0  # How long cleanups and exits may stand still before they are named.
_AFTER_GIVING_UP_SECONDS = 0.25  # To drain, for an actor whose messages have all been cut off.


class Finishing:
    """One stop that waits for work. It lasts from the request until the mesh has ended.

    `then` is called once, when the work is finished or given up, with the `Stop` for the teardown.
    """

    def __init__(
        self,
        clock: Clock,
        effects: Effects,
        alerts: Alerts,
        mesh: AnyMesh,
        stop: Stop,
        sender: ProcRecord | None,
        then: Callable[[Stop], None],
    ) -> None:
        self.mesh = mesh
        self.stop = Stop(stop.reason, Patience())
        """Its patience is this stop's own, and gets shorter if the stop is hurried."""
        self.stop.patience.CopyFrom(stop.patience)
        self.stop.patience.finish_work = False
        self._clock, self._effects, self._alerts = clock, effects, alerts
        self._sender = sender
        self._then: Callable[[Stop], None] | None = then
        self._silent, self._silent_since = "", clock.time()
        """What `_explain` last found of replies, cleanups and exits, and when that changed."""
        self._round = 0
        self._command = Finish()
        self._actors: set[ActorRecord] = set()
        """The actors that have been told to begin."""
        self._awaited: set[ProcRecord] = set()
        self._is_quiet = False
        self._timers: dict[str, Timer] = {}

    def begin(self) -> None:
        """Start the first round."""
        self._set_timer("give up", self.stop.patience.drain_seconds, self._give_up)
        self._set_timer("start", CONSTRUCTOR_SECONDS, self._skip_unstarted)
        self._set_timer("explain", EXPLAIN_SECONDS, self._explain)
        self._next_round()

    def on_finished(self, proc: ProcRecord, finished: Finished) -> None:
        """Take a proc's reply."""
        if finished.round == self._round:
            self._is_quiet &= finished.is_quiet
            self.stop_waiting_for(proc)

    def includes(self, actor: ActorRecord) -> bool:
        """Whether this stop has waited for the work of `actor`."""
        return actor in self._actors

    def on_progress(self, actor: ActorRecord) -> None:
        """Start the time limit again, if `actor` is one of this stop's."""
        if self._then and actor in self._actors and self.stop.patience.while_progressing:
            self._set_timer("give up", self.stop.patience.drain_seconds, self._give_up)

    def stop_waiting_for(self, proc: ProcRecord) -> None:
        """Go on without a proc, which has replied or gone."""
        if proc in self._awaited:
            self._awaited.remove(proc)
            if not self._awaited:
                self._next_round()

    def hurry(self, patience: Patience) -> bool:
        """Adopt the limits of a later stop, if they are shorter. Returns whether they are."""
        own = self.stop.patience
        is_shorter = patience.drain_seconds < own.drain_seconds
        if not (is_shorter or patience.cleanup_seconds < own.cleanup_seconds):
            return False
        own.drain_seconds = min(own.drain_seconds, patience.drain_seconds)
        own.cleanup_seconds = min(own.cleanup_seconds, patience.cleanup_seconds)
        own.while_progressing, own.must_finish = patience.while_progressing, patience.must_finish
        if self._then:
            self._set_timer("give up", own.drain_seconds, self._give_up)
        return True

    def close(self) -> None:
        """Stop the timers, now that the mesh has ended."""
        self._then = None
        self._awaited.clear()
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _next_round(self) -> None:
        meshes = meshes_under(self.mesh)
        for mesh in meshes:
            mesh.is_ending = True
        actor_meshes = [mesh for mesh in meshes if isinstance(mesh, ActorMeshRecord)]
        actors = {
            actor
            for mesh in actor_meshes
            for actor in mesh.members.values()
            if actor.can_own and (actor.proc.pid or not actor.proc.unresponsive)
        }
        has_newcomers = not self._round or not actors <= self._actors
        if self._is_quiet and not has_newcomers:
            self._end(agent_pb2.FINISH_STEP_END)
            return
        self._actors |= actors
        self._awaited = {actor.proc for actor in actors}
        if not self._round and self._sender:
            self._awaited.add(self._sender)
        self._round, self._is_quiet = self._round + 1, True
        self._command = Finish(
            stop=self.mesh.id,
            round=self._round,
            step=agent_pb2.FINISH_STEP_BEGIN if has_newcomers else agent_pb2.FINISH_STEP_WAIT,
            actor_meshes=[mesh.id for mesh in actor_meshes],
            inside=_procs_of(meshes),
            refusal=failures.stopped(
                self.mesh.name, self.stop.reason, of_procs=isinstance(self.mesh, ProcMeshRecord)
            ),
        )
        self._effects.tell(list(self._awaited), ProcCommand(finish=self._command))
        if not self._awaited:
            self._end(agent_pb2.FINISH_STEP_END)

    def _skip_unstarted(self) -> None:
        """Give up on procs that have not even joined. Whoever sent to one still waits for it."""
        for proc in [each for each in self._awaited if not each.pid and each.mesh.owner]:
            proc.unresponsive = True
            self.stop_waiting_for(proc)

    def _give_up(self) -> None:
        patience = self.stop.patience
        if patience.must_finish:
            self._alerts.say(
                f"gave up on {self._busy() or self._silent_members()}, because no message has "
                f"finished for {patience.drain_seconds:g} s (MESH_STOP_TIMEOUT)",
                self.mesh,
                fails_script=True,
            )
        elif self._round == 1 and self._sender in self._awaited:
            self._alerts.say(
                f"the stop of {self.mesh.name!r} dropped messages that were still on their way",
                self.mesh,
            )
        patience.drain_seconds = min(patience.drain_seconds, _AFTER_GIVING_UP_SECONDS)
        self._end(agent_pb2.FINISH_STEP_GIVE_UP)

    def _end(self, step: "agent_pb2.FinishStep.ValueType") -> None:
        then, self._then = self._then, None
        procs = {actor.proc for actor in self._actors if actor.can_fail} | self._awaited
        self._awaited = set()
        for name in ("give up", "start"):
            self._timers.pop(name).cancel()
        self._command.step = step
        self._effects.tell(list(procs), ProcCommand(finish=self._command))
        if then:
            then(self.stop)

    def _explain(self) -> None:
        """Say once what a clean stop is waiting for, as soon as that is known.

        Hundreds of procs take long to exit, so those are named only when none of them moves on.
        """
        if not self.stop.patience.must_finish:
            return
        now = self._clock.time()
        if (silent := self._silent_members()) != self._silent:
            self._silent, self._silent_since = silent, now
        if busy := self._busy():
            advice = " Mark a loop that never ends with @endpoint(daemon=True)."
            advice = advice if self._waits_for_users_code() else ""
            self._alerts.say(f"waiting for {busy}. Ctrl-C gives up.{advice}", self.mesh)
        elif now - self._silent_since >= _STUCK_SECONDS:
            self._alerts.say(f"waiting for {silent}. Ctrl-C gives up.", self.mesh)
        else:
            self._set_timer("explain", 1.0, self._explain)

    def _busy(self) -> str:
        """Name the methods that are waited for."""
        return self._name(
            lambda member: (
                f"{member.waiting_for}() in"
                if isinstance(member, ActorRecord) and member.waiting_for
                else ""
            )
        )

    def _waits_for_users_code(self) -> bool:
        """Whether some busy actor neither runs on a feature's auxiliary procs, nor owns them."""
        return any(
            not any(each.procs.is_auxiliary for each in (mesh, *actor.owned.values()))
            for mesh in meshes_under(self.mesh)
            if isinstance(mesh, ActorMeshRecord)
            for actor in mesh.members.values()
            if actor.waiting_for and actor.phase < Phase.GONE
        )

    def _silent_members(self) -> str:
        """Name the cleanups, exits and replies that are waited for."""

        def awaited(member: ProcRecord | ActorRecord) -> str:
            is_actor = isinstance(member, ActorRecord)
            if member.phase is Phase.CLEANING:
                return "the cleanup of" if is_actor else "the exit of"
            return "a reply from" if is_actor and member.proc in self._awaited else ""

        return self._name(awaited) or "messages on their way"

    def _name(self, awaited: Callable[[ProcRecord | ActorRecord], str]) -> str:
        """Name the members of which something is `awaited`, in at most three groups."""
        groups: dict[tuple[str, str], list[int]] = {}
        for mesh in meshes_under(self.mesh):
            for member in mesh.members.values():
                if member.phase < Phase.GONE and (what := awaited(member)):
                    groups.setdefault((what, mesh.name), []).append(rank_of(member))
        return " and ".join(
            f"{what} {failures.name_ranks(ranks)} of {name!r}"
            for (what, name), ranks in list(groups.items())[:3]
        )

    def _set_timer(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        if timer := self._timers.get(name):
            timer.cancel()
        self._timers[name] = self._clock.call_later(seconds, action)


def _procs_of(meshes: list[AnyMesh]) -> list[ProcSet]:
    """Return the procs that these meshes are on. Several on one proc mesh count as all of it."""
    found: dict[int, ProcSet] = {}
    for mesh in meshes:
        ranks = None if mesh.procs.id in found else shape_to_proto(mesh.shape)
        found[mesh.procs.id] = ProcSet(mesh=mesh.procs.id, ranks=ranks)
    return list(found.values())
