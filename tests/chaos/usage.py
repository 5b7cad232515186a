"""What a process holds, and whether that has grown."""

import collections
import json
import time
from typing import NamedTuple

from chaos.patches import GAUGE_SIGNAL
from mesh_server.model.limits import MIB
from support import eventually

_NOISE = {"memory": 16 * MIB, "threads": 3, "descriptors": 3}
"""Allocators, gRPC's thread pool and the pool of segments come and go by this much."""

_LOOK_SECONDS = 0.5


class Usage(NamedTuple):
    memory: int
    """Resident bytes that no file backs."""
    threads: int
    descriptors: int
    objects: collections.Counter
    """Those that Python's collector tracks, by type. They show a leak too small for `memory`."""

    @classmethod
    def of(cls, process, directory):
        """Measure a process that has the `gauge` patch."""
        report = directory / f"{process.pid}.objects"
        report.unlink(missing_ok=True)
        process.send_signal(GAUGE_SIGNAL)
        eventually(report.exists)
        memory, objects = process.memory_info(), json.loads(report.read_text())
        counts = process.num_threads(), process.num_fds()
        return cls(memory.rss - memory.shared, *counts, collections.Counter(objects))

    def least(self, other):
        return Usage(*map(min, self[:3], other[:3]), self.objects & other.objects)

    def beyond(self, before):
        """Return by how much its memory, threads and descriptors have grown."""
        return {name: getattr(self, name) - getattr(before, name) for name in _NOISE}

    def growth_since(self, before, cycles):
        """Describe what has grown. An object for each cycle on one of the four hosts counts."""
        grown = self.beyond(before).items()
        found = [f"{name} grew by {more:,}" for name, more in grown if more > _NOISE[name]]
        objects, allowed = (self.objects - before.objects).items(), max(cycles / 8, 8)
        return found + [f"{more:,} more of {name}" for name, more in objects if more > allowed]


def least(processes, directory, seconds=0, is_enough=bool):
    """Return the least that each named process held within that time, or until it `is_enough`."""
    deadline = time.monotonic() + seconds
    found = {name: Usage.of(process, directory) for name, process in processes.items()}
    while time.monotonic() < deadline and not is_enough(found):
        time.sleep(_LOOK_SECONDS)
        for name, process in processes.items():
            found[name] = found[name].least(Usage.of(process, directory))
    return found
