"""A proc's part in a stop: it finds out when its actors have finished their work, and says so.

The coordinator's part is `mesh_server/coordinator/state/finishing.py`. The mailboxes are polled
while a stop lasts, so that messages pay nothing for this at other times.
"""

import asyncio
import logging
import time
from typing import cast

from mesh_api.v1 import agent_pb2
from mesh_api.v1.agent_pb2 import Finish, Finished, Notice, ProcEvent, Work
from mesh_client.actors.awaited import waits_of
from mesh_client.actors.runner import ActorRunner
from mesh_client.calls.collectors import Collector
from mesh_client.calls.scope import ProcContext
from mesh_server.agent.flush import flush
from mesh_server.agent.mailbox import Message, Standing, StreamCall
from mesh_server.model.failures import stopped
from mesh_server.model.limits import CONSTRUCTOR_SECONDS, STOP_SECONDS
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_from_proto

_LONGEST_POLL_SECONDS = 0.05
_EXPLAIN_SECONDS = 0.25  # A shorter wait is not reported.
_BLOCKING_SECONDS = 0.5  # What a message that is not waited for still gets, unless it is a daemon.
_LAST_FLUSH_SECONDS = 0.2

_log = logging.getLogger("actormesh")


class _StoppingActor:
    """Follows one actor from the moment that a stop reaches it."""

    def __init__(self, actor: ActorRunner) -> None:
        self.actor = actor
        self.is_given_up = False
        self.meshes = {actor.mesh, actor.ctx.proc.id.mesh}
        """The meshes whose stops wait for this actor."""
        self._began = time.monotonic()
        self._blocker: tuple[Message | None, float] = None, 0.0
        self._watch: asyncio.Task[None] | None = None

    def watch(self) -> asyncio.Task[None] | None:
        """Return a task that ends when the actor is idle, or None if it is idle now."""
        if self._watch is None or self._watch.done():
            tasks = self.actor.ctx.proc.tasks
            self._watch = tasks.start(self._until_idle()) if self._waited_for() else None
        return self._watch

    async def _until_idle(self) -> None:
        actor, emit, began = self.actor, self.actor.ctx.proc.emit, time.monotonic()
        progress, reported, pause = actor.mailbox.progress, "", 0.001
        while method := self._waited_for():
            if method != reported and time.monotonic() - began > _EXPLAIN_SECONDS:
                emit(ProcEvent(waiting_for=Work(actor_mesh=actor.mesh, method=method)))
                reported = method
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_POLL_SECONDS))
            if progress != actor.mailbox.progress:
                progress = actor.mailbox.progress
                emit(ProcEvent(progress=actor.mesh))
        if reported and not actor.has_ended:
            emit(ProcEvent(waiting_for=Work(actor_mesh=actor.mesh)))

    def _waited_for(self) -> str:
        """Return the name of the first method that the stop waits for, or "" if there is none."""
        actor, mailbox = self.actor, self.actor.mailbox
        if actor.has_ended:
            return ""
        self._break_self_waits()
        is_closed, unfinished = mailbox.admits == (), mailbox.unfinished()
        waited = [
            message
            for message in unfinished
            if not _is_optional(message) and (is_closed or message.standing != Standing.LATE)
        ]
        if not actor.is_constructed:
            is_early = time.monotonic() - self._began < CONSTRUCTOR_SECONDS and not self.is_given_up
            return "__init__" if waited or is_early else ""
        if not waited and time.monotonic() - self._began < _BLOCKING_SECONDS:
            excused = (each for each in unfinished if each.standing != Standing.CUT_OFF)
            waited = [each for each in excused if _is_optional(each) and not each.frame.daemon][:1]
        waited = waited or self._closing_streams()
        if not waited:
            return "__supervise__" if actor.is_supervising and not self.is_given_up else ""
        if waited[-1] not in mailbox.running:
            self._clear_the_way(unfinished)
        return waited[0].frame.endpoint

    def paused_streams(self) -> list[StreamCall]:
        """Return the streams that can be closed without interrupting anything."""
        running = self.actor.mailbox.running.copy()
        streams = (each for each in running if isinstance(each, StreamCall))
        return [
            each for each in streams if not each.is_in_step and each.standing < Standing.CUT_OFF
        ]

    def _closing_streams(self) -> list[Message]:
        """Return the streams whose `finally` blocks are running, or have nothing in their way."""
        paused, blocker = self.paused_streams(), self.actor.blocker()
        is_free = blocker is None or blocker in paused
        return [each for each in paused if each.is_abandoned and is_free]

    def _break_self_waits(self) -> None:
        """Keep a stop from waiting for code that waits for that stop.

        A message is cut off. A failure handler cannot be, so its wait ends instead.
        """
        for stop in self.actor.owned.stops.copy():
            if stop.is_awaited and stop.mesh in self.meshes:
                if stop.message:
                    stop.message.excuse()
                elif self.actor.is_supervising:
                    stop.end_wait()

    def _clear_the_way(self, unfinished: list[Message]) -> None:
        """Cut off an excused message that holds up the queue or, if it stays, the queue."""
        actor, blocker, now = self.actor, self.actor.blocker(), time.monotonic()
        if blocker is None or not blocker.is_excused:
            return
        if self._blocker[0] is not blocker:
            self._blocker = blocker, now
        queued = [message for message in unfinished if message not in actor.mailbox.running]
        if now - self._blocker[1] > STOP_SECONDS:
            actor.cut_off(queued)
        elif now - self._blocker[1] > _BLOCKING_SECONDS:
            actor.cut_off([*(message for message in queued if message.is_excused), blocker])


