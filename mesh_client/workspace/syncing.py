"""One sync, from the scan to the reload. It runs on the I/O loop, and reads files in threads."""

import asyncio
import contextvars
import dataclasses
import functools
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from mesh_api.v1 import workspace_pb2 as wire
from mesh_client.calls.future import Future
from mesh_client.calls.scope import ProcContext
from mesh_client.workspace.api import CondaEnvironment, SyncResult, Workspace
from mesh_client.workspace.changes import TreeDiff
from mesh_client.workspace.reload.request import refresh
from mesh_client.workspace.scanning import Scan, scan
from mesh_client.workspace.sources import Relocation, Source, conda_import_path, conda_sources
from mesh_server.model.limits import MIB
from mesh_server.model.workspace import identity_of

T = TypeVar("T")

_HOSTS_AT_ONCE = 16
_THREADS = 4
_PROGRESS_SECONDS = 2.0
_QUEUE_ID = -1  # No mesh has this id, so syncs wait only for each other.


def start_sync(
    ctx: ProcContext,
    hosts: Future[list[int]],
    proc_mesh: int,
    workspace: Workspace,
    *,
    conda: bool,
    reload: bool,
) -> Future[SyncResult]:
    """Begin a sync, after the earlier ones of this proc. A `proc_mesh` of zero means every one."""
    if not isinstance(workspace, Workspace):
        raise TypeError(f"workspace must be a Workspace, such as Workspace(dirs=[{workspace!r}])")
    if missing := [local for local in workspace.dirs if not local.is_dir()]:
        raise NotADirectoryError(f"cannot sync {missing[0]}: it is not a directory")
    env = workspace.env or (CondaEnvironment() if conda else None)
    run = functools.partial(_Sync(ctx, dict(workspace.dirs), env).run, hosts, proc_mesh, reload)
    return ctx.start(lambda: ctx.proc.coordinator.in_turn(_QUEUE_ID, run))


