"""Changes to the product's processes: bugs that the checks must catch, and aids to measuring.

Each imports only what it changes, since a process that will fork must not have loaded gRPC early.
"""

import collections
import ctypes
import functools
import gc
import hmac
import importlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path

from chaos.plan import VOLLEY

BUGS = (
    "forget_to_resend",
    "resend_twice",
    "resend_backwards",
    "refuse_transfers",
    "accept_any_token",
    "keep_dead_proc_links",
    "stop_too_soon",
    "drop_in_silence",
)
GAUGE_SIGNAL = signal.SIGRTMIN + 1  # One that no process of a job takes or blocks.

_M_ARENA_MAX = -8


def forget_to_resend():
    """The first host's new connection leaves out frames that were not acknowledged."""
    _resend_badly(0, lambda frames: [])


def resend_twice():
    """The second host's new connection carries them twice."""
    _resend_badly(1, lambda frames: _in_separate_slots(frames * 2))


def resend_backwards():
    """The third host's new connection carries them newest first."""
    _resend_badly(2, lambda frames: _in_separate_slots(frames[::-1]))


def refuse_transfers():
    """The first host fails its first few transfers with other hosts, which it could reach."""
    if not _is_agent(0):
        return
    memory = importlib.import_module("mesh_server.host.memory")
    apply, turns = memory.HostMemory._apply_there, itertools.count()

    async def refuse_at_first(self, host, request):
        if next(turns) < 5:
            raise memory.UnreachableError("its host was not even dialled")
        return await apply(self, host, request)

    memory.HostMemory._apply_there = refuse_at_first


def accept_any_token():
    """A host takes every token for the right one."""
    hmac.compare_digest = lambda shown, expected: True


def keep_dead_proc_links():
    """The second host keeps a small record of each proc that has ended."""
    if _is_agent(1):
        relay, kept = importlib.import_module("mesh_server.host.network.relay").Relay, []
        disconnect = relay._disconnect
        relay._disconnect = lambda self, link: (kept.append(link), disconnect(self, link))


def stop_too_soon():
    """A stop waits only for queues, and not for messages that are in transit or sent on."""
    if _is_coordinator():
        finishing = importlib.import_module("mesh_server.coordinator.state.finishing")
        end = finishing.agent_pb2.FINISH_STEP_END
        finishing.Finishing._next_round = lambda self: self._end(end)


def drop_in_silence():
    """A stop does not name the work that it gives up."""
    if _is_coordinator():
        alerts = importlib.import_module("mesh_server.coordinator.state.alerts").Alerts
        alerts.about = lambda *_, **__: None


def small_tables():
    """Make the bounded records of the past so small that a soak's warm-up fills them."""
    _cap("mesh_server.model.recent", "Recent", 8)
    _cap("mesh_server.coordinator.event_feed", "EventFeed", 16 << 10)
    _cap("mesh_server.host.logs.backlog", "Backlog", 2 << 10)
    importlib.import_module("mesh_server.host.logs.log_files")._MOST_FILES = 8
    registrations = importlib.import_module("mesh_server.transport.bulk.registrations")
    registrations._contents = functools.lru_cache(2)(registrations._contents.__wrapped__)


def gauge():
    """At a signal, write how many objects of each type there are, to a file named by the pid."""
    directory, libc = Path(os.environ["CHAOS_DIRECTORY"]), ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 1)  # A trim leaves the free end of every arena but the first.

    def count(*_):
        # A host imports this when a proc first stalls for two seconds, which is no growth.
        if "mesh_server.host.processes.usage" in sys.modules:
            importlib.import_module("mesh_server.host.processes.stats")
        gc.collect()
        counts = collections.Counter(type(each).__name__ for each in gc.get_objects())
        libc.malloc_trim(0)  # What malloc keeps for reuse is no growth.
        unfinished = directory / f"{os.getpid()}.unfinished"
        unfinished.write_text(json.dumps(counts))
        unfinished.rename(unfinished.with_suffix(".objects"))

    signal.signal(GAUGE_SIGNAL, count)


def _cap(module, name, most):
    table = getattr(importlib.import_module(module), name)
    make = table.__init__
    table.__init__ = lambda self, size, **options: make(self, min(size, most), **options)


def _in_separate_slots(frames):
    """Give each frame a slot of its own. Within one, a mailbox drops a repeated or late call."""
    frame = importlib.import_module("mesh_api.v1.endpoints_pb2").Frame
    return [each + frame(slot=slot).SerializeToString() for slot, each in enumerate(frames, 1)]


def _resend_badly(host, mangle):
    """Break a connection under each job's volley, and let the next carry `mangle(volley)`.

    No part of the volley gets through before all of it is numbered and kept, so the outcome does
    not depend on timing.
    """
    if not _is_agent(host):
        return
    resumable = importlib.import_module("mesh_server.transport.grpc.resumable")
    take = resumable.Resumable.take

    class Ledger(resumable.Ledger):
        has_resumed = False

        def batches(self):
            return [message.batch for message, _ in self._kept if hasattr(message, "batch")]

        def volley(self):
            batches = [] if self.has_resumed else self.batches()
            return [frame for batch in batches for frame in batch.frames if b"volley" in frame]

        def next_unsent(self):
            return None if self.volley() else super().next_unsent()

        def rewind(self):
            if len(volley := self.volley()) == VOLLEY:
                self.has_resumed = True
                swaps = {frame: [] for frame in volley} | {volley[-1]: mangle(volley)}
                for batch in self.batches():
                    batch.frames[:] = [new for old in batch.frames for new in swaps.get(old, [old])]
            super().rewind()

    def take_and_break(self):
        message = take(self)
        if len(self._ledger.volley()) == VOLLEY:
            self._disconnect()
        return message

    resumable.Ledger, resumable.Resumable.take = Ledger, take_and_break


def _is_coordinator():
    return any("mesh_server.coordinator" in each for each in sys.orig_argv)


def _is_agent(host):
    listens = ("--listen", f"192.0.2.{host + 2}:7777")
    return listens in itertools.pairwise(sys.orig_argv)
