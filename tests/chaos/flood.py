"""Offers a blocked actor far more than its mailbox may hold."""

import os

from chaos.actors import Sloth
from mesh_client import SupervisionError
from mesh_server.model.limits import CREDIT_WINDOW, MIB

MESSAGE = MIB // 2  # Small enough to lie in the receiver's own memory.
_OFFERED = 4 * CREDIT_WINDOW
_FULL_SECONDS = 0.2


def flood(futures, history, proc, sink):
    """Return whether the proc lived through it. Its `sink` and a stop must answer meanwhile."""
    before, gate = futures.ask("memory", sink.memory.call_one), os.urandom(8)
    sloth = proc.spawn("sloth", Sloth)
    accepted = _fill(sloth.wait.options(timeout=_FULL_SECONDS), gate)
    after = futures.ask("memory", sink.memory.call_one)
    futures.ask("stop", lambda: sloth.stop(timeout=_FULL_SECONDS))
    futures.ask("open", lambda: sink.open_gate.call_one(gate))
    if survived := bool(before and after and before[0] == after[0]):
        history.record("flood", accepted=accepted, grown=after[1] - before[1])
    return survived


def _fill(wait, gate):
    ballast = os.urandom(MESSAGE)
    for accepted in range(0, _OFFERED, MESSAGE):
        try:
            wait.broadcast(gate, ballast)
        except (TimeoutError, SupervisionError):
            return accepted
    return _OFFERED
