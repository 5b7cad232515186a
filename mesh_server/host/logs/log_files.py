"""Keeps each proc's output in a file of capped size."""

import asyncio
import collections
import logging
import math
import os
import socket
from pathlib import Path

from mesh_server.host.logs.backlog import Backlog, Entry
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.limits import MIB
from mesh_server.transport.tasks import ErrorHandler, Tasks

FILE_BYTES = 16 * MIB
"""The size at which a log file is renamed to NAME.1, replacing the previous NAME.1."""

_DIRECTORY_BYTES = 1024 * MIB
_MOST_FILES = 16_384
_WAITING_BYTES = 16 * MIB
_BATCH_BYTES = 4 * MIB
_PAUSE_SECONDS = 0.02
_CLOSE_SECONDS = 2.0

_log = logging.getLogger("actormesh")


class LogFiles:
    """Appends each proc's output to a file in `directory`.

    It writes on another thread, so a slow or full disk loses lines from the files and delays
    nothing. Past `quota` bytes, or very many files, it removes the files that have been idle
    longest. With no quota it removes none.
    """

    def __init__(self, directory: Path, quota: int | None, on_error: ErrorHandler) -> None:
        self._tasks = Tasks(on_error)
        self._directory = directory
        self._quota = quota
        self._waiting: Backlog[ProcId] = Backlog(_WAITING_BYTES, merge=True)
        self._writer: asyncio.Task[None] | None = None
        self._sizes: collections.OrderedDict[Path, int] = collections.OrderedDict()
        self._total = 0
        self._has_warned = False

    @classmethod
    def of(cls, job_dir: JobDirectory, on_error: ErrorHandler) -> "LogFiles":
        """Return a job's log files: in its directory, or kept under `MESH_LOG_DIR` if set."""
        if parent := os.environ.get("MESH_LOG_DIR"):
            # The random suffix keeps another user from making the directory first.
            name = f"{job_dir.job}-{socket.gethostname()}-{os.urandom(4).hex()}"
            return cls(Path(parent).absolute() / name, None, on_error)
        return cls(job_dir.path / "logs", _DIRECTORY_BYTES, on_error)

    def path(self, proc: ProcId) -> Path:
        """Return where a proc's latest output is."""
        return self._directory / f"{proc}.log"

    def write(self, proc: ProcId, data: bytes) -> None:
        """Append to a proc's file soon."""
        self._waiting.add(proc, data)
        if self._writer is None or self._writer.done():
            self._writer = self._tasks.start(self._write_all())

    async def close(self) -> None:
        """Wait for what is unwritten, unless the disk hangs."""
        if self._writer:
            await asyncio.wait([self._writer], timeout=_CLOSE_SECONDS)
            self._writer.cancel()

    async def _write_all(self) -> None:
        await asyncio.sleep(_PAUSE_SECONDS)
        while entries := self._waiting.take(_BATCH_BYTES):
            try:
                await asyncio.to_thread(self._store, entries)
            except RuntimeError as error:  # No thread could be started.
                self._warn_once(error)
            if self._waiting.size < _BATCH_BYTES and self._waiting.size:
                await asyncio.sleep(_PAUSE_SECONDS)

    def _store(self, entries: list[Entry[ProcId]]) -> None:
        parts: dict[ProcId, list[bytes]] = collections.defaultdict(list)
        for entry in entries:
            if entry.skipped:
                parts[entry.source].append(b"[actormesh] skipped %d lines\n" % entry.skipped)
            parts[entry.source].append(entry.data)
        for proc, pieces in parts.items():
            try:
                self._append(self.path(proc), b"".join(pieces))
                self._prune()
            except OSError as error:
                self._warn_once(error)

    def _warn_once(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("output is missing from the files in %s: %s", self._directory, error)

    def _append(self, path: Path, data: bytes) -> None:
        if not self._sizes:
            if self._quota is None:
                self._directory.parent.mkdir(parents=True, exist_ok=True)
            self._directory.mkdir(0o700, exist_ok=True)
        if self._sizes.get(path, 0) + len(data) > FILE_BYTES:
            older = path.with_suffix(".log.1")
            self._record(older, self._sizes[path])
            self._record(path, 0)
            path.replace(older)
        with open(path, "ab", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            try:
                while data:
                    data = data[file.write(data) :]
            finally:
                self._record(path, file.tell())

    def _record(self, path: Path, size: int) -> None:
        self._total += size - self._sizes.pop(path, 0)
        self._sizes[path] = size

    def _prune(self) -> None:
        quota = math.inf if self._quota is None else self._quota
        while self._total > quota or len(self._sizes) > _MOST_FILES:
            path, size = self._sizes.popitem(last=False)
            self._total -= size
            if self._quota is not None:
                path.unlink(missing_ok=True)
