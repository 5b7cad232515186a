"""Writes a history on a thread, so that a slow, full or hung disk never holds up the job."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path

from mesh_server.history import files
from mesh_server.history.batch import Batch

_log = logging.getLogger("actormesh")

_RETRY_SECONDS = 2.0
_PRUNE_SECONDS = 3600.0
_HUNG_SECONDS = 3.0  # A busy local disk can hold a write up for a second or two.
_LAST_WRITE_SECONDS = 8.0
_POLL_SECONDS = 0.1


class BackgroundWriter:
    """Takes one batch at a time, and tries it again until it is written. Use it on one loop."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._batches: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        self._loop = asyncio.get_running_loop()
        self._closing, self._ended = threading.Event(), asyncio.Event()
        self._submitted = self._written = 0
        self._began = 0.0
        """When the thread took its latest batch."""
        self.problem = ""
        """Why the latest write failed. Empty if it did not."""
        self._thread = threading.Thread(target=self._run, name="mesh-history", daemon=True)
        try:
            self._thread.start()
        except RuntimeError as error:  # The process is out of threads.
            self.problem = str(error)

    @property
    def is_idle(self) -> bool:
        """Whether all batches have been written. Until then, the caller should hold its records."""
        return self._written == self._submitted

    def submit(self, batch: Batch) -> None:
        """Queue a batch."""
        if self.is_idle:
            self._began = time.monotonic()
        self._submitted += 1
        self._batches.put(batch)

    async def close(self) -> None:
        """Wait for the batches to be written, unless the disk hangs."""
        self._closing.set()
        self._batches.put(None)
        deadline = time.monotonic() + _LAST_WRITE_SECONDS
        while self._thread.is_alive() and time.monotonic() < deadline:
            before = self._scheduling()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), _POLL_SECONDS)
                return
            # A thread that is only slow, on a crowded machine, runs or waits for a core.
            is_blocked = before == self._scheduling() and before[0] != b"R"
            if is_blocked and time.monotonic() - self._began > _HUNG_SECONDS:
                return

    def _scheduling(self) -> tuple[bytes, bytes]:
        """Return the thread's state, and the kernel's count of its turns on a core."""
        task = Path(f"/proc/self/task/{self._thread.native_id}")
        with contextlib.suppress(OSError):
            state = (task / "stat").read_bytes().rpartition(b") ")[2][:1]
            return state, (task / "schedstat").read_bytes()
        return b"", b""

    def _run(self) -> None:
        try:
            self._write_all()
        except Exception as error:
            self.problem = repr(error)
            log_bug(error)
        with contextlib.suppress(RuntimeError):  # A simulation has ended while the disk hung.
            self._loop.call_soon_threadsafe(self._ended.set)

    def _write_all(self) -> None:
        try:
            path, batch = files.path_of(self._job), self._batches.get()
            from mesh_server.history.writer import Writer  # Only now, as SQLite would slow a start.

            writer = Writer(path)
        except (ImportError, RuntimeError, OSError) as error:  # Python lacks SQLite, or a home.
            self.problem = str(error)
            return
        prune_at = 0.0
        while batch:
            while True:
                self._began = time.monotonic()
                self.problem = _attempt(writer.write, batch)
                if self._began >= prune_at:  # After a failure too, as it may free the disk.
                    prune_at = self._began + _PRUNE_SECONDS
                    _attempt(writer.prune)
                if not self.problem:
                    break
                if self._closing.is_set():
                    return
                self._closing.wait(_RETRY_SECONDS)
            self._written += 1
            batch = self._batches.get()


def log_bug(error: BaseException) -> None:
    """Report an exception of the code that records. A job is worth more than its history."""
    _log.warning("the job goes on, but its history will be incomplete", exc_info=error)


def _attempt(work: Callable[..., object], *arguments: object) -> str:
    """Return why the disk has refused the work, or an empty string."""
    try:
        work(*arguments)
    except (OSError, MemoryError) as error:
        return str(error) or repr(error)
    return ""
