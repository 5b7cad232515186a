"""Sends one call: checks and pickles its arguments, waits for room, and gives it to the router."""

import functools
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CALL, Frame
from mesh_client.calls import hooks, port_holders, scatter
from mesh_client.calls.actor_ref import ActorRef
from mesh_client.calls.collectors import Collector
from mesh_client.calls.scope import ProcContext, Scope
from mesh_server.agent.router import Payload
from mesh_server.agent.routes import MeshView, Target
from mesh_server.model.shape import Shape
from mesh_server.transport.codec import ForReceivers, encode_call

_MAX_CHECKED_FORMS = 256
_GATHER = Frame(gather=True).SerializeToString()
_FOLLOW_UP = Frame(follow_up=True).SerializeToString()
_random = random.Random()  # Our own, so that `choose` leaves the user's seeded sequence alone.


class SpecialArgumentError(TypeError):
    """Lets a feature take over a send. Raise it from the `__reduce__` of an argument."""

    def resend(self, actors: ActorRef, send: Callable[[], None]) -> None:
        """Call `send` in such a way that the argument can be pickled for `actors`."""
        raise self

    def respawn(self, planned: ActorRef, spawn: Callable[[], ActorRef]) -> ActorRef:
        """Do the same for a constructor, and return what `spawn` does. `planned` has no id yet."""
        raise self


class EndpointSender:
    """Sends messages to one method of some actors. It is the working part of an `Endpoint`."""

    opens_streams = False

    def __init__(
        self, actors: ActorRef, name: str, takes_port: bool, timeout: float | None = None
    ) -> None:
        self.actors = actors
        self.name = name
        self.takes_port = takes_port
        """Whether the method is given a `Port` as its first argument, and replies through it."""
        self.timeout = timeout
        self.job = actors.info.job
        self.title = f"{actors.info.name}.{name}"
        self.method = actors.info.interface.methods[name]
        way = name, takes_port, self.opens_streams
        self._checked = actors.info.interface.checked.setdefault(way, set())
        head = Frame(kind=FRAME_KIND_CALL, endpoint=name, response_port=takes_port)
        head.daemon = bool(self.method.options and self.method.options.daemon)
        self._head = head.SerializeToString()

    def send(
        self,
        here: Scope,
        target: Target,
        call: Collector | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        items: Sequence[Payload] = (),
    ) -> None:
        """Send to the ranks of `target`. Their replies go to `call`, if there is one."""
        ports_before, view = port_holders.latest, target.route.view
        form = (len(args), *kwargs) if kwargs else len(args)
        if form not in self._checked:
            self.check_arguments(args, kwargs)
            if len(self._checked) < _MAX_CHECKED_FORMS:
                self._checked.add(form)
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is scatter.PerRank:
                (args, kwargs), items = scatter.split(args, kwargs, target.shape.extent)
                break
        try:
            payload = encode_call(args, kwargs, target)
        except TypeError as error:
            if not isinstance(error.__cause__, SpecialArgumentError):
                raise
            again = functools.partial(self.send, here, target, call, args, kwargs, items)
            error.__cause__.resend(ActorRef(self.actors.info, target.shape), again)
            return
        router, timeout = here.ctx.router, self.timeout
        if target.account.maybe_full:
            began = time.monotonic()
            if not self.wait_for_credit(here, target):
                self._time_out_unsent(call)
                return
            timeout = timeout and timeout - (time.monotonic() - began)
        head = self._head + _GATHER if call and call.gathers else self._head
        if here.ctx.has_stopping_actors and here.is_accepted_work():
            head += _FOLLOW_UP
            here.ctx.follow_ups += 1
        if observed := hooks.on_send and self._run_hooks(target, call):
            head += observed.frame.SerializeToString()
        if type(payload) is ForReceivers:
            if view is not target.route.view:  # A proc may have been replaced meanwhile.
                payload = encode_call(args, kwargs)
            elif call:
                self._learn_classes(target, view, call, payload.classes)
        failure = router.send(target, head, payload, call, items)
        if port_holders.latest != ports_before and not failure:
            port_holders.tell_callers(here.ctx, ports_before, target)
        if call is None:
            if observed:
                observed.end("lost" if failure else "sent")
            if failure:
                raise here.ctx.failures.error(failure)
        elif timeout is not None:
            call.expire_in(timeout, self.timeout)

    def pick_one(self, ctx: ProcContext) -> Target:
        """Return one of the actors, at random among those that are not known to have ended."""
        everyone = self.actors.target(ctx)
        lost = everyone.lost_ranks(everyone.route.view)
        alive = [rank for rank in everyone.ranks if rank not in lost] if lost else None
        rank = _random.choice(alive or everyone.ranks)
        return Target(everyone.route, everyone.actor_mesh, Shape.single(rank), everyone.whole)

    def check_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise `TypeError` if the arguments, or this way of calling, do not fit the method."""
        if self.method.yields and not self.opens_streams:
            raise TypeError(f"{self.title} yields; read its items with iter, or iter_all")
        if self.method.yields is False and self.opens_streams:
            raise TypeError(f"{self.title} does not yield; use call or call_one on it")
        supplied = (None, None) if self.takes_port else (None,)
        try:
            self.method.signature.bind(*supplied, *args, **kwargs)
        except TypeError as error:
            class_name = self.actors.info.interface.class_name
            raise TypeError(f"{class_name}.{self.name}(): {error}") from None

    def wait_for_credit(self, here: Scope, target: Target) -> bool:
        """Block until the mailboxes of `target` have room. False if the timeout passes first."""
        actor = here.actor if here.actor and here.actor.is_on_its_thread() else None
        outer, limit = (
            actor and actor.blocked_on,
            math.inf if self.timeout is None else self.timeout,
        )
        try:
            if actor:
                actor.blocked_on = target
            return here.ctx.router.wait_for_credit(
                target, here.sender, self.actors.info.name, limit
            )
        finally:
            if actor:
                actor.blocked_on = outer

    def _describe(self, target: Target, call: Collector | None) -> hooks.Send:
        mesh_name, ranks = self.actors.info.name, len(target.ranks)
        return hooks.Send(mesh_name, self.name, self.method.options, ranks, call is not None)

    def _run_hooks(self, target: Target, call: Collector | None) -> hooks.Send:
        observed = self._describe(target, call)
        for hook in hooks.on_send:
            hook(observed)
        if call:
            call.observed = observed
        return observed

    def _learn_classes(
        self, target: Target, view: MeshView, call: Collector, classes: list[str]
    ) -> None:
        """Once every rank has answered the call, later ones need only name its classes."""

        def on_end(ending: hooks.Ending) -> None:
            for class_id in new if ending == "ok" else ():
                target.note_class(class_id, view)

        if new := [each for each in classes if not target.has_class(each)]:
            call.observed = call.observed or self._describe(target, call)
            call.observed.on_end.register(on_end)

    def _time_out_unsent(self, call: Collector | None) -> None:
        if call is None:
            raise TimeoutError(f"{self.title} had no room for a message within {self.timeout} s")
        call.expire_in(0, self.timeout)

    def __reduce__(self) -> tuple[object, ...]:
        return EndpointSender, (self.actors, self.name, self.takes_port, self.timeout)
