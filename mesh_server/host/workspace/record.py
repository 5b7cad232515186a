"""The file that says which entries of a tree were mirrored: see docs/reference/workspace.md."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from mesh_server.model.errors import RefusedError

VERSION = 1
_SPARE_LINES = 1000


class Mirrored(NamedTuple):
    """One entry. `stamp` and `digest` are the caller's, and `left` is how the host left it."""

    stamp: str
    digest: str
    left: str


class Record:
    """A journal, so that a change costs one line. Use it only while the workspace is locked."""

    def __init__(self, file: Path) -> None:
        self.entries: dict[str, Mirrored] = {}
        self._file = file
        self._seen: tuple[int, ...] = ()
        self._lines = 0
        self._unsaved: list[str] = []

    def refresh(self) -> None:
        """Read the file, if another agent or job has written it since we last did."""
        if not self._file.exists():
            self.entries = {}
            self._rewrite()
        elif self._seen != self._state():
            self._load()

    def note(self, path: str, entry: Mirrored | None) -> None:
        """Remember an entry, or with None forget it."""
        if entry:
            self.entries[path] = entry
        else:
            self.entries.pop(path, None)
        self._unsaved.append(_line([path, *(entry or ())]))

    def save(self) -> None:
        """Write what was noted."""
        lines, self._unsaved, self._seen = self._unsaved, [], ()
        self._lines += len(lines)
        if self._lines > 2 * len(self.entries) + _SPARE_LINES:
            self._rewrite()
            return
        with self._file.open("a", encoding="ascii") as file:
            file.writelines(lines)
        self._seen = self._state()

    def _load(self) -> None:
        *lines, torn = self._file.read_bytes().split(b"\n")
        try:
            header, *rows = json.loads(b"[" + b",".join(lines) + b"]")
            if header["version"] != VERSION:
                raise ValueError(f"its version is {header['version']!r}, and ours {VERSION}")
            latest = {path: Mirrored(*rest) if rest else None for path, *rest in rows}
        except (ValueError, TypeError, KeyError) as error:
            raise RefusedError(
                f"cannot read {self._file}: {error}; remove it to send everything again"
            ) from None
        self.entries = {path: entry for path, entry in latest.items() if entry}
        self._lines, self._seen = len(rows), self._state()
        if torn:
            self._rewrite()

    def _rewrite(self) -> None:
        rows = [[path, *entry] for path, entry in self.entries.items()]
        fresh = self._file.with_suffix(".new")
        fresh.write_text("".join(map(_line, [{"version": VERSION}, *rows])), encoding="ascii")
        fresh.replace(self._file)
        self._lines, self._seen = len(rows), self._state()

    def _state(self) -> tuple[int, ...]:
        status = os.stat(self._file)
        return status.st_ino, status.st_size, status.st_ctime_ns


def _line(value: object) -> str:
    return json.dumps(value) + "\n"
