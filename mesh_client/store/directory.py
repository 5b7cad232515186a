"""The directory: a store's actor in the script's proc, which no host's loss can take away.

It sees manifests and the names of slabs, and never a tensor or a value.
"""

import concurrent.futures
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from mesh_client.actors.actor import Actor, concurrent_endpoint, endpoint
from mesh_client.calls.scope import here
from mesh_client.calls.watching import end_of
from mesh_client.errors import MeshFailure
from mesh_client.store.catalog import Caller, Catalog, Query, Version
from mesh_client.store.cluster import Cluster, manifests_of
from mesh_client.store.copying import Copier
from mesh_client.store.files import Files
from mesh_client.store.keeper import PartUnavailableError
from mesh_client.store.slabs import Slab
from mesh_server.agent.mailbox import Message, Standing


class Snapshot(NamedTuple):
    """What a reader needs to read one version."""

    id: int
    number: int
    digest: bytes
    manifests: list[bytes] | None
    """None if the reader has them already."""
    is_own: bool
    """Whether the reader's mesh published it."""
    sizes: list[int]
    """Of each rank's part."""
    places: list[Slab | list[Any]]
    """For each rank, its part's slab on the reader's host, or else the keepers that have it."""
    keeper: Any
    """The keeper of the reader's host, if some part is elsewhere."""


@dataclass
class _Lease:
    """A pull's or a pin's hold on a version. It has none while it waits."""

    holder: Caller
    version: Version | None = None


