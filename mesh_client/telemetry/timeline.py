"""Gathers the spans of this process for the timeline."""

import collections
import threading

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from mesh_client.telemetry import events
from mesh_client.telemetry.labels import ACTOR, PROC, THREAD
from mesh_client.telemetry.rows import Rows
from mesh_client.telemetry.trace_sink import TraceSink

_PERIOD_SECONDS = 0.1
_FINISH_SECONDS = 3.0
_BATCH = 512
_MAX_WAITING = 16384
_MAX_TRACKS = 1024


class Timeline(SpanProcessor):
    """Places each span as it ends, and has a thread take it to the file."""

    def __init__(self, trace_sink: TraceSink) -> None:
        self._trace_sink = trace_sink
        self._lock = threading.RLock()
        self._tracks: dict[events.Track, Rows] = {}
        self._waiting: collections.deque[events.Placed] = collections.deque()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mesh-timeline", daemon=True)
        self._thread.start()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        """Reserve a row."""
        parent = span.parent.span_id if span.parent else 0
        with self._lock:
            self._rows(_track(span)).start(span.context.span_id, parent, _micros(span.start_time))

    def on_end(self, span: ReadableSpan) -> None:
        """Queue the span, or drop it if the file has fallen too far behind."""
        track, start = _track(span), _micros(span.start_time)
        with self._lock:
            row, end = self._rows(track).end(span.context.span_id, start, _micros(span.end_time))
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(events.Placed(span, track, row, start, end))
        else:
            self._trace_sink.complain(f"{track.proc} makes spans faster than they can be written")

    def finish(self) -> None:
        """Deliver what is left, unless the controller does not take it in time."""
        self._ending.set()
        self._thread.join(_FINISH_SECONDS)

    def _rows(self, track: events.Track) -> Rows:
        if track not in self._tracks:
            if len(self._tracks) >= _MAX_TRACKS:
                self._tracks = {key: each for key, each in self._tracks.items() if not each.is_idle}
            self._tracks[track] = Rows()
        return self._tracks[track]

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._ending.wait(_PERIOD_SECONDS)
            left = len(self._waiting) if self._trace_sink.is_ready else 0
            for done in range(0, left, _BATCH):
                batch = [self._waiting.popleft() for _ in range(min(_BATCH, left - done))]
                self._trace_sink.deliver(events.encode(batch))


def _track(span: ReadableSpan) -> events.Track:
    labels = span.attributes or {}
    return events.Track(str(labels.get(PROC)), str(labels.get(ACTOR) or labels.get(THREAD)))


def _micros(nanos: int | None) -> int:
    return (nanos or 0) // 1000
