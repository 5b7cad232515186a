"""The actor's side of telemetry: a span around each message that it runs."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from opentelemetry import context, trace
from opentelemetry.trace import SpanKind, StatusCode

from mesh_client.actors.actor import options_of
from mesh_client.calls.remote_exceptions import RemoteException, headline_of
from mesh_client.calls.scope import RunningActor
from mesh_client.telemetry.calls import W3C
from mesh_client.telemetry.instruments import Instruments
from mesh_client.telemetry.labels import ENDPOINT, MESH, OUTCOME
from mesh_server.agent.mailbox import Message


@contextlib.contextmanager
def record_execution(
    instruments: Instruments, actor: RunningActor, message: Message
) -> Iterator[None]:
    """An `around_endpoint` hook. The span is a child of the caller's."""
    endpoint = message.frame.endpoint
    labels = {MESH: actor.name, ENDPOINT: endpoint}
    current = W3C.extract({"traceparent": message.frame.trace_parent}, context.Context())
    options = options_of(getattr(type(actor.instance), endpoint, None))
    span: trace.Span = trace.INVALID_SPAN
    if options is None or options.instrument:
        kind = SpanKind.SERVER if message.call_id else SpanKind.CONSUMER
        span = instruments.tracer.start_span(f"{actor.name}.{endpoint}", current, kind, labels)
        current = trace.set_span_in_context(span, current)
    token, outcome = context.attach(current), "ok"
    try:
        yield
    except asyncio.CancelledError:
        outcome = "abandoned"
        raise
    except BaseException as error:
        outcome = "error"
        _record_error(span, error)
        raise
    finally:
        context.detach(token)
        seconds = time.monotonic() - message.started
        instruments.execution_duration.record(seconds, {**labels, OUTCOME: outcome})
        span.set_attribute(OUTCOME, outcome)
        span.end()


def _record_error(span: trace.Span, error: BaseException) -> None:
    if span.is_recording():
        span.set_status(StatusCode.ERROR, headline_of(error))
        facts = {
            "exception.type": type(error).__qualname__,
            "exception.stacktrace": RemoteException.of(error).traceback,
        }
        span.add_event("exception", facts)
