"""Which versions a store has, where their parts are and who holds them. No I/O happens here."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mesh_client.store.slabs import Slab
from mesh_server.model.ids import ProcId
from mesh_server.model.recent import Recent

_REMEMBERED = 1024
_MAX_AGREEMENTS = 3  # How many restores one rank may be ahead of the others.


class VersionGoneError(LookupError):
    """The version that was asked for was evicted, passed over, abandoned or lost."""


class Caller(NamedTuple):
    """An actor that uses a store or, if `actor_mesh` is zero, a proc outside any actor."""

    proc: ProcId
    actor_mesh: int
    rank: int
    ranks: int
    """The size of its mesh."""
    host: int
    python: str

    @property
    def mesh(self) -> int:
        """The id of its mesh."""
        return self.actor_mesh or self.proc.mesh


class Query(NamedTuple):
    """Asks for one version: by default, the newest."""

    min_version: int | None = None
    version: int | None = None
    id: int | None = None
    """With `version`, the very one that was pinned, even if its number has been used again."""


@dataclass
class PackedManifest:
    """A manifest as the directory keeps it: unopened, and once for all the parts that share it."""

    digest: bytes
    data: bytes


@dataclass
class Part:
    """One rank's share of a version."""

    size: int
    slabs: dict[int, Slab] = field(default_factory=dict)
    """Its copies, by host."""
    manifest: PackedManifest | None = None


@dataclass(eq=False)
class Version:
    """One attempt of a mesh at a version. It is pending until every rank has written its part."""

    id: int
    number: int
    mesh: int
    ranks: int
    epoch: int
    """The latest generation among its publishers. Parts of different epochs never combine."""
    parts: dict[int, Part] = field(default_factory=dict)
    members: dict[int, Caller] = field(default_factory=dict)
    """The ranks that have begun to publish it."""
    writing: set[int] = field(default_factory=set)
    """Those of them that have not finished."""
    order: int = 0
    """Counts the versions as they become whole. Zero while it is pending."""
    holds: int = 0
    is_dropped: bool = False
    is_settled: bool = False
    """Whether its copies have been made, as far as they could be."""
    is_rolled_back: bool = False
    digest: bytes = b""
    """Of all its manifests. Versions with the same one can share a plan."""


@dataclass(eq=False)
class _Agreement:
    """The version that the ranks of a mesh restore. It is held until they all have."""

    mesh: int
    is_start: bool
    version: Version | None
    callers: set[Caller] = field(default_factory=set)