class _Sync:
    """Mirrors some directories, and perhaps an environment, to some hosts. It can run once."""

    def __init__(
        self, ctx: ProcContext, dirs: Mapping[Path, str], env: CondaEnvironment | None
    ) -> None:
        self._ctx = ctx
        self._stub = ctx.proc.coordinator.workspace
        self._caller = contextvars.copy_context()
        self._dirs = dirs
        self._env = env
        self._sources = [Source(local, remote) for local, remote in dirs.items()]
        self._paths = list(dirs.values())
        self._threads = ThreadPoolExecutor(_THREADS, "mesh-sync")
        self._host_slots = asyncio.Semaphore(_HOSTS_AT_ONCE)
        self._bytes_sent = self._files_sent = 0
        self._began = time.time_ns()
        self._last_report = time.monotonic()
        self._sent: set[str] = set()
        self._deleted: set[str] = set()

    async def run(self, hosts: Future[list[int]], proc_mesh: int, reload: bool) -> SyncResult:
        """Mirror everything to each host, and then tell the live procs."""
        try:
            ids = list(dict.fromkeys(await hosts))
            if self._env:
                await self._in_thread(self._add_environment, self._env.prefix)
            await self._reserve(ids)
            result = self._result([await self._mirror(each, ids) for each in self._sources])
            moved = await self._publish(ids)
            self._report(
                f"{len(result.sent):,} sent ({result.bytes_sent:,} bytes), "
                f"{len(result.deleted):,} deleted, {result.unchanged:,} unchanged, "
                f"{len(result.skipped):,} skipped"
            )
            if moved and proc_mesh:  # The other meshes must leave the old workspace too.
                await refresh(self._ctx, hosts=moved, paths=[], changed=[], reload=False)
            refreshing = self._caller.run(
                refresh,
                self._ctx,
                hosts=ids,
                proc_mesh=proc_mesh,
                paths=self._paths,
                changed=[*result.sent, *result.deleted],
                reload=reload,
            )
            return dataclasses.replace(result, reloaded=await refreshing)
        finally:
            self._threads.shutdown(wait=False, cancel_futures=True)

    def _add_environment(self, prefix: Path) -> None:
        self._sources += conda_sources(prefix, self._dirs)
        self._paths = list(dict.fromkeys([*self._paths, *conda_import_path(prefix, self._sources)]))

    async def _reserve(self, hosts: list[int]) -> None:
        trees = [
            wire.TreeSource(
                tree=os.fsencode(each.remote),
                source=bytes(await self._in_thread(each.local.resolve)),
            )
            for each in self._sources
        ]
        request = functools.partial(wire.ReserveRequest, machine=socket.gethostname(), trees=trees)
        await _all(self._stub.Reserve(request(host=host)) for host in hosts)

    async def _publish(self, hosts: list[int]) -> list[int]:
        """Give new procs the import path. Return the hosts on which the job's workspace moved."""
        paths = [os.fsencode(path) for path in self._paths]
        request = functools.partial(wire.PublishRequest, paths=paths, sync=self._began)
        calls = (self._stub.Publish(request(host=host)) for host in hosts)
        places = [each.moved_to for each in await _all(calls)]
        for place in sorted(set(filter(None, places))):
            self._report(f"to keep projects apart, $WORKSPACE_DIR is now {os.fsdecode(place)}")
        return [host for host, place in zip(hosts, places, strict=True) if place]

    async def _mirror(self, source: Source, hosts: list[int]) -> Scan:
        scanning = self._in_thread(scan, source.local, use_gitignore=not source.is_environment)
        await _all([scanning, *(self._update(host, source, scanning) for host in hosts)])
        return scanning.result()

    async def _update(self, host: int, source: Source, scanning: Awaitable[Scan]) -> None:
        tree = os.fsencode(source.remote)
        async with self._host_slots:
            # The identity changes with the directory, so it is read on both sides of the survey.
            before = await self._in_thread(identity_of, str(source.local))
            survey = await self._stub.Survey(wire.SurveyRequest(host=host, tree=tree))
            after = await self._in_thread(identity_of, str(source.local))
            found = await scanning
            if survey.identity in (before, after):
                return  # The source is the mirror, where a deletion would lose the original.
            moves = self._relocation(survey.directory) if source.is_environment else None
            diff = TreeDiff(source, found, survey, moves)
            batches = diff.batches()
            while batch := await self._in_thread(next, batches, None):
                await self._stub.Update(wire.UpdateRequest(host=host, tree=tree, changes=batch))
                self._count(batch)
        self._sent.update(_within(source, diff.sent))
        self._deleted.update(_within(source, diff.deleted))

    def _count(self, batch: list[wire.Change]) -> None:
        self._bytes_sent += sum(len(change.data) for change in batch)
        self._files_sent += sum(change.kind == wire.CHANGE_KIND_FILE for change in batch)
        if time.monotonic() >= self._last_report + _PROGRESS_SECONDS:
            self._report(f"{self._files_sent:,} files and {self._bytes_sent / MIB:,.1f} MiB so far")

    def _report(self, text: str) -> None:
        """Write a whole line, which suits a terminal, a notebook and a log alike."""
        self._last_report = time.monotonic()
        print(f"workspace sync: {text}", file=sys.stderr)

    def _relocation(self, workspace: bytes) -> Relocation:
        return Relocation(
            {
                os.fsencode(local): os.path.join(workspace, os.fsencode(each.remote))
                for each in self._sources
                for local in (each.local, each.local.resolve())
            }
        )

    def _result(self, scans: list[Scan]) -> SyncResult:
        pairs = zip(self._sources, scans, strict=True)
        files = sum(len(each.stamps) - len(each.directories) for each in scans)
        return SyncResult(
            sent=sorted(self._sent),
            deleted=sorted(self._deleted),
            skipped=sorted(path for each, found in pairs for path in _within(each, found.skipped)),
            unchanged=files - len(self._sent),
            bytes_sent=self._bytes_sent,
            reloaded=[],
            environment=next((each.remote for each in self._sources if each.is_environment), None),
        )

    def _in_thread(self, work: Callable[..., T], *args: Any, **kwargs: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._threads.submit(functools.partial(work, *args, **kwargs)))


def _within(source: Source, paths: Iterable[str]) -> list[str]:
    return [os.path.join(source.remote, path) for path in paths]


async def _all(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of `work` to its end, and only then raise the first error."""
    results = []
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results
