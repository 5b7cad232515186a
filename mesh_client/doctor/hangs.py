"""The rule about a collective that never ends, because some rank does not join it.

Stacks alone cannot tell who waits, since DDP waits inside `backward` and NCCL at a later `item`.
So the rule also compares how many collectives each rank has begun.
"""

import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mesh_api.v1 import inspection_pb2 as states
from mesh_api.v1.history_pb2 import ActorSample
from mesh_api.v1.supervision_pb2 import EVENT_KIND_EXITED
from mesh_client.doctor.case import Case, Finding, Round, collectives_of, verb
from mesh_client.doctor.words import period
from mesh_server.agent.stacks import is_in_collective, may_wait, own_entry
from mesh_server.model.failures import name_ranks
from mesh_server.model.ids import ProcId

HANG_SECONDS = 10.0
_ALL_WAIT_SECONDS = 60.0  # With every rank in it, a collective may just be large.
_MOST_PLACES = 3
_UNANSWERED = {
    states.CONDITION_SILENT: "does not answer, as when native code holds the GIL",
    states.CONDITION_FROZEN: "is frozen, as by SIGSTOP",
}


class _Hang(NamedTuple):
    time: float
    waiting: list[ActorSample]
    culprits: list[ActorSample]


def hangs(case: Case) -> Iterator[Finding]:
    """Name the ranks that others have long waited for, unless that wait has since ended well."""
    for mesh, rounds in case.rounds.items():
        size = max(len(each.actors) for each in rounds)  # A rank that is gone has failed.
        whole = (each for each in reversed(rounds) if len(each.actors) == size)
        seen = filter(None, map(_hang_in, whole))
        hang = next(seen, None)
        explained = (states.CONDITION_PAUSED, states.CONDITION_FAILED)
        is_new = hang and not any(actor.state in explained for actor in hang.culprits)
        if hang and is_new and not _has_ended_well(case, hang):
            yield _describe(case, mesh, hang if case.is_live else _before_the_stop(hang, seen))


def _before_the_stop(last: _Hang, earlier: Iterator[_Hang]) -> _Hang:
    """Go back to when the culprits were still at their lines, if the job's end interrupted them."""

    def marks(hang: _Hang) -> list[tuple[int, int, int]]:
        return [(a.rank, a.proc.generation, _successes(a)) for a in hang.culprits]

    same = itertools.takewhile(lambda hang: marks(hang) == marks(last), earlier)
    placed = (h for h in itertools.chain([last], same) if all(a.frames for a in h.culprits))
    return next(placed, last)


def _hang_in(round: Round) -> _Hang | None:
    actors = list(round.actors.values())
    stuck = [
        actor
        for actor in actors
        if actor.still_seconds >= HANG_SECONDS and actor.frames and actor.state not in _UNANSWERED
    ]
    if len(actors) < 2 or not stuck:
        return None
    fewest: dict[str, int] = {}
    for actor in actors:
        for group, count in actor.collectives.items():
            fewest[group] = min(count, fewest.get(group, count))
    ahead = {a.rank for a in actors if any(n > fewest[g] for g, n in a.collectives.items())}
    waiting = [
        actor
        for actor in stuck
        if is_in_collective(actor.frames) or (actor.rank in ahead and may_wait(actor.frames))
    ] or [actor for actor in stuck if actor.rank in ahead]
    if not waiting:
        return None
    ranks = {actor.rank for actor in waiting}
    if len(ranks) == len(actors):
        return _mismatch(round.time, actors)
    absent = [
        actor
        for actor in actors
        if actor.rank not in ranks
        and (actor.state in _UNANSWERED or not is_in_collective(actor.frames))
    ]
    behind = [actor for actor in absent if actor.collectives and actor.rank not in ahead]
    return _Hang(round.time, waiting, behind or absent) if absent else None


def _mismatch(time: float, actors: Sequence[ActorSample]) -> _Hang | None:
    """With every rank in some collective, blame those that are not where most are."""
    *odd, usual = sorted(_by_line(actors), key=lambda alike: (len(alike), collectives_of(alike[0])))
    if not odd and usual[0].still_seconds < _ALL_WAIT_SECONDS:
        return None
    return _Hang(time, usual, [actor for alike in odd for actor in alike])


