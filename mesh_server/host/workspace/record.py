"""The file that says which entries of a tree were mirrored: see docs/reference/workspace.md."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from mesh_server.host.workspace.placement import Claim
from mesh_server.model.errors import RefusedError
from mesh_server.model.workspace import OWN_DIRECTORY

VERSION = 2
_SPARE_LINES = 1000


class Entry(NamedTuple):
    """A mirrored file, symlink or directory.

    `stamp` and `digest` come from the sender. `host_state` is `state_of` the entry just after it
    was written, which shows whether something on this host has altered it since.
    """

    stamp: str
    digest: str
    host_state: str


def claim_in(file: Path) -> Claim | None:
    """Return whose tree a record is about, without reading its entries. None if it does not say."""
    try:
        with file.open("rb") as lines:
            return _claim_of(json.loads(lines.readline()))
    except (ValueError, TypeError, KeyError):  # Only a sync of that very tree has to fail.
        return None


def origins(workspace: str) -> dict[str, str]:
    """Return the directory of each tree in a workspace, with the directory that it mirrors."""
    claims = filter(None, map(claim_in, Path(workspace, OWN_DIRECTORY).glob("*.jsonl")))
    return {os.path.join(workspace, claim.tree): claim.source for claim in claims}


def _claim_of(header: dict[str, Any]) -> Claim | None:
    if header["version"] == 1:  # It named no source, so the tree goes to the first to claim it.
        return None
    if header["version"] != VERSION:
        raise ValueError(f"its version is {header['version']!r}, and ours {VERSION}")
    return Claim(**header["claim"]) if header["claim"] else None


class Record:
    """A tree's entries, in a file to which each change appends one line.

    Use it only while the workspace is locked.
    """

    def __init__(self, file: Path) -> None:
        self.entries: dict[str, Entry] = {}
        self._claim: Claim | None = None
        self._file = file
        self._file_state: tuple[int, ...] = ()
        self._lines = 0
        self._unsaved: list[str] = []

    def refresh(self) -> None:
        """Read the file again, if another host agent or job has written it."""
        if not self._file.exists():
            self.entries, self._claim = {}, None
            self._rewrite()
        elif self._file_state != self._stat():
            self._load()

    def assign(self, claim: Claim) -> None:
        """Write down whose tree this is."""
        if claim != self._claim:
            self._claim = claim
            self._rewrite()

    def update(self, path: str, entry: Entry | None) -> None:
        """Set the entry of `path`, or with None remove it. `save` writes the change."""
        if entry:
            self.entries[path] = entry
        else:
            self.entries.pop(path, None)
        self._unsaved.append(_line([path, *(entry or ())]))

    def save(self) -> None:
        """Append the unsaved changes, or rewrite the file if most of its lines are out of date."""
        lines, self._unsaved, self._file_state = self._unsaved, [], ()
        self._lines += len(lines)
        if self._lines > 2 * len(self.entries) + _SPARE_LINES:
            self._rewrite()
            return
        with self._file.open("a", encoding="ascii") as file:
            file.writelines(lines)
        self._file_state = self._stat()

    def _load(self) -> None:
        *lines, unfinished = self._file.read_bytes().split(b"\n")
        try:
            header, *rows = json.loads(b"[" + b",".join(lines) + b"]")
            self._claim = _claim_of(header)
            latest = {path: Entry(*rest) if rest else None for path, *rest in rows}
        except (ValueError, TypeError, KeyError) as error:
            raise RefusedError(
                f"cannot read {self._file}: {error}; remove it to send everything again"
            ) from None
        self.entries = {path: entry for path, entry in latest.items() if entry}
        self._lines, self._file_state = len(rows), self._stat()
        if unfinished or header["version"] != VERSION:
            self._rewrite()

    def _rewrite(self) -> None:
        rows = [[path, *entry] for path, entry in self.entries.items()]
        header = {"version": VERSION, "claim": self._claim and self._claim._asdict()}
        temporary = self._file.with_suffix(".new")
        temporary.write_text("".join(map(_line, [header, *rows])), encoding="ascii")
        temporary.replace(self._file)
        self._lines, self._file_state = len(rows), self._stat()

    def _stat(self) -> tuple[int, ...]:
        status = os.stat(self._file)
        return status.st_ino, status.st_size, status.st_ctime_ns


def _line(value: object) -> str:
    return json.dumps(value) + "\n"
