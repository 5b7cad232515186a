"""`Endpoint`: one method of every actor in a mesh, and the ways to call it."""

import functools
import math
from collections.abc import AsyncIterable, Iterable, Iterator
from typing import Any, Generic, ParamSpec, Self, TypeVar

from mesh_client.calls import features
from mesh_client.calls.collectors import AllReplies, EachReply, OneReply, SettledReplies
from mesh_client.calls.future import Future
from mesh_client.calls.interface import Propagate
from mesh_client.calls.scope import scope_in
from mesh_client.calls.sender import EndpointSender
from mesh_client.calls.stream import Stream, StreamSender, open_stream
from mesh_client.value_mesh import ValueMesh

P = ParamSpec("P")
R = TypeVar("R")
Direct = TypeVar("Direct", covariant=True)
Item = TypeVar("Item")


class Endpoint(Generic[P, R, Direct]):
    """One endpoint of every actor in a mesh. Get it as an attribute of an `ActorMesh`.

    Each way of calling takes the endpoint's own arguments, and checks and copies them before it
    returns: `TypeError` if they do not fit or cannot be pickled. Messages from one sender run in
    the order sent. A call blocks only while an actor's mailbox is full of this proc's messages.

    Example:
        losses = trainers.step.call(lr=0.1).get()
        trainers.slice(gpus=0).save.call_one("model.pt").get()
    """

    def __init__(self, sender: EndpointSender, propagate: Propagate = None) -> None:
        self.sender = sender
        """The working part, for features."""
        self._propagate = propagate

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Call every actor, and return a future of all their results.

        The future fails soon after any rank does, even if the others are stuck: with `ActorError`
        if the endpoint raised, and with `SupervisionError` if the actor or its proc has ended.
        It blocks only while a mailbox is full. `options` sets a deadline.

        Example:
            losses = trainers.step.call(per_rank(batches), lr=0.1).get().values()
        """
        sender = self.sender
        here = scope_in(sender.job)
        call = AllReplies(here.ctx, sender.actors.target(here.ctx), sender.title)
        sender.send(here, call.target, call, args, kwargs)
        return call.future

    def call_settled(
        self, /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[ValueMesh[R | Exception]]:
        """Call every actor that is alive, and return a future of each rank's result or error."""
        sender = self.sender
        here = scope_in(sender.job)
        call = SettledReplies(here.ctx, sender.actors.target(here.ctx), sender.title)
        sender.send(here, call.target, call, args, kwargs)
        return call.future

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call the mesh's only actor, and return a future of its result.

        Raises:
            ValueError: The mesh has more than one actor.
        """
        sender = self.sender
        here = scope_in(sender.job)
        target = sender.actors.target(here.ctx)
        if len(target.ranks) != 1:
            raise ValueError(
                f"call_one needs one actor, but {sender.title} has {target.shape.extent}; "
                "slice the mesh, or use call or choose"
            )
        call = OneReply(here.ctx, target, sender.title)
        sender.send(here, target, call, args, kwargs)
        return call.future

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call one actor, picked at random among those that are not known to have ended."""
        sender = self.sender
        here = scope_in(sender.job)
        call = OneReply(here.ctx, sender.pick_one(here.ctx), sender.title)
        sender.send(here, call.target, call, args, kwargs)
        return call.future

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Future[R]]:
        """Call every actor, and return a future for each reply, in the order that they arrive.

        Example:
            for future in generators.rollout.stream():
                train_on(future.get())
        """
        sender = self.sender
        here = scope_in(sender.job)
        call = EachReply(here.ctx, sender.actors.target(here.ctx), sender.title)
        sender.send(here, call.target, call, args, kwargs)
        return iter(call.futures)

    def iter(
        self: "Endpoint[P, Any, Iterable[Item] | AsyncIterable[Item]]",
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[Item]:
        """Run a generator on the mesh's only actor, and return its items as they come.

        Each item is a copy, made at its `yield`. There the actor may run other messages.

        Raises:
            TypeError: The endpoint does not yield.
            ValueError: The mesh has more than one actor.

        Example:
            for token in generator.tokens.iter("Once upon a time"):  # Or async for.
                print(token, end="")
        """
        sender = self._stream_sender
        if (extent := sender.actors.shape.extent).nelements != 1:
            raise ValueError(
                f"iter needs one actor, but {sender.title} has {extent}; "
                "slice the mesh, or use iter_all"
            )
        return open_stream(sender, scope_in(sender.job), args, kwargs, as_meshes=False)

    def iter_all(
        self: "Endpoint[P, Any, Iterable[Item] | AsyncIterable[Item]]",
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Stream[ValueMesh[Item]]:
        """Run a generator on every actor, in lockstep, and return each step's items together.

        The ranks must yield equally often. They may use collectives between their yields.

        Example:
            for losses in trainers.epoch.iter_all():
                print(losses.values())
        """
        sender = self._stream_sender
        return open_stream(sender, scope_in(sender.job), args, kwargs, as_meshes=True)

    @functools.cached_property
    def _stream_sender(self) -> StreamSender:
        return StreamSender(self.sender)

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Send to every actor, and want no reply. An exception in the endpoint fails its actor.

        Raises:
            SupervisionError: One of the actors is known to have ended. Nothing was sent.
        """
        sender = self.sender
        here = scope_in(sender.job)
        sender.send(here, sender.actors.target(here.ctx), None, args, kwargs)

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Call every actor, and return the result with its tensors left there, distributed.

        The endpoint's `propagate` gives their shapes. Without one, this waits to learn them.
        """
        options = self.sender.method.options
        propagate = options.propagator() if options else self._propagate
        return features.provided("rref")(self.sender, propagate, args, kwargs)

    def options(self, *, timeout: float | None = None) -> Self:
        """Return this endpoint with a deadline for each call.

        Args:
            timeout: Seconds from the send. At the deadline the call is cancelled, and its future
                raises a `TimeoutError` that names the ranks which have not replied.

        Example:
            trainers.step.options(timeout=30).call().get()
        """
        if timeout is not None and not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be a finite number of seconds, not {timeout!r}")
        old = self.sender
        sender = EndpointSender(old.actors, old.name, old.takes_port, timeout)
        return type(self)(sender, self._propagate)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Direct:
        """Raise `RuntimeError`. An endpoint is a plain method only inside its actor, on `self`."""
        raise RuntimeError(
            f"{self.sender.title} is an endpoint; "
            "use call, call_one, choose, stream, broadcast or iter on it"
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Endpoint, (self.sender, self._propagate)

    def __repr__(self) -> str:
        return f"Endpoint({self.sender.title}, {self.sender.actors.shape.extent})"
