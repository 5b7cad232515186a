"""What the environment asks for, and how that reaches the procs of other hosts."""

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

NAME = "actormesh"
TRACE_VARIABLE = "MESH_TRACE"
_INHERITED_VARIABLE = "MESH_TELEMETRY"
_FLUSH_VARIABLE = "OTEL_MESH_FLUSH_TIMEOUT"
_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}


class Inherited(NamedTuple):
    """The settings that a spawner passes to its procs."""

    controller_port: int
    timeline: bool
    variables: dict[str, str]

    def to_environ(self) -> dict[str, str]:
        """Return the variable that `inherit` reads."""
        return {_INHERITED_VARIABLE: json.dumps(self)}


class Settings(NamedTuple):
    """The telemetry of one process."""

    exporters: dict[str, list[str]]
    """For "traces", "metrics" and "logs", the names of the exporters' entry points."""
    timeline: bool
    trace_path: str
    """Empty in all but the controller."""
    controller_port: int
    """Where a worker sends timeline events and warnings. Zero in the controller."""
    flush_seconds: float
    variables: dict[str, str]
    """The `OTEL_*` variables."""


def inherit() -> Inherited | None:
    """Take what the spawner has passed on. A proc with exporters of its own keeps those."""
    os.environ.pop(TRACE_VARIABLE, None)  # The file is the controller's.
    if _INHERITED_VARIABLE not in os.environ:
        return None
    inherited = Inherited(*json.loads(os.environ.pop(_INHERITED_VARIABLE)))
    own = _variables(os.environ)
    # All or nothing, so that one collector's credentials never go to another.
    if not any(name.endswith(("_ENDPOINT", "_EXPORTER")) for name in own):
        os.environ.update(inherited.variables | own)
    return inherited


def read(env: Mapping[str, str], inherited: Inherited | None) -> Settings | None:
    """Return the settings, or None if telemetry is off. `ValueError` for a bad variable."""
    if env.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    exporters = {signal: _exporters(env, signal) for signal in ("traces", "metrics", "logs")}
    path = env.get(TRACE_VARIABLE, "")
    port, timeline, _ = inherited or Inherited(0, bool(path), {})
    if not (timeline or any(exporters.values())):
        return None
    flush = env.get(_FLUSH_VARIABLE) or "3000"
    if not flush.isdecimal():
        raise ValueError(f"{_FLUSH_VARIABLE} must be a number of milliseconds, not {flush!r}")
    return Settings(exporters, timeline, path, port, int(flush) / 1000, _variables(env))


def _variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith("OTEL_")}


def _exporters(env: Mapping[str, str], signal: str) -> list[str]:
    default = "otlp" if _otlp_option(env, signal, "ENDPOINT") else "none"
    listed = env.get(f"OTEL_{signal.upper()}_EXPORTER") or default
    names = map(str.strip, listed.lower().split(","))
    return [
        _otlp_exporter(env, signal) if name == "otlp" else name
        for name in names
        if name not in ("", "none")
    ]


def _otlp_exporter(env: Mapping[str, str], signal: str) -> str:
    protocol = _otlp_option(env, signal, "PROTOCOL").lower() or "grpc"
    return _OTLP_EXPORTERS.get(protocol, f"otlp over {protocol}")


def _otlp_option(env: Mapping[str, str], signal: str, option: str) -> str:
    own = env.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{option}")
    return (own or env.get(f"OTEL_EXPORTER_OTLP_{option}", "")).strip()
