"""The runtime's own spans and metrics: one span for each send, and one for each execution."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Iterator

from opentelemetry import context, trace
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mesh_client.actors.actor import options_of
from mesh_client.calls.hooks import Ending, Send
from mesh_client.calls.remote_exceptions import RemoteException, headline_of
from mesh_client.calls.scope import ProcContext, RunningActor
from mesh_client.telemetry.labels import ENDPOINT, MESH, OUTCOME, RANK
from mesh_client.telemetry.providers import Providers
from mesh_server.agent.mailbox import Message

_W3C = TraceContextTextMapPropagator()
_BUCKET_SECONDS = [step * 10.0**power for power in range(-4, 3) for step in (1, 2.5, 5)]


class Instruments:
    """The hooks that record, and the metrics that they record into. A process has one set."""

    def __init__(self, providers: Providers) -> None:
        self._tracer, meter = providers.tracer, providers.meter
        self._later = providers.backlog.offer
        self._procs: list[weakref.ref[ProcContext]] = []
        self._calls = meter.create_counter("actormesh.calls", "{call}", "Calls that have ended")
        self._call_duration, self._execution_duration = (
            meter.create_histogram(
                name, "s", meaning, explicit_bucket_boundaries_advisory=_BUCKET_SECONDS
            )
            for name, meaning in [
                ("actormesh.call.duration", "From the send to the last answer"),
                ("actormesh.execution.duration", "How long an actor worked on a message"),
            ]
        )
        meter.create_observable_gauge(
            "actormesh.queue.depth", [self._depths], "{message}", "Messages that wait for an actor"
        )
        meter.create_observable_gauge(
            "actormesh.restarts", [self._restarts], "{restart}", "Times that a proc was replaced"
        )

    def on_proc_start(self, ctx: ProcContext) -> None:
        """Include a proc in the gauges."""
        self._procs.append(weakref.ref(ctx, self._procs.remove))

    def on_send(self, send: Send) -> None:
        """Record a call until its last reply. One that gets no span passes the current one on."""
        labels, started = {MESH: send.mesh_name, ENDPOINT: send.endpoint}, time.monotonic()
        span: trace.Span = trace.INVALID_SPAN
        parent = None
        if send.options is None or send.options.instrument:
            span = self._tracer.start_span(
                f"call {send.mesh_name}.{send.endpoint}",
                kind=SpanKind.CLIENT if send.wants_reply else SpanKind.PRODUCER,
                attributes={**labels, "actormesh.ranks": send.ranks},
            )
            parent = trace.set_span_in_context(span)
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, parent)
        send.frame.trace_parent = carrier.get("traceparent", "")

        @send.on_end.register
        def end(ending: Ending) -> None:
            with_outcome = {**labels, OUTCOME: ending}
            self._later(self._calls.add, 1, with_outcome)
            if ending != "sent":
                self._later(self._call_duration.record, time.monotonic() - started, with_outcome)
            if ending not in ("ok", "sent"):
                span.set_status(StatusCode.ERROR, ending)
            span.set_attribute(OUTCOME, ending)
            span.end()

    @contextlib.contextmanager
    def around_endpoint(self, actor: RunningActor, message: Message) -> Iterator[None]:
        """Record an actor's work on a message, as a child of the caller's span."""
        endpoint = message.frame.endpoint
        labels = {MESH: actor.name, ENDPOINT: endpoint}
        current = _W3C.extract({"traceparent": message.frame.trace_parent}, context.Context())
        options = options_of(getattr(type(actor.instance), endpoint, None))
        span: trace.Span = trace.INVALID_SPAN
        if options is None or options.instrument:
            kind = SpanKind.SERVER if message.call_id else SpanKind.CONSUMER
            span = self._tracer.start_span(f"{actor.name}.{endpoint}", current, kind, labels)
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
            self._later(self._execution_duration.record, seconds, {**labels, OUTCOME: outcome})
            span.set_attribute(OUTCOME, outcome)
            span.end()

    def _live_procs(self) -> list[ProcContext]:
        return [ctx for each in self._procs[:] if (ctx := each()) and not ctx.proc.closed]

    def _depths(self, options: CallbackOptions) -> Iterator[Observation]:
        for ctx in self._live_procs():
            for actor in ctx.actors():
                if not actor.has_ended:
                    yield Observation(actor.mailbox.depth, {MESH: actor.name, RANK: actor.rank})

    def _restarts(self, options: CallbackOptions) -> Iterator[Observation]:
        """Not a counter: a process that is killed before it exports would lose its count."""
        for ctx in self._live_procs():
            place = ctx.proc.place
            yield Observation(place.restarts, {MESH: place.mesh_name, RANK: ctx.proc.id.rank})


def _record_error(span: trace.Span, error: BaseException) -> None:
    if span.is_recording():
        span.set_status(StatusCode.ERROR, headline_of(error))
        attributes = {
            "exception.type": type(error).__qualname__,
            "exception.stacktrace": RemoteException.of(error).traceback,
        }
        span.add_event("exception", attributes)
