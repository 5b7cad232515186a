"""The caller's side of telemetry: a span from each send to its last reply."""

import time

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mesh_client.calls.hooks import Ending, Send
from mesh_client.telemetry.instruments import Instruments
from mesh_client.telemetry.labels import ENDPOINT, MESH, OUTCOME

W3C = TraceContextTextMapPropagator()


def record_send(instruments: Instruments, send: Send) -> None:
    """An `on_send` hook. A call that gets no span of its own passes the current one on."""
    labels, started = {MESH: send.mesh_name, ENDPOINT: send.endpoint}, time.monotonic()
    span: trace.Span = trace.INVALID_SPAN
    context = None
    if send.options is None or send.options.instrument:
        span = instruments.tracer.start_span(
            f"call {send.mesh_name}.{send.endpoint}",
            kind=SpanKind.CLIENT if send.wants_reply else SpanKind.PRODUCER,
            attributes={**labels, "actormesh.ranks": send.ranks},
        )
        context = trace.set_span_in_context(span)
    carrier: dict[str, str] = {}
    W3C.inject(carrier, context)
    send.frame.trace_parent = carrier.get("traceparent", "")

    @send.on_end.register
    def end(ending: Ending) -> None:
        with_outcome = {**labels, OUTCOME: ending}
        instruments.calls.add(1, with_outcome)
        if ending != "sent":
            instruments.call_duration.record(time.monotonic() - started, with_outcome)
        if ending not in ("ok", "sent"):
            span.set_status(StatusCode.ERROR, ending)
        span.set_attribute(OUTCOME, ending)
        span.end()
