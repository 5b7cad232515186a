"""Spans, log records and metrics. Only `api` and `settings` load while it is off."""

from mesh_client.telemetry.api import get_meter, get_tracer, span, traced

__all__ = ["get_meter", "get_tracer", "span", "traced"]