class Finisher:
    """Carries out one proc's `finish`, `drain` and `excuse` commands, on the I/O loop."""

    def __init__(self, ctx: ProcContext) -> None:
        self._ctx = ctx
        self._stopping: dict[int, _StoppingActor] = {}
        self._rounds: dict[int, asyncio.Task[None]] = {}
        self._excusing: asyncio.Task[None] | None = None
        self._follow_ups: dict[int, int] = {}
        """For each stop, the proc's count of follow-ups when it last replied."""
        ctx.proc.on_command("finish", self._on_finish)
        ctx.proc.on_command("drain", self._on_drain)
        ctx.proc.on_command("excuse", self._on_excuse)
        ctx.proc.on_command("clean_up", self._on_clean_up)

    def _mark_stopping(self, actor_mesh: int) -> _StoppingActor | None:
        """Begin to follow an actor, unless that has begun. None if the proc does not have it."""
        actor = self._ctx.proc.actors.get(actor_mesh)
        if actor is None:
            return None
        self._ctx.has_stopping_actors = True
        if self._excusing is None or self._excusing.done():
            self._excusing = self._ctx.proc.tasks.start(self._excuse_callees())
        return self._stopping.setdefault(actor_mesh, _StoppingActor(cast(ActorRunner, actor)))

    def _on_clean_up(self, actor_mesh: int) -> None:
        self._stopping.pop(actor_mesh, None)
        self._ctx.has_stopping_actors = bool(self._stopping)

    async def _excuse_callees(self) -> None:
        """While messages run, pass the excuse of each on to the calls that it waits for."""
        while actors := [
            each.actor for each in self._stopping.values() if each.actor.mailbox.running
        ]:
            for actor in actors:
                for message in [each for each in actor.mailbox.running.copy() if each.is_excused]:
                    if actor.blocked_on is not None and message is not actor.blocker():
                        continue  # The thread is blocked for another message's call.
                    for wait in waits_of(actor, message):
                        if isinstance(wait, Collector):
                            wait.give_up_waiting()
            await asyncio.sleep(_EXPLAIN_SECONDS)

    def _on_finish(self, command: Finish) -> None:
        if earlier := self._rounds.pop(command.stop, None):
            earlier.cancel()
        actors = list(filter(None, map(self._mark_stopping, command.actor_meshes)))
        reason = command.refusal.stop_reason
        for each in actors:
            each.meshes.add(command.stop)
            mailbox = each.actor.mailbox
            if mailbox.admits != ():
                mailbox.refusal = mailbox.refusal or stopped(each.actor.name, reason)
                if command.step == agent_pb2.FINISH_STEP_BEGIN:
                    mailbox.admits = None
                else:
                    mailbox.admit_only({procs.mesh for procs in command.inside})
        if command.step in (agent_pb2.FINISH_STEP_BEGIN, agent_pb2.FINISH_STEP_WAIT):
            self._rounds[command.stop] = self._ctx.proc.tasks.start(self._reply(command, actors))
            return
        self._follow_ups.pop(command.stop, None)
        is_giving_up = command.step == agent_pb2.FINISH_STEP_GIVE_UP
        for each in actors:
            each.is_given_up |= is_giving_up
            mailbox, paused = each.actor.mailbox, [] if is_giving_up else each.paused_streams()
            for stream in paused:
                mailbox.fail(stream)
                mailbox.abandon(stream)
            messages = [one for one in mailbox.unfinished() if one not in paused]
            each.actor.cut_off(one for one in messages if is_giving_up or _is_optional(one))
        if is_giving_up and actors:
            self._ctx.proc.tasks.start(self._name_what_is_in_transit(command, actors[0].actor))

    async def _name_what_is_in_transit(self, command: Finish, sender: ActorRunner) -> None:
        if not await flush(self._ctx.router, _ranks_inside(command), _LAST_FLUSH_SECONDS):
            _log.warning("the stop gave up while messages of %s were on their way", sender.title)

    async def _reply(self, command: Finish, actors: list[_StoppingActor]) -> None:
        ctx, is_first = self._ctx, command.step == agent_pb2.FINISH_STEP_BEGIN
        busy = [task for each in actors if (task := each.watch())]
        if busy and not is_first:
            await asyncio.wait(busy)
        inside = _ranks_inside(command)
        if is_first:
            routes = [route for route in ctx.router.routes.all() if route.mesh in inside]
            has_sent = any(route.sent > route.arrived for route in routes)
        else:
            has_sent = self._follow_ups.get(command.stop) != ctx.follow_ups
        self._follow_ups[command.stop] = ctx.follow_ups
        if has_sent:
            await flush(ctx.router, inside, None)
        is_quiet = not (has_sent or (is_first and busy))
        finished = Finished(stop=command.stop, round=command.round, is_quiet=is_quiet)
        ctx.proc.emit(ProcEvent(finished=finished))
        del self._rounds[command.stop]
        if not actors:  # It is only the stop's sender, and hears no more of it.
            del self._follow_ups[command.stop]

    def _on_drain(self, notice: Notice) -> None:
        if stopping := self._mark_stopping(notice.mesh):
            mailbox = stopping.actor.mailbox
            mailbox.refusal, mailbox.admits = notice.failure, ()
            self._ctx.proc.tasks.start(self._drain(stopping))

    async def _drain(self, stopping: _StoppingActor) -> None:
        """Report an idle actor, once what it has sent to its own meshes has arrived."""
        if busy := stopping.watch():
            await asyncio.wait([busy])
        actor, proc = stopping.actor, self._ctx.proc
        await flush(proc.router, dict.fromkeys(actor.owned.proc_meshes), STOP_SECONDS)
        proc.emit(ProcEvent(drained=actor.mesh))

    def _on_excuse(self, actor_mesh: int) -> None:
        if mailbox := self._ctx.proc.mailboxes.by_mesh.get(actor_mesh):
            for message in mailbox.unfinished():
                message.excuse()


def _is_optional(message: Message) -> bool:
    """Whether a stop goes on without this message, once the other work is finished."""
    return message.is_excused or not message.is_plain  # Only its reader can end a stream.


def _ranks_inside(command: Finish) -> dict[int, Shape | None]:
    """Return the ranks of each proc mesh that a stop covers. None stands for all."""
    return {
        procs.mesh: shape_from_proto(procs.ranks) if procs.HasField("ranks") else None
        for procs in command.inside
    }
