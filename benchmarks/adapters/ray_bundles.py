"""Ray has no buffers, so the owner returns NumPy arrays, which the reader copies into its own."""

from collections.abc import Callable

from benchmarks.adapters.ray import ray
from benchmarks.bundles import Pair, Weights


class _Pair:
    def __init__(self) -> None:
        self._both = [ray.remote(num_cpus=0)(Weights).remote() for _ in range(2)]

    def pullers(self, count: int) -> list[Callable[[], list[float]]]:
        owner, reader = self._both
        ray.get([each.allocate.remote(count) for each in self._both])
        return [lambda: ray.get(reader.copy_in.remote(count, owner.as_arrays.remote(count)))]

    def mark(self, count: int, serial: int) -> None:
        ray.get(self._both[0].mark.remote(count, serial))


def pair(between_hosts: bool, tls: bool) -> Pair:
    """Start the two actors, on this machine."""
    return _Pair()
