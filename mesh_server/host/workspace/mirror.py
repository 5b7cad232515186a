"""Carries out one job's `Workspace` RPCs on this host's workspace directory."""

import asyncio
import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from mesh_api.v1 import workspace_pb2 as wire
from mesh_server.host.workspace.record import Entry, Record
from mesh_server.host.workspace.tree import Tree, open_directory, state_of
from mesh_server.model.errors import RefusedError
from mesh_server.model.workspace import OWN_DIRECTORY, WORKSPACE_VARIABLE, identity_of, parts_of

_ABANDONED_SECONDS = 3600
_ALTERED = Entry("", "", "")


def _workspace_directory() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    default = os.path.join(cache, "actormesh", "workspace")
    return os.path.abspath(os.environ.get(WORKSPACE_VARIABLE) or default)


class Mirror:
    """Implements the methods of the `Workspace` service. It touches no disk until one is called."""

    def __init__(self) -> None:
        self.directory = _workspace_directory()
        self.import_path: tuple[str, ...] = ()
        """What the job's new procs get ahead of their own `sys.path`."""
        self._own = Path(self.directory, OWN_DIRECTORY)
        self._scratch = self._own / "unfinished"
        self._records: dict[bytes, Record] = {}

    async def Survey(self, request: wire.SurveyRequest) -> wire.SurveyResponse:
        """List a tree's mirrored entries. One that was altered here has no stamp or digest."""
        return await asyncio.to_thread(self._survey, request.tree)

    async def Update(self, request: wire.UpdateRequest) -> wire.UpdateResponse:
        """Apply changes to a tree."""
        await asyncio.to_thread(self._update, request)
        return wire.UpdateResponse()

    async def Publish(self, request: wire.PublishRequest) -> wire.PublishResponse:
        """Extend `import_path`."""
        paths = [str(Path(self.directory, *parts_of(os.fsdecode(each)))) for each in request.paths]
        self.import_path = tuple(dict.fromkeys([*paths, *self.import_path]))
        return wire.PublishResponse()

    def _survey(self, tree: bytes) -> wire.SurveyResponse:
        parts = parts_of(os.fsdecode(tree))
        with self._locked(tree) as record:
            self._remove_abandoned()
            found = [_ALTERED] * len(record.entries)
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                open_directory(self.directory, parts, make=False) as top,
            ):
                found = [
                    entry if state_of(path, top) == entry.host_state else _ALTERED
                    for path, entry in record.entries.items()
                ]
            return wire.SurveyResponse(
                directory=os.fsencode(self.directory),
                identity=identity_of(os.path.join(self.directory, *parts)),
                paths=os.fsencode("\0".join(record.entries)).split(b"\0") if found else (),
                stamps=[entry.stamp for entry in found],
                digests=[entry.digest for entry in found],
            )

    def _update(self, request: wire.UpdateRequest) -> None:
        with self._locked(request.tree) as record:
            tree = Tree(self.directory, os.fsdecode(request.tree), record, self._scratch)
            try:
                for change in request.changes:
                    tree.apply(change)
            finally:
                record.save()

    @contextlib.contextmanager
    def _locked(self, tree: bytes) -> Iterator[Record]:
        """Lock the workspace against other jobs, host agents and threads. Yield a tree's record."""
        try:
            os.makedirs(self.directory, mode=0o700, exist_ok=True)
            with open_directory(self.directory, self._scratch.parts[-2:], make=True):
                lock = (self._own / "lock").open("a")
            with lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                file = self._own / f"{hashlib.sha256(tree).hexdigest()}.jsonl"
                record = self._records.setdefault(tree, Record(file))
                record.refresh()
                yield record
        except OSError as error:
            raise RefusedError(f"cannot use the workspace {self.directory}: {error}") from None

    def _remove_abandoned(self) -> None:
        for path in self._scratch.iterdir():
            if path.lstat().st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()
