"""Has the keepers save a version to disk, or load one. It runs in the directory."""

import asyncio
import collections
import contextlib
import os
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, TypeVar

from mesh_client.store.catalog import Part, Query, Version
from mesh_client.store.cluster import Cluster, manifests_of
from mesh_client.store.keeper import PartUnavailableError

T = TypeVar("T")

_MAX_ATTEMPTS = 4


class Files:
    """Takes the saves and loads of one path in turn. Equal ones that overlap are done once."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._catalog = cluster.catalog
        self._last: dict[str, tuple[Hashable, asyncio.Task[Any]]] = {}

    async def save(self, version: Version, path: str) -> None:
        """Write a version, which the caller holds."""
        await self._in_turn(path, ("save", version.id), lambda: self._save(version, path))

    async def load(self, path: str, number: int | None, near: int) -> int:
        """Read a checkpoint as a new version. `near` is the caller's host."""
        return await self._in_turn(path, ("load", number), lambda: self._load(path, number, near))

    async def _in_turn(self, path: str, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        last_key, task = self._last.get(path, (None, None))
        if task is None or last_key != key:
            task = self._cluster.start_task(self._after(task, path, work))
            self._last[path] = key, task
        result: T = await asyncio.shield(task)
        return result

    async def _after(
        self, earlier: asyncio.Task[Any] | None, path: str, work: Callable[[], Awaitable[Any]]
    ) -> Any:
        """Do the work, and again if a keeper ends in the middle of it."""
        try:
            if earlier:
                await asyncio.wait([earlier])
            for _ in range(_MAX_ATTEMPTS - 1):
                with contextlib.suppress(PartUnavailableError):
                    return await work()
            return await work()
        finally:
            if self._last[path][1] is asyncio.current_task():
                del self._last[path]

    async def _save(self, version: Version, path: str) -> None:
        self._catalog.find(Query(version=version.number, id=version.id))  # Raises if it is lost.
        call, manifests = self._cluster.call, [each.data for each in manifests_of(version)]
        shares = collections.defaultdict(list)
        for rank, part in version.parts.items():
            shares[next(iter(part.slabs))].append(rank)
        leader, tag = min(shares), os.urandom(6).hex()
        staging = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.{tag}.partial")
        try:
            await call(leader, "checkpoint_step", "prepare", path, staging)
            files = {host: f"{staging}/__{host}_{tag}.distcp" for host in shares}
            written = await _all(
                call(host, "write_files", version.id, manifests, ranks, files[host])
                for host, ranks in shares.items()
            )
            items = [item for share in written for item in share]
            arguments = path, staging, manifests, items, version.number
            await call(leader, "checkpoint_step", "finish", *arguments)
        finally:
            for host in shares.keys() & self._cluster.keepers.running.keys():
                with contextlib.suppress(PartUnavailableError):
                    await call(host, "checkpoint_step", "discard", staging)
                    break

    async def _load(self, path: str, number: int | None, near: int) -> int:
        cluster, catalog = self._cluster, self._catalog
        hosts, saved_as = await self._hosts_that_see(path, near)
        version = catalog.begin(saved_as if number is None else number, mesh=0, ranks=len(hosts))
        version.writing.update(range(len(hosts)))
        try:
            losses = cluster.losses
            shares = await _all(
                cluster.call(host, "read_files", version.id, path, rank, len(hosts))
                for rank, host in enumerate(hosts)
            )
            if cluster.losses != losses:
                raise PartUnavailableError(f"a keeper ended while {path} was being loaded")
            for rank, (slab, size, digest, manifest) in enumerate(shares):
                version.parts[rank] = Part(size, {hosts[rank]: slab})
                catalog.commit(version, rank, cluster.intern(digest, manifest))
        finally:
            catalog.abandon(version, f"never appeared, as {path} could not be loaded")
            cluster.sync()
        return version.number

    async def _hosts_that_see(self, path: str, near: int) -> tuple[list[int], int]:
        """Return the hosts that share the reading of a checkpoint, and the number of its version.

        Hosts that run procs come first, then the job's others, and last the caller's own.
        """
        keepers, call = self._cluster.keepers, self._cluster.call
        hosts = await keepers.hosts_of_job(busy_only=True) or await keepers.hosts_of_job()
        found = await asyncio.gather(
            *(call(host, "checkpoint_step", "identify", path) for host in hosts),
            return_exceptions=True,
        )
        if not (seen := [each for each in found if not isinstance(each, BaseException)]):
            return [near], (await call(near, "checkpoint_step", "identify", path))[1]
        if len(set(seen)) > 1:
            raise OSError(f"the hosts have different checkpoints at {path}")
        return [host for host, each in zip(hosts, found, strict=True) if each in seen], seen[0][1]


async def _all(calls: Iterable[Awaitable[Any]]) -> list[Any]:
    """Return the results of some calls, or raise the first error once they have all ended."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