def _by_line(actors: Sequence[ActorSample]) -> list[list[ActorSample]]:
    groups = collections.defaultdict(list)
    for actor in actors:
        frame = own_entry(actor.frames) if actor.frames else states.StackFrame()
        groups[os.path.basename(frame.file), frame.line, actor.state].append(actor)
    return list(groups.values())


def _has_ended_well(case: Case, hang: _Hang) -> bool:
    waited = {(actor.mesh, actor.rank, actor.proc.generation): actor for actor in hang.waiting}
    for now in case.actors:
        if then := waited.get((now.mesh, now.rank, now.proc.generation)):
            has_moved = _successes(now) > _successes(then) or collectives_of(now) > collectives_of(
                then
            )
            is_constructed = not (then.running or now.failure) and (now.running or not now.frames)
            if has_moved or is_constructed:
                return True
    procs = {(actor.proc.mesh, actor.proc.rank) for actor in hang.waiting}
    exits = (e for e in case.events if e.kind == EVENT_KIND_EXITED and e.time > hang.time)
    return any((event.mesh, rank) in procs for event in exits for rank in event.ranks)


def _successes(actor: ActorSample) -> int:
    return sum(timing.calls - timing.errors for timing in actor.timings)


def _describe(case: Case, mesh: int, hang: _Hang) -> Finding:
    ranks, waiter = [actor.rank for actor in hang.culprits], hang.waiting[0]
    waited = period(max(actor.still_seconds for actor in hang.waiting))
    evidence = [_where(case, alike) for alike in _by_line(hang.culprits)[:_MOST_PLACES]]
    for alike in _by_line(hang.waiting)[:_MOST_PLACES]:
        who, line = name_ranks(a.rank for a in alike), case.line(own_entry(alike[0].frames))
        evidence.append(f"{who} {verb(alike, 'has', 'have')} waited for {waited} at {line}")
    if not ranks:
        summary = f"every rank of {case.mesh_name(mesh)!r} hangs in the same collective"
        advice = "Check the network, and that the ranks agree on the group and on who sends."
    else:
        culprit = hang.culprits[0]
        summary = f"{case.who(mesh, ranks)} {verb(ranks, 'hangs', 'hang')} a collective"
        if culprit.frames:
            frame = own_entry(culprit.frames)
            summary += f", at {os.path.basename(frame.file)}:{frame.line}"
        if culprit.state not in _UNANSWERED and 0 < collectives_of(culprit) < collectives_of(
            waiter
        ):
            evidence.append(
                f"rank {culprit.rank} has begun {collectives_of(culprit)} collectives, "
                f"and rank {waiter.rank} {collectives_of(waiter)}"
            )
        evidence.append(f"rank {culprit.rank} is {case.place(ProcId.from_proto(culprit.proc))}")
        advice = (
            "Every rank must reach the same collectives in the same order: see why it does not."
        )
    if case.is_live:
        advice += f" {case.command('stacks')} has the whole stacks."
    return case.finding(
        "hang", (mesh, ranks), hang.time, summary=summary, evidence=evidence, advice=advice
    )


def _where(case: Case, alike: Sequence[ActorSample]) -> str:
    actor, who, is_ = alike[0], name_ranks(each.rank for each in alike), verb(alike, "is", "are")
    line = case.line(own_entry(actor.frames)) if actor.frames else ""
    if actor.state in _UNANSWERED:
        seen = f"It was last seen at {line}" if line else "py-spy could not say where it is."
        return f"{who}: its process {_UNANSWERED[actor.state]}. {seen}"
    if line:
        return f"{who} {is_} {'in another collective, ' * is_in_collective(actor.frames)}at {line}"
    if actor.state == states.CONDITION_IDLE:
        return f"{who} {is_} idle: the call has returned there, or was never made"
    return f"{who} {is_} {states.Condition.Name(actor.state).removeprefix('CONDITION_').lower()}"
