"""A reader's side of a pull: all its bytes come to its host, and only then is anything written."""

import concurrent.futures
import time
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from mesh_client.calls.future import Future
from mesh_client.errors import ActorError, SupervisionError
from mesh_client.rdma.byte_bundle import Box
from mesh_client.store import slabs
from mesh_client.store.catalog import Query
from mesh_client.store.directory import Snapshot
from mesh_client.store.keeper import PartUnavailableError, Place
from mesh_client.store.manifests import Values
from mesh_client.store.plans import Contents
from mesh_client.store.session import Lease, Session, answer, unreachable
from mesh_client.store.slabs import Slab, mapped_slabs
from mesh_client.store.states import narrowed
from mesh_client.store.streams import Copies
from mesh_client.store.targets import Plan, Target, Wanted
from mesh_server.model.recent import Recent

_RETRY_SECONDS = 120.0
"""How long a part may be unavailable while the directory knows of no loss. It exceeds a lease."""


class _Planner:
    """The contents of the versions that have one digest, and a reader's last plans for them."""

    def __init__(self, snapshot: Snapshot, manifests: list[bytes], own_rank: int | None) -> None:
        self.digest = snapshot.digest
        self.manifests = manifests
        self.contents = Contents(manifests, own_rank)
        self._plans: Recent[Wanted, Plan] = Recent(8)

    def plan(self, wanted: Wanted) -> Plan:
        if (plan := self._plans.get(wanted)) is None:
            plan = self._plans[wanted] = Plan(self.contents, wanted)
        return plan


class Pull:
    """One call of `pull` or `restore`. Make it on the caller's thread."""

    def __init__(self, session: Session, into: Mapping[Any, Any], what: str) -> None:
        self._session = session
        self._target = Target(into)
        self._copies = Copies(self._target.pieces)
        self._lease = Lease(session, what)
        self._planner: _Planner | None = session.planner

    def start(self, query: Query) -> Future[int]:
        """Read the version that fits a query."""
        opened = self._open(query)
        return self._session.in_background(lambda: self._run(query, opened), self._lease)

    def start_with_mesh(self) -> Future[int | None]:
        """Read the version that the caller's whole mesh agrees on, if there is one."""
        session, lease = self._session, self._lease
        occasion = session.epoch(), session.is_starting()
        agreed = session.directory.agree.call_one(session.caller, lease.key, *occasion)

        def run() -> int | None:
            try:
                query = answer(agreed)
                return query and self._run(query, self._open(query))
            finally:
                lease.release()

        return session.in_background(run, lease)

    def _open(self, query: Query) -> Future[Snapshot]:
        session, known = self._session, self._planner.digest if self._planner else b""
        opened = session.directory.open.call_one(session.caller, self._lease.key, query, known)
        return cast(Future[Snapshot], opened)

    def _run(self, query: Query, opened: Future[Snapshot]) -> int:
        """After a failure, ask again: the directory may have another copy, or another version."""
        pause, paused = 0.01, 0.0
        try:
            while True:
                snapshot = answer(opened)
                try:
                    with self._session.reading:
                        self._read(snapshot)
                except PartUnavailableError:
                    if paused > _RETRY_SECONDS:
                        raise
                else:
                    return snapshot.number
                time.sleep(pause)
                pause, paused = min(2 * pause, 1.0), paused + pause
                self._stop_if_cancelled()
                opened = self._open(query)
        finally:
            self._lease.release()

    def _read(self, snapshot: Snapshot) -> None:
        planner = self._planner_for(snapshot)
        try:
            plan = planner.plan(self._target.wanted)
        except ValueError as error:
            where = f"version {snapshot.number} of the store {self._session.name!r}"
            raise ValueError(f"the state does not fit {where}: {error}") from None
        wanted = {rank: tuple(boxes) for rank, boxes in plan.boxes.items()}
        for rank in plan.value_ranks:
            start = planner.contents.manifests[rank].values_start
            box = Box.of_range(start, snapshot.sizes[rank] - start)
            wanted[rank] = (*wanted.get(rank, ()), box)
        places = _locate(snapshot, wanted)
        mappings = self._map({place.slab for each in places.values() for place in each})
        pickles = {}
        for rank in plan.value_ranks:
            (slab, start, _), size = places[rank][-1], wanted[rank][-1].shape[0]
            pickles[rank] = bytes(mappings[slab].bytes[start : start + size])
        _check_stamps(mappings)
        values = {rank: Values(data) for rank, data in pickles.items()}
        items = [
            (item, torch.empty(item.shape, dtype=item.dtype, device="cpu"))
            if item.dtype
            else (item, values[item.rank].get(item.name))
            for item in plan.items
        ]
        pieces: list[Any] = [*self._target.pieces, *(new for item, new in items if item.dtype)]
        with self._lease.writing:
            self._stop_if_cancelled()
            self._copies.run(_pairs(plan, pieces, places, mappings))
            _check_stamps(mappings)
            self._target.place(items)

    def _planner_for(self, snapshot: Snapshot) -> _Planner:
        planner, own_rank = self._planner, self._session.caller.rank if snapshot.is_own else None
        if planner is None or snapshot.manifests:
            planner = _Planner(snapshot, snapshot.manifests or [], own_rank)
        elif planner.contents.own_rank != own_rank:
            planner = _Planner(snapshot, planner.manifests, own_rank)
        self._planner = self._session.planner = planner
        return planner

    def _map(self, wanted: set[Slab]) -> dict[Slab, slabs.Mapping]:
        try:
            return {slab: mapped_slabs.get(slab) for slab in wanted}
        except OSError as error:  # A dying keeper's descriptors give several kinds of error.
            raise PartUnavailableError(unreachable(self._session, error)) from None

    def _stop_if_cancelled(self) -> None:
        if self._lease.is_cancelled:
            raise concurrent.futures.CancelledError


def _locate(snapshot: Snapshot, wanted: dict[int, tuple[Box, ...]]) -> dict[int, list[Place]]:
    """Return where each box is on this host, after having the keeper fetch those that are not."""
    places, remote = {}, {}
    for rank, boxes in wanted.items():
        if isinstance(place := snapshot.places[rank], Slab):
            places[rank] = [Place(place, box.start, False) for box in boxes]
        else:
            remote[rank] = boxes, snapshot.sizes[rank], place
    try:
        return places | (
            snapshot.keeper.fetch.call_one(snapshot.id, remote).get() if remote else {}
        )
    except SupervisionError as error:
        raise PartUnavailableError(str(error)) from None
    except ActorError as error:
        raise error.exception from None


def _pairs(
    plan: Plan,
    pieces: list[torch.Tensor],
    places: dict[int, list[Place]],
    mappings: dict[Slab, slabs.Mapping],
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for read, position in zip(plan.reads, plan.positions, strict=True):
        slab, start, is_packed = places[read.rank][position]
        source = mappings[slab].view(
            read.dtype, start, read.shape, None if is_packed else read.strides
        )
        yield narrowed(pieces[read.piece], read.offset, read.shape), source


def _check_stamps(mappings: dict[Slab, slabs.Mapping]) -> None:
    if any(mapping.stamp != slab.stamp for slab, mapping in mappings.items()):
        raise PartUnavailableError("the version was freed while it was read")
