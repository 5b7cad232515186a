"""Decides which spare takes a host's place, and when a host counts as faulty."""

from collections.abc import Iterable
from typing import NamedTuple

from mesh_server.model.clock import Clock

FAULTY_DEATHS = 3
"""How often a mesh's ranks must die on one host before that host is set aside."""

FAULTY_SECONDS = 600.0
"""How long a death counts for."""


class Candidate(NamedTuple):
    """An idle spare."""

    host: int
    gpus: int
    is_joining: bool = False
    was_faulty: bool = False
    """Whether its machine has been set aside before."""


def choose(candidates: Iterable[Candidate], gpus: int, *, for_faulty: bool = False) -> int | None:
    """Return the best spare for a host whose meshes need `gpus` GPUs, or None if none will do.

    A spare that is still joining, or that was faulty itself, is a last resort. Neither is worth
    leaving a faulty host for, since that host still runs.
    """
    usable = [
        each
        for each in candidates
        if (each.is_joining or each.gpus >= gpus)  # Its GPUs are known only once it has joined.
        and not (for_faulty and (each.is_joining or each.was_faulty))
    ]
    best = min(usable, key=lambda each: (each.is_joining, each.was_faulty), default=None)
    return best.host if best else None


class DeathCounter:
    """Tells, for one proc mesh, a faulty host from a faulty program.

    A host is faulty if the mesh's ranks keep dying there, and hardly anywhere else. Ranks that
    die in the same life, as those of one collective do, count once. If the deaths follow the
    ranks to a spare, the program is at fault, and that spare is not blamed.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._deaths: dict[tuple[int, int], float] = {}
        """When a proc last died, by its host and by how often its rank had been replaced."""
        self._blameless: dict[int, float] = {}
        """When each spare took the place of a faulty host, or last had a death since."""

    def on_death(self, host: int, restarts: int) -> None:
        """Count the death of a proc whose rank had been replaced `restarts` times."""
        self._expire()
        self._deaths[host, restarts] = now = self._clock.time()
        if host in self._blameless:
            self._blameless[host] = now

    def on_set_aside(self, host: int, spare: int) -> None:
        """Note that a spare has taken the place of a faulty host."""
        self._deaths = {key: time for key, time in self._deaths.items() if key[0] != host}
        self._blameless[spare] = self._clock.time()

    def is_faulty(self, host: int) -> bool:
        """Whether `host` should be set aside."""
        self._expire()
        places = [where for where, _ in self._deaths]
        elsewhere = [where for where in places if where != host]
        return (
            places.count(host) >= FAULTY_DEATHS
            and len(elsewhere) == len(set(elsewhere))
            and host not in self._blameless
        )

    def _expire(self) -> None:
        oldest = self._clock.time() - FAULTY_SECONDS
        self._deaths = {key: time for key, time in self._deaths.items() if time > oldest}
        self._blameless = {key: time for key, time in self._blameless.items() if time > oldest}
