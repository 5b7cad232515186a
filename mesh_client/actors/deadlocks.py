"""Finds actors that wait for each other in a cycle, on any hosts.

An actor that has been held up by one call for a second sends a probe after that call. Where the
call is itself waiting, the probe is passed on. If it comes back, the wait can never end: the call
fails with an error that lists the cycle. A cycle through a full mailbox is no fault of the
program's, so that sender's window is doubled instead.
"""

import logging
import time
from typing import cast

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_PROBE, FRAME_KIND_WIDEN, Frame, Wait
from mesh_client.actors.awaited import sources_awaited_by, waits_of
from mesh_client.actors.runner import ActorRunner
from mesh_client.calls.collectors import Collector, EachReply
from mesh_client.calls.mesh_waits import MeshWait, PendingStart, PendingStop
from mesh_client.calls.receiver import Inbox
from mesh_client.calls.scope import ProcContext
from mesh_server.agent.mailbox import Message, StreamCall
from mesh_server.agent.peers import Peer
from mesh_server.agent.router import PROBE_SECONDS
from mesh_server.agent.routes import Target
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import STALL_SECONDS
from mesh_server.model.recent import Recent
from mesh_server.model.shape import Shape
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.wakeup import Wakeup

_STOP = 2**63
"""The `call_id` of a wait for a stop."""
_START = _STOP + 1
"""The `call_id` of a wait for constructors."""

_DAEMON_SCANS = 3  # In how many scans in a row a daemon holds up a message, before that is said.

_log = logging.getLogger("actormesh")

_Followed = Collector | MeshWait | Target


