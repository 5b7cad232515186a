"""What users call to add spans and metrics, and the start of telemetry in a process.

OpenTelemetry takes longer to load than a proc takes to start, so it is imported only when needed.
"""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast, overload

from mesh_client.actors import hooks
from mesh_client.actors.decorators import F, within
from mesh_client.telemetry import settings

if TYPE_CHECKING:
    from opentelemetry.metrics import Meter
    from opentelemetry.trace import Span, Tracer

    from mesh_client.telemetry.recorder import Recorder


class _NoSpan:
    """Takes the methods of a `Span` and does nothing, without loading OpenTelemetry."""

    def __getattr__(self, name: str) -> Callable[..., bool]:
        return lambda *args, **kwargs: False


_NO_SPAN = contextlib.nullcontext(cast("Span", _NoSpan()))

_lock = threading.RLock()
_has_read_settings = False
_recorder: "Recorder | None" = None


def get_tracer() -> "Tracer":
    """Return this process's OpenTelemetry tracer or, while telemetry is off, the global one.

    Example:
        with get_tracer().start_as_current_span("load", attributes={"shard": 3}): ...
    """
    from opentelemetry import trace

    recorder = current_recorder()
    return recorder.providers.tracer if recorder else trace.get_tracer(settings.NAME)


def get_meter() -> "Meter":
    """Return this process's OpenTelemetry meter or, while telemetry is off, the global one.

    Example:
        get_meter().create_counter("samples").add(len(batch))
    """
    from opentelemetry import metrics

    recorder = current_recorder()
    return recorder.providers.meter if recorder else metrics.get_meter(settings.NAME)


def span(name: str) -> contextlib.AbstractContextManager["Span"]:
    """Record a `with` block as a child of the current span. Does nothing while telemetry is off.

    Example:
        with span("forward") as forward:
            forward.set_attribute("size", len(batch))
    """
    recorder = current_recorder()
    return recorder.providers.tracer.start_as_current_span(name) if recorder else _NO_SPAN


@overload
def traced(fn: F, *, name: str | None = None) -> F: ...
@overload
def traced(fn: None = None, *, name: str | None = None) -> Callable[[F], F]: ...
def traced(fn: Any = None, *, name: str | None = None) -> Any:
    """Record each call of a function, sync or async, as a span. `name` defaults to its own.

    Raises:
        TypeError: `fn` is not a function, or is a generator.

    Example:
        @traced(name="load")
        def load_batch(step): ...
    """
    if fn is None:
        return functools.partial(traced, name=name)
    if not callable(fn):
        raise TypeError(f"traced takes a function, not {fn!r}; give a name as traced(name=...)")
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"{fn!r} is a generator, whose call does no work; use span() inside it")
    return within(functools.partial(span, name or fn.__qualname__), fn)


def current_recorder() -> "Recorder | None":
    """Return this process's recorder, or None while telemetry is off. It needs no job."""
    return _recorder if _has_read_settings else _start(None)


def install() -> None:
    """Read the settings whenever this process joins a job. A bad one keeps it from joining."""

    @hooks.before_join.register
    def before_join(is_controller: bool) -> None:
        if recorder := _start(None if is_controller else settings.inherit()):
            recorder.trace_sink.open_file()


def _start(inherited: settings.Inherited | None) -> "Recorder | None":
    global _recorder, _has_read_settings
    with _lock:
        if _recorder is None and (found := settings.read(os.environ, inherited)):
            from mesh_client.telemetry.recorder import Recorder

            _recorder = Recorder(found)
        _has_read_settings = True
        return _recorder


def _after_fork() -> None:
    global _recorder, _lock
    of_parent, _recorder, _lock = _recorder, None, threading.RLock()
    if of_parent:
        of_parent.disown()


os.register_at_fork(after_in_child=_after_fork)
