"""Writes spans in the trace-event format of Chrome, which Perfetto reads."""

import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanKind

Event = dict[str, Any]


class Track(NamedTuple):
    """An actor, or a thread outside any."""

    proc: str
    name: str


class Placed(NamedTuple):
    """A span that has ended. Its times are in microseconds."""

    span: ReadableSpan
    track: Track
    row: int | None
    start: int
    end: int


def encode(spans: list[Placed]) -> bytes:
    """Return the events of `spans` and the names of their rows, each with a comma before it."""
    rows = dict.fromkeys((each.track, each.row or 0) for each in spans)
    names = [event for track, row in rows for event in _names(track, row)]
    return _join([*names, *(event for each in spans for event in _events(each))])


def _join(events: Iterable[Event]) -> bytes:
    return "".join(",\n" + json.dumps(each, separators=(",", ":")) for each in events).encode()


def _ids(track: Track, row: int) -> Event:
    """Real pids repeat across hosts, and a hash needs no agreement between procs."""
    return {"pid": _hash(track.proc), "tid": _hash((track, row))}


def _hash(key: object) -> int:
    return zlib.crc32(ascii(key).encode()) >> 1


def _names(track: Track, row: int) -> Iterator[Event]:
    ids, name = _ids(track, row), f"{track.name} +{row}" if row else track.name
    yield {"ph": "M", "name": "process_name", **ids, "args": {"name": track.proc}}
    yield {"ph": "M", "name": "thread_name", **ids, "args": {"name": name}}


def _events(placed: Placed) -> Iterator[Event]:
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
    """One `flow_out` may have any number of `flow_in`, as one call has many executions."""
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
