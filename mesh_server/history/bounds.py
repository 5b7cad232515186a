"""Keeps each table of a history within its size, and the directory within its size and age."""

import contextlib
import math
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mesh_api.v1.history_pb2 import RecordedJob
from mesh_server.history import database, files
from mesh_server.model.limits import MIB

BUDGETS = {
    "hosts": 1 * MIB,
    "meshes": 4 * MIB,
    "procs": 8 * MIB,
    "actors": 8 * MIB,
    "events": 4 * MIB,
    "failures": 8 * MIB,
    "samples": 32 * MIB,
    "output": 48 * MIB,
}
"""The bytes that each part of a history may take. Past that, it is cut to three quarters."""

MOST_SAMPLES = 1000
KEPT_DAYS = 30
KEPT_JOBS = 1000
KEPT_BYTES = 2048 * MIB

ROW_BYTES = 64
"""What a row takes beyond its data."""

_LEAST_OUTPUT = 4096  # Bytes that a source keeps, however many others there are.
_DAY = 86400.0
_SIZE = f"length(data) + {ROW_BYTES}"
_ROWS = {"events": "events WHERE NOT is_failure", "failures": "events WHERE is_failure"}


class StoredSample(NamedTuple):
    """What thinning needs to know of a row of `samples`."""

    id: int
    time: float
    precedes_failure: bool
    cost: int


def sample_cost(size: int) -> int:
    """Return what a sample counts for. Small ones count for more, which bounds their number."""
    return max(size, BUDGETS["samples"] // MOST_SAMPLES)


def trim(db: sqlite3.Connection, part: str) -> int:
    """Cut a part of the history if it is over its budget. Return the bytes that it has left."""
    size = f"max(size, {sample_cost(0)})" if part == "samples" else _SIZE
    total = f"SELECT total({size}) FROM {_ROWS.get(part, part)}"
    used, room = int(db.execute(total).fetchone()[0]), BUDGETS[part] * 3 // 4
    if used <= BUDGETS[part]:
        return used
    if part == "samples":
        rows = db.execute(f"SELECT id, time, precedes_failure, {size} FROM samples ORDER BY id")
        kept = samples_to_keep([StoredSample(*row) for row in rows], room)
        db.execute(f"DELETE FROM samples WHERE id NOT IN ({','.join(map(str, kept))})")
    elif part == "output":
        _trim_output(db, room)
    elif part == "failures":  # The first ones tend to explain the rest.
        _delete(
            db, "events", f"{_beyond(part, 'id', room // 2)} AND {_beyond(part, '-id', room // 2)}"
        )
    elif part == "events":
        _delete(db, part, _beyond(part, "-id", room))
    else:  # What has not ended comes first, and always stays.
        _delete(db, part, f"ended AND {_beyond(part, 'ended > 0, -ended, -rowid', room)}")
    return int(db.execute(total).fetchone()[0])


def samples_to_keep(samples: Sequence[StoredSample], room: int) -> set[int]:
    """Choose the newest samples, those just before failures, and others spread over the job."""
    kept = {samples[-1].id}
    for chosen, share in (
        (samples[::-1], room // 3),
        ([each for each in samples[::-1] if each.precedes_failure], room // 6),
    ):
        for sample in chosen:
            if (share := share - sample.cost) < 0:
                break
            kept.add(sample.id)
    older = [each for each in samples if each.id not in kept]
    if older and (count := room // 2 // max(each.cost for each in older)):
        # The steps are powers of two, so that a later thinning finds samples where it looks.
        span = max(samples[-1].time - samples[0].time, 1.0)
        step = 2 ** math.ceil(math.log2(span / count))
        firsts = {(each.time - samples[0].time) // step: each.id for each in reversed(older)}
        kept.update(sorted(firsts.values())[:count])
    return kept


def fair_share(sizes: Sequence[int], room: int) -> int:
    """Return the most that each of `sizes` may keep, if together they may keep `room`."""
    for index, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - index)):
            return share
        room -= size
    return max(sizes, default=0)


def prune(folder: Path) -> None:
    """Delete the oldest histories, until the others are within the limits. Live jobs are spared."""
    count = size = 0
    for path, status in files.all_files(folder):
        count, size = count + 1, size + status.st_size
        age = time.time() - status.st_mtime
        is_over = count > KEPT_JOBS or size > KEPT_BYTES or age > KEPT_DAYS * _DAY
        if is_over and _has_ended(path, age):
            for each in (path, path.with_name(f"{path.name}-journal")):
                each.unlink(missing_ok=True)


def _has_ended(path: Path, age: float) -> bool:
    with contextlib.suppress(database.HistoryError), database.opened(path) as db:
        for (data,) in db.execute("SELECT data FROM job"):
            return not files.may_be_running(RecordedJob.FromString(data), _DAY)
    return age > _DAY


def _beyond(part: str, order: str, room: int) -> str:
    """Return the condition for the rows that, taken in this order, do not fit in `room`."""
    sums = f"SELECT rowid AS row, sum({_SIZE}) OVER (ORDER BY {order}) AS used"
    return f"rowid IN (SELECT row FROM ({sums} FROM {_ROWS.get(part, part)}) WHERE used > {room})"


def _delete(db: sqlite3.Connection, table: str, condition: str) -> None:
    db.execute(f"DELETE FROM {table} WHERE {condition}")


def _trim_output(db: sqlite3.Connection, room: int) -> None:
    """Drop the oldest lines of the sources that hold most, so that a flood displaces itself."""
    source = "mesh, rank, descriptor"
    sizes = [size for (size,) in db.execute(f"SELECT sum({_SIZE}) FROM output GROUP BY {source}")]
    share = max(fair_share(sizes, room), _LEAST_OUTPUT)
    newlines = "length(data) - length(CAST(replace(data, x'0a', '') AS BLOB))"
    db.execute(
        f"""CREATE TEMP TABLE cut AS SELECT {source}, max(id) AS last, sum(lines) AS lines FROM (
            SELECT id, {source}, skipped + {newlines} AS lines,
                sum({_SIZE}) OVER (PARTITION BY {source} ORDER BY -id) - ({_SIZE}) AS newer
            FROM output
        ) WHERE newer >= {share} GROUP BY {source}"""
    )
    db.execute(f"CREATE INDEX temp.cut_sources ON cut ({source})")
    its_cut = f"FROM cut WHERE ({source}) = (output.mesh, output.rank, output.descriptor)"
    _delete(db, "output", f"id <= (SELECT last {its_cut})")
    db.execute(
        f"""UPDATE output SET skipped = skipped + coalesce((SELECT max(lines, 1) {its_cut}), 0)
        WHERE id IN (SELECT min(id) FROM output GROUP BY {source})"""
    )
    db.execute("DROP TABLE cut")
    # With very many sources, even their least is too much.
    _delete(db, "output", _beyond("output", "-id", BUDGETS["output"] * 7 // 8))
