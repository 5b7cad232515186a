"""What procs wrote, as the lines that a terminal would show."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from mesh_api.v1.logs_pb2 import Writing
from mesh_server.history.reader import History

_LONGEST_LINE = 10_000
_FIRST_WRITINGS = 32
_MOST_WRITINGS_A_LINE = 16  # A progress bar is one line, however often it is written.


def latest_lines(
    history: History,
    limit: int,
    search: str = "",
    meshes: Collection[int] = (),
    ranks: Collection[int] = (),
) -> dict[str, Any]:
    """Return the last `limit` lines that match, and whether there are more."""
    wanted = _FIRST_WRITINGS
    while True:  # A writing may hold thousands of lines, or a part of one.
        writings = [each for _, each in history.output(meshes, ranks, search, newest=wanted)]
        # Writings that a search has picked are not each other's continuations.
        lines = _lines(writings, join=not search)
        found = [line for line in lines if search.lower() in line["text"].lower()]
        is_all = len(writings) < wanted
        if is_all or len(found) > limit or wanted >= _MOST_WRITINGS_A_LINE * limit:
            return {"lines": found[-limit:], "more": len(found) > limit or not is_all}
        wanted *= 4


def _lines(writings: Iterable[Writing], *, join: bool) -> Iterator[dict[str, Any]]:
    lines: list[tuple[Writing, list[str]]] = []
    unfinished: dict[tuple[int, int, int], list[str]] = {}
    for writing in writings:
        stream = writing.mesh, writing.ranks[0], writing.descriptor
        if writing.skipped:
            unfinished.pop(stream, None)
            lines.append((writing, [f"[{writing.skipped:,} lines were dropped]"]))
        *whole, rest = writing.text.split("\n")
        for part in [*whole, rest] if rest else whole:
            if not (parts := unfinished.pop(stream, [])):
                lines.append((writing, parts))
            parts.append(part)
        if rest and join:
            unfinished[stream] = parts
    for writing, parts in lines:
        yield {
            "time": round(writing.time, 1),
            "mesh": writing.mesh,
            "name": writing.mesh_name,
            "rank": writing.ranks[0],
            "stream": "stdout" if writing.descriptor == 1 else "stderr",
            "text": _as_shown("".join(parts)),
        }


def _as_shown(line: str) -> str:
    """Keep only the last state of a progress bar, which rewrites its line after each `\\r`."""
    text = line.rstrip("\r").rpartition("\r")[2]
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}…"