class Directory(Actor):
    """Orders a store's versions, and owns its keepers. What only waits is a daemon."""

    def __init__(self, name: str, copies: int, keep: int) -> None:
        self._catalog = Catalog(name, copies, keep)
        self._cluster = Cluster(self._catalog)
        self._files = Files(self._cluster)
        self._leases: dict[bytes, _Lease] = {}
        self._callers: set[Caller] = set()
        self._waiting_for_writes: set[Caller] = set()
        self._waiting_saves = 0
        if copies > 1:
            self._cluster.start_service(Copier(self._cluster).run())

    def __supervise__(self, failure: MeshFailure) -> bool:
        """A keeper's end is no failure of the store. `Keepers` hears of it too."""
        return True

    async def __cleanup__(self, error: BaseException | None) -> None:
        await self._cluster.close()

    @concurrent_endpoint
    async def begin(
        self, caller: Caller, number: int, epoch: int, size: int
    ) -> tuple[int, Slab] | None:
        """Return a version's id and the slab for the caller's part, or None if it has no use."""
        self._meet(caller)
        version = self._catalog.join(caller, number, epoch, size)
        self._cluster.sync(wake=bool(self._waiting_saves))
        slab = version and await self._slab_for(caller, version)
        return (version.id, slab) if version and slab else None

    @concurrent_endpoint
    async def commit(
        self, caller: Caller, id: int, slab: Slab, digest: bytes, manifest: bytes | None
    ) -> Slab | bool:
        """Record a written part, and return True. Return False to ask for the `manifest`, and
        another slab if the keeper has ended meanwhile."""
        if (version := self._catalog.live.get(id)) is None:
            return True
        if version.parts[caller.rank].slabs.get(caller.host) != slab:
            return await self._slab_for(caller, version) or True
        packed = self._cluster.intern(digest, manifest) if manifest else None
        if (packed := packed or self._cluster.manifests.get(digest)) is None:
            return False
        self._catalog.commit(version, caller.rank, packed)
        self._cluster.sync(wake=bool(self._waiting_saves) or caller in self._waiting_for_writes)
        return True

    @concurrent_endpoint
    async def replace_slab(self, caller: Caller, id: int) -> Slab | None:
        """Return a new slab for a part whose own could not be opened, or None if it has no use."""
        version = self._catalog.live.get(id)
        return await self._slab_for(caller, version) if version else None

    @endpoint
    async def abort(self, caller: Caller, id: int) -> None:
        """Give up a version whose part the caller could not write."""
        if version := self._catalog.live.get(id):
            self._abandon(caller, version)

    @concurrent_endpoint(daemon=True)
    async def latest(self, caller: Caller) -> int | None:
        """Return the number of the newest version."""
        await self._catch_up(caller)
        newest = self._catalog.newest()
        return newest.number if newest else None

    @concurrent_endpoint(daemon=True)
    async def pin(self, caller: Caller, lease: bytes, query: Query) -> tuple[int, int]:
        """Hold the version that fits, once there is one. Return its number and its id."""
        version = await self._lease(caller, lease, query)
        return version.number, version.id

    @concurrent_endpoint(daemon=True)
    async def open(self, caller: Caller, lease: bytes, query: Query, known: bytes) -> Snapshot:
        """Do as `pin`, and say where the version is. `known` is the digest that the caller has."""
        while True:
            version = await self._lease(caller, lease, query)
            if not all(caller.host in part.slabs for part in version.parts.values()):
                await self._cluster.keepers.on(caller.host)
            if not version.is_dropped:
                return self._snapshot(caller, version, known)
            if lease not in self._leases:
                raise concurrent.futures.CancelledError

    @concurrent_endpoint(daemon=True)
    async def agree(self, caller: Caller, lease: bytes, epoch: int, is_start: bool) -> Query | None:
        """Hold the version that the caller's whole mesh restores, and return a query for it."""
        self._meet(caller)
        record = self._leases[lease] = _Lease(caller)
        await self._catch_up(caller)
        try:
            version = self._catalog.agree(caller, epoch, is_start)
            if version and self._leases.get(lease) is record:
                self._catalog.hold(version)
                record.version = version
            return Query(version=version.number, id=version.id) if version else None
        finally:
            self._catalog.end_complete_agreements(caller)
            self._cluster.sync()

    @endpoint
    async def release(self, lease: bytes) -> None:
        """End a lease, or the wait for one. It may be repeated."""
        self._release(lease)

    @concurrent_endpoint
    async def save(self, caller: Caller, lease: bytes, query: Query, path: str) -> int:
        """Write a version to `path`, and return its number."""
        catalog = self._catalog
        if query.version is None:
            begun = catalog.joined_by(caller)  # Its peers may be a moment behind.
            await self._await_publishers(lambda: not any(map(catalog.is_on_its_way, begun)))
        else:
            await self._await_publishers(lambda: catalog.find(query))
        await self._catch_up(caller, copies=query.version is None)
        if catalog.find(query) is None:
            raise LookupError(f"the store {catalog.name!r} has no version to save")
        version = await self._lease(caller, lease, query)
        with self._cluster.holding(version):  # The save goes on if the caller ends.
            self._release(lease)
            await self._files.save(version, path)
        return version.number

    @concurrent_endpoint
    async def load(self, caller: Caller, path: str, number: int | None) -> int:
        """Make a version of the checkpoint at `path`, and return its number."""
        self._meet(caller)
        return await self._files.load(path, number, caller.host)

    def _meet(self, caller: Caller) -> None:
        if caller not in self._callers:
            self._callers.add(caller)
            self._cluster.keepers.note_user(caller.host, caller.python)
            self._cluster.start_service(self._watch(caller))

    async def _watch(self, caller: Caller) -> None:
        await end_of(here().ctx, caller.proc, caller.actor_mesh)
        self._callers.discard(caller)
        self._catalog.on_caller_ended(caller)
        for lease in [key for key, each in self._leases.items() if each.holder == caller]:
            self._release(lease)
        self._cluster.sync(wake=bool(self._waiting_saves))

    async def _slab_for(self, caller: Caller, version: Version) -> Slab | None:
        part = version.parts[caller.rank]
        try:
            while not version.is_dropped:
                try:
                    arguments = version.id, caller.rank, part.size
                    slab: Slab = await self._cluster.call(caller.host, "allocate", *arguments)
                except PartUnavailableError:
                    continue
                part.slabs[caller.host] = slab
                return slab
        except BaseException:
            self._abandon(caller, version)
            raise
        return None

    def _abandon(self, caller: Caller, version: Version) -> None:
        self._catalog.abandon(
            version, f"never appeared, as rank {caller.rank} failed to publish it"
        )
        self._cluster.sync()

    async def _await_publishers(self, condition: Callable[[], object]) -> None:
        """Wait, in a save. A stop that finds no other work, and no part being written, ends it."""
        message, live = cast(Message, here().message), self._catalog.live
        standing = message.standing

        def is_over() -> object:
            result = condition()
            is_coming = result or any(each.writing for each in live.values())
            if message.standing != Standing.CUT_OFF:
                message.standing = standing if is_coming else Standing.EXCUSED
            return result

        self._waiting_saves += 1
        try:
            await self._cluster.until(is_over)
        finally:
            self._waiting_saves -= 1

    async def _catch_up(self, caller: Caller, *, copies: bool = True) -> None:
        """Wait for the caller's own earlier publishes, and for the newest version's `copies`."""
        catalog = self._catalog
        if written := catalog.written_by(caller):
            self._waiting_for_writes.add(caller)
            await self._cluster.until(
                lambda: all(v.is_dropped or caller.rank not in v.writing for v in written)
            )
            if not catalog.written_by(caller):
                self._waiting_for_writes.discard(caller)
        order = catalog.newest_order
        await self._cluster.until(lambda: not copies or catalog.is_settled_through(order))

    async def _lease(self, caller: Caller, lease: bytes, query: Query) -> Version:
        """Hold the version that fits, in place of what the lease has held so far."""
        self._meet(caller)
        catalog, record = self._catalog, self._leases.setdefault(lease, _Lease(caller))
        try:
            await self._catch_up(caller, copies=query.version is None)
            found = await self._cluster.until(
                lambda: self._leases.get(lease) is not record or catalog.find(query)
            )
            if not isinstance(found, Version):
                raise concurrent.futures.CancelledError
        except BaseException:
            self._release(lease)
            raise
        catalog.hold(found)
        earlier, record.version = record.version, found
        if earlier:
            catalog.release(earlier)
            self._cluster.sync()
        return found

    def _release(self, lease: bytes) -> None:
        if record := self._leases.pop(lease, None):
            if record.version:
                self._catalog.release(record.version)
            self._cluster.sync(wake=not record.version)

    def _snapshot(self, caller: Caller, version: Version, known: bytes) -> Snapshot:
        manifests, keepers = manifests_of(version), self._cluster.keepers.running
        if not version.digest:
            version.digest = hashlib.sha256(b"".join(each.digest for each in manifests)).digest()
        parts = [version.parts[rank] for rank in range(version.ranks)]
        places: list[Slab | list[Any]] = []
        for rank, part in enumerate(parts):
            hosts = list(part.slabs)
            turn = (caller.host + rank) % len(hosts)  # Readers spread over the copies.
            sources = [keepers[host] for host in hosts[turn:] + hosts[:turn]]
            places.append(part.slabs.get(caller.host) or sources)
        return Snapshot(
            id=version.id,
            number=version.number,
            digest=version.digest,
            manifests=None if known == version.digest else [each.data for each in manifests],
            is_own=version.mesh == caller.mesh,
            sizes=[part.size for part in parts],
            places=places,
            keeper=None if all(type(each) is Slab for each in places) else keepers[caller.host],
        )
