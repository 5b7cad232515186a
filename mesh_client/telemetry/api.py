"""What users call to add spans and metrics of their own."""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast, overload

from mesh_client.actors.decorators import F, within
from mesh_client.telemetry import switch
from mesh_client.telemetry.settings import NAME

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter
    from opentelemetry.trace import Span, Tracer


class _NoSpan:
    """Takes the methods of a `Span` and does nothing, without loading OpenTelemetry."""

    def __getattr__(self, name: str) -> Callable[..., bool]:
        return lambda *args, **kwargs: False


_NO_SPAN = contextlib.nullcontext(cast("Span", _NoSpan()))


def get_tracer() -> "Tracer":
    """Return this process's OpenTelemetry tracer or, while telemetry is off, the global one."""
    if recorder := switch.recorder():
        return recorder.providers.tracer
    # Loaded only for those who ask.
    return cast("Tracer", importlib.import_module("opentelemetry.trace").get_tracer(NAME))


def get_meter() -> "Meter":
    """Return this process's OpenTelemetry meter or, while telemetry is off, the global one."""
    if recorder := switch.recorder():
        return recorder.providers.meter
    # Loaded only for those who ask.
    return cast("Meter", importlib.import_module("opentelemetry.metrics").get_meter(NAME))


def span(name: str) -> contextlib.AbstractContextManager["Span"]:
    """Record a `with` block as a child of the current span. Does nothing while telemetry is off."""
    if recorder := switch.recorder():
        return recorder.providers.tracer.start_as_current_span(name)
    return _NO_SPAN


@overload
def traced(fn: F, *, name: str | None = None) -> F: ...
@overload
def traced(fn: None = None, *, name: str | None = None) -> Callable[[F], F]: ...
def traced(fn: Any = None, *, name: str | None = None) -> Any:
    """Record each call of a function, sync or async, as a span. `name` defaults to its own."""
    if fn is None:
        return functools.partial(traced, name=name)
    if not callable(fn):
        raise TypeError(f"traced takes a function, not {fn!r}; give a name as traced(name=...)")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{fn!r} is a generator, whose call does no work; use span() inside it")
    return within(functools.partial(span, name or fn.__qualname__), fn)
