"""Rules about what keeps growing: a proc's memory, and an actor's mailbox."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mesh_api.v1.inspection_pb2 import CONDITION_STARTING
from mesh_client.doctor.case import Case, Finding, Sighting, calls_of, collectives_of
from mesh_client.doctor.words import period, size
from mesh_server.model.ids import CONTROLLER, ProcId
from mesh_server.model.limits import MIB

_PARTS = 5
_WINDOWS = (1000, 300, 100, 30, 15, 7)  # Counts of the latest samples.
_LEAST_BYTES = 64 * MIB
_LEAST_MESSAGES = 20
_LEAST_SECONDS = 5.0
# Without steps to show that the work repeats, growth may be that of a model that is being loaded.
_SECONDS_WITHOUT_STEPS = 15.0
_SECONDS_OF_THE_SCRIPT = 60.0
_FORESIGHT = 1000  # How many times as long as it has been seen, growth is taken to go on.
_LONGEST_FORESIGHT = 86400.0


class Growth(NamedTuple):
    """A steady rise at the end of a series."""

    length: int
    seconds: float
    first: int
    last: int

    @property
    def rate(self) -> float:
        """The rise in a second."""
        return (self.last - self.first) / self.seconds


def steady_growth(series: Sequence[tuple[float, int]], least: int) -> Growth | None:
    """Return the longest stretch at the end of a series in which it has risen all along.

    Each fifth of the stretch must have a higher low than the one before, so that neither a step nor
    a sawtooth counts. The series has times and values.
    """
    for count in dict.fromkeys(min(window, len(series)) for window in _WINDOWS):
        part = series[-count:]
        if count <= _PARTS or (seconds := part[-1][0] - part[0][0]) < _LEAST_SECONDS:
            continue
        edges = [count * index // _PARTS for index in range(_PARTS + 1)]
        lows = [min(value for _, value in part[a:b]) for a, b in itertools.pairwise(edges)]
        ends = [part[a][0] for a in edges[:-1]]
        rise, span = lows[-1] - lows[0], ends[-1] - ends[0]
        # Older samples lie further apart, so each rise is measured against its share of the time.
        steps = zip(itertools.pairwise(lows), itertools.pairwise(ends), strict=True)
        if rise >= least and all((b - a) * span >= rise * (t - s) / 3 for (a, b), (s, t) in steps):
            return Growth(count, seconds, lows[0], part[-1][1])
    return None


def growing_memory(case: Case) -> Iterator[Finding]:
    """Name the procs whose memory grows so that it will reach a limit within a day."""
    growing: dict[ProcId, Growth] = {}
    host_rates: dict[tuple[int, float], float] = collections.defaultdict(float)
    for proc, seen in case.sightings.items():
        is_present = not case.is_live or seen[-1].sample is case.samples[-1]
        if is_present and (growth := _memory_growth(proc, seen)):
            growing[proc] = growth
            host_rates[seen[-1].proc.host, seen[-1].sample.time] += growth.rate
    by_mesh = collections.defaultdict(list)
    for proc, growth in growing.items():
        sample, last, _ = case.sightings[proc][-1]
        limits = [
            (host.memory_left_bytes, host_rates[host.id, sample.time], "its host has")
            for host in sample.hosts
            if host.id == last.host and host.HasField("memory_left_bytes")
        ]
        if last.HasField("address_space_left_bytes"):
            limits.append((last.address_space_left_bytes, growth.rate, "`ulimit -v` has"))
        for left, rate, limit in limits:
            if left / rate < min(_FORESIGHT * growth.seconds, _LONGEST_FORESIGHT):
                by_mesh[proc.mesh].append((left / rate, proc, f"{limit} {size(left)} left"))
    for mesh, due in by_mesh.items():
        (seconds, proc, room), ranks = min(due), {each[1].rank for each in due}
        growth = growing[proc]
        yield case.finding(
            "memory",
            (mesh, ranks),
            case.sightings[proc][-1].sample.time,
            summary=f"the memory of {case.who(mesh, ranks)} keeps growing, and at that rate runs "
            f"out in {period(seconds)}",
            evidence=[
                f"{case.who(mesh, [proc.rank])} grew from {size(growth.first)} to "
                f"{size(growth.last)} in {period(growth.seconds)}, and {room}"
            ],
            advice="Look for what each step keeps, such as a list of tensors or a loss that is "
            "summed without `.item()`. `tracemalloc` finds the line.",
        )


def _memory_growth(proc: ProcId, seen: Sequence[Sighting]) -> Growth | None:
    warm = [*itertools.takewhile(lambda each: not each.is_warming_up, reversed(seen))][::-1]
    warm = [each for each in warm if each.proc.anonymous_bytes]
    series = [(each.sample.time, each.proc.anonymous_bytes) for each in warm]
    if not (growth := steady_growth(series, _LEAST_BYTES)) or growth.rate <= 0:
        return None
    marks = {
        sum(calls_of(actor) + collectives_of(actor) for actor in each.actors)
        for each in warm[-growth.length :]
    }
    least = _SECONDS_OF_THE_SCRIPT if proc == CONTROLLER else _SECONDS_WITHOUT_STEPS
    return growth if len(marks) >= _PARTS or growth.seconds >= least else None


def growing_mailboxes(case: Case) -> Iterator[Finding]:
    """Name the actors that keep getting more messages than they finish."""
    for mesh, rounds in case.rounds.items():
        last = rounds[-1]
        if case.is_live and last.time != case.samples[-1].time:
            continue
        growing = {}
        for rank in [
            rank for rank, actor in last.actors.items() if actor.queued >= _LEAST_MESSAGES
        ]:
            own = [(each.time, each.actors[rank]) for each in rounds if rank in each.actors]
            series = [(time, a.queued) for time, a in own if a.state != CONDITION_STARTING]
            if growth := steady_growth(series, _LEAST_MESSAGES):
                growing[rank] = growth
        if growing:
            rank = max(growing, key=lambda rank: growing[rank].last)
            growth, running = growing[rank], last.actors[rank].running
            yield case.finding(
                "mailbox",
                (mesh, growing),
                last.time,
                summary=f"the mailbox of {case.who(mesh, growing)} keeps growing",
                evidence=[
                    f"rank {rank} went from {growth.first} to {growth.last} queued messages in "
                    f"{period(growth.seconds)}",
                    *(f"It has been in {c.endpoint}() for {c.seconds:.3g} s" for c in running[:1]),
                ],
                advice="It is sent more than it can do. Have the senders wait for its replies, or "
                "spread the work over more ranks.",
            )
