"""Channels, and the ways of calling that build on ports and replies."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypeVar

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_RESULT, Frame
from mesh_client.calls.collectors import Forward
from mesh_client.calls.endpoint import Endpoint
from mesh_client.calls.future import Future, mapped
from mesh_client.calls.port import Inbox, Port, PortReceiver
from mesh_client.calls.scope import scope_in
from mesh_client.controller.controller import here
from mesh_server.transport.bulk.segments import Segment

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")


class Channel(Generic[R]):
    """A queue that any proc can send to."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
        """Return the two ends of a new channel. With `once`, it takes a single value."""
        ctx = here().ctx
        inbox = Inbox(ctx, once=once)
        return Port(ctx.job, ctx.proc.id, inbox.port), PortReceiver(inbox)


def send(
    endpoint: Endpoint[..., R, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    port: Port[R] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Call every actor, or one at random, with each answer going to `port` if there is one."""
    if selection not in ("all", "choose"):
        raise ValueError(f"selection must be 'all' or 'choose', not {selection!r}")
    scope = scope_in(endpoint._job)
    ctx = scope.ctx
    target = endpoint._reach.target(ctx) if selection == "all" else endpoint._pick(ctx)
    if port is None:
        endpoint._send(scope, target, None, tuple(args), dict(kwargs))
        return
    takes_port = endpoint._response_port
    if takes_port:  # It gets the caller's own port, so that it can answer any number of times.
        endpoint = Endpoint(endpoint._reach, endpoint._name, False, endpoint._timeout)
        args = (port, *args)
    context = contextvars.copy_context()

    def deliver(frame: Frame, segment: Segment | None) -> None:
        if not (takes_port and frame.kind == FRAME_KIND_RESULT):
            context.run(port._forward, frame, segment)

    endpoint._send(
        scope, target, Forward(ctx, target, endpoint._what, deliver), tuple(args), dict(kwargs)
    )


class Accumulator(Generic[P, R, A]):
    """Calls an endpoint and folds its answers, in rank order, starting from `identity`."""

    def __init__(
        self, endpoint: Endpoint[P, R, Any], identity: A, combine: Callable[[A, R], A]
    ) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        """Call every actor, and return the fold of what they answer."""
        return mapped(
            self._endpoint.call(*args, **kwargs),
            lambda answers: functools.reduce(self._combine, answers.values(), self._identity),
        )
