"""Carries calls between a pool's directory and its holders in other procs, over ports.

They are handled on the I/O loop, so a pool needs no actor and no thread, and a holder answers while
its actors are busy. The arguments are the runtime's own values, never the user's.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_RESULT, Frame
from mesh_client.calls.future import value_of
from mesh_client.calls.replies import payload_of
from mesh_client.calls.scope import ProcContext
from mesh_server.model.ids import ProcId
from mesh_server.transport import codec
from mesh_server.transport.bulk.segments import Segment


class Address(NamedTuple):
    """The port of one holder."""

    proc: ProcId
    port: int


class RemoteCall(NamedTuple):
    """A call of a method of the directory, or of a holder."""

    sender: Address
    method: str
    args: tuple[Any, ...]


def call_in(frame: Frame, segment: Segment | None) -> RemoteCall:
    """Return the call that a frame holds."""
    call: RemoteCall = value_of(payload_of(frame, segment))
    return call


class Remote:
    """Stands for a holder in another proc. Calls of its methods run there, in order."""

    def __init__(self, ctx: ProcContext, me: Address, other: Address) -> None:
        self._ctx = ctx
        self._me = me
        self._other = other
        self._route = ctx.router.routes.get(other.proc.mesh)

    def ending(self) -> Failure | None:
        """Return why the other proc has ended, if this one has heard that it has."""
        view, proc = self._route.view, self._other.proc
        state = view.states.get(proc.rank)
        if state and state.generation + state.is_dead > proc.generation:
            return state.failure
        return view.ended

    def __getattr__(self, method: str) -> Callable[..., None]:
        return functools.partial(self._send, method)

    def _send(self, method: str, *args: object) -> None:
        data, segment = codec.encode(RemoteCall(self._me, method, args))
        frame = Frame(kind=FRAME_KIND_RESULT, call_id=self._other.port, payload=data)
        frame.segment_size = segment.size if segment else 0
        self._ctx.router.send_to_port(self._other.proc, frame, segment)


class RemoteDirectory(Remote):
    """Stands for a directory in another proc, whose methods take their caller first."""

    def _send(self, method: str, *args: object) -> None:
        super()._send(method, *args[1:])