class DeadlockDetector:
    """Sends, passes on and judges the probes of one proc, on the I/O loop."""

    def __init__(self, ctx: ProcContext) -> None:
        self._ctx = ctx
        self._ages: dict[Collector, int] = {}
        """For each call that holds up an actor, in how many scans in a row it has."""
        self._daemons: dict[Message, int] = {}
        """For each running daemon, in how many scans it has held up other messages."""
        self._passed_on: Recent[tuple[object, ...], float] = Recent(4096)
        """When each probe last went along each wait, since it may come by many paths."""
        self._credit_due: Recent[tuple[int, ProcId], int] = Recent(4096)
        loop = ctx.proc.loop
        self._scan_later = Wakeup(
            lambda scan: loop.call_soon_threadsafe(loop.call_later, PROBE_SECONDS, scan), self._scan
        )
        ctx.on_actor_wait = self._scan_later.request
        ctx.proc.on_frame_kind(FRAME_KIND_PROBE, self._on_probe)

    def _scan(self) -> None:
        """Probe long waits, ever more rarely: a new cycle is found by its newest wait."""
        ages = {}
        for actor in cast(list[ActorRunner], self._ctx.actors()):
            for wait in _needs_of(actor, actor.blocker()):
                if isinstance(wait, Collector):
                    ages[wait] = age = self._ages.get(wait, 0) + 1
                    if age > 1 and age.bit_count() == 1:
                        self._pass_on(actor, wait, [])
            if actor.blocker():  # It may yet come to await a call that a task has begun to.
                self._scan_later.request()
        self._ages = ages
        self._name_daemons_in_the_way()
        if ages:
            self._scan_later.request()

    def _name_daemons_in_the_way(self) -> None:
        """Warn once of each. A daemon may still return, so the messages behind it are kept."""
        before, self._daemons = self._daemons, {}
        for actor in cast(list[ActorRunner], self._ctx.actors()):
            daemon, mailbox = actor.blocker(), actor.mailbox
            if daemon is None or not daemon.frame.daemon or mailbox.refusal:
                continue
            queued = [each for each in mailbox.unfinished() if each not in mailbox.running]
            self._daemons[daemon] = scans = before.get(daemon, 0) + bool(queued)
            if queued and scans == _DAEMON_SCANS:
                _log.warning(
                    "%s cannot run %s() until the daemon %s() returns. To serve calls beside a "
                    "loop, use @concurrent_endpoint(daemon=True)",
                    *(actor.title, queued[0].frame.endpoint, daemon.frame.endpoint),
                )

    def _on_probe(self, peer: Peer, frame: Frame, segment: Segment | None) -> None:
        """A probe for no one actor follows a proc mesh's stop or respawn, which waits for all."""
        for actor in cast(list[ActorRunner], self._ctx.actors()):
            if frame.waits and frame.actor_mesh in (0, actor.mesh):
                self._examine(actor, peer, list(frame.waits))

    def _examine(self, actor: ActorRunner, peer: Peer, path: list[Wait]) -> None:
        mailbox, message, call_id = actor.mailbox, actor.blocker(), path[-1].call_id
        is_queued = False
        if call_id == _STOP:
            if message is None or message.is_excused:
                return
        elif call_id == _START:
            if actor.is_constructed:
                return
        elif call_id:
            found = (m for m in mailbox.unfinished() if m.call_id == call_id)
            call = next((each for each in found if each.sender.peer.id == peer.id), None)
            if call is None or call.is_excused:
                return
            is_paused = isinstance(call, StreamCall) and call.awaits_turn
            is_queued = is_paused or call not in mailbox.running
            message = message if is_queued else call
        waits = _needs_of(actor, message)
        if handler := is_queued and actor.supervisor:  # It takes no message until that has ended.
            waits += sources_awaited_by(handler)
        if len(path) == 1 and not call_id:
            self._widen_if_stalled(actor, peer, path[0], waits)
        for wait in waits:
            if isinstance(wait, _Followed):
                self._follow(actor, wait, path)

    def _follow(self, actor: ActorRunner, wait: _Followed, path: list[Wait]) -> None:
        me, step = self._ctx.proc.id, _call_id(wait)
        first = path[0]
        origin = ProcId.from_proto(first.proc), first.actor_mesh, first.call_id
        if origin != (me, actor.mesh, step):
            key, now = (origin, actor.mesh, step), time.monotonic()
            if now - self._passed_on.get(key, 0.0) > PROBE_SECONDS / 2:
                self._passed_on[key] = now
                self._pass_on(actor, wait, path)
        elif isinstance(wait, Target):
            self._ctx.router.routes.widen(wait.plan.windows, "an actor")
        elif isinstance(wait, Collector) and all(each.call_id for each in path):
            # With a wait for credit in the cycle, that sender breaks it instead.
            wait.fail(RuntimeError(f"deadlock: {'; '.join(each.text for each in path)}"))

    def _pass_on(self, actor: ActorRunner, wait: _Followed, path: list[Wait]) -> None:
        step = Wait(
            proc=self._ctx.proc.id.to_proto(), actor_mesh=actor.mesh, call_id=_call_id(wait)
        )
        target = wait if isinstance(wait, Target) else wait.target
        targets = wait.targets() if isinstance(wait, MeshWait) else [target]
        blocker = actor.blocker()
        where = f" in {blocker.frame.endpoint}()" if blocker else ""
        step.text = f"{actor.title} waits{where} for {getattr(wait, 'title', 'room')}"
        if isinstance(wait, Collector) and len(wait.waiting) < len(target.ranks):
            ranks = map(Shape.single, list(wait.waiting))
            targets = [Target(target.route, target.actor_mesh, each) for each in ranks]
        for each in targets:
            self._ctx.router.post(each, Frame(kind=FRAME_KIND_PROBE, waits=[*path, step]))

    def _widen_if_stalled(
        self, actor: ActorRunner, peer: Peer, blocked: Wait, waits: list[object]
    ) -> None:
        """Let a sender go on if the actor finishes nothing, and may be waiting for more from it."""
        key, due = (actor.mesh, peer.id), actor.mailbox.sender(peer).credit_due
        is_stalled = self._credit_due.get(key) == due and blocked.seconds >= STALL_SECONDS
        self._credit_due[key] = due
        is_open = actor.mailbox.running and not (actor.blocker() or actor.mailbox.queue)
        if is_stalled and (is_open or any(isinstance(wait, Inbox) for wait in waits)):
            peer.send(Frame(kind=FRAME_KIND_WIDEN, actor_mesh=actor.mesh, endpoint=actor.name))


def _call_id(wait: _Followed) -> int:
    if isinstance(wait, Collector):
        return wait.id
    if isinstance(wait, PendingStart):
        return _START
    return _STOP if isinstance(wait, PendingStop) else 0


def _needs_of(actor: ActorRunner, message: Message | None) -> list[object]:
    """Return all that a running message needs. Any one reply would do for a `stream`."""
    waits = waits_of(actor, message)
    return [each for each in waits if not (isinstance(each, EachReply) and len(each.waiting) > 1)]
