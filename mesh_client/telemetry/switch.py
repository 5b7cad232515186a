"""Turns telemetry on, once in a process, if the environment asks for it."""

import importlib
import os
import threading
from typing import TYPE_CHECKING

from mesh_client.actors import hooks
from mesh_client.telemetry import settings

if TYPE_CHECKING:
    from mesh_client.telemetry.recorder import Recorder

active: "Recorder | None" = None
"""None while telemetry is off."""

_lock = threading.RLock()
_has_looked = False
_handover: settings.Handover | None = None


def install() -> None:
    """Have the environment looked at whenever this process joins a job."""
    hooks.before_join.register(_before_join)


def _before_join(is_controller: bool) -> None:
    """Raise if the environment asks for the impossible. A worker has its spawner's settings."""
    global _handover
    if not is_controller:
        _handover = settings.take_handover()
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


def _after_fork() -> None:
    global active, _lock
    inherited, active, _lock = active, None, threading.RLock()
    if inherited:
        inherited.disown()


os.register_at_fork(after_in_child=_after_fork)
