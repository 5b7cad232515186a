"""How commands print: tables for people, and JSON for programs."""

import json
import time
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from mesh_api.v1.inspection_pb2 import Condition

_ENUM_PREFIXES = ("CONDITION_", "EVENT_KIND_", "JOB_OUTCOME_")


def print_json(value: object) -> None:
    """Print a value on one line, so that a stream of them can be read line by line."""
    print(json.dumps(value), flush=True)


def plain(message: Message) -> dict[str, Any]:
    """Return every field by its name in the proto, with numbers as numbers and None if unset."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.has_presence and not message.HasField(field.name):
            fields[field.name] = None
        elif field.enum_type:
            fields[field.name] = enum_word(field.enum_type.values_by_number[value].name)
        elif not isinstance(value, bytes):  # Those are pickles.
            fields[field.name] = _plain_value(value)
    return fields


def _plain_value(value: Any) -> Any:
    if isinstance(value, Message):
        return plain(value)
    return value if isinstance(value, str | int | float) else list(map(_plain_value, value))


def enum_word(constant: str) -> str:
    """Return "idle" for "CONDITION_IDLE"."""
    for prefix in _ENUM_PREFIXES:
        constant = constant.removeprefix(prefix)
    return constant.lower()


def state_word(state: "Condition.ValueType") -> str:
    """Return the lower-case name of a `Condition`, as `mesh status` shows it."""
    return enum_word(Condition.Name(state))


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return rows with their columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def date(when: float) -> str:
    """Return a time since the Unix epoch as the local date and time."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def duration(seconds: float) -> str:
    """Return "4.2s", "3m07s" or "2h05m"."""
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
