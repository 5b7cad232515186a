"""What a reader wants filled, and the plan that does so. No I/O happens here."""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from mesh_client.rdma.byte_bundle import Box
from mesh_client.store import states
from mesh_client.store.plans import Contents, Read, Region, is_whole, whole
from mesh_client.store.states import Ints, Path

_SHOWN = 8


class Wanted(NamedTuple):
    """The names and shapes in a reader's state. Equal ones can share a plan."""

    tensors: tuple[tuple[str, Ints, tuple[Region, ...]], ...]
    """Each tensor's name, full shape and pieces."""
    placeholders: tuple[tuple[str | None, bool], ...]
    """The name of each other leaf, and whether it is an empty dict. None is the state itself."""


class Item(NamedTuple):
    """A plain value or a new tensor, which takes the place of a placeholder or goes under it."""

    placeholder: int
    path: Path
    """From the placeholder."""
    name: str
    rank: int
    dtype: torch.dtype | None
    shape: Ints


class Plan:
    """The reads for one `Wanted`. Their pieces are the reader's own, and then the new tensors.

    Raises:
        ValueError: Some names or shapes do not fit. It lists them.
    """

    def __init__(self, contents: Contents, wanted: Wanted) -> None:
        self.reads: list[Read] = []
        self.items: list[Item] = []
        self._contents, self._pieces = contents, 0
        self._problems: list[str] = []
        for tensor in wanted.tensors:
            self._checked(self._add_tensor, *tensor)
        for index, placeholder in enumerate(wanted.placeholders):
            self._checked(self._add_placeholder, index, *placeholder)
        if problems := self._problems:
            more = "; and more" if len(problems) > _SHOWN else ""
            raise ValueError("; ".join(problems[:_SHOWN]) + more)
        self.boxes: dict[int, dict[Box, int]] = {}
        """For each rank, its boxes that are read, with their positions."""
        self.positions = [self._position(read.rank, read.box) for read in self.reads]
        self.value_ranks = {item.rank for item in self.items if item.dtype is None}

    def _position(self, rank: int, box: Box) -> int:
        boxes = self.boxes.setdefault(rank, {})
        return boxes.setdefault(box, len(boxes))

    def _checked(self, add: Callable[..., None], *args: Any) -> None:
        try:
            if len(self._problems) <= _SHOWN:
                add(*args)
        except ValueError as error:
            self._problems.append(str(error))

    def _add_tensor(self, name: str, full_shape: Ints, pieces: tuple[Region, ...]) -> None:
        for read in self._contents.reads(name, full_shape, pieces):
            self.reads.append(read._replace(piece=self._pieces + read.piece))
        self._pieces += len(pieces)

    def _add_placeholder(self, index: int, name: str | None, is_dict: bool) -> None:
        contents = self._contents
        names = contents.names_under("" if name is None else f"{name}.")
        may_lack_it = is_dict and contents.manifests[0].omits_empty_dicts
        if not names and name is not None and (name in contents.entries or not may_lack_it):
            names = [name]
        for each in names:
            rank, entry = contents.first(each)
            if entry.dtype and contents.own_rank is not None and not self._is_replicated(each):
                raise ValueError(
                    f"{each!r} is sharded over this mesh, so the state needs a tensor for it; "
                    "for an optimizer, take the state from torch's get_state_dict()"
                )
            path = _path_under(name, entry.path)
            self.items.append(Item(index, path, each, rank, entry.dtype, entry.full_shape))
            if entry.dtype:
                pieces = whole(entry.full_shape)
                self._add_tensor(each, entry.full_shape, tuple(pieces))
                self._pieces += not pieces

    def _is_replicated(self, name: str) -> bool:
        return all(is_whole(entry) or not entry.chunks for _, entry in self._contents.entries[name])


def _path_under(name: str | None, path: Path) -> Path:
    """Return the rest of a path, after the keys that spell `name`."""
    if name is None:
        return path
    for length in range(1, len(path) + 1):
        if len(spelled := states.name_of(path[:length])) >= len(name):
            rest = spelled[len(name) + 1 :]  # A key may hold dots, as in a model's state.
            return (rest, *path[length:]) if rest else path[length:]
    return ()


class Target:
    """A reader's state, taken apart."""

    def __init__(self, into: Mapping[Any, Any]) -> None:
        self.pieces: list[torch.Tensor] = []
        self._placeholders: list[states.Leaf] = []
        tensors, names = [], []
        leaves = states.leaves_of(into).items() or [(None, states.Leaf((), None, into))]
        for name, leaf in leaves:
            if name is not None and states.is_tensor(leaf.value):
                tensors.append(self._add_tensor(name, leaf.value))
                continue
            is_dict = isinstance(leaf.value, MutableMapping)
            if not (is_dict or isinstance(leaf.parent, MutableMapping | list)):
                raise TypeError(f"{name or 'the state'!r} cannot be set: its mapping is read-only")
            self._placeholders.append(leaf)
            names.append((name, is_dict))
        self.wanted = Wanted(tuple(tensors), tuple(names))

    def _add_tensor(self, name: str, value: object) -> tuple[str, Ints, tuple[Region, ...]]:
        shards = states.shards_of(name, value)
        for _, piece in shards.pieces:
            if any(size > 1 and not step for size, step in zip(piece.shape, piece.stride())):  # noqa: B905
                raise ValueError(f"{name!r} cannot be written: its elements share memory")
            self.pieces.append(piece)
        regions = tuple(Region(offset, tuple(piece.shape)) for offset, piece in shards.pieces)
        return name, shards.full_shape, regions

    def place(self, items: list[tuple[Item, object]]) -> None:
        """Put plain values and new tensors where their placeholders are."""
        built: dict[Any, Any] = {}
        for item, value in items:
            states.put(built, (item.placeholder, *item.path), value)
        for index, value in built.items():
            path, parent, placeholder = self._placeholders[index]
            if isinstance(placeholder, MutableMapping) and isinstance(value, Mapping):
                placeholder.update(value)
            else:
                parent[path[-1]] = value
