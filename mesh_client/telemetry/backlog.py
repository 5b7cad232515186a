"""The thread that takes OpenTelemetry's shared locks on behalf of all others.

A signal handler or a finalizer may make a call and wait for it while the code that it interrupted
holds one of those locks. So senders, actors and the I/O loop touch only their own span. Whatever
else there is to record, they put on a queue, which takes no lock.
"""

import queue
import threading
from collections.abc import Callable
from typing import Any

from mesh_client.calls import scope
from mesh_server.transport.waiting import Flag

_MAX_STEPS = 65536
_FLUSH_SECONDS = 3.0


class Backlog:
    """Runs recording steps one at a time, in order. Any thread or signal handler may add one."""

    def __init__(self, on_overflow: Callable[[], object]) -> None:
        self._on_overflow = on_overflow
        self._steps: queue.SimpleQueue[tuple[Callable[..., object], Any]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="mesh-telemetry", daemon=True).start()

    def add(self, step: Callable[..., object], *args: Any) -> None:
        """Queue `step(*args)`."""
        self._steps.put((step, args))

    def offer(self, step: Callable[..., object], *args: Any) -> None:
        """Queue `step(*args)`, or drop it if the thread has fallen too far behind."""
        if self._steps.qsize() < _MAX_STEPS:
            self.add(step, *args)
        else:
            self._on_overflow()

    def flush(self) -> None:
        """Wait, for a bounded time, until the steps that are queued now have run."""
        done = Flag()
        self.add(done.set)
        done.wait(_FLUSH_SECONDS)

    def _run(self) -> None:
        while True:
            step, args = self._steps.get()
            try:
                step(*args)
            except Exception as error:
                if not (here := scope.outermost):
                    raise
                here.ctx.proc.loop.call_soon_threadsafe(here.ctx.proc.on_error, error)
