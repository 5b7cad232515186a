"""The actor's side: cells that run each message inside a span."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import SpanKind, StatusCode

from mesh_client.actors.actor import options_of
from mesh_client.actors.async_runner import AsyncActorRunner
from mesh_client.actors.runner import ActorRunner
from mesh_client.actors.sync_runner import SyncActorRunner
from mesh_client.calls.remote_exceptions import RemoteException, headline_of
from mesh_client.telemetry.calls import W3C
from mesh_client.telemetry.instruments import Instruments
from mesh_client.telemetry.labels import ENDPOINT, MESH, OUTCOME
from mesh_server.agent.mailbox import Message


class _Recorded(ActorRunner):
    def __init__(self, instruments: Instruments, *args: Any) -> None:
        super().__init__(*args)
        self._instruments = instruments
        self._troubles: dict[Message, tuple[str, BaseException | None]] = {}

    @contextlib.contextmanager
    def _recording(self, message: Message) -> Iterator[None]:
        labels = {MESH: self.name, ENDPOINT: message.frame.endpoint}
        current = W3C.extract({"traceparent": message.frame.trace_parent}, context.Context())
        mark = options_of(getattr(type(self._instance), message.frame.endpoint, None))
        span: trace.Span = trace.INVALID_SPAN
        if mark is None or mark.instrument:
            kind = SpanKind.SERVER if message.call_id else SpanKind.CONSUMER
            name = f"{self.name}.{message.frame.endpoint}"
            span = self._instruments.tracer.start_span(name, current, kind, labels)
            current = trace.set_span_in_context(span, current)
        token = context.attach(current)
        try:
            yield
        finally:
            context.detach(token)
            outcome, error = self._troubles.pop(message, ("ok", None))
            seconds = time.monotonic() - message.started
            self._instruments.execution_duration.record(seconds, {**labels, OUTCOME: outcome})
            _end(span, outcome, error)

    def _reply_error(self, message: Message, error: BaseException) -> None:
        self._troubles[message] = "error", error
        super()._reply_error(message, error)


def _end(span: trace.Span, outcome: str, error: BaseException | None) -> None:
    if error is not None and span.is_recording():
        span.set_status(StatusCode.ERROR, headline_of(error))
        facts = {
            "exception.type": type(error).__qualname__,
            "exception.stacktrace": RemoteException.of(error).traceback,
        }
        span.add_event("exception", facts)
    span.set_attribute(OUTCOME, outcome)
    span.end()


class RecordedSyncCell(_Recorded, SyncActorRunner):
    """A `SyncCell` for a process whose telemetry is on."""

    def _run(self, message: Message) -> None:
        with self._recording(message):
            super()._run(message)


class RecordedAsyncCell(_Recorded, AsyncActorRunner):
    """An `AsyncCell` for a process whose telemetry is on."""

    async def _run(self, message: Message) -> None:
        self._enter(message)
        with self._recording(message):
            await super()._run(message)
            if asyncio.current_task() in self._cancelled:
                self._troubles[message] = "abandoned", None
