"""OpenTelemetry's providers and exporters, kept from delaying or flooding the job."""

import importlib.metadata
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import (
    ReadableSpan,
    Span,
    SynchronousMultiSpanProcessor,
    TracerProvider,
)
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from mesh_client.telemetry.backlog import Backlog
from mesh_client.telemetry.labels import location
from mesh_client.telemetry.settings import NAME, Settings

_EXPORT_LOGGERS = (
    "opentelemetry.exporter",
    "opentelemetry.sdk._shared_internal",
    "opentelemetry.sdk.metrics._internal.export",
)
_SENDERS: dict[str, Callable[[Any], Any]] = {
    "traces": BatchSpanProcessor,
    "metrics": PeriodicExportingMetricReader,
    "logs": BatchLogRecordProcessor,
}
_TOO_EARLY = "until it is registered"
"""A metric reader's thread starts before its provider can be made. Such a tick loses nothing."""
_POLL_SECONDS = 0.002


class Providers:
    """This process's own providers. None of them is made the global one."""

    def __init__(self, settings: Settings, backlog: Backlog, warn: Callable[[str], None]) -> None:
        self.backlog = backlog
        self._flush_seconds = settings.flush_seconds
        self._warn = warn
        self._export_errors = _ExportErrors(warn)
        self._exporters: list[Any] = []
        self.unusable: list[str] = []
        """What is wrong with each exporter that was asked for, and is left out."""
        senders = {
            signal: self._senders(signal, names) for signal, names in settings.exporters.items()
        }
        self.is_exporting = any(senders.values())
        resource = _resource()
        self.traces = TracerProvider(
            resource=resource,
            shutdown_on_exit=False,
            active_span_processor=_SpanProcessors(backlog),
        )
        for processor in senders["traces"]:
            self.traces.add_span_processor(processor)
        metrics = MeterProvider(senders["metrics"], resource, shutdown_on_exit=False)
        logs = LoggerProvider(resource, shutdown_on_exit=False)
        for processor in senders["logs"]:
            logs.add_log_record_processor(processor)
        self.tracer = self.traces.get_tracer(NAME)
        self.meter = metrics.get_meter(NAME)
        self.logger = logs.get_logger(NAME) if senders["logs"] else None
        self._ending = threading.Event()
        ends = {"traces": self.traces.shutdown, "metrics": metrics.shutdown, "logs": logs.shutdown}
        self._closers = [self._start_closer(ends[signal]) for signal in ends if senders[signal]]

    def finish(self) -> None:
        """Export what is left. Gives up at the first failure, or when the time is up."""
        deadline = time.monotonic() + self._flush_seconds
        self._export_errors.seen = False
        self._ending.set()
        for closer in self._closers:
            while closer.is_alive() and not self._export_errors.seen:
                if time.monotonic() >= deadline:
                    self._warn(f"no answer within {self._flush_seconds} s at exit")
                    return
                closer.join(_POLL_SECONDS)

    def disown(self) -> None:
        """In a forked child, whose SDK restarts its threads, leave the parent's sockets alone."""
        self.logger = None
        for exporter in self._exporters:
            exporter.export = lambda *args, **kwargs: None

    def _senders(self, signal: str, names: list[str]) -> list[Any]:
        """Return the processors or readers of those exporters that can be used.

        A site may set the variables for its other programs, so the rest must not stop the job.
        """
        senders = []
        for name in names:
            try:
                self._exporters.append(exporter := _make_exporter(name, signal))
                senders.append(_SENDERS[signal](exporter))
            except Exception as error:
                self.unusable.append(f"{signal} to {name!r} ({error})")
        return senders

    def _start_closer(self, shut_down: Callable[[], object]) -> threading.Thread:
        """Start the thread for a shutdown, which may hang. At exit no thread could start."""

        def close() -> None:
            self._ending.wait()
            try:
                shut_down()
            except Exception as error:
                self._warn(repr(error))

        closer = threading.Thread(target=close, name="mesh-telemetry-exit", daemon=True)
        closer.start()
        return closer


class _SpanProcessors(SynchronousMultiSpanProcessor):
    """Labels every span, the user's too, and calls the other processors from the backlog."""

    def __init__(self, backlog: Backlog) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._backlog = backlog

    def on_start(self, span: Span, parent_context: object = None) -> None:
        span.set_attributes(location())
        self._backlog.offer(super().on_start, span)

    def on_end(self, span: ReadableSpan) -> None:
        self._backlog.offer(super().on_end, span)


class _ExportErrors(logging.Handler):
    """Takes the warnings that exporters repeat at every retry."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._warn = warn
        self.seen = False
        for logger in map(logging.getLogger, _EXPORT_LOGGERS):
            logger.addHandler(self)
            logger.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        if _TOO_EARLY not in (text := record.getMessage()):
            self._warn(text)
            self.seen = True


def _resource() -> Resource:
    defaults = Resource(
        {
            "service.name": NAME,
            "service.instance.id": os.urandom(16).hex(),
            "host.name": socket.gethostname(),
            "process.pid": os.getpid(),
        }
    )
    return Resource.create().merge(defaults).merge(OTELResourceDetector().detect())


def _make_exporter(name: str, signal: str) -> Any:
    group = f"opentelemetry_{signal}_exporter"
    for entry in importlib.metadata.entry_points(group=group, name=name):
        if not hasattr(kind := entry.load(), "export"):
            raise TypeError("it waits to be scraped, and only exporters that push can be used")
        return kind()
    is_ours = name.startswith("otlp_proto")
    raise ImportError("pip install 'actormesh[otlp]'" if is_ours else "it is not installed")
