"""An endpoint of an actor mesh, and the adverbs that send to it."""

import copy
import functools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypeVar

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_CALL, Frame
from mesh_client.actors.actor import Interface, Propagate
from mesh_client.calls import scatter
from mesh_client.calls.collectors import All, Collector, Each, One, Settled
from mesh_client.calls.future import Future
from mesh_client.calls.scope import ProcContext, Scope, scope_in
from mesh_client.telemetry import switch
from mesh_client.value_mesh import ValueMesh
from mesh_server.agent.routes import Target
from mesh_server.model.shape import Shape
from mesh_server.transport.codec import encode_call

P = ParamSpec("P")
R = TypeVar("R")
Direct = TypeVar("Direct")

_MAX_CHECKED_FORMS = 256
_GATHER = Frame(gather=True).SerializeToString()
_chance = random.Random()  # Our own, so that `choose` leaves the user's seeded sequence alone.


class ActorMeshInfo(NamedTuple):
    """All that a handle knows of its actor mesh, beside its shape."""

    job: str
    proc_mesh: int
    mesh: int
    name: str
    whole: Shape
    interface: Interface
    procs: int = 1
    """The size of the whole proc mesh."""


class ActorRef:
    """Some ranks of an actor mesh, with the target by which the calling proc last reached them."""

    __slots__ = ("_cached", "address", "shape")

    def __init__(self, address: ActorMeshInfo, shape: Shape) -> None:
        self.address = address
        self.shape = shape
        self._cached: tuple[ProcContext, Target] | None = None

    def target(self, ctx: ProcContext) -> Target:
        """Return the target for these ranks, as seen from `home`."""
        cached = self._cached
        if cached is None or cached[0] is not ctx:
            target = ctx.router.target(
                self.address.proc_mesh, self.address.mesh, self.shape, self.address.whole
            )
            self._cached = cached = ctx, target
        return cached[1]

    def __reduce__(self) -> tuple[object, ...]:
        return ActorRef, (self.address, self.shape)


class Detour(TypeError):
    """Raised while pickling an argument that can travel only with some help."""

    def resend(self, reach: ActorRef, send: Callable[[], None]) -> None:
        """Call `send` in such a way that the argument can be pickled for `reach`."""
        raise self


