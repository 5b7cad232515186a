"""Changes to the product's processes: bugs that the checks must catch, and aids to a soak.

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


def small_tables():
    """Make the bounded records of the past so small that a soak's warm-up fills them."""
    _cap("mesh_server.model.recent", "Recent", 8)
    _cap("mesh_server.coordinator.feed", "Feed", 16 << 10)
    _cap("mesh_server.host.backlog", "Backlog", 2 << 10)
    importlib.import_module("mesh_server.host.log_files")._MOST_FILES = 8


def gauge():
    """At a signal, write how many objects of each type there are, to a file named by the pid."""
    directory = Path(os.environ["CHAOS_DIRECTORY"])

    def count(*_):
        gc.collect()
        counts = collections.Counter(type(each).__name__ for each in gc.get_objects())
        ctypes.CDLL(None).malloc_trim(0)  # What malloc keeps for reuse is no growth.
        unfinished = directory / f"{os.getpid()}.unfinished"
        unfinished.write_text(json.dumps(counts))
        unfinished.rename(unfinished.with_suffix(".objects"))

    signal.signal(GAUGE_SIGNAL, count)


def _cap(module, name, most):
    table = getattr(importlib.import_module(module), name)
    make = table.__init__
    table.__init__ = lambda self, size, **options: make(self, min(size, most), **options)


def _is_host_agent():
    return "--listen" in sys.orig_argv
