"""Lays out this process's spans, and encodes them in Chrome's trace-event format for Perfetto."""

import collections
import json
import math
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor
from opentelemetry.trace import SpanKind

from mesh_client.telemetry.labels import ACTOR, PROC, THREAD
from mesh_client.telemetry.rows import Rows
from mesh_client.telemetry.trace_sink import TraceSink

_PERIOD_SECONDS = 0.1
_FINISH_SECONDS = 3.0
_BATCH = 512
_MAX_WAITING = 16384
_MAX_TRACKS = 1024


Event = dict[str, Any]


class Track(NamedTuple):
    """An actor, or a thread outside any."""

    proc: str
    name: str


class PlacedSpan(NamedTuple):
    """A span that has ended. Its times are in microseconds, and it has no row if all are taken."""

    span: ReadableSpan
    track: Track
    row: int | None
    start: int
    end: int


class Timeline(SpanProcessor):
    """Gives each span a row, on the backlog's thread. A thread of its own delivers them."""

    def __init__(self, trace_sink: TraceSink) -> None:
        self._trace_sink = trace_sink
        self._tracks: dict[Track, Rows] = {}
        self._waiting: collections.deque[PlacedSpan] = collections.deque()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mesh-timeline", daemon=True)
        self._thread.start()

    def on_start(self, span: Span, parent_context: object = None) -> None:
        """Reserve a row."""
        parent = span.parent.span_id if span.parent else 0
        self._rows(_track(span)).start(span.context.span_id, parent, _micros(span.start_time))

    def on_end(self, span: ReadableSpan) -> None:
        """Queue the span, or drop it if the file has fallen too far behind."""
        track, start = _track(span), _micros(span.start_time)
        row, end = self._rows(track).end(span.context.span_id, start, _micros(span.end_time))
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(PlacedSpan(span, track, row, start, end))
        else:
            self._trace_sink.warn(f"{track.proc} makes spans faster than they can be written")

    def finish(self) -> None:
        """Deliver what is left, unless the controller does not take it in time."""
        self._ending.set()
        self._thread.join(_FINISH_SECONDS)

    def _rows(self, track: Track) -> Rows:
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
                self._trace_sink.deliver(_encode(batch))


def _track(span: ReadableSpan) -> Track:
    labels = span.attributes or {}
    return Track(str(labels.get(PROC)), str(labels.get(ACTOR) or labels.get(THREAD)))


def _micros(nanos: int | None) -> int:
    return (nanos or 0) // 1000


def _encode(spans: list[PlacedSpan]) -> bytes:
    """Return the events of `spans` and the names of their rows, each with a comma before it."""
    rows = dict.fromkeys((each.track, each.row or 0) for each in spans)
    names = [event for track, row in rows for event in _names(track, row)]
    events = [*names, *(event for each in spans for event in _events(each))]
    return "".join(",\n" + json.dumps(each, separators=(",", ":")) for each in events).encode()


def _ids(track: Track, row: int) -> Event:
    """Return hashes as ids: real pids repeat across hosts, and a hash needs no agreement."""
    keys = {"pid": track.proc, "tid": (track, row)}
    return {name: zlib.crc32(ascii(key).encode()) >> 1 for name, key in keys.items()}


def _names(track: Track, row: int) -> Iterator[Event]:
    ids, name = _ids(track, row), f"{track.name} +{row}" if row else track.name
    yield {"ph": "M", "name": "process_name", **ids, "args": {"name": track.proc}}
    yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": name}}


def _events(placed: PlacedSpan) -> Iterator[Event]:
    span, ids = placed.span, _ids(placed.track, placed.row or 0)
    args = _plain(span.attributes) | {
        "trace_id": f"{span.context.trace_id:032x}",
        "span_id": f"{span.context.span_id:016x}",
        "parent_id": f"{span.parent.span_id:016x}" if span.parent else "",
    }
    if not span.status.is_ok:
        args["error"] = span.status.description
    common = {"name": span.name, "cat": span.kind.name.lower(), **ids}
    if placed.row is None:  # Async events may cross, but take no arrows.
        common["id2"] = {"local": hex(span.context.span_id)}
        yield {"ph": "b", **common, "ts": placed.start, "args": args}
        yield {"ph": "e", **common, "ts": placed.end}
    else:
        times = {"ts": placed.start, "dur": placed.end - placed.start}
        yield {"ph": "X", **common, **times, **_arrow(span), "args": args}
    for event in span.events:
        instant = {"ph": "i", "s": "t", "name": event.name, "cat": "event", **ids}
        yield {**instant, "ts": event.timestamp // 1000, "args": _plain(event.attributes)}


def _arrow(span: ReadableSpan) -> Event:
    """Return the fields that draw an arrow from a call to each of its executions."""
    if span.kind in (SpanKind.CLIENT, SpanKind.PRODUCER):
        return {"bind_id": hex(span.context.span_id), "flow_out": True}
    if span.parent and span.parent.is_remote and span.kind in (SpanKind.SERVER, SpanKind.CONSUMER):
        return {"bind_id": hex(span.parent.span_id), "flow_in": True}
    return {}


def _plain(attributes: Mapping[str, Any] | None) -> Event:
    return {key: _scalar(value) for key, value in (attributes or {}).items()}


def _scalar(value: object) -> object:
    is_json = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else repr(value)