class Endpoint(Generic[P, R, Direct]):
    """One endpoint of every actor in a mesh. Messages from one sender run in the order sent.

    Each adverb checks and copies its arguments before it returns, and blocks only while an
    actor's mailbox is full of this proc's messages.
    """

    def __init__(
        self,
        reach: ActorRef,
        name: str,
        response_port: bool,
        timeout: float | None = None,
        propagate: Propagate = None,
    ) -> None:
        self._propagate = propagate
        self._reach = reach
        self._name = name
        self._response_port = response_port
        self._timeout = timeout
        self._job = reach.address.job
        self._what = f"{reach.address.name}.{name}"
        self._checked = reach.address.interface.checked.setdefault((name, response_port), set())
        head = Frame(kind=FRAME_KIND_CALL, endpoint=name, response_port=response_port)
        self._head = head.SerializeToString()

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Call every actor. Fails as soon as one does, even if the others are stuck."""
        here = scope_in(self._job)
        call = All(here.ctx, self._reach.target(here.ctx), self._what)
        self._send(here, call.target, call, args, kwargs)
        return call.future

    def call_settled(
        self, /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[ValueMesh[R | Exception]]:
        """Call every actor that is alive, and give each rank's value or exception."""
        here = scope_in(self._job)
        call = Settled(here.ctx, self._reach.target(here.ctx), self._what)
        self._send(here, call.target, call, args, kwargs)
        return call.future

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call the mesh's only actor. `ValueError` if it has more."""
        here = scope_in(self._job)
        target = self._reach.target(here.ctx)
        if len(target.ranks) != 1:
            raise ValueError(
                f"call_one needs one actor, but {self._what} has {target.shape.extent}; "
                "slice the mesh, or use call or choose"
            )
        call = One(here.ctx, target, self._what)
        self._send(here, target, call, args, kwargs)
        return call.future

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call one actor, picked at random among those that are not known to have ended."""
        here = scope_in(self._job)
        call = One(here.ctx, self._pick(here.ctx), self._what)
        self._send(here, call.target, call, args, kwargs)
        return call.future

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Future[R]]:
        """Call every actor, and give a future for each answer in the order that they arrive."""
        here = scope_in(self._job)
        call = Each(here.ctx, self._reach.target(here.ctx), self._what)
        self._send(here, call.target, call, args, kwargs)
        return iter(call.futures)

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Send to every actor, and expect no answer. An exception there fails that actor.

        Raises `SupervisionError`, and sends nothing, if one of them is known to have ended.
        """
        here = scope_in(self._job)
        self._send(here, self._reach.target(here.ctx), None, args, kwargs)

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Call every actor, and return the result with its tensors left there, distributed.

        The endpoint's `propagate` gives their shapes. Without one, this waits to learn them.
        """
        from mesh_client.tensor import functions  # It loads torch.

        mark = self._reach.address.interface.methods[self._name].mark
        return functions.rref(self, mark.propagator() if mark else self._propagate, args, kwargs)

    @functools.cached_property
    def _outlines(self) -> dict[object, Any]:
        """The shapes that `rref` has learnt."""
        return {}

    def options(self, *, timeout: float | None = None) -> Self:
        """Return this endpoint with a deadline, in seconds, for each call.

        At the deadline the call is cancelled, and its `TimeoutError` names the silent ranks.
        """
        if timeout is not None and not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be a finite number of seconds, not {timeout!r}")
        other = copy.copy(self)
        other._timeout = timeout
        return other

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Direct:
        """Refuse. Only inside the actor, through `self`, is an endpoint a plain method."""
        raise RuntimeError(
            f"{self._what} is an endpoint; use call, call_one, choose, stream or broadcast on it"
        )

    def __reduce__(self) -> tuple[object, ...]:
        options = self._response_port, self._timeout, self._propagate
        return Endpoint, (self._reach, self._name, *options)

    def __repr__(self) -> str:
        return f"Endpoint({self._what}, {self._reach.shape.extent})"

    def _pick(self, ctx: ProcContext) -> Target:
        everyone = self._reach.target(ctx)
        doomed = ctx.router.doomed(everyone)
        alive = [rank for rank in everyone.ranks if rank not in doomed] if doomed else None
        rank = _chance.choice(alive or everyone.ranks)
        return ctx.router.target(
            everyone.route.mesh, everyone.actor_mesh, Shape.single(rank), everyone.whole
        )

    def _send(
        self,
        here: Scope,
        target: Target,
        call: Collector | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        items: Sequence[Any] = (),
    ) -> None:
        form = (len(args), *kwargs) if kwargs else len(args)
        if form not in self._checked:
            self._check(form, args, kwargs)
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is scatter.PerRank:
                (args, kwargs), items = scatter.split(args, kwargs, len(target.ranks))
                break
        try:
            payload, router = encode_call(args, kwargs), here.ctx.router
        except TypeError as error:
            if not isinstance(error.__cause__, Detour):
                raise
            again = functools.partial(self._send, here, target, call, args, kwargs, items)
            error.__cause__.resend(ActorRef(self._reach.address, target.shape), again)
            return
        timeout = self._timeout
        if target.account.full:
            deadline = time.monotonic() + (math.inf if timeout is None else timeout)
            if not router.wait_for_credit(target, here.sender, self._reach.address.name, deadline):
                self._expire_unsent(call)
                return
            timeout = None if timeout is None else deadline - time.monotonic()
        head = self._head + _GATHER if call and call.gathers else self._head
        recorder = switch.active
        via = recorder.sending(router, self._reach.address, self._name) if recorder else router
        failure = via.send(target, head, payload, call, items)
        if call is None:
            if failure:
                raise here.ctx.failures.error(failure)
        elif timeout is not None:
            call.expire_in(timeout, self._timeout)

    def _expire_unsent(self, call: Collector | None) -> None:
        if call is None:
            raise TimeoutError(f"{self._what} had no room for a message within {self._timeout} s")
        call.expire_in(0, self._timeout)

    def _check(self, form: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        interface = self._reach.address.interface
        supplied = (None, None) if self._response_port else (None,)
        try:
            interface.methods[self._name].signature.bind(*supplied, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{interface.class_name}.{self._name}(): {error}") from None
        if len(self._checked) < _MAX_CHECKED_FORMS:
            self._checked.add(form)
