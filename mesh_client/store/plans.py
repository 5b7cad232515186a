"""Decides which bytes of which parts fill a reader's shards. No I/O happens here."""

import difflib
import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from mesh_client.rdma.byte_bundle import Box
from mesh_client.store.manifests import Chunk, Entry, Manifest
from mesh_client.store.slabs import dense_strides
from mesh_client.store.states import Ints


class Region(NamedTuple):
    """A block of a tensor."""

    offset: Ints
    shape: Ints


class Read(NamedTuple):
    """One copy: from a block of a part's chunk, to a block of one of the reader's pieces."""

    piece: int
    offset: Ints
    """Where the block starts in that piece."""
    shape: Ints
    rank: int
    dtype: torch.dtype
    start: int
    """The byte at which it starts in the rank's part."""
    strides: Ints
    """Its strides there, in elements."""

    @property
    def box(self) -> Box:
        """Its bytes in the part."""
        width = self.dtype.itemsize
        *outer, last = self.shape or (1,)
        return Box(self.start, (*outer, last * width), (*(n * width for n in self.strides[:-1]), 1))


class Contents:
    """All that a version holds, by name.

    Args:
        manifests: The packed manifest of each rank.
        own_rank: The reader's rank, if it is of the mesh that published. Where several ranks have
            the same elements or value, it gets its own, and any other reader the lowest rank's.
    """

    def __init__(self, manifests: Sequence[bytes], own_rank: int | None = None) -> None:
        self.manifests: list[Manifest] = list(map(pickle.loads, manifests))
        self.own_rank = own_rank
        self.entries: dict[str, list[tuple[int, Entry]]] = {}
        for rank in sorted(range(len(manifests)), key=lambda rank: rank != own_rank):
            for name, entry in self.manifests[rank].entries.items():
                self.entries.setdefault(name, []).append((rank, entry))

    def first(self, name: str) -> tuple[int, Entry]:
        """Return the preferred rank that has a name, and its entry. `ValueError` if none has."""
        if name not in self.entries:
            close = difflib.get_close_matches(name, self.entries, n=1)
            raise ValueError(f"{name!r} is not in it" + (f", but {close[0]!r} is" if close else ""))
        return self.entries[name][0]

    def names_under(self, prefix: str) -> list[str]:
        """Return the names that start with `prefix`."""
        return [name for name in self.entries if name.startswith(prefix)]

    def reads(self, name: str, full_shape: Ints, pieces: Sequence[Region]) -> list[Read]:
        """Return the reads that fill some pieces of a tensor, each element once.

        Raises:
            ValueError: The name or the shape is wrong, or no rank has published some elements.
        """
        entry = self.first(name)[1]
        if entry.dtype is None:
            raise ValueError(f"{name!r} is a plain value there, but a tensor here")
        if entry.full_shape != full_shape:
            raise ValueError(f"{name!r} has the shape {entry.full_shape}, but {full_shape} here")
        chunks, reads = self._chunks(name), []
        for index, piece in enumerate(pieces):
            missing = [piece]
            for rank, chunk, overlap in _overlaps(name, entry, chunks, piece):
                for block in _take(missing, overlap):
                    strides = dense_strides(chunk.shape)
                    skipped = sum(map(int.__mul__, _minus(block.offset, chunk.offset), strides))
                    start = chunk.start + skipped * entry.dtype.itemsize
                    offset = _minus(block.offset, piece.offset)
                    reads.append(
                        Read(index, offset, block.shape, rank, entry.dtype, start, strides)
                    )
            if missing:
                offset, shape = missing[0]
                raise ValueError(f"no rank published the {shape} elements of {name!r} at {offset}")
        return reads

    def _chunks(self, name: str) -> list[tuple[int, Chunk]]:
        """Return the distinct chunks of a tensor with their ranks, the preferred ones first."""
        (first_rank, first), *others = self.entries[name]
        if first_rank == self.own_rank and is_whole(first):
            return [(first_rank, first.chunks[0])]
        for rank, entry in others:
            if (entry.dtype, entry.full_shape) != (first.dtype, first.full_shape):
                raise ValueError(
                    f"{name!r} was published as {_text(first)} by rank {first_rank}, "
                    f"but as {_text(entry)} by rank {rank}"
                )
        found: dict[tuple[Ints, Ints], tuple[int, Chunk]] = {}
        for rank, entry in self.entries[name]:
            for chunk in entry.chunks:
                found.setdefault((chunk.offset, chunk.shape), (rank, chunk))
        return list(found.values())


def is_whole(entry: Entry) -> bool:
    """Whether a part has all of a tensor."""
    return [chunk.shape for chunk in entry.chunks] == [entry.full_shape]


def whole(shape: Ints) -> list[Region]:
    """Return the pieces of a tensor that is not sharded: one, or none if it is empty."""
    return [Region((0,) * len(shape), shape)] if math.prod(shape) else []


def _overlaps(
    name: str, entry: Entry, chunks: list[tuple[int, Chunk]], piece: Region
) -> Iterator[tuple[int, Chunk, Region]]:
    """Ask torch's planner which chunks overlap a piece, and where. They keep their order."""
    if chunks and chunks[0][1][:2] == piece:  # Restoring a rank's own shard needs no slow import.
        yield *chunks[0], piece
        return
    from torch.distributed.checkpoint import metadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    def described(each: Chunk | Region) -> metadata.ChunkStorageMetadata:
        return metadata.ChunkStorageMetadata(torch.Size(each.offset), torch.Size(each.shape))

    stored = metadata.TensorStorageMetadata(
        metadata.TensorProperties(),
        torch.Size(entry.full_shape),
        [described(chunk) for _, chunk in chunks],
    )
    items = create_read_items_for_chunk_list(name, stored, [described(piece)])
    for item in sorted(items, key=lambda item: item.storage_index.index or 0):
        offset = tuple(map(int.__add__, piece.offset, item.dest_offsets))
        yield *chunks[item.storage_index.index or 0], Region(offset, tuple(item.lengths))


def _take(missing: list[Region], offered: Region) -> list[Region]:
    """Cut what is `offered` out of the `missing` blocks, and return the blocks that were cut out.

    Publishers' shards may overlap in any way, so volumes alone cannot show that there is no gap.
    """
    taken, left = [], []
    for block in missing:
        starts, stops = list(block.offset), _stops(block)
        low = list(map(max, starts, offered.offset))
        high = list(map(min, stops, _stops(offered)))
        if any(map(int.__ge__, low, high)):
            left.append(block)
            continue
        for dim in range(len(starts)):
            for start, stop in ((starts[dim], low[dim]), (high[dim], stops[dim])):
                if start < stop:
                    corner = [*low[:dim], start, *starts[dim + 1 :]]
                    left.append(_between(corner, [*high[:dim], stop, *stops[dim + 1 :]]))
        taken.append(_between(low, high))
    missing[:] = left
    return taken


def _stops(region: Region) -> list[int]:
    return list(map(int.__add__, region.offset, region.shape))


def _between(starts: list[int], stops: list[int]) -> Region:
    return Region(tuple(starts), _minus(stops, starts))


def _minus(left: Iterable[int], right: Iterable[int]) -> Ints:
    return tuple(map(int.__sub__, left, right))


def _text(entry: Entry) -> str:
    return f"{entry.dtype}{list(entry.full_shape)}" if entry.dtype else "a plain value"
