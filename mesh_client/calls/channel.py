"""Channels, and two ways of calling that are built on endpoints: `send` and `Accumulator`."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypeVar

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_RESULT, Frame
from mesh_client.calls.collectors import ForwardedReplies
from mesh_client.calls.endpoint import Endpoint
from mesh_client.calls.future import Future, mapped
from mesh_client.calls.port import Port, PortAddress, forward
from mesh_client.calls.receiver import Inbox, PortReceiver
from mesh_client.calls.scope import here, scope_in
from mesh_client.calls.sender import EndpointSender
from mesh_server.transport.bulk.segments import Segment

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")


class Channel(Generic[R]):
    """A queue that any proc can send to, and that the proc which opened it reads."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[R], PortReceiver[R]]:
        """Return the two ends of a new channel.

        Args:
            once: The channel takes a single value. A second `recv` raises `RuntimeError`.

        Example:
            port, receiver = Channel.open()
            workers.report_to.broadcast(port)  # Each calls port.send(...).
            first = receiver.recv().get()
        """
        ctx = here().ctx
        inbox = Inbox(ctx, once=once)
        port: Port[R] = Port(PortAddress(ctx.job, ctx.proc.id, inbox.port, is_open_ended=not once))
        return port, PortReceiver(inbox, port.close)


def send(
    endpoint: Endpoint[..., R, Any] | Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    port: Port[R] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Call an endpoint or a `@remote` function, and have each reply sent to a port.

    Args:
        port: Gets each actor's result or error. With None, this is a broadcast.
        selection: "all" calls every actor, and "choose" one at random.

    Example:
        port, receiver = Channel.open()
        send(workers.square, (3,), {}, port)
        assert receiver.recv().get() == 9
    """
    if selection not in ("all", "choose"):
        raise ValueError(f"selection must be 'all' or 'choose', not {selection!r}")
    if not isinstance(endpoint, Endpoint):
        if not (send_remote := getattr(endpoint, "__send__", None)):
            raise TypeError(f"send takes an endpoint or a @remote function, not {endpoint!r}")
        send_remote(tuple(args), dict(kwargs), port, selection)
        return
    sender = endpoint.sender
    scope = scope_in(sender.job)
    target = sender.actors.target(scope.ctx) if selection == "all" else sender.pick_one(scope.ctx)
    if port is None:
        sender.send(scope, target, None, tuple(args), dict(kwargs))
        return
    takes_port = sender.takes_port
    if takes_port:  # It gets the caller's own port, so that it can reply any number of times.
        sender = EndpointSender(sender.actors, sender.name, False, sender.timeout)
        args = (port, *args)
    context = contextvars.copy_context()

    def deliver(frame: Frame, segment: Segment | None) -> None:
        if not (takes_port and frame.kind == FRAME_KIND_RESULT):
            context.run(forward, port, frame, segment)

    call = ForwardedReplies(scope.ctx, target, sender.title, deliver)
    sender.send(scope, target, call, tuple(args), dict(kwargs))


class Accumulator(Generic[P, R, A]):
    """Calls an endpoint and folds its results into one value, in rank order.

    Args:
        identity: The value to start from.
        combine: Takes the value so far and one rank's result, and returns the next value.

    Example:
        total = Accumulator(workers.count, 0, operator.add).accumulate().get()
    """

    def __init__(
        self, endpoint: Endpoint[P, R, Any], identity: A, combine: Callable[[A, R], A]
    ) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        """Call every actor with these arguments, and return a future of the folded results."""
        return mapped(
            self._endpoint.call(*args, **kwargs),
            lambda results: functools.reduce(self._combine, results.values(), self._identity),
        )
