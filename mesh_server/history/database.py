"""The format of a history's file. Each row has some keys, and a message of `history.proto`.

The file has a rollback journal, because SQLite's write-ahead log needs memory that all its users
share, which two clients of NFS do not have. So a reader holds up the writer, and must be brief.
"""

import contextlib
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

VERSION = 1
"""Stored as SQLite's `user_version`. It rises when an older release could not read the file."""

SCHEMA = f"""
BEGIN;
CREATE TABLE job (id INTEGER PRIMARY KEY, data BLOB);  -- One RecordedJob.
CREATE TABLE hosts (id INTEGER PRIMARY KEY, ended REAL, data BLOB);  -- RecordedHost
CREATE TABLE meshes (id INTEGER PRIMARY KEY, ended REAL, data BLOB);  -- RecordedMesh
CREATE TABLE procs (id TEXT PRIMARY KEY, ended REAL, data BLOB);  -- RecordedProc
CREATE TABLE actors (id INTEGER PRIMARY KEY, ended REAL, data BLOB);  -- Its last ActorSample.
CREATE TABLE events (id INTEGER PRIMARY KEY, is_failure INTEGER, data BLOB);  -- Event
CREATE TABLE samples (  -- Sample, compressed with zlib from `size` bytes.
    id INTEGER PRIMARY KEY, time REAL, precedes_failure INTEGER, size INTEGER, data BLOB
);
CREATE TABLE output (  -- The fields of Writing, with its text as `data`.
    id INTEGER PRIMARY KEY, time REAL, mesh INTEGER, mesh_name TEXT, rank INTEGER,
    descriptor INTEGER, skipped INTEGER, data BLOB
);
PRAGMA user_version = {VERSION};
COMMIT;
"""

_LOCK_SECONDS = 20.0
_MOST_PARAMETERS = 999  # What every build of SQLite allows in a statement.
# SQLite has no checksums, so a damaged file can give any value of any type.
_DAMAGE = (DecodeError, zlib.error, TypeError, ValueError, OverflowError, MemoryError)


class HistoryError(RuntimeError):
    """A history's file cannot be read."""


class EmptyHistoryError(HistoryError):
    """A history's file has no job in it, as before its first write."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} holds no history")


def connect(path: Path, lock_seconds: float) -> contextlib.closing[sqlite3.Connection]:
    """Open a file that exists. Each statement waits up to `lock_seconds` for its other users."""
    uri = f"{path.absolute().as_uri()}?mode=rw"
    return contextlib.closing(sqlite3.connect(uri, timeout=lock_seconds, uri=True))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[sqlite3.Connection]:
    """Open a history for one transaction, which is committed unless the block raises.

    Even a reader opens it for writing if it may, to roll back what a killed job has half written.
    """
    try:
        with connect(path, _LOCK_SECONDS) as db, db:
            db.execute("BEGIN")
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if not version:
                raise EmptyHistoryError(path)
            if version > VERSION:
                raise HistoryError(
                    f"{path} has format version {version}, and this release reads up to {VERSION}; "
                    "upgrade actormesh"
                )
            yield db
    except sqlite3.Error as error:
        raise HistoryError(f"cannot read {path}: {error}") from error
    except _DAMAGE as error:
        raise HistoryError(f"{path} is damaged: {error}") from error


def put(db: sqlite3.Connection, table: str, rows: Sequence[Sequence[object]]) -> None:
    """Insert or replace whole rows.

    `executemany` would give up the GIL for each row, and wait 5 ms for it in a busy process.
    """
    if rows:
        marks, step = f"({','.join('?' * len(rows[0]))})", _MOST_PARAMETERS // len(rows[0])
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            values = [value for row in part for value in row]
            db.execute(f"REPLACE INTO {table} VALUES {','.join([marks] * len(part))}", values)
