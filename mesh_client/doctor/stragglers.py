"""The rule about a rank that is slower than its peers in every step.

Inside a collective all ranks take equally long, so it compares their profiles and not their calls.
A profile leaves out the time for which a thread waited for a core. So other programs cannot make a
rank look slow, and what is left is the chance of sampling, which the rule allows for.
"""

import itertools
import math
import os
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mesh_api.v1.history_pb2 import ActorSample, TimeSpent
from mesh_api.v1.inspection_pb2 import CONDITION_IDLE, StackFrame
from mesh_client.doctor.case import Case, Finding, Round, calls_of, collectives_of, verb
from mesh_client.doctor.words import period
from mesh_server.model.ids import ProcId

_WINDOWS = (1000, 60, 15)  # Counts of the latest rounds.
_LEAST_EXTRA = 0.2  # Of all the time.
_LEAST_RATIO = 1.5
_LEAST_STEPS = 4  # What happens once, as a checkpoint does, falls in no more than three.
_STANDARD_ERRORS = 5
_WAITING_CALL = re.compile(r"\.(wait|item|cpu|tolist|synchronize)\(")  # These have no frame.


class _Place(NamedTuple):
    """A line, or with a `line` of zero, a whole function."""

    file: str
    function: str
    line: int


@dataclass
class _Totals:
    """One rank's profile over some rounds."""

    last: ActorSample
    spent: dict[_Place, float] = field(default_factory=dict)
    steps: dict[_Place, dict[int, float]] = field(default_factory=dict)
    """The same seconds, by how far the rank had got."""
    frames: dict[_Place, StackFrame] = field(default_factory=dict)
    working: float = 0.0
    """The seconds in which it was neither idle nor waiting."""
    unseen: float = 0.0
    """The seconds that it may have spent anywhere, as it has no profile of them."""
    ticks: int = 0
    calls: int = 0
    collectives: int = 0


class _Excess(NamedTuple):
    extra: float
    rank: int
    place: _Place
    usual: float


def stragglers(case: Case) -> Iterator[Finding]:
    """Name the ranks that spend much more time in some function than most of their peers do."""
    for mesh, rounds in case.rounds.items():
        pairs = [
            (before, after)
            for before, after in itertools.pairwise(rounds)
            if any(actor.profile_ticks for actor in after.actors.values())
        ]
        for count in dict.fromkeys(min(window, len(pairs)) for window in _WINDOWS if pairs):
            seconds, totals = _add_up(case, pairs[-count:])
            if excesses := _excesses(seconds, totals):
                yield _describe(case, mesh, pairs[-1][1].time, seconds, totals, excesses)
                break


def _add_up(case: Case, pairs: Sequence[tuple[Round, Round]]) -> tuple[float, dict[int, _Totals]]:
    """Return the seconds that the rounds' profiles cover, and each rank's sums."""
    seconds, totals = 0.0, dict[int, _Totals]()
    for before, after in pairs:
        covered = max(actor.profile_seconds for actor in after.actors.values())
        seconds += covered
        for rank, actor in after.actors.items():
            own, earlier = totals.setdefault(rank, _Totals(actor)), before.actors.get(rank, actor)
            own.last, own.ticks = actor, own.ticks + actor.profile_ticks
            own.calls += max(0, calls_of(actor) - calls_of(earlier))
            own.collectives += max(0, collectives_of(actor) - collectives_of(earlier))
            if actor.profile_ticks:
                for spent in actor.profile:
                    _add(case, own, spent, calls_of(actor) + collectives_of(actor))
            elif actor.state == CONDITION_IDLE or actor.running:
                busy = (_busy(actor) - _busy(earlier)) / max(after.time - before.time, covered)
                own.unseen += covered * min(1.0, max(0.0, busy))
            else:
                own.unseen += covered
    return seconds, totals


