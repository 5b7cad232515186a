"""Turns reply frames into outcomes, which the thread that asks for a result then unpickles."""

import functools
from typing import Any

from mesh_api.v1 import endpoints_pb2 as frames
from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.calls.future import Outcome, raising, value_of
from mesh_client.calls.remote_exceptions import RemoteException, actor_error
from mesh_client.calls.scope import ProcContext
from mesh_server.transport.bulk.segments import Segment
from mesh_server.transport.codec import decode


def payload_of(frame: Frame, segment: Segment | None) -> Outcome:
    """Return a frame's payload as an outcome, of which any number may be kept."""
    if segment is None:
        return frame.payload
    try:
        return functools.partial(decode, frame.payload, segment.take())
    except OSError as error:
        return raising(error)


def outcome_of(
    ctx: ProcContext, what: str, rank: int, frame: Frame, segment: Segment | None
) -> Outcome:
    """Return the outcome of a reply: its result, or the error that it stands for."""
    kind = frame.kind
    if kind == frames.FRAME_KIND_ENDED:
        return raising(ctx.failures.error(frame.failure))
    body = payload_of(frame, segment)
    if kind == frames.FRAME_KIND_RESULT:
        return body

    def fail() -> Any:
        if kind == frames.FRAME_KIND_ERROR:
            raise actor_error(what, [(rank, RemoteException(*value_of(body)))])
        raise value_of(body)

    return fail
