"""One sync, from the scan to the reload. It runs on the I/O loop, and reads files in threads."""

import asyncio
import contextvars
import dataclasses
import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from mesh_api.v1.workspace_pb2 import PublishRequest, SurveyRequest, UpdateRequest
from mesh_client.calls.future import Future
from mesh_client.calls.scope import ProcContext
from mesh_client.workspace import conda
from mesh_client.workspace.api import CondaEnvironment, SyncResult
from mesh_client.workspace.changes import Difference
from mesh_client.workspace.progress import Progress
from mesh_client.workspace.reload.request import refresh
from mesh_client.workspace.scanning import Scan, scan
from mesh_client.workspace.source import Relocation, Source
from mesh_server.model.workspace import identity_of

T = TypeVar("T")

_HOSTS_AT_ONCE = 16
_THREADS = 4


class Sync:
    """Run it once."""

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
        self._turns = asyncio.Semaphore(_HOSTS_AT_ONCE)
        self._progress = Progress()
        self._sent: set[str] = set()
        self._deleted: set[str] = set()

    async def run(self, hosts: Future[list[int]], proc_mesh: int, reload: bool) -> SyncResult:
        """Mirror everything to each host, and then tell the live procs."""
        try:
            ids = list(dict.fromkeys(await hosts))
            if self._env:
                await self._in_thread(self._add_environment, self._env.prefix)
            result = self._result([await self._mirror(each, ids) for each in self._sources])
            paths = [os.fsencode(path) for path in self._paths]
            await _all(self._stub.Publish(PublishRequest(host=host, paths=paths)) for host in ids)
            self._progress.finish(result)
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
        self._sources += conda.sources_of(prefix, self._dirs)
        self._paths = list(dict.fromkeys([*self._paths, *conda.import_path(prefix, self._sources)]))

    async def _mirror(self, source: Source, hosts: list[int]) -> Scan:
        scanning = self._in_thread(scan, source.local, gitignore=not source.is_environment)
        await _all([scanning, *(self._update(host, source, scanning) for host in hosts)])
        return scanning.result()

    async def _update(self, host: int, source: Source, scanning: Awaitable[Scan]) -> None:
        tree = os.fsencode(source.remote)
        async with self._turns:
            # The identity changes with the directory, so it is read on both sides of the survey.
            before = await self._in_thread(identity_of, str(source.local))
            survey = await self._stub.Survey(SurveyRequest(host=host, tree=tree))
            after = await self._in_thread(identity_of, str(source.local))
            found = await scanning
            if survey.identity in (before, after):
                return  # The source is the mirror, where a deletion would lose the original.
            moves = self._relocation(survey.directory) if source.is_environment else None
            difference = Difference(source, found, survey, moves)
            batches = difference.batches()
            while batch := await self._in_thread(next, batches, None):
                await self._stub.Update(UpdateRequest(host=host, tree=tree, changes=batch))
                self._progress.advance(batch)
        self._sent.update(_within(source, difference.sent))
        self._deleted.update(_within(source, difference.deleted))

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
            bytes_sent=self._progress.bytes,
            reloaded=[],
            environment=next((each.remote for each in self._sources if each.is_environment), None),
        )

    def _in_thread(self, work: Callable[..., T], *args: Any, **kwargs: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._threads.submit(functools.partial(work, *args, **kwargs)))


def _within(source: Source, paths: Iterable[str]) -> list[str]:
    return [os.path.join(source.remote, path) for path in paths]


async def _all(work: Iterable[Awaitable[object]]) -> None:
    """Raise the first error, once nothing is running any more."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
