"""Keeps each version on `copies` hosts, in the background. It runs in the directory."""

import asyncio
import contextlib
import time

from mesh_client.store.catalog import Version
from mesh_client.store.cluster import Cluster
from mesh_client.store.keeper import PartUnavailableError
from mesh_server.model.errors import RefusedError

_RELIST_SECONDS = 10.0  # How often a store that has too few hosts looks for a new one.
_RETRY_SECONDS = 0.25
_MAX_FAILURES = 8


class Copier:
    """Copies one version at a time, the newest first. So it skips some if it cannot keep up."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._catalog = cluster.catalog
        self._other_hosts: set[int] = set()
        self._listed_at, self._listed_losses = -_RELIST_SECONDS, -1
        self._has_warned = False

    async def run(self) -> None:
        """Go on until cancelled."""
        catalog, failures = self._catalog, 0
        while True:
            revision = catalog.revision
            hosts = await self._hosts() if catalog.whole else set()
            for version in reversed(catalog.whole):
                if copies := list(catalog.missing_copies(version, hosts)):
                    self._warn_of_too_few(hosts, version)
                    errors = await self._copy(version, copies)
                    failures = failures + 1 if errors else 0
                    if errors:
                        self._on_failure(version, errors[0], failures)
                        pause = min(_RETRY_SECONDS * failures, _RELIST_SECONDS)
                        await self._wait(catalog.revision, 0 if failures == 1 else pause)
                    break
                if not version.is_settled:
                    self._warn_of_too_few(hosts, version)
                    catalog.settle(version)
                    self._cluster.sync()
                    break
            else:
                is_short = catalog.whole and len(hosts) < catalog.copies
                await self._wait(revision, _RELIST_SECONDS if is_short else None)

    async def _wait(self, revision: int, seconds: float | None) -> None:
        """Wait until the catalog has left a revision, or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._cluster.until(lambda: self._catalog.revision != revision)

    async def _hosts(self) -> set[int]:
        """Return the hosts that have keepers or, if those are too few, the job's others too."""
        cluster, keepers = self._cluster, self._cluster.keepers
        if len(keepers.running) >= self._catalog.copies:
            return set(keepers.running)
        is_stale = time.monotonic() - self._listed_at >= _RELIST_SECONDS
        if is_stale or self._listed_losses != cluster.losses:
            self._listed_at, self._listed_losses = time.monotonic(), cluster.losses
            with contextlib.suppress(ConnectionError, RefusedError):  # The job is ending.
                self._other_hosts = set(await keepers.hosts_of_job())
        others = sorted(self._other_hosts - keepers.running.keys())
        return {*keepers.running, *others[: max(0, self._catalog.copies - len(keepers.running))]}

    async def _copy(self, version: Version, copies: list[tuple[int, int]]) -> list[BaseException]:
        with self._cluster.holding(version):
            work = (self._copy_part(version, rank, host) for rank, host in copies)
            errors = list(filter(None, await asyncio.gather(*work, return_exceptions=True)))
            if not errors:
                self._catalog.settle(version)
        return errors

    async def _copy_part(self, version: Version, rank: int, host: int) -> None:
        part, keepers = version.parts[rank], self._cluster.keepers
        await keepers.on(host)
        sources = [keepers.running[each] for each in part.slabs]
        part.slabs[host] = await self._cluster.call(
            host, "copy", version.id, rank, part.size, sources
        )

    def _on_failure(self, version: Version, error: BaseException, failures: int) -> None:
        """A loss mends itself, once the directory hears of it. Readers wait for nothing else."""
        is_lasting = failures >= _MAX_FAILURES or not isinstance(error, PartUnavailableError)
        if is_lasting and not (version.is_settled or version.is_dropped):
            self._cluster.warn(f"could not copy version {version.number}: {error}")
            self._catalog.settle(version)
            self._cluster.sync()

    def _warn_of_too_few(self, hosts: set[int], version: Version) -> None:
        catalog = self._catalog
        if len(hosts) < catalog.copies and not (self._has_warned or version.is_settled):
            self._has_warned = True
            self._cluster.warn(
                f"has copies={catalog.copies}, but the job has only {len(hosts)} host(s) for them"
            )
