"""Turns telemetry on, once in a process, if the environment asks for it."""

import atexit
import importlib
import os
import threading
from typing import TYPE_CHECKING

# Exit handlers run in reverse. The loop's must be registered first, since `finish` needs the loop.
import mesh_server.transport.loop  # noqa: F401
from mesh_client.telemetry import settings

if TYPE_CHECKING:
    from mesh_client.telemetry.recorder import Recorder

active: "Recorder | None" = None
"""None while telemetry is off."""

_lock = threading.RLock()
_has_looked = False
_handover: settings.Handover | None = None


def inherit() -> None:
    """In a new worker, take on the spawner's settings."""
    global _handover
    _handover = settings.take_handover()


def prepare_for_job() -> None:
    """Look at the environment again, and raise if what it asks for cannot be done."""
    _look()
    if active:
        active.trace_sink.open_file()


def recorder() -> "Recorder | None":
    """Return `active`, for code that may run before any job has started."""
    if not _has_looked:
        _look()
    return active


def _look() -> None:
    global active, _has_looked
    with _lock:
        if active is None and (found := settings.read(os.environ, _handover)):
            # OpenTelemetry takes longer to load than a proc takes to start.
            module = importlib.import_module("mesh_client.telemetry.recorder")
            active = module.Recorder(found, _handover)
        _has_looked = True


@atexit.register  # Before the controller registers its own, so that this runs after the job's end.
def finish() -> None:
    """Send off what is left, within a bounded time. Nothing is exported afterwards."""
    if active:
        active.finish()


def _after_fork() -> None:
    global active, _lock
    inherited, active, _lock = active, None, threading.RLock()
    if inherited:
        inherited.providers.disown()


os.register_at_fork(after_in_child=_after_fork)
