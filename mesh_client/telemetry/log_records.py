"""Attaches the records of `logging` to the current span, and exports them."""

import contextlib
import logging
import traceback
from typing import Any

from opentelemetry import trace
from opentelemetry.logs import SeverityNumber

from mesh_client.telemetry.labels import whereabouts
from mesh_client.telemetry.providers import Providers

_EXPORTING = ("opentelemetry", "grpc", "urllib3", "requests")  # Their records would breed.
_SEVERITIES = {
    logging.CRITICAL: SeverityNumber.FATAL,
    logging.ERROR: SeverityNumber.ERROR,
    logging.WARNING: SeverityNumber.WARN,
    logging.INFO: SeverityNumber.INFO,
}


def capture(providers: Providers) -> None:
    """See each record as it is made. A root handler would disable `logging.basicConfig`."""
    make = logging.getLogRecordFactory()

    def make_and_attach(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if record.name and record.name.partition(".")[0] not in _EXPORTING:
            with contextlib.suppress(Exception):  # A bad format is for the handlers to report.
                _attach(providers, record)
        return record

    logging.setLogRecordFactory(make_and_attach)


def _attach(providers: Providers, record: logging.LogRecord) -> None:
    span, logger = trace.get_current_span(), providers.logger
    if not (logger or span.is_recording()):
        return
    text = record.getMessage()
    facts: dict[str, str | int] = {
        "logger.name": record.name,
        "code.file.path": record.pathname,
        "code.line.number": record.lineno,
    }
    if record.exc_info and (error := record.exc_info[1]):
        facts["exception.stacktrace"] = "".join(traceback.format_exception(error))
    if span.is_recording():
        span.add_event(text, facts | {"level": record.levelname})
    if logger:
        reached = (number for level, number in _SEVERITIES.items() if record.levelno >= level)
        logger.emit(
            timestamp=int(record.created * 1e9),
            severity_number=next(reached, SeverityNumber.DEBUG),
            severity_text=record.levelname,
            body=text,
            attributes=facts | whereabouts(),
        )
