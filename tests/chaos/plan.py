"""What a run will do, as a function of its seed. Only the timing is left to chance."""

import itertools
import random
import signal
from typing import NamedTuple

HOSTS = 3
PER_HOST = 2
RANKS = HOSTS * PER_HOST
LEASE = 2.0
BULK_PORT = 7800
FAULTS_PER_JOB = 100
VOLLEY = 100
"""Broadcasts in a row: more than a mailbox remembers, so that it would not hide their repeat."""
ENDINGS = {
    "sigkill": -signal.SIGKILL,
    "return": 0,
    "ctrl-c": -signal.SIGINT,
    "raise": 1,
    "sigterm": -signal.SIGTERM,
    "sigkill with the coordinator": -signal.SIGKILL,
    "sigterm to all": -signal.SIGTERM,
    "handled sigterm to all": 0,
}
"""The ways to end a controller, each with the exit status that it must give."""
STOPS = ("with", "stop", "hurried stop")
CLEAN = ("with", "stop", "return", "handled sigterm to all")
"""The stops and endings that may give up no work."""

# Each fault's share in a hundred, and the range of its length in seconds.
_KINDS = {
    "kill": (18, 0, 0),
    "kill nested": (6, 0, 0),
    "freeze": (18, 0.05, 0.5),
    "long freeze": (3, 2 * LEASE, 2.5 * LEASE),
    "freeze controller": (2, 0.1, 2 * LEASE),
    "reset": (27, 0.1, 0.3),
    "short partition": (12, 0.1, LEASE / 2),
    "long partition": (3, LEASE, 3 * LEASE),
    "one-sided partition": (2, 3 * LEASE, 5 * LEASE),
    "kill agent": (3, 0, 2 * LEASE),
    **dict.fromkeys(STOPS, (2, 0, 0)),
}
COSTS_A_HOST = ("long partition", "one-sided partition", "kill agent")
KILLS = ("kill", "kill nested")
NAMES = tuple(_KINDS)


class Fault(NamedTuple):
    """It strikes `rank` or its host. A partition is from the host `peer`, or else from all.

    A one-sided partition is from all but the controller's machine. A stop is of new procs, on
    that host and on `peer`.
    """

    name: str
    rank: int
    seconds: float
    peer: int | None = None

    @property
    def host(self):
        return self.rank // PER_HOST


class Job(NamedTuple):
    """One controller's life."""

    seed: int
    faults: list[Fault]
    ending: str
    torch: bool = False
    """Whether tensors are torch's. Each return of a host then costs an import of torch."""


def jobs(seed, faults, names=NAMES, endings=tuple(ENDINGS), per_job=FAULTS_PER_JOB):
    """Return the jobs of a run with that many faults. They take the endings in turn."""
    chance, planned = random.Random(seed), []
    for index, start in enumerate(range(0, faults, per_job)):
        chosen = _faults(chance, min(per_job, faults - start), names)
        ending = endings[(seed + index) % len(endings)]
        planned.append(Job(chance.getrandbits(32), chosen, ending, torch=start % 1000 == 100))
    return planned


def _faults(chance, count, names):
    """Every kind comes once before any comes twice.

    One host is spared all that kills, or the next death would end each call that hangs.
    """
    _, *mortal = chance.sample(range(HOSTS), HOSTS)
    more = chance.choices(names, [_KINDS[name][0] for name in names], k=count)
    chosen = list(itertools.islice(itertools.chain(names, more), count))
    chance.shuffle(chosen)
    return [
        _fault(chance, name, mortal if name in (*KILLS, *COSTS_A_HOST) else range(HOSTS))
        for name in chosen
    ]


def _fault(chance, name, hosts):
    host, other = chance.sample(hosts, 2)
    is_partial = name in ("short partition", "long partition") and chance.random() < 0.3
    peer = other if is_partial or name in STOPS else None
    rank = host * PER_HOST + chance.randrange(PER_HOST)
    return Fault(name, rank, chance.uniform(*_KINDS[name][1:]), peer)
