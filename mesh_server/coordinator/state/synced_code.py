"""What has been synced to a host's workspace, and what a spare lacks of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mesh_api.v1.workspace_pb2 import ReserveRequest


class SyncedTree(NamedTuple):
    """A mirror of the directory `source` on `machine`, as the sync with this number left it."""

    machine: str
    source: bytes
    sync: int

    def serves_for(self, other: "SyncedTree") -> bool:
        """Whether it mirrors the same directory, and is at least as new."""
        return self[:2] == other[:2] and self.sync >= other.sync


@dataclass
class SyncedCode:
    """The finished syncs of one host."""

    trees: dict[bytes, SyncedTree] = field(default_factory=dict)
    """By their paths in the workspace."""
    paths: list[bytes] = field(default_factory=list)
    """The import path of new procs."""
    _reserved: dict[bytes, tuple[str, bytes]] = field(default_factory=dict)
    _open: int = 0

    @property
    def is_syncing(self) -> bool:
        """Whether a sync has begun on this host, and not ended."""
        return self._open > 0

    def on_reserved(self, request: ReserveRequest) -> None:
        """Note the start of a sync."""
        self._reserved |= {each.tree: (request.machine, each.source) for each in request.trees}
        self._open += 1

    def on_published(self, paths: Iterable[bytes], sync: int) -> None:
        """Note the end of a sync."""
        self._open -= 1
        self.trees |= {name: SyncedTree(*origin, sync) for name, origin in self._reserved.items()}
        if not self._open:
            self._reserved = {}
        self.paths = list(dict.fromkeys([*paths, *self.paths]))

    def lacks(self, wanted: "SyncedCode") -> dict[bytes, SyncedTree]:
        """Return those of the `wanted` trees that this host has not, or has in an older state."""
        return {name: tree for name, tree in wanted.trees.items() if not self.has(name, tree)}

    def has(self, name: bytes, tree: SyncedTree) -> bool:
        """Whether this host has that tree, or a later state of it."""
        return name in self.trees and self.trees[name].serves_for(tree)

    def newest_sync(self) -> int:
        """Return the number of the latest sync, or zero if there has been none."""
        return max((tree.sync for tree in self.trees.values()), default=0)


def merged(hosts: Iterable[SyncedCode]) -> SyncedCode:
    """Return what a spare for all these hosts should hold: each tree as it was last synced."""
    whole = SyncedCode()
    for code in sorted(hosts, key=SyncedCode.newest_sync):
        whole.trees |= _newer(code.trees, whole.trees)
        whole.paths = list(code.paths)
    return whole


def _newer(
    trees: Mapping[bytes, SyncedTree], known: Mapping[bytes, SyncedTree]
) -> dict[bytes, SyncedTree]:
    return {n: tree for n, tree in trees.items() if n not in known or tree.sync > known[n].sync}
