"""One replica as one holder sees it: whether it lives, its work, and whose turn it is to send."""

import collections
from collections.abc import Callable
from typing import NamedTuple, Protocol

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_WATCH, Frame
from mesh_api.v1.supervision_pb2 import WaitReadyRequest, WaitReadyResponse
from mesh_client.calls.actor_ref import ActorRef
from mesh_client.calls.future import Future, when_done
from mesh_client.calls.scope import ProcContext
from mesh_client.calls.sender import EndpointSender
from mesh_server.model.wire import shape_to_proto

UNKNOWN = -1
"""The generation of a replica of which the coordinator has not yet told this proc."""


class Request(Protocol):
    """A request that a replica has yet to finish."""

    is_wanted: bool
    """False once its caller has cancelled it, or its deadline has passed."""


class Replica:
    """Follows the life of a replica. Change it only under its balancer's lock.

    Args:
        on_started: Called, on any thread, when its constructors have returned or one has failed.
    """

    def __init__(
        self, ctx: ProcContext, replica_id: int, actors: ActorRef, on_started: Callable[[], None]
    ) -> None:
        self.id = replica_id
        self.actors = actors
        self.target = actors.target(ctx)
        self.generation = UNKNOWN
        """The sum of its ranks' generations, so it rises whenever one is replaced."""
        self.failure: Failure | None = None
        self.is_starting = True
        self.is_member = True
        self.requests: set[Request] = set()
        """This proc's unfinished requests. Any thread may add or discard one, without the lock."""
        self.others_requests = 0
        self.turn = Turn() if len(self.target.ranks) > 1 else None
        self._ctx = ctx
        self._on_started = on_started
        self._started: Future[WaitReadyResponse] | None = None
        self._seen: object = None
        self._senders: dict[str, EndpointSender] = {}

    @property
    def is_live(self) -> bool:
        """Whether it is in the pool, and either running or on its way."""
        return self.is_member and self.failure is None

    def sender(self, endpoint: str, timeout: float | None) -> EndpointSender:
        """Return what sends to an endpoint of all its ranks. Any thread may call."""
        sender = self._senders.get(endpoint)
        if sender is None or sender.timeout != timeout:
            options = self.actors.info.interface.methods[endpoint].options
            takes_port = bool(options and options.response_port)
            sender = EndpointSender(self.actors, endpoint, takes_port, timeout)
            self._senders[endpoint] = sender
        return sender

    def refresh(self) -> bool:
        """Catch up with what this proc has heard of the replica. False if that is nothing new."""
        target = self.target
        started = self._started if self._started and self._started.done() else None
        now = target.route.version, target.account.stopped, started
        view = target.route.view
        if now == self._seen or not (view.name or view.ended):
            return False
        self._seen = now
        lost = target.account.stopped or next(iter(target.lost_ranks(view).values()), None)
        generation = sum(view.proc(rank).generation for rank in target.ranks)
        if generation != self.generation:
            self.generation, self.failure, self.is_starting = generation, lost, True
            self._watch()
        elif started:
            self.failure, self.is_starting = lost or _failure_of(started), False
        else:
            self.failure = lost
        return True

    def _watch(self) -> None:
        """Ask to hear when the present actors have started, and when one of them ends."""
        ctx, shape = self._ctx, shape_to_proto(self.actors.shape)
        ctx.router.post(self.target, Frame(kind=FRAME_KIND_WATCH))
        request = WaitReadyRequest(mesh=self.actors.info.mesh, ranks=shape)
        self._started = ctx.start(lambda: ctx.proc.coordinator.supervision.WaitReady(request))
        when_done(self._started, lambda: ctx.proc.loop.call_soon_threadsafe(self._on_started))


def _failure_of(started: Future[WaitReadyResponse]) -> Failure | None:
    """If the coordinator has gone, the end of the route says so."""
    if started.exception() or not started.get().HasField("failure"):
        return None
    return started.get().failure


class Step(NamedTuple):
    """A frame that resumes or closes a stream. It waits for the turn, and its sender does not."""

    frame: Frame


class Turn:
    """The right to send to a replica of several ranks, which one request has at a time.

    A holder keeps the turn until another wants it, and gives it back once its requests have
    arrived. So every rank's mailbox has all the requests in one order, as collectives need. Each
    later step of a stream takes the turn too, as a `Step`.
    """

    def __init__(self) -> None:
        self._is_held = self._is_asked_for = self._is_wanted = False
        self._admitted: collections.deque[object] = collections.deque()
        """The requests that will be sent before the turn goes back."""
        self._waiting: list[object] = []

    @property
    def is_in_use(self) -> bool:
        """Whether a request or a step has yet to be sent."""
        return bool(self._admitted or self._waiting)

    def is_for(self, request: object) -> bool:
        """Whether this request may be sent now."""
        return bool(self._admitted) and self._admitted[0] is request

    def enter(self, request: object) -> bool:
        """Queue a request. Returns whether the directory must be asked for the turn."""
        if self._is_held and not self._is_wanted:
            self._admitted.append(request)
            return False
        self._waiting.append(request)
        must_ask, self._is_asked_for = not self._is_asked_for, True
        return must_ask

    def leave(self, request: object) -> None:
        """Drop a request that has been sent, or never will be."""
        if request in self._admitted:
            self._admitted.remove(request)
        elif request in self._waiting:
            self._waiting.remove(request)

    def on_granted(self, is_wanted: bool) -> None:
        """Take the turn, for all the requests that wait."""
        self._is_held, self._is_asked_for, self._is_wanted = True, False, is_wanted
        waiting, self._waiting = self._waiting, []
        self._admitted.extend(waiting)

    def next_step(self) -> Step | None:
        """Take the step that may be sent now, if there is one."""
        if self._admitted and isinstance(step := self._admitted[0], Step):
            self._admitted.popleft()
            return step
        return None

    def on_wanted(self) -> None:
        """Admit no more requests, since another holder waits."""
        self._is_wanted = True

    def give_up_if_due(self) -> bool:
        """Stop holding the turn if it is wanted and no longer used, and return whether so."""
        if is_due := self._is_held and self._is_wanted and not self._admitted:
            self._is_held = False
        return is_due
