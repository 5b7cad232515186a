"""Writes to a history's file. Every function here blocks on the disk."""

import collections
import contextlib
import os
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path

from mesh_api.v1.history_pb2 import (
    JOB_OUTCOME_FAILED,
    JOB_OUTCOME_FINISHED,
    JOB_OUTCOME_KILLED,
    RecordedJob,
)
from mesh_api.v1.supervision_pb2 import EVENT_KIND_FAILED
from mesh_server.history import bounds, database, files
from mesh_server.history.batch import Batch
from mesh_server.model.ids import ProcId

_LOCK_SECONDS = 3.0
_MARK_LAST_SAMPLE = """
    UPDATE samples SET precedes_failure = 1
    WHERE id = (SELECT id FROM samples WHERE time <= ? ORDER BY id DESC LIMIT 1)
"""


class Writer:
    """The only writer of a running job's history. It makes the file, which only its user can read.

    Each write has a connection of its own, so that an idle job keeps nothing of SQLite's.
    Its methods raise `OSError` if the disk refuses. The file is then as it was before.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_tables = False
        self._used: collections.Counter[str] = collections.Counter()
        """For each part of the history, no less than the bytes that it takes."""

    def write(self, batch: Batch) -> None:
        """Add records, and drop older ones where that takes the history past its bounds."""
        try:
            with self._connect() as db, db:
                db.execute("BEGIN IMMEDIATE")
                used = self._used + _insert(db, batch)
                for part in [part for part in used if used[part] > bounds.BUDGETS[part]]:
                    used[part] = bounds.trim(db, part)
            self._used = used
        except sqlite3.DatabaseError as error:
            raise OSError(f"{self._path}: {error}") from error

    def prune(self) -> None:
        """Delete the histories of old jobs."""
        bounds.prune(self._path.parent)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        if not self._has_tables:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))
        with database.connect(self._path, _LOCK_SECONDS) as db:
            # What the kernel has taken survives a kill. A sync would queue behind checkpoints.
            db.execute("PRAGMA synchronous = OFF")
            if not self._has_tables:
                db.executescript(database.SCHEMA)
                self._has_tables = True
            yield db


def record_exit(job_id: str, status: int) -> None:
    """Store the exit status of a job's script, or minus its signal, if the job has a history.

    This is for the process that has waited for the script, which cannot know its own status.
    """
    with (
        contextlib.suppress(LookupError, database.HistoryError),
        database.opened(files.path_of(job_id)) as db,
    ):
        for (data,) in db.execute("SELECT data FROM job").fetchall():
            job = RecordedJob.FromString(data)
            job.script.exit_status = status if status >= 0 else 128 - status
            if job.script.is_ending or status >= 0:
                job.outcome = JOB_OUTCOME_FAILED if status else JOB_OUTCOME_FINISHED
            else:
                job.outcome = JOB_OUTCOME_KILLED
            database.put(db, "job", [(0, job.SerializeToString())])


def _insert(db: sqlite3.Connection, batch: Batch) -> collections.Counter[str]:
    """Write a batch, and return by how many bytes each part of the history may have grown."""
    now, grown = batch.job.updated, collections.Counter[str]()
    tables: dict[str, list[tuple[object, float, bytes]]] = {
        "hosts": [(h.id, now if h.detail else 0, h.SerializeToString()) for h in batch.hosts],
        "meshes": [(mesh.id, mesh.ended, mesh.SerializeToString()) for mesh in batch.meshes],
        "procs": [
            (str(ProcId.from_proto(p.id)), p.ended, p.SerializeToString()) for p in batch.procs
        ],
        "actors": [(None, now, actor.SerializeToString()) for actor in batch.actors],
        "events": [
            (None, each.kind == EVENT_KIND_FAILED, each.SerializeToString())
            for each in batch.events
        ],
    }
    for table, rows in tables.items():
        database.put(db, table, rows)
        for _, is_failure, data in rows:
            part = "failures" if table == "events" and is_failure else table
            grown[part] += len(data) + bounds.ROW_BYTES
    for sample in batch.samples:
        data = sample.SerializeToString()
        database.put(db, "samples", [(None, sample.time, False, len(data), zlib.compress(data, 1))])
        grown["samples"] += bounds.sample_cost(len(data))
    if failed := [event.time for event in batch.events if event.kind == EVENT_KIND_FAILED]:
        db.execute(_MARK_LAST_SAMPLE, failed[:1])
    output = [
        (None, w.time, w.mesh, w.mesh_name, w.ranks[0], w.descriptor, w.skipped, w.text.encode())
        for w in batch.output
    ]
    database.put(db, "output", output)
    grown["output"] = sum(len(row[-1]) + bounds.ROW_BYTES for row in output)
    database.put(db, "job", [(0, batch.job.SerializeToString())])
    return grown
