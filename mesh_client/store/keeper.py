"""The keeper: a store's actor on one host. It owns the slabs there, and fetches from others."""

import asyncio
import collections
import importlib
import math
import os
import threading
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mesh_client.actors.actor import Actor, concurrent_endpoint, endpoint
from mesh_client.calls.future import when_done
from mesh_client.calls.scope import here
from mesh_client.errors import ActorError, SupervisionError
from mesh_client.rdma import BufferLostError
from mesh_client.rdma.byte_bundle import Box, ByteBundle
from mesh_client.store.slabs import ALIGNMENT, OwnedSlab, Slab, aligned
from mesh_server.transport.bulk.memory import HUGE_PAGE, make_huge

_TRANSFER_SECONDS = 24 * 3600.0  # A part may be of any size. The loss of a host ends a transfer.
_SPARE_VERSIONS = 4
"""A slab that is not reused while its host drops this many versions is freed."""

Boxes = tuple[Box, ...]


class PartUnavailableError(RuntimeError):
    """No keeper that was said to have a part could give it. The directory will soon know why."""


class Place(NamedTuple):
    """Where a box is on the reader's host."""

    slab: Slab
    start: int
    is_packed: bool
    """Whether it was fetched by itself, and so is dense. Otherwise it keeps its strides."""


