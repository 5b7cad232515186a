"""Carries out one job's `Workspace` RPCs on this host's workspace directory."""

import asyncio
import contextlib
import fcntl
import hashlib
import itertools
import os
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from mesh_api.v1 import workspace_pb2 as wire
from mesh_server.host.workspace import placement
from mesh_server.host.workspace.reading import read_entries
from mesh_server.host.workspace.record import Entry, Record, claim_in
from mesh_server.host.workspace.tree import Tree, open_directory, state_of
from mesh_server.host.workspace.usage import Usage, is_used
from mesh_server.model.errors import RefusedError
from mesh_server.model.workspace import OWN_DIRECTORY, WORKSPACE_VARIABLE, identity_of, parts_of

_ABANDONED_SECONDS = 3600
_ALTERED = Entry("", "", "")


def _workspace_directory() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    default = os.path.join(cache, "actormesh", "workspace")
    return os.path.abspath(os.environ.get(WORKSPACE_VARIABLE) or default)


class Mirror:
    """Implements the methods of the `Workspace` service. It touches no disk until one is called.

    The job starts in the host's main workspace. `Reserve` moves it to another one, inside the main
    one's `OWN_DIRECTORY`, if a tree there is another project's. `link` then tells running procs.
    """

    def __init__(self, link: Path | None = None) -> None:
        self.directory = _workspace_directory()
        """The workspace that the job's new procs get."""
        self._main = self.directory
        self._target = self.directory
        """The workspace that syncs change. `Publish` makes it `directory`."""
        self._link = link
        self._published: tuple[str, ...] = ()
        self._own = Path(self._main, OWN_DIRECTORY)
        self._scratch = self._own / "unfinished"
        self._records: dict[Path, Record] = {}
        self._claims: list[placement.Claim] = []
        self._usage = Usage()

    @property
    def import_path(self) -> tuple[str, ...]:
        """What the job's new procs get ahead of their own `sys.path`."""
        return tuple(str(Path(self.directory, each)) for each in self._published)

    def close(self) -> None:
        """Give up the job's trees. Their files stay."""
        self._usage.close()

    def hand_over(self) -> Usage:
        """Return the hold on the job's trees, which then lasts until the caller closes it."""
        usage, self._usage = self._usage, Usage()
        return usage

    async def Reserve(self, request: wire.ReserveRequest) -> wire.ReserveResponse:
        """Reserve trees, in a workspace where they replace nothing of another project's."""
        await asyncio.to_thread(self._reserve, request)
        return wire.ReserveResponse()

    async def Survey(self, request: wire.SurveyRequest) -> wire.SurveyResponse:
        """List a tree's mirrored entries. One that was altered here has no stamp or digest."""
        return await asyncio.to_thread(self._survey, os.fsdecode(request.tree))

    async def Update(self, request: wire.UpdateRequest) -> wire.UpdateResponse:
        """Apply changes to a tree."""
        await asyncio.to_thread(self._update, request)
        return wire.UpdateResponse()

    async def Publish(self, request: wire.PublishRequest) -> wire.PublishResponse:
        """Extend `import_path`, and bring `directory` up to date."""
        earlier = () if request.replace else self._published
        self._published = tuple(dict.fromkeys([*map(_checked, request.paths), *earlier]))
        if self.directory == self._target:
            return wire.PublishResponse()
        self.directory = self._target
        if self._link:
            (new := self._link.with_suffix(".new")).symlink_to(self.directory)
            new.replace(self._link)
        return wire.PublishResponse(moved_to=os.fsencode(self.directory))

    async def Read(self, request: wire.ReadRequest) -> wire.ReadResponse:
        """Return mirrored entries, for a spare host."""
        return await asyncio.to_thread(self._read, request)

    def _read(self, request: wire.ReadRequest) -> wire.ReadResponse:
        with self._locked():
            record = self._record(self._target, _checked(request.tree))
            return read_entries(self._target, record, request)

    def _reserve(self, request: wire.ReserveRequest) -> None:
        asked = [
            placement.Claim(_checked(each.tree), request.machine, os.fsdecode(each.source))
            for each in request.trees
        ]
        with self._locked(), self._usage.set_aside():
            wanted = [claim for claim in asked if not self._is_own_copy(claim)]
            workspaces = {each: _occupants(each) for each in self._workspaces()}
            chosen = placement.choose(workspaces, self._target, self._claims, wanted)
            target = chosen or self._new_workspace(wanted, workspaces)
            claims = placement.merged(self._claims, wanted)
            for claim in claims:
                self._record(target, claim.tree).assign(claim)
                self._usage.add(_record_file(target, claim.tree))
                if target != self._target and claim not in wanted:
                    with (
                        self._tree(self._target, claim.tree) as original,
                        self._tree(target, claim.tree) as tree,
                    ):
                        tree.copy(original)
            self._target, self._claims = target, claims

    def _is_own_copy(self, claim: placement.Claim) -> bool:
        """Whether a proc is passing on a tree that the job has synced to this host."""
        is_held = any(claim.tree == each.tree for each in self._claims)
        return is_held and claim.source == os.path.realpath(Path(self._target, claim.tree))

    def _workspaces(self) -> list[str]:
        return [self._main, *sorted(map(str, self._own.glob("projects/*/")))]

    def _new_workspace(self, wanted: list[placement.Claim], taken: Collection[str]) -> str:
        """Name a workspace after its first trees, so that all hosts tend to agree on the name."""
        texts = (repr((wanted, attempt)).encode() for attempt in itertools.count())
        paths = (self._own / "projects" / hashlib.sha256(text).hexdigest()[:8] for text in texts)
        return next(path for path in map(str, paths) if path not in taken)

    def _survey(self, tree: str) -> wire.SurveyResponse:
        parts = parts_of(tree)
        with self._locked():
            record = self._record(self._target, tree)
            self._remove_abandoned()
            found = [_ALTERED] * len(record.entries)
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                open_directory(self._target, parts, make=False) as top,
            ):
                found = [
                    entry if state_of(path, top) == entry.host_state else _ALTERED
                    for path, entry in record.entries.items()
                ]
            return wire.SurveyResponse(
                directory=os.fsencode(self._target),
                identity=identity_of(os.path.join(self._target, *parts)),
                paths=os.fsencode("\0".join(record.entries)).split(b"\0") if found else (),
                stamps=[entry.stamp for entry in found],
                digests=[entry.digest for entry in found],
            )

    def _update(self, request: wire.UpdateRequest) -> None:
        with self._locked(), self._tree(self._target, _checked(request.tree)) as tree:
            for change in request.changes:
                tree.apply(change)

    @contextlib.contextmanager
    def _tree(self, workspace: str, name: str) -> Iterator[Tree]:
        record = self._record(workspace, name)
        try:
            yield Tree(workspace, name, record, self._scratch)
        finally:
            record.save()

    def _record(self, workspace: str, tree: str) -> Record:
        file = _record_file(workspace, tree)
        file.parent.mkdir(parents=True, exist_ok=True)
        record = self._records.setdefault(file, Record(file))
        record.refresh()
        return record

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock all the workspaces against other jobs, host agents and threads."""
        try:
            os.makedirs(self._main, mode=0o700, exist_ok=True)
            with open_directory(self._main, self._scratch.parts[-2:], make=True):
                lock = (self._own / "lock").open("a")
            with lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise RefusedError(f"cannot use the workspace {self._target}: {error}") from None

    def _remove_abandoned(self) -> None:
        for path in self._scratch.iterdir():
            if path.lstat().st_mtime < time.time() - _ABANDONED_SECONDS:
                path.unlink()


def _checked(path: bytes) -> str:
    return "/".join(parts_of(os.fsdecode(path)))


def _record_file(workspace: str, tree: str) -> Path:
    return Path(workspace, OWN_DIRECTORY, f"{hashlib.sha256(os.fsencode(tree)).hexdigest()}.jsonl")


def _occupants(workspace: str) -> placement.Occupants:
    files = Path(workspace, OWN_DIRECTORY).glob("*.jsonl")
    return {claim: is_used(file) for file in files if (claim := claim_in(file))}
