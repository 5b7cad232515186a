"""Changes to the product's processes: bugs that the checks must catch, and a gauge.

Each imports only what it changes, since a process that will fork must not have loaded gRPC early.
"""

import collections
import ctypes
import gc
import hmac
import importlib
import json
import os
import signal
import sys
from pathlib import Path

BUGS = ("forget_to_resend", "accept_any_token", "keep_dead_doors")
GAUGE_SIGNAL = signal.SIGUSR2

_BOUNDED = ("Recent", "Feed", "Backlog", "LogFiles")
"""Records of the past, which take longer than a soak to fill. Each has a test of its bound."""


def forget_to_resend():
    """A host's new connection repeats the numbers of unacknowledged batches, but no frames."""
    if not _is_host_agent():
        return
    ledger = importlib.import_module("mesh_server.transport.resumable").Ledger
    rewind = ledger.rewind

    def forget_and_rewind(self):
        for message, _ in self._kept:
            if hasattr(message, "batch"):
                message.batch.ClearField("frames")
        rewind(self)

    ledger.rewind = forget_and_rewind


def accept_any_token():
    """A host takes every token for the right one."""
    hmac.compare_digest = lambda shown, expected: True


def keep_dead_doors():
    """The second host keeps a small record of each proc that has ended."""
    if _is_host_agent() and any(word.startswith("192.0.2.3:") for word in sys.orig_argv):
        relay, kept = importlib.import_module("mesh_server.host.relay").Relay, []
        shut = relay._shut
        relay._shut = lambda self, door: (kept.append(door), shut(self, door))


def gauge():
    """At a signal, write how many objects of each type there are, to a file named by the pid."""
    directory = Path(os.environ["CHAOS_DIRECTORY"])

    def count(*_):
        gc.collect()
        objects = gc.get_objects()
        kept = _held_by([each for each in objects if type(each).__name__ in _BOUNDED])
        counts = collections.Counter(
            type(each).__name__ for each in objects if id(each) not in kept
        )
        unfinished = directory / f"{os.getpid()}.unfinished"
        unfinished.write_text(json.dumps(counts))
        del objects, kept
        ctypes.CDLL(None).malloc_trim(0)  # What malloc keeps for reuse is no growth.
        unfinished.rename(unfinished.with_suffix(".objects"))

    signal.signal(GAUGE_SIGNAL, count)


def _held_by(tables):
    """Return the ids of all that these hold, without following references to code or to a loop."""
    found = set()
    while tables:
        each = tables.pop()
        is_data = not callable(each) and not type(each).__module__.startswith(("asyncio", "uvloop"))
        if is_data and id(each) not in found:
            found.add(id(each))
            tables += gc.get_referents(each)
    return found


def _is_host_agent():
    return "--listen" in sys.orig_argv
