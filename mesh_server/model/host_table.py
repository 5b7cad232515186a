"""Which host each rank of a proc mesh runs on."""

from collections.abc import Sequence
from typing import NamedTuple


class HostTable(NamedTuple):
    """The placement of `size` ranks: each of `hosts`, in order, holds an equal block of them."""

    hosts: Sequence[int]
    """Host ids. Empty while the mesh has not been placed."""
    size: int

    @property
    def ranks_per_host(self) -> int:
        """The number of ranks in each block."""
        return self.size // len(self.hosts)

    def host_of(self, rank: int) -> int:
        """Return the id of the host that runs `rank`."""
        return self.hosts[rank // self.ranks_per_host]

    def count_on(self, host: int) -> int:
        """Return how many ranks run on `host`."""
        return self.ranks_per_host * list(self.hosts).count(host)
