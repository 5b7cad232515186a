"""Lists a local tree, without reading its files."""

import os
import stat
import time
from dataclasses import dataclass, field
from pathlib import Path

from mesh_client.workspace import ignoring
from mesh_server.model.workspace import OWN_DIRECTORY

_NEVER_SENT = frozenset({".git", "__pycache__", OWN_DIRECTORY})
_CLOCK_STEP_NS = 2 * 10**9  # The coarsest that a file system's timestamps get.


@dataclass
class Scan:
    """Paths are relative to the top of the tree."""

    stamps: dict[str, str] = field(default_factory=dict)
    """For each entry, parents first, text that any edit changes. "" if it is too new to tell."""
    directories: set[str] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)


def scan(top: Path, *, gitignore: bool) -> Scan:
    """List what is to be mirrored of `top`."""
    found, settled = Scan(), time.time_ns() - _CLOCK_STEP_NS
    pending = [("", ignoring.inherited(top) if gitignore else ())]
    while pending:
        prefix, rules = pending.pop()
        directory = f"{top}/{prefix}"
        if gitignore:
            rules = ignoring.extended(rules, directory, "", len(prefix))
        for entry in _entries(directory, may_vanish=bool(prefix)):
            path, is_directory = prefix + entry.name, entry.is_dir(follow_symlinks=False)
            if (
                entry.name in _NEVER_SENT
                or (rules and ignoring.is_ignored(rules, f"{path}/" if is_directory else path))
                or (is_directory and os.path.exists(f"{entry.path}/{OWN_DIRECTORY}"))
                or (stamp := _stamp(entry, settled)) is None
            ):
                found.skipped.append(path)
                continue
            found.stamps[path] = stamp
            if is_directory:
                found.directories.add(path)
                pending.append((f"{path}/", rules))
    return found


def _entries(directory: str, *, may_vanish: bool) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(directory))
    except FileNotFoundError:
        if may_vanish:
            return []
        raise


def _stamp(entry: os.DirEntry[str], settled: int) -> str | None:
    """Return None for what cannot be mirrored."""
    try:
        status = entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return None
    mode = status.st_mode
    if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
        changed = status.st_ctime_ns
        return f"{status.st_ino}:{status.st_size}:{changed}" if changed < settled else ""
    return f"{mode}" if stat.S_ISDIR(mode) else None
