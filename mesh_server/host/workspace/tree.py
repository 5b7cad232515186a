"""Changes the files of one mirrored tree, without ever following a symlink inside the workspace."""

import contextlib
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from mesh_api.v1 import workspace_pb2 as wire
from mesh_server.host.workspace.record import Entry, Record
from mesh_server.model.errors import RefusedError
from mesh_server.model.workspace import OWN_DIRECTORY, parts_of

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_UPLOAD = re.compile(r"[0-9a-f]{32}")
_PERMISSIONS = 0o777


def state_of(name: str, directory: int | None) -> str:
    """Return a summary that changes when a worker alters an entry. "" if there is none."""
    try:
        status = os.lstat(name, dir_fd=directory)
    except OSError:
        return ""
    if stat.S_ISDIR(status.st_mode):
        return "directory"
    return f"{status.st_mode}:{status.st_size}:{status.st_mtime_ns}"


@contextlib.contextmanager
def open_directory(workspace: str, parts: Sequence[str], *, make: bool) -> Iterator[int]:
    """Open a directory below `workspace`. A symlink on the way raises `NotADirectoryError`."""
    current = os.open(workspace, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for part in parts:
            if make and not state_of(part, current):
                os.mkdir(part, dir_fd=current)
            parent, current = current, os.open(part, _DIRECTORY, dir_fd=current)
            os.close(parent)
        yield current
    finally:
        os.close(current)


class Tree:
    """Applies changes to one tree. A file is written in `scratch`, and then renamed into place."""

    def __init__(self, workspace: str, name: str, record: Record, scratch: Path) -> None:
        self._workspace = workspace
        self._parts = parts_of(name)
        self.record = record
        self._scratch = scratch

    def apply(self, change: wire.Change) -> None:
        """Make one change, and note it in the record."""
        path = os.fsdecode(change.path)
        if not path:
            raise ValueError("a change needs a path")
        parts = [*self._parts, *parts_of(path)]
        try:
            if change.kind == wire.CHANGE_KIND_PART:
                self._append(change)
            elif change.kind == wire.CHANGE_KIND_DELETE:
                self._delete(path, parts)
            else:
                with open_directory(self._workspace, parts[:-1], make=True) as parent:
                    if change.kind in (wire.CHANGE_KIND_FILE, wire.CHANGE_KIND_SYMLINK):
                        self._back_up(path, parts, parent)
                    self._put(change, parts[-1], parent)
                    host_state = state_of(parts[-1], parent)
                self.record.update(path, Entry(change.stamp, change.digest, host_state))
        except (NotADirectoryError, IsADirectoryError):
            raise RefusedError(
                f"cannot write {os.path.join(self._workspace, *parts)!r}: a symlink, file or "
                "directory that no sync may remove is in the way"
            ) from None
        except OSError as error:
            where = os.path.join(self._workspace, *parts)
            raise RefusedError(f"cannot write {where!r}: {error.strerror}") from None

    def copy(self, original: "Tree") -> None:
        """Take on the mirrored entries of the same tree in another workspace."""
        ours, theirs = self.record.entries, original.record.entries
        for path in sorted(ours, reverse=True):
            if path not in theirs or _is_directory(ours[path]) != _is_directory(theirs[path]):
                self.apply(wire.Change(kind=wire.CHANGE_KIND_DELETE, path=os.fsencode(path)))
        for path, entry in sorted(theirs.items()):
            is_equal = path in ours and ours[path].digest == entry.digest and self.is_intact(path)
            if not is_equal and original.is_intact(path):
                self.apply(self._copying(original.locate(path), path, entry))

    def locate(self, path: str) -> Path:
        """Return where an entry is on this host."""
        return Path(self._workspace, *self._parts, path)

    def is_intact(self, path: str) -> bool:
        """Whether a mirrored entry is still as a sync wrote it."""
        return state_of(str(self.locate(path)), None) == self.record.entries[path].host_state

    def _copying(self, source: Path, path: str, entry: Entry) -> wire.Change:
        """Return the change that puts a copy of `source` at `path`."""
        status = source.lstat()
        change = wire.Change(path=os.fsencode(path), mode=status.st_mode, digest=entry.digest)
        if stat.S_ISDIR(status.st_mode):
            change.kind = wire.CHANGE_KIND_DIRECTORY
        elif stat.S_ISLNK(status.st_mode):
            change.kind, change.data = wire.CHANGE_KIND_SYMLINK, os.readlink(bytes(source))
        else:
            change.kind, change.offset = wire.CHANGE_KIND_FILE, status.st_size
            change.upload = os.urandom(16).hex()
            copy = shutil.copyfile(source, self._scratch / change.upload)
            # With a later time, procs would take the module for edited.
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        return change

    def _back_up(self, path: str, parts: Sequence[str], parent: int) -> None:
        """Keep a copy of a file that is about to be replaced, unless it is as a sync wrote it."""
        state, entry = state_of(parts[-1], parent), self.record.entries.get(path)
        if state in ("", "directory") or (entry and entry.host_state == state):
            return
        kept = Path(self._workspace, OWN_DIRECTORY, "replaced", str(time.time_ns()), *parts)
        kept.parent.mkdir(parents=True)
        os.link(parts[-1], kept, src_dir_fd=parent, follow_symlinks=False)

    def _put(self, change: wire.Change, name: str, parent: int) -> None:
        mode = change.mode & _PERMISSIONS
        if change.kind == wire.CHANGE_KIND_DIRECTORY:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, dir_fd=parent)
            _set_mode(name, parent, _DIRECTORY, mode | stat.S_IRWXU)
        elif change.kind == wire.CHANGE_KIND_KEEP:
            _set_mode(name, parent, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
        elif change.kind == wire.CHANGE_KIND_SYMLINK:
            link = self._scratch / os.urandom(16).hex()
            os.symlink(change.data, link)
            _move(link, name, parent)
        elif change.kind == wire.CHANGE_KIND_FILE:
            file = self._append(change)
            file.chmod(mode)
            _move(file, name, parent)
        else:
            raise ValueError(f"{change.kind} is not a kind of change")

    def _append(self, change: wire.Change) -> Path:
        if change.upload and not _UPLOAD.fullmatch(change.upload):
            raise ValueError(f"the upload {change.upload!r} is not 32 hexadecimal digits")
        path = self._scratch / (change.upload or os.urandom(16).hex())
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if file.tell() != change.offset:
                raise RefusedError(
                    f"{change.path!r} goes on at byte {change.offset}, and {file.tell()} have come"
                )
            file.write(change.data)
        return path

    def _delete(self, path: str, parts: Sequence[str]) -> None:
        if not (entry := self.record.entries.get(path)):
            return
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            open_directory(self._workspace, parts[:-1], make=False) as parent,
        ):
            if state_of(parts[-1], parent) == entry.host_state:
                _remove(parts[-1], parent)
        self.record.update(path, None)


