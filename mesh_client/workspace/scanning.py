"""Lists what is to be mirrored of a local tree."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from mesh_client.workspace import gitignore
from mesh_server.model.workspace import OWN_DIRECTORY
from mesh_server.transport.grpc import credentials

_NEVER_SENT = frozenset({".git", "__pycache__", OWN_DIRECTORY})
_CLOCK_STEP_NS = 2 * 10**9  # The coarsest that a file system's timestamps get.
_SECRET_MARKS = (b'"token"', b'"authority"', b"PRIVATE KEY-----")
_MAX_SECRET_BYTES = 256 << 10


@dataclass
class Scan:
    """What is to be mirrored of a tree. Paths are relative to its top."""

    stamps: dict[str, str] = field(default_factory=dict)
    """For each entry, parents first, text that any edit changes. "" if it is too new to tell."""
    directories: set[str] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)


def scan(top: Path, *, use_gitignore: bool) -> Scan:
    """List what is to be mirrored of `top`."""
    found, settled = Scan(), time.time_ns() - _CLOCK_STEP_NS
    pending = [("", gitignore.inherited(top) if use_gitignore else (), False)]
    tracked = gitignore.tracked(top.resolve(), "") if use_gitignore else set()
    while pending:
        prefix, rules, is_ignored = pending.pop()
        directory = f"{top}/{prefix}"
        with _listed(directory, may_vanish=bool(prefix)) as entries:
            if use_gitignore and prefix and ".git" in entries:
                rules = gitignore.excludes(Path(directory), "", len(prefix)) + rules
                tracked |= gitignore.tracked(Path(directory), prefix)
            if use_gitignore and ".gitignore" in entries:
                rules = gitignore.with_file(rules, directory, "", len(prefix))
            below = [name for name, each in entries.items() if each.is_dir(follow_symlinks=False)]
            ignored = gitignore.ignored(rules, prefix, tuple(entries), frozenset(below))
            ignored = frozenset(entries) if is_ignored else ignored
            untracked = {name for name in ignored if prefix + name not in tracked}
            workspaces = {d for d in below if os.path.exists(f"{directory}{d}/{OWN_DIRECTORY}")}
            secrets = {
                name
                for name, entry in entries.items()
                if ".json" in name and _is_secret(directory, entry, by_name=use_gitignore)
            }
            left_out = _NEVER_SENT | untracked | workspaces | secrets
            for name, entry in entries.items():
                if name in left_out or (stamp := _stamp(entry, settled)) is None:
                    found.skipped.append(prefix + name)
                else:
                    found.stamps[prefix + name] = stamp
        kept = [prefix + name for name in below if prefix + name in found.stamps]
        found.directories.update(kept)
        pending += [(f"{path}/", rules, path[len(prefix) :] in ignored) for path in kept]
    return found


@contextlib.contextmanager
def _listed(directory: str, *, may_vanish: bool) -> Iterator[dict[str, os.DirEntry[str]]]:
    """List a directory through a descriptor, so that no `stat` has to walk a path."""
    try:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        if not may_vanish:
            raise
        yield {}
        return
    try:
        yield {entry.name: entry for entry in os.scandir(descriptor)}
    finally:
        os.close(descriptor)


def _is_secret(directory: str, entry: os.DirEntry[str], *, by_name: bool) -> bool:
    """Whether an entry holds credentials, as a saved job does. Only private files are read."""
    if by_name and entry.name == credentials.FILE_NAME:
        return True
    with contextlib.suppress(OSError):
        status = entry.stat(follow_symlinks=False)
        is_private = stat.S_ISREG(status.st_mode) and not status.st_mode & 0o077
        if is_private and status.st_size <= _MAX_SECRET_BYTES:
            content = Path(directory, entry.name).read_bytes()
            return all(mark in content for mark in _SECRET_MARKS)
    return False


def _stamp(entry: os.DirEntry[str], settled: int) -> str | None:
    """Return an entry's value for `Scan.stamps`, or None if it cannot be mirrored."""
    try:
        status = entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return None
    mode = status.st_mode
    if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
        changed = status.st_ctime_ns
        return f"{status.st_ino}:{status.st_size}:{changed}" if changed < settled else ""
    return f"{mode}" if stat.S_ISDIR(mode) else None
