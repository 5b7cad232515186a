"""What the environment asks for, and how that reaches the procs of other hosts."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass

NAME = "actormesh"
TRACE_VARIABLE = "MESH_TRACE"
_HANDOVER_VARIABLE = "MESH_TELEMETRY"

_FLUSH_VARIABLE = "OTEL_MESH_FLUSH_TIMEOUT"
_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}


@dataclass(frozen=True)
class Handover:
    """What a proc is told by its spawner."""

    port: int
    """The controller's port for timeline events and complaints."""
    timeline: bool
    variables: dict[str, str]

    def to_environ(self) -> dict[str, str]:
        """Return the variable that `take_handover` reads."""
        return {_HANDOVER_VARIABLE: json.dumps(vars(self))}


@dataclass(frozen=True)
class Settings:
    """The telemetry of one process."""

    exporters: dict[str, list[str]]
    """For "traces", "metrics" and "logs", the names of the exporters' entry points."""
    timeline: bool
    trace_path: str
    """Empty in all but the controller."""
    flush_seconds: float
    variables: dict[str, str]


def take_handover() -> Handover | None:
    """Read what the spawner has passed on. A proc with exporters of its own keeps those."""
    os.environ.pop(TRACE_VARIABLE, None)  # The file is the controller's.
    if _HANDOVER_VARIABLE not in os.environ:
        return None
    handover = Handover(**json.loads(os.environ.pop(_HANDOVER_VARIABLE)))
    # All or nothing, so that one collector's credentials never go to another.
    if not any(map(_chooses_exporter, os.environ)):
        os.environ.update(handover.variables | _variables(os.environ))
    return handover


def read(env: Mapping[str, str], handover: Handover | None) -> Settings | None:
    """Return the settings, or None if telemetry is off. `ValueError` for a bad variable."""
    if env.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    exporters = {signal: _exporters(env, signal) for signal in ("traces", "metrics", "logs")}
    path = env.get(TRACE_VARIABLE, "")
    timeline = handover.timeline if handover else bool(path)
    if not (timeline or any(exporters.values())):
        return None
    flush = env.get(_FLUSH_VARIABLE) or "500"
    if not flush.isdecimal():
        raise ValueError(f"{_FLUSH_VARIABLE} must be a number of milliseconds, not {flush!r}")
    return Settings(exporters, timeline, path, int(flush) / 1000, _variables(env))


def _variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith("OTEL_")}


def _chooses_exporter(name: str) -> bool:
    return name.startswith("OTEL_") and name.endswith(("_ENDPOINT", "_EXPORTER"))


def _exporters(env: Mapping[str, str], signal: str) -> list[str]:
    default = "otlp" if _otlp_option(env, signal, "ENDPOINT") else "none"
    names = map(str.strip, (env.get(f"OTEL_{signal.upper()}_EXPORTER") or default).split(","))
    return [
        _otlp_exporter(env, signal) if name == "otlp" else name
        for name in names
        if name not in ("", "none")
    ]


def _otlp_exporter(env: Mapping[str, str], signal: str) -> str:
    protocol = _otlp_option(env, signal, "PROTOCOL") or "grpc"
    if protocol not in _OTLP_EXPORTERS:
        raise ValueError(
            f"the OTLP protocol for {signal} must be 'grpc' or 'http/protobuf', not {protocol!r}"
        )
    return _OTLP_EXPORTERS[protocol]


def _otlp_option(env: Mapping[str, str], signal: str, option: str) -> str:
    own = env.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{option}")
    return (own or env.get(f"OTEL_EXPORTER_OTLP_{option}", "")).strip()