class _Room:
    """A slab, and the bundles through which other hosts read it. Both outlast a version."""

    def __init__(self, purpose: Hashable, size: int) -> None:
        self.purpose = purpose
        self.slab = OwnedSlab(size)
        self.name = self.slab.begin_use()
        self.unused_for = 0
        self.transfer: asyncio.Task[None] | None = None
        """Fills it from another host."""
        self._bundles: dict[Boxes, ByteBundle] = {}
        self._used: set[Boxes] = set()
        self._is_huge = False

    def lend(self, boxes: Boxes) -> ByteBundle:
        if boxes not in self._bundles:
            self._bundles[boxes] = ByteBundle(self.slab.mapping.bytes, self.slab.file, boxes)
        self._used.add(boxes)
        return self._bundles[boxes]

    def vacate(self) -> None:
        """End this use. The bundles that it did not need are dropped."""
        self.slab.mapping.stamp = 0
        for boxes in self._bundles.keys() - self._used:
            dropping = self._bundles.pop(boxes).drop()
            when_done(dropping, dropping.exception)
        self._used.clear()

    def prepare_for_reuse(self) -> None:
        """Give it huge pages, once. They are slow to get, and several times faster to transfer."""
        if not self._is_huge and (size := self.slab.size // HUGE_PAGE * HUGE_PAGE):
            self._is_huge, view = True, self.slab.mapping.bytes[:size]
            threading.Thread(target=make_huge, args=(view,), name="mesh-store", daemon=True).start()

    def free(self) -> None:
        self._used.clear()
        self.vacate()
        self.slab.free()


@dataclass
class _Holding:
    """What a host has of one version."""

    parts: dict[int, _Room] = field(default_factory=dict)
    fetched: dict[tuple[int, Box], tuple[_Room, int]] = field(default_factory=dict)
    rooms: list[_Room] = field(default_factory=list)


class _Demand:
    """How much of one rank's part this host's readers have asked for, from version to version.

    The ranks of a tensor-parallel replica each want some columns, and together all of them. Rows
    cross hosts several times faster than columns, so such a host fetches the next part whole.
    """

    def __init__(self) -> None:
        self._version = self._last_total = 0
        self._boxes: set[Box] = set()

    def wants_all(self, version: int, boxes: Boxes, size: int) -> bool:
        """Record a request, and return whether to fetch all `size` bytes for it."""
        if _total(boxes) < size / 16:
            return False
        if version != self._version:
            self._version, self._last_total, self._boxes = version, _total(self._boxes), set()
        self._boxes.update(boxes)
        return self._last_total >= 0.95 * size


class Keeper(Actor):
    """Holds the parts that were published on its host, copies of others, and what readers fetched.

    The directory decides what it holds, and for how long. A version is named by its id.
    """

    def __init__(self, host: int) -> None:
        if here().ctx.proc.place.host != host:
            raise RuntimeError("its host has been replaced")
        self._holdings: dict[int, _Holding] = {}
        self._spares: dict[Hashable, _Room] = {}
        """A publisher or a reader gets the slab that it had before, whose pages it has mapped."""
        self._demands: dict[int, _Demand] = collections.defaultdict(_Demand)
        self._live: set[int] = set()
        self._last_dropped = 0

    @endpoint
    async def allocate(self, version: int, rank: int, size: int) -> Slab:
        """Return the slab that a rank of this host writes its part to."""
        return self._new_part(version, rank, size).name

    @endpoint
    async def drop(self, versions: dict[int, bool], live: set[int]) -> None:
        """Let versions go. Each has a flag, which is set if a publisher may still write to it."""
        self._live, self._last_dropped = live, max(self._last_dropped, *versions)
        for purpose, room in list(self._spares.items()):
            room.unused_for += len(versions.keys() & self._holdings)
            if room.unused_for > _SPARE_VERSIONS:
                self._spares.pop(purpose).free()
        for version, is_written in versions.items():
            for room in self._holdings.pop(version, _Holding()).rooms:
                is_filling = room.transfer and not room.transfer.done()
                if is_written or is_filling or room.purpose in self._spares:
                    room.free()
                else:
                    room.vacate()
                    room.prepare_for_reuse()
                    self._spares[room.purpose] = room

    @endpoint
    async def lend(self, version: int, rank: int, boxes: Boxes) -> ByteBundle:
        """Return a bundle of some bytes of a part, for another keeper to read."""
        return self._part(version, rank).lend(boxes)

    @concurrent_endpoint(daemon=True)
    async def copy(self, version: int, rank: int, size: int, sources: Sequence[Any]) -> Slab:
        """Copy a whole part to this host, from the first of some keepers that gives it."""
        room = self._holding(version).parts.get(rank)
        if room is None or _has_failed(room):
            room = self._start_copy(version, rank, size, sources)
        name = room.name
        if room.transfer:
            await asyncio.shield(room.transfer)
        return name

    @concurrent_endpoint(daemon=True)
    async def fetch(
        self, version: int, wanted: dict[int, tuple[Boxes, int, Sequence[Any]]]
    ) -> dict[int, list[Place]]:
        """Bring boxes of some ranks' parts to this host, unless they are here, and say where.

        `wanted` has each rank's boxes, the size of its part, and the keepers that have it.
        """
        places = await asyncio.gather(*(self._bring(version, k, *v) for k, v in wanted.items()))
        return dict(zip(wanted, places, strict=True))

    @concurrent_endpoint
    async def write_files(
        self, version: int, manifests: list[bytes], ranks: list[int], file: str
    ) -> Any:
        """Write these ranks' share of a checkpoint to one file, and say what lies where."""
        parts = {rank: self._part(version, rank).slab.mapping for rank in ranks}
        return await _checkpoint_step("write_share", manifests, parts, file)

    @concurrent_endpoint
    async def read_files(
        self, version: int, path: str, rank: int, ranks: int
    ) -> tuple[Slab, int, bytes, bytes]:
        """Make a part of one share of a checkpoint. Return its slab, size, digest and manifest."""
        share = await _checkpoint_step("Share", path, rank, ranks)
        room = self._new_part(version, rank, share.size)
        await asyncio.to_thread(share.read_into, room.slab.mapping)
        digest, manifest = share.manifest.pack()
        return room.name, share.size, digest, manifest

    @concurrent_endpoint
    async def checkpoint_step(self, name: str, *args: Any) -> Any:
        """Run a function of `checkpoints` that needs this host's file system, and no slab."""
        return await _checkpoint_step(name, *args)

    @endpoint
    async def pid(self) -> int:
        """Return the id of its process."""
        return os.getpid()

    async def __cleanup__(self, error: BaseException | None) -> None:
        held = [room for holding in self._holdings.values() for room in holding.rooms]
        for room in [*held, *self._spares.values()]:
            if room.transfer:
                room.transfer.cancel()
            room.slab.free()

    async def _bring(
        self, version: int, rank: int, boxes: Boxes, size: int, sources: Sequence[Any]
    ) -> list[Place]:
        holding = self._holding(version)
        room, fetched = holding.parts.get(rank), holding.fetched
        wants_all = self._demands[rank].wants_all(version, boxes, size)
        new = tuple(
            box for box in boxes if (rank, box) not in fetched or _has_failed(fetched[rank, box][0])
        )
        if new and (wants_all or (room and not _has_failed(room))):
            slab = await self.copy(version, rank, size, sources)
            return [Place(slab, box.start, False) for box in boxes]
        if new:
            packed, end = [], ALIGNMENT
            for box in new:
                packed.append(Box.of_range(end, math.prod(box.shape)))
                end = aligned(end + math.prod(box.shape))
            room = self._new_room(holding, (rank, new[0], len(new)), end)
            room.transfer = _start(_fetch(room, packed, version, rank, new, sources))
            fetched.update({(rank, a): (room, b.start) for a, b in zip(new, packed, strict=True)})
        found = [fetched[rank, box] for box in boxes]
        places = [Place(room.name, start, True) for room, start in found]
        for transfer in {room.transfer for room, _ in found if room.transfer}:
            await asyncio.shield(transfer)
        return places

    def _start_copy(self, version: int, rank: int, size: int, sources: Sequence[Any]) -> _Room:
        room = self._new_part(version, rank, size)
        boxes = (Box.of_range(ALIGNMENT, size - ALIGNMENT),)
        room.transfer = _start(_fetch(room, boxes, version, rank, boxes, sources))
        return room

    def _holding(self, version: int) -> _Holding:
        if version <= self._last_dropped and version not in self._live:
            raise PartUnavailableError("the version has been dropped")
        return self._holdings.setdefault(version, _Holding())

    def _part(self, version: int, rank: int) -> _Room:
        if (room := self._holding(version).parts.get(rank)) is None:
            raise PartUnavailableError(f"the part of rank {rank} is not on this host")
        return room

    def _new_part(self, version: int, rank: int, size: int) -> _Room:
        holding = self._holding(version)
        room = holding.parts[rank] = self._new_room(holding, rank, size)
        return room

    def _new_room(self, holding: _Holding, purpose: Hashable, size: int) -> _Room:
        for failed in list(filter(_has_failed, holding.rooms)):
            holding.rooms.remove(failed)
            failed.free()
        room = self._spares.pop(purpose, None)
        if room and room.slab.fits(size):
            room.name, room.unused_for, room.transfer = room.slab.begin_use(), 0, None
        else:
            if room:
                room.free()
            room = _Room(purpose, size)
        holding.rooms.append(room)
        return room


async def _checkpoint_step(name: str, *args: Any) -> Any:
    """Only a save or a load has a keeper import torch, and it serves on meanwhile."""
    module = await asyncio.to_thread(importlib.import_module, "mesh_client.store.checkpoints")
    return await asyncio.to_thread(getattr(module, name), *args)


def _total(boxes: Iterable[Box]) -> int:
    return sum(math.prod(box.shape) for box in boxes)


def _has_failed(room: _Room) -> bool:
    task = room.transfer
    return bool(task and task.done() and (task.cancelled() or task.exception()))


def _start(transfer: Any) -> asyncio.Task[None]:
    """Start a task whose error is for those who wait, and is not printed if they have all left."""
    task = asyncio.create_task(transfer)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


async def _fetch(
    room: _Room, into: Sequence[Box], version: int, rank: int, boxes: Boxes, sources: Sequence[Any]
) -> None:
    errors = []
    for source in sources:
        try:
            bundle: ByteBundle = await source.lend.call_one(version, rank, boxes)
            return await bundle.read_into(
                room.slab.mapping.bytes, room.slab.file, into, _TRANSFER_SECONDS
            )
        except (ActorError, BufferLostError, SupervisionError) as error:
            errors.append(str(error))
    raise PartUnavailableError(f"the part of rank {rank} could not be read: {'; '.join(errors)}")