def _is_directory(entry: Entry) -> bool:
    return entry.host_state == "directory"


def _set_mode(name: str, parent: int, flags: int, mode: int) -> None:
    descriptor = os.open(name, flags, dir_fd=parent)
    try:
        os.fchmod(descriptor, mode)
    finally:
        os.close(descriptor)


def _move(finished: Path, name: str, parent: int) -> None:
    try:
        os.rename(finished, name, dst_dir_fd=parent)
    finally:
        finished.unlink(missing_ok=True)
    _drop_bytecode(name, parent)


def _remove(name: str, parent: int) -> None:
    if state_of(name, parent) == "directory":
        with contextlib.suppress(OSError):  # It holds a worker's files.
            os.rmdir(name, dir_fd=parent)
    else:
        os.unlink(name, dir_fd=parent)
        _drop_bytecode(name, parent)


def _drop_bytecode(name: str, parent: int) -> None:
    """Remove a module's .pyc files. Python would miss a same-size edit within the same second."""
    if not name.endswith(".py"):
        return
    with contextlib.suppress(OSError):
        cache = os.open("__pycache__", _DIRECTORY, dir_fd=parent)
        try:
            for each in os.listdir(cache):
                if each.startswith(name.removesuffix("py")) and each.endswith(".pyc"):
                    os.unlink(each, dir_fd=cache)
        finally:
            os.close(cache)
        os.rmdir("__pycache__", dir_fd=parent)
