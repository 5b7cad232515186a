"""Reads the history of a job, whether that is running or has ended."""

import contextlib
import sqlite3
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

from google.protobuf.message import Message

from mesh_api.v1 import history_pb2 as records
from mesh_api.v1.history_pb2 import (
    ActorSample,
    RecordedHost,
    RecordedJob,
    RecordedMesh,
    RecordedProc,
    Sample,
)
from mesh_api.v1.inspection_pb2 import GetStatusResponse
from mesh_api.v1.logs_pb2 import Writing
from mesh_api.v1.supervision_pb2 import Event
from mesh_server.history import database, files
from mesh_server.history.database import HistoryError
from mesh_server.history.status import last_status
from mesh_server.model.ids import ProcId

__all__ = ["History", "HistoryError", "list_jobs"]

M = TypeVar("M", bound=Message)

_PAGE = 2000
_LATEST_TIME = 1e11  # In the year 5138, for which a date can still be shown.


def list_jobs() -> list[RecordedJob]:
    """Return the jobs that have a readable history, from the one that started last."""
    jobs = []
    for path, _ in files.all_files(files.directory()):
        with contextlib.suppress(HistoryError):
            jobs.append(History(path).job())
    return sorted(jobs, key=lambda job: -job.started)


class History:
    """One job's history. Any thread may use it, and it keeps nothing open between calls.

    Each method raises `HistoryError` if the file is damaged, gone or of a later release.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of(cls, job: str) -> Self:
        """Return the history of the job with this id, or raise `LookupError`."""
        if not (path := files.path_of(job)).exists():
            raise LookupError(f"no job {job} has a history in {path.parent}")
        return cls(path)

    @classmethod
    def last(cls) -> Self:
        """Return the history of the job that started last, or raise `LookupError`.

        Raises `HistoryError` if the latest file is damaged, as an older job would pass for its own.
        """
        for path, _ in files.all_files(files.directory())[:1]:
            with contextlib.suppress(database.EmptyHistoryError):
                cls(path).job()
        if not (jobs := list_jobs()):
            raise LookupError(f"no job has a history in {files.directory()}")
        return cls.of(jobs[0].id)

    def job(self) -> RecordedJob:
        """Return the job. One that has gone without recording its end counts as killed."""
        job = self._stored_job()
        if job.outcome == records.JOB_OUTCOME_RUNNING and not files.may_be_running(job):
            job = self._stored_job()  # It may have ended in order just now.
            if job.outcome == records.JOB_OUTCOME_RUNNING:
                job.outcome = records.JOB_OUTCOME_KILLED
        return job

    def hosts(self) -> list[RecordedHost]:
        """Return every host that the job has had, by id."""
        with database.opened(self.path) as db:
            return _all(db, "hosts", RecordedHost)

    def meshes(self) -> list[RecordedMesh]:
        """Return every mesh that the job has had, by id."""
        with database.opened(self.path) as db:
            return _all(db, "meshes", RecordedMesh)

    def procs(self) -> list[RecordedProc]:
        """Return every generation of every proc in order, each with its latest sample."""
        with database.opened(self.path) as db:
            procs, latest = _all(db, "procs", RecordedProc), _samples(db, 0.0, 1)
        sampled = {ProcId.from_proto(p.id): p for sample in latest for p in sample.procs}
        for proc in procs:
            if not proc.ended and (last := sampled.get(ProcId.from_proto(proc.id))):
                proc.last.CopyFrom(last)
        return sorted(procs, key=lambda proc: ProcId.from_proto(proc.id))

    def actors(self) -> list[ActorSample]:
        """Return the latest sample of every generation of every actor, in order."""
        with database.opened(self.path) as db:
            ended, latest = _all(db, "actors", ActorSample), _samples(db, 0.0, 1)
        actors = [*(actor for sample in latest for actor in sample.actors), *ended]
        by_key = {(each.mesh, each.rank, each.proc.generation): each for each in actors}
        return [by_key[key] for key in sorted(by_key)]

    def status(self) -> GetStatusResponse:
        """Return the last known state of each rank, of the meshes that have ended too."""
        return last_status(self.job(), self.hosts(), self.meshes(), self.procs(), self.actors())

    def events(self, after: int = 0) -> list[tuple[int, Event]]:
        """Return the events whose numbers are above `after`, each with its number."""
        with database.opened(self.path) as db:
            rows = db.execute("SELECT id, data FROM events WHERE id > ? ORDER BY id", [after])
            return [(number, Event.FromString(data)) for number, data in rows]

    def samples(self, after: float = 0.0, newest: int | None = None) -> list[Sample]:
        """Return the samples since the time `after`, or the `newest` of them, oldest first."""
        with database.opened(self.path) as db:
            return _samples(db, after, newest)

    def output(
        self,
        meshes: Collection[int] = (),
        ranks: Collection[int] = (),
        containing: str = "",
        after: int = 0,
        newest: int | None = None,
    ) -> Iterator[tuple[int, Writing]]:
        """Yield what procs wrote, oldest first, each writing with its number.

        Args:
            meshes: Ids of proc meshes. Empty for all.
            ranks: Ranks of procs. Empty for all.
            containing: Text that a writing must have, in any case of its ASCII letters.
            after: Only writings with higher numbers are wanted.
            newest: Only that many of the latest are wanted.
        """
        chosen = "FROM output WHERE id > :after"
        chosen += " AND instr(lower(data), lower(:text))" if containing else ""
        for column, numbers in (("mesh", meshes), ("rank", ranks)):
            if numbers:
                chosen += f" AND {column} IN ({','.join(str(int(each)) for each in numbers)})"
        values = {"after": after, "text": containing, "newest": newest}
        with database.opened(self.path) as db:
            values["end"] = db.execute("SELECT max(id) FROM output").fetchone()[0]
            if newest is not None:
                query = f"SELECT id {chosen} ORDER BY id DESC LIMIT 1 OFFSET :newest"
                values["after"] = (db.execute(query, values).fetchone() or [after])[0]
        columns = "id, time, mesh, mesh_name, rank, descriptor, skipped, data"
        query = f"SELECT {columns} {chosen} AND id <= :end ORDER BY id LIMIT {_PAGE}"
        while True:  # In pages, as a reader that pauses must not hold the file's lock.
            with database.opened(self.path) as db:
                rows = [(row[0], _writing(row[1:])) for row in db.execute(query, values).fetchall()]
            yield from rows
            if len(rows) < _PAGE:
                return
            values["after"] = rows[-1][0]

    def _stored_job(self) -> RecordedJob:
        with database.opened(self.path) as db:
            jobs = _all(db, "job", RecordedJob)
        if not (jobs and jobs[0].id):
            raise database.EmptyHistoryError(self.path)
        job = jobs[0]
        has_times = all(0 <= each < _LATEST_TIME for each in (job.started, job.updated))
        if not has_times or job.outcome not in records.JobOutcome.values():
            raise HistoryError(f"{self.path} is damaged: its job has no valid times and outcome")
        return job


def _all(db: sqlite3.Connection, table: str, kind: type[M]) -> list[M]:
    rows = db.execute(f"SELECT data FROM {table} ORDER BY rowid")
    return [kind.FromString(data) for (data,) in rows]


def _writing(row: tuple[Any, ...]) -> Writing:
    time, mesh, name, rank, descriptor, skipped, data = row
    writing = Writing(mesh=mesh, mesh_name=name, ranks=[rank], descriptor=descriptor)
    writing.time, writing.skipped, writing.text = time, skipped, str(data, errors="replace")
    return writing


def _samples(db: sqlite3.Connection, after: float, newest: int | None) -> list[Sample]:
    query = "SELECT data FROM samples WHERE time > ? ORDER BY id DESC LIMIT ?"
    rows = db.execute(query, [after, -1 if newest is None else newest]).fetchall()
    return [Sample.FromString(zlib.decompress(data)) for (data,) in reversed(rows)]