def _add(case: Case, totals: _Totals, spent: TimeSpent, step: int) -> None:
    frame = spent.frame
    if spent.may_wait or _WAITING_CALL.search(case.code(frame.file, frame.line)):
        return
    totals.working += spent.seconds
    for line in {0, frame.line}:
        place = _Place(os.path.basename(frame.file), frame.function, line)
        totals.spent[place] = totals.spent.get(place, 0.0) + spent.seconds
        steps = totals.steps.setdefault(place, {})
        steps[step] = steps.get(step, 0.0) + spent.seconds
        totals.frames[place] = frame


def _busy(actor: ActorSample) -> float:
    return sum(t.seconds for t in actor.timings) + sum(call.seconds for call in actor.running)


def _excesses(seconds: float, totals: dict[int, _Totals]) -> list[_Excess]:
    """Return where ranks have spent more than their peers, from the largest excess."""
    if len(totals) < 2 or seconds <= 0:
        return []
    peers = list(totals.values())
    usual_calls = statistics.median_low(each.calls for each in peers)
    usual_work = statistics.median_low(each.working + each.unseen for each in peers)
    usual_shares: dict[_Place, float] = {}
    found = []
    for rank, own in totals.items():
        # Ranks that are given different work, or that nobody waits for, are not stragglers.
        keeps_step = own.collectives or 0 < own.calls <= usual_calls * 1.1 + 1
        if not keeps_step or own.working - usual_work < seconds * _LEAST_EXTRA / 2:
            continue
        for place, spent in own.spent.items():
            if (share := spent / seconds) >= _LEAST_EXTRA and _recurs(own.steps[place].values()):
                if place not in usual_shares:
                    most = (each.spent.get(place, 0.0) + each.unseen for each in peers)
                    usual_shares[place] = max(0.0, statistics.median_low(most) / seconds)
                usual = usual_shares[place]
                if _is_clearly_more(min(share, 1.0), usual, own.ticks, len(peers) - 1):
                    found.append(_Excess(share - usual, rank, place, usual))
    return sorted(found, reverse=True)


def _recurs(seconds_by_step: Collection[float]) -> bool:
    is_spread = max(seconds_by_step) <= sum(seconds_by_step) / 2
    return is_spread and len(seconds_by_step) >= _LEAST_STEPS


def _is_clearly_more(share: float, usual: float, ticks: int, peers: int) -> bool:
    """Compare two proportions by a z-test. A median of peers counts as two ranks at most."""
    others = ticks * min(peers, 2)
    pooled = (share * ticks + usual * others) / (ticks + others)
    error = math.sqrt(max(pooled * (1 - pooled), 0.05) * (1 / ticks + 1 / others))
    return share >= usual * _LEAST_RATIO and share - usual >= max(
        _LEAST_EXTRA, _STANDARD_ERRORS * error
    )


def _describe(
    case: Case,
    mesh: int,
    time: float,
    seconds: float,
    totals: dict[int, _Totals],
    excesses: Sequence[_Excess],
) -> Finding:
    worst = excesses[0]
    own, function = totals[worst.rank], worst.place[:2]
    ranks = sorted({each.rank for each in excesses if each.place[:2] == function})
    line = max(
        (p for p in own.frames if p[:2] == function), key=lambda p: (bool(p.line), own.spent[p])
    )
    share = min(1.0, worst.usual + worst.extra)
    return case.finding(
        "straggler",
        (mesh, ranks),
        time,
        summary=f"{case.who(mesh, ranks)} {verb(ranks, 'is a straggler', 'are stragglers')}: "
        f"the extra time goes to {worst.place.function}()",
        evidence=[
            f"rank {worst.rank} spent {share:.0%} of {period(seconds)} there, and a usual rank "
            f"{worst.usual:.0%}",
            f"mostly at {case.line(own.frames[line])}",
            f"rank {worst.rank} is {case.place(ProcId.from_proto(own.last.proc))}",
        ],
        advice="The other ranks wait for it. See what differs there: its data, its disk, or work "
        "that only it does.",
    )