class Catalog:
    """The state of one store. `revision` changes whenever a waiting reader should look again."""

    def __init__(self, name: str, copies: int, keep: int) -> None:
        self.name, self.copies, self.keep = name, copies, keep
        self.revision = 0
        self.live: dict[int, Version] = {}
        """By id, the versions that have memory."""
        self.whole: list[Version] = []
        """The whole ones among them, oldest first."""
        self.dropped: list[Version] = []
        """The versions whose memory the keepers should now free. The directory empties it."""
        self.in_memory: set[int] = set()
        """The ids of the live versions, and of lost ones that someone may still be reading."""
        self.newest_order = 0
        self._ids = itertools.count(1)
        self._pending: list[Version] = []
        """Oldest first. One that was dropped stays, so that its other ranks skip it too."""
        self._epochs: Recent[int, int] = Recent(_REMEMBERED)
        self._agreements: list[_Agreement] = []
        self._ended: Recent[Caller, None] = Recent(64 * _REMEMBERED)
        self._ended_ranks: Recent[tuple[int, int], None] = Recent(64 * _REMEMBERED)
        """The mesh and rank of each of those, until its replacement publishes."""
        self._gone: Recent[int, str] = Recent(_REMEMBERED)
        """Why each of these numbers will not appear, unless it is published again."""
        self._newest_number = -1
        self._lost = -1
        """The highest number that was lost since a version last became whole."""

    def join(self, caller: Caller, number: int, epoch: int, size: int) -> Version | None:
        """Record that a rank begins to publish. None if that version can no longer appear."""
        if not self._enter_epoch(caller.mesh, epoch):
            return None
        self._ended_ranks.pop((caller.mesh, caller.rank), None)
        found = None
        for each in [each for each in self._pending if each.mesh == caller.mesh]:
            has_joined = caller.rank in each.members
            if each.number == number and not has_joined:
                found = each
            elif has_joined == (each.number >= number):  # The rank goes back, or has skipped it.
                self._discard(each)
        if found is None:
            found = self.begin(number, caller.mesh, caller.ranks, epoch)
            unfinished = [v for v in self._pending if v.mesh == caller.mesh and not v.is_dropped]
            for each in unfinished[1 : -self.keep]:  # The slowest rank is at the first.
                self._drop(each)
        found.members[caller.rank] = caller
        if found.is_dropped:
            return None
        found.parts[caller.rank] = Part(size)
        found.writing.add(caller.rank)
        return found

    def begin(self, number: int, mesh: int, ranks: int, epoch: int = 0) -> Version:
        """Add a pending version."""
        version = Version(next(self._ids), number, mesh, ranks, epoch)
        self.live[version.id] = version
        self.in_memory.add(version.id)
        self._pending.append(version)
        self._gone.pop(number, None)
        if len(self._pending) > _REMEMBERED:
            self._discard(next((v for v in self._pending if v.is_dropped), self._pending[0]))
        return version

    def commit(self, version: Version, rank: int, manifest: PackedManifest) -> None:
        """Record that a rank's part is written. The last one makes the version whole."""
        version.parts[rank].manifest = manifest
        version.writing.discard(rank)
        if version.writing or len(version.parts) < version.ranks:
            return
        self._pending.remove(version)
        self._end_agreements(self._agreements_of(version.mesh))
        for each in self.whole:
            each.is_rolled_back |= each.number >= version.number
        for each in self._pending.copy():
            if each.members and all(member in self._ended for member in each.members.values()):
                self._discard(each)
        self.newest_order = version.order = self.newest_order + 1
        self.whole.append(version)
        self._newest_number, self._lost = version.number, -1
        version.is_settled = self.copies == 1
        self._evict()

    def abandon(self, version: Version, why: str) -> None:
        """Give up a pending version."""
        if not (version.is_dropped or version.order):
            self._gone[version.number] = why
            self._drop(version)

    def settle(self, version: Version) -> None:
        """Record that a version has all the copies that can be made for now."""
        version.is_settled = True
        self._evict()

    def on_caller_ended(self, caller: Caller) -> None:
        """Give up the versions that a rank was writing."""
        self._ended[caller] = None
        self._ended_ranks[caller.mesh, caller.rank] = None
        for version in self.written_by(caller):
            self.abandon(
                version, f"never appeared, as rank {caller.rank} ended while publishing it"
            )
        self._end_agreements([each for each in self._agreements if caller in each.callers])

    def on_host_lost(self, host: int, cause: str) -> list[Version]:
        """Forget a host's copies, and return the whole versions that are lost with them."""
        lost = []
        for version in list(self.live.values()):
            for part in version.parts.values():
                part.slabs.pop(host, None)
            if all(part.slabs or not part.manifest for part in version.parts.values()):
                continue  # A rank that is still writing starts again.
            if not version.is_rolled_back:
                self._gone[version.number] = f"was lost: {cause}"
                self._lost = max(version.number, self._lost)
            if version.order:
                lost.append(version)
            self._drop(version)
        self.revision += 1
        return lost

    def joined_by(self, caller: Caller) -> list[Version]:
        """Return the versions whose parts a caller has begun."""
        return [each for each in self.live.values() if each.members.get(caller.rank) == caller]

    def written_by(self, caller: Caller) -> list[Version]:
        """Return those whose parts it has not finished."""
        return [each for each in self.joined_by(caller) if caller.rank in each.writing]

    def is_on_its_way(self, version: Version) -> bool:
        """Whether a version is pending, and no rank that it lacks is known to have ended."""
        if version.order or version.is_dropped:
            return False
        lacking = set(range(version.ranks)) - version.members.keys()
        return not any((version.mesh, rank) in self._ended_ranks for rank in lacking)

    def is_settled_through(self, order: int) -> bool:
        """Whether the version that was newest at `order` has its copies, or a later one has."""
        last = self.whole[-1:]
        least = min([order, *(each.order for each in last)])
        return not (last and order) or any(v.is_settled and v.order >= least for v in self.whole)

    def newest(self) -> Version | None:
        """Return the newest version whose copies have been made."""
        return next((each for each in reversed(self.whole) if each.is_settled), None)

    def find(self, query: Query) -> Version | None:
        """Return the version that fits, or None if one may yet. Else raise `VersionGoneError`."""
        if query.version is not None:
            return self._find_exactly(query.version, query.id)
        least, newest = query.min_version or 0, self.newest()
        coming = [v for v in self.live.values() if not v.is_settled and v.number >= least]
        if newest and newest.number >= least:
            return newest
        if not coming and self._lost >= least:
            raise self._gone_error(self._lost)
        return None

    def agree(self, caller: Caller, epoch: int, is_start: bool) -> Version | None:
        """Return the version that all of a mesh's ranks restore, or None if there never was one.

        A rank's first restore goes with the others' first, and so on. Those in constructors are
        counted apart, since a rank may be replaced alone.
        """
        self._enter_epoch(caller.mesh, epoch)
        ours = [a for a in self._agreements if (a.mesh, a.is_start) == (caller.mesh, is_start)]
        agreement = next((each for each in ours if caller not in each.callers), None)
        if agreement is None:
            self._end_agreements(ours[:-_MAX_AGREEMENTS])
            if (version := self.newest()) is None and self.newest_order:
                raise self._gone_error(self._newest_number)
            self._agreements.append(agreement := _Agreement(caller.mesh, is_start, version))
            if version:
                self.hold(version)
        agreement.callers.add(caller)
        version = agreement.version
        return self._find_exactly(version.number, version.id) if version else None

    def end_complete_agreements(self, caller: Caller) -> None:
        """Let go of the version that a mesh restores, once each of its ranks holds it itself."""
        ours = self._agreements_of(caller.mesh)
        self._end_agreements([each for each in ours if len(each.callers) == caller.ranks])

    def hold(self, version: Version) -> None:
        """Keep a version from being evicted, until `release`."""
        version.holds += 1

    def release(self, version: Version) -> None:
        """Undo one `hold`."""
        version.holds -= 1
        if version.is_dropped:
            self._drop(version)
        elif not version.holds:
            self._evict(is_news=False)

    def missing_copies(self, version: Version, hosts: Collection[int]) -> Iterator[tuple[int, int]]:
        """Yield a rank and a host for each copy that a version lacks, and that `hosts` can take.

        The hosts that have the least of it go first, and among those its publishers' hosts.
        """
        load: Counter[int] = Counter()
        for part in version.parts.values():
            load.update(dict.fromkeys(part.slabs, part.size))
        publishers = {member.host for member in version.members.values()}
        for rank, part in sorted(version.parts.items()):
            if wanted := max(0, self.copies - len(part.slabs)):
                free = [host for host in hosts if host not in part.slabs]
                # Starting after the part's own host gives each host's parts the same neighbour.
                home = min(part.slabs)
                free.sort(key=lambda host: (host not in publishers, load[host], host < home, host))
                for host in free[:wanted]:
                    load[host] += part.size
                    yield rank, host

    def _find_exactly(self, number: int, id: int | None) -> Version | None:
        for each in reversed(self.whole):
            if each.id == id or (id is None and each.number == number and not each.is_rolled_back):
                return each
        if id is None and any(v.number == number and not v.order for v in self.live.values()):
            return None
        if id or number in self._gone or number <= self._newest_number:
            raise self._gone_error(number)
        return None

    def _gone_error(self, number: int) -> VersionGoneError:
        why = self._gone.get(number, f"was evicted, as keep={self.keep}, or was never published")
        held = ", ".join(str(each.number) for each in self.whole if not each.is_rolled_back)
        return VersionGoneError(
            f"version {number} of the store {self.name!r} {why}. It now has: {held or 'none'}"
        )

    def _enter_epoch(self, mesh: int, epoch: int) -> bool:
        """Give up what a mesh began before a rank was replaced. False if `epoch` is past."""
        if epoch > self._epochs.get(mesh, 0):
            self._epochs[mesh] = epoch
            self._end_agreements(self._agreements_of(mesh))
            for each in [each for each in self._pending if each.mesh == mesh]:
                self._discard(each)
        return epoch == self._epochs.get(mesh, 0)

    def _agreements_of(self, mesh: int) -> list[_Agreement]:
        return [each for each in self._agreements if each.mesh == mesh]

    def _end_agreements(self, agreements: list[_Agreement]) -> None:
        for each in agreements:
            self._agreements.remove(each)
            if each.version:
                self.release(each.version)

    def _evict(self, *, is_news: bool = True) -> None:
        """Drop all but the last `keep` versions, the newest settled one and those held."""
        current = [each for each in self.whole if not each.is_rolled_back]
        kept = [*current[-self.keep :], self.newest()]
        for each in [each for each in self.whole if not (each.holds or each in kept)]:
            self._drop(each)
        self.revision += is_news

    def _discard(self, pending: Version) -> None:
        self._pending.remove(pending)
        self._drop(pending)

    def _drop(self, version: Version) -> None:
        if not version.is_dropped:
            version.is_dropped = True
            del self.live[version.id]
            if version.order:
                self.whole.remove(version)
            self.revision += 1
        if not version.holds and version.id in self.in_memory:
            self.in_memory.remove(version.id)
            self.dropped.append(version)
