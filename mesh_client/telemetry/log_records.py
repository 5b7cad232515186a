"""Attaches the records of `logging` to the current span, and exports them."""

import contextlib
import functools
import logging
import sys
import traceback

from opentelemetry import context, trace
from opentelemetry.logs import SeverityNumber

from mesh_client.telemetry.labels import location
from mesh_client.telemetry.providers import Providers

_EXPORTING = (
    "opentelemetry",
    "grpc",
    "urllib3",
    "requests",
)  # An export of their records makes more.
_SEVERITIES = {
    logging.CRITICAL: SeverityNumber.FATAL,
    logging.ERROR: SeverityNumber.ERROR,
    logging.WARNING: SeverityNumber.WARN,
    logging.INFO: SeverityNumber.INFO,
}


def capture(providers: Providers) -> None:
    """See each record after its filters, which may hide secrets in it, and its handlers.

    A root handler would disable `logging.basicConfig`, and miss loggers that do not propagate.
    """
    call_handlers = logging.Logger.callHandlers

    def call_and_attach(self: logging.Logger, record: logging.LogRecord) -> None:
        call_handlers(self, record)
        if record.name and record.name.partition(".")[0] not in _EXPORTING:
            with contextlib.suppress(Exception):  # A bad format is for the handlers to report.
                _attach(providers, record)

    logging.Logger.callHandlers = call_and_attach  # type: ignore[method-assign]


def _attach(providers: Providers, record: logging.LogRecord) -> None:
    span, logger = trace.get_current_span(), providers.logger
    if not (logger or span.is_recording()):
        return
    text = record.getMessage()
    attributes: dict[str, str | int] = {
        "logger.name": record.name,
        "code.file.path": record.pathname,
        "code.line.number": record.lineno,
    }
    if record.exc_info and (error := record.exc_info[1]):
        attributes["exception.stacktrace"] = "".join(traceback.format_exception(error))
    if span.is_recording() and not _has_interrupted_the_sdk():
        span.add_event(text, attributes | {"level": record.levelname})
    if logger:
        reached = (number for level, number in _SEVERITIES.items() if record.levelno >= level)
        emit = functools.partial(
            logger.emit,
            context=context.get_current(),
            timestamp=int(record.created * 1e9),
            severity_number=next(reached, SeverityNumber.DEBUG),
            severity_text=record.levelname,
            body=text,
            attributes=attributes | location(),
        )
        providers.backlog.offer(emit)


def _has_interrupted_the_sdk() -> bool:
    """Whether this is a signal handler or a finalizer, under which the span may be locked."""
    callers = traceback.walk_stack(sys._getframe())
    return any(each.f_globals.get("__name__") == "opentelemetry.sdk.trace" for each, _ in callers)
