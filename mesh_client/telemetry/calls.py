"""The caller's side: a span from the send to the last answer."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mesh_api.v1.common_pb2 import Failure
from mesh_api.v1.endpoints_pb2 import FRAME_KIND_ENDED, FRAME_KIND_RESULT, Frame
from mesh_client.calls.collectors import Collector, Each, One, Settled
from mesh_client.telemetry.instruments import Instruments
from mesh_client.telemetry.labels import ENDPOINT, MESH, OUTCOME
from mesh_server.agent.pending_calls import PendingCall
from mesh_server.agent.router import Payload, Router
from mesh_server.agent.routes import Target
from mesh_server.transport.bulk.segments import Segment

if TYPE_CHECKING:
    from mesh_client.calls.endpoint import ActorMeshInfo

W3C = TraceContextTextMapPropagator()


class Sending:
    """One message to an endpoint."""

    def __init__(
        self, instruments: Instruments, router: Router, address: "ActorMeshInfo", endpoint: str
    ) -> None:
        self._instruments = instruments
        self._router = router
        self._labels = {MESH: address.name, ENDPOINT: endpoint}
        self._name = f"call {address.name}.{endpoint}"
        mark = address.interface.methods[endpoint].mark
        self._has_span = mark is None or mark.instrument
        self._span: trace.Span = trace.INVALID_SPAN
        self._started = time.monotonic()

    def send(
        self,
        target: Target,
        head: bytes,
        payload: Payload,
        call: Collector | None,
        items: Sequence[Payload],
    ) -> Failure | None:
        """Do what `Router.send` does. Without a span of its own, pass the current one on."""
        if self._has_span:
            self._span = self._instruments.tracer.start_span(
                self._name,
                kind=SpanKind.CLIENT if call else SpanKind.PRODUCER,
                attributes={**self._labels, "actormesh.ranks": len(target.ranks)},
            )
        carrier: dict[str, str] = {}
        W3C.inject(carrier, trace.set_span_in_context(self._span) if self._has_span else None)
        head += Frame(trace_parent=carrier.get("traceparent", "")).SerializeToString()
        watched = _Watched(call, self) if call else None
        failure = self._router.send(target, head, payload, watched, items)
        if call is None:
            self.end("lost" if failure else "sent")
        return failure

    def end(self, outcome: str) -> None:
        """End the span, and count the call."""
        labels = {**self._labels, OUTCOME: outcome}
        self._instruments.calls.add(1, labels)
        if outcome != "sent":
            self._instruments.call_duration.record(time.monotonic() - self._started, labels)
        if outcome not in ("ok", "sent"):
            self._span.set_status(StatusCode.ERROR, outcome)
        self._span.set_attribute(OUTCOME, outcome)
        self._span.end()


class _Watched(PendingCall):
    """Stands for a collector before the router, and sees the kind of each answer unopened."""

    def __init__(self, call: Collector, sending: Sending) -> None:
        self._call = call
        self._unended = {"sending": sending}  # Two threads may race to take it.
        self._trouble = ""
        self.target, self.waiting, self.needs_all = call.target, call.waiting, call.needs_all
        if isinstance(call, One | Settled):
            call.future._on_done(self._end_early)
        elif isinstance(call, Each):
            call.futures[-1]._on_done(self._end_early)
        else:  # It has no future, and only its deadline ends it early.
            self._give_up = call.give_up
            vars(call)["give_up"] = self._expire

    @property
    def id(self) -> int:
        return self._call.id

    @id.setter
    def id(self, value: int) -> None:
        self._call.id = value

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def on_answer(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        if frame.kind == FRAME_KIND_ENDED:
            self._trouble = "lost"
        elif frame.kind != FRAME_KIND_RESULT:
            self._trouble = self._trouble or "error"
        if not self.waiting:  # First, so that the span ends before the caller goes on.
            self._end(self._trouble or "ok")
        self._call.on_answer(rank, frame, segment)

    def _expire(self, error: Exception) -> None:
        self._end_early()
        self._give_up(error)

    def _end_early(self) -> None:
        self._end(self._trouble or "abandoned")

    def _end(self, outcome: str) -> None:
        if sending := self._unended.pop("sending", None):
            sending.end(outcome)
