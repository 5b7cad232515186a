"""Rules about what has failed: the first failure of a cascade, crash loops, and the script."""

import collections
import re
import shlex
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from mesh_api.v1 import supervision_pb2 as events
from mesh_api.v1.common_pb2 import Casualty
from mesh_api.v1.history_pb2 import JOB_OUTCOME_KILLED
from mesh_api.v1.supervision_pb2 import Event
from mesh_client.doctor.case import Case, Finding
from mesh_client.doctor.words import period
from mesh_server.agent.stacks import own_entry
from mesh_server.model import failures
from mesh_server.model.ids import CONTROLLER

_PEER_ERROR = re.compile(
    r"gloo.*(Connection (closed|reset)|Timed out|Read error|Broken pipe)|Connection closed by peer"
    r"|Dist(Network|Store)Error|ncclRemoteError|remote process exited|Watchdog caught collective"
    r"|SupervisionError|was rolled back"
)
"""What a rank says when it fails because of another."""

_SAME_MESH_SECONDS = 40.0  # Ranks get 30 s to exit once one has failed under `mesh run`.
_OVERTAKING_SECONDS = 5.0  # How much sooner than its cause a victim may be reported.
_TIMEOUT_SECONDS = 3600.0  # How much later.
_LOOP_CRASHES = 3
_LOOP_GAP_SECONDS = 600.0
_MOST_FAILURES = 5
_LAST_LINES = 6


@dataclass
class _Cascade:
    """Failures that have one cause, oldest first."""

    failed: list[Event] = field(default_factory=list)
    first: Event | None = None
    """The oldest that is not itself the victim of another."""
    restarted: set[int] = field(default_factory=set)
    """The proc meshes that have been restarted since it began."""


def first_failures(case: Case) -> Iterator[Finding]:
    """Name the first failure of each cascade. Those of a crash loop are one finding."""
    runs: dict[str, list[list[_Cascade]]] = collections.defaultdict(list)
    for cascade in _cascades(case.events):
        if first := cascade.first:
            own = runs[case.mesh_name(first.proc_mesh)]
            if own and own[-1][-1].failed[-1].time > first.time - _LOOP_GAP_SECONDS:
                own[-1].append(cascade)
            else:
                own.append([cascade])
    found = []
    for run in (run for own in runs.values() for run in own):
        if _is_loop(run):
            found.append(_crash_loop(case, run))
        else:
            found += [_failure(case, cascade) for cascade in run]
    found.sort(key=lambda finding: finding.time)
    yield from found if len(found) <= _MOST_FAILURES else [found[0], *found[1 - _MOST_FAILURES :]]


def unexplained_failures(case: Case) -> Iterator[Finding]:
    """Name the last cascade in which every rank blames another."""
    victims = [cascade for cascade in _cascades(case.events) if not cascade.first]
    yield from (_failure(case, cascade) for cascade in victims[-1:])


def script_error(case: Case) -> Iterator[Finding]:
    """Name the exception that ended the script, unless that only reports another failure."""
    error = case.job.script.error
    if error and not _PEER_ERROR.search(error) and error != "KeyboardInterrupt":
        yield _script_error(case)


def unexplained_ending(case: Case) -> Iterator[Finding]:
    """Say that the script was killed or has failed. Ctrl-C and `mesh stop` are no faults."""
    job, status = case.job, case.job.script.exit_status
    reasons = [mesh.stop_reason for mesh in case.meshes if mesh.id == CONTROLLER.mesh]
    if status == 128 + signal.SIGINT or any("`mesh stop`" in reason for reason in reasons):
        return
    killer = "Look for the out-of-memory killer (`dmesg`), or a scheduler's limit (`sacct`)."
    if job.script.error:
        yield _script_error(case)
        return
    if job.outcome == JOB_OUTCOME_KILLED:
        summary, advice = "the script was killed before it could end the job", killer
    elif status - 128 in set(signal.Signals):
        summary, advice = f"the script was ended by {signal.Signals(status - 128).name}", killer
    elif status:
        summary, advice = f"the script exited with status {status}", "Its stderr says why."
    else:
        return
    seen = f"It was last seen at {_clock(job.updated)}, as pid {job.script_pid} on {job.machine}."
    yield Finding("script", summary, (seen,), advice, time=job.updated)


def _cascades(history: Sequence[Event]) -> list[_Cascade]:
    cascades: list[_Cascade] = []
    by_failure: dict[int, _Cascade] = {}
    for event in history:
        if event.kind == events.EVENT_KIND_RESTARTING and cascades:
            cascades[-1].restarted.add(event.proc_mesh)
        if event.kind != events.EVENT_KIND_FAILED or not event.failure.casualties:
            continue
        cascade = by_failure.get(event.failure.cause.id) if event.failure.cause.id else None
        if cascade is None and cascades and _belongs(event, cascades[-1]):
            cascade = cascades[-1]
        if cascade is None:
            cascades.append(cascade := _Cascade())
        cascade.failed.append(event)
        by_failure[event.failure.id] = cascade
        if cascade.first is None and not _is_victim(event):
            cascade.first = event
    return cascades


def _belongs(event: Event, cascade: _Cascade) -> bool:
    last, gap = cascade.failed[-1], event.time - cascade.failed[-1].time
    if _is_victim(event):
        return gap < _TIMEOUT_SECONDS
    if cascade.first is None and gap < _OVERTAKING_SECONDS:
        return True
    summary = event.failure.casualties[0].summary
    if summary.startswith("ended because") and summary == last.failure.casualties[0].summary:
        return gap < _OVERTAKING_SECONDS  # One host took both with it.
    is_same_life = event.proc_mesh == last.proc_mesh and event.proc_mesh not in cascade.restarted
    return is_same_life and gap < _SAME_MESH_SECONDS


def _is_victim(event: Event) -> bool:
    return event.failure.HasField("cause") or _blames_a_peer(event.failure.casualties[0])


def _blames_a_peer(casualty: Casualty) -> bool:
    was_killed = casualty.exit_code < 0 and casualty.exit_code != -signal.SIGABRT
    return not was_killed and bool(_PEER_ERROR.search(f"{casualty.summary}\n{casualty.detail}"))


def _is_loop(run: Sequence[_Cascade]) -> bool:
    """Whether procs failed again and again, having been replaced or spawned anew in between."""
    meshes = {cascade.failed[0].proc_mesh for cascade in run}
    lives = max(len(meshes), 1 + sum(bool(cascade.restarted) for cascade in run[:-1]))
    return lives >= _LOOP_CRASHES


def _alike(event: Event) -> list[Casualty]:
    casualties = event.failure.casualties
    return [each for each in casualties if each.summary == casualties[0].summary]


def _what_happened(case: Case, event: Event) -> str:
    alike = _alike(event)
    summary = alike[0].summary.partition("\n")[0]
    return f"{failures.name_ranks(c.rank for c in alike)} of {event.failure.mesh_name!r} {summary}"


def _details(event: Event) -> list[str]:
    first = event.failure.casualties[0]
    place = failures.name_place(first.coordinates, first.host, first.pid)
    where = f"That was at {_clock(event.time)}" + (f" ({place})." if place else ".")
    return [where, *_last_lines(first.detail)]


def _failure(case: Case, cascade: _Cascade) -> Finding:
    first = cascade.first or cascade.failed[0]
    later = len({(e.mesh, rank) for e in cascade.failed if e is not first for rank in e.ranks})
    evidence = _details(first)
    if later:
        evidence.append(f"It was the first to fail, and {later} more followed.")
    if cascade.restarted:
        evidence.append("The mesh was restarted.")
    ranks = [each.rank for each in _alike(first)]
    summary, advice = _what_happened(case, first), _advice(case, first)
    return case.finding(
        "failure",
        (first.mesh, ranks),
        first.time,
        summary=summary,
        evidence=evidence,
        advice=advice,
    )


def _crash_loop(case: Case, run: Sequence[_Cascade]) -> Finding:
    firsts = [cascade.first for cascade in run if cascade.first]
    last = firsts[-1]
    ranks = {each.rank for event in firsts for each in _alike(event)}
    earliest = _what_happened(case, firsts[0])
    return case.finding(
        "crash_loop",
        (last.mesh, ranks),
        last.time,
        summary=f"crash loop: {case.who(last.mesh, ranks)} failed {len(run)} times in "
        f"{period(max(1, last.time - firsts[0].time))}",
        evidence=[
            f"The first time, {earliest}." if earliest != _what_happened(case, last) else "",
            f"The last time, {_what_happened(case, last)}.",
            *_details(last),
        ],
        advice=_advice(case, last),
    )


def _advice(case: Case, event: Event) -> str:
    casualty = event.failure.casualties[0]
    logs = case.command(f"logs {shlex.quote(case.mesh_name(event.proc_mesh))}")
    if event.mesh == event.proc_mesh:
        logs = f"{logs[:-1]} --ranks {casualty.rank}`"
    if "out-of-memory" in casualty.summary:
        return "Give it more memory, or use less, as with a smaller batch."
    if casualty.summary.startswith("ended because"):
        return f"Check that host and its network, or ask its scheduler. {logs} has the last output."
    if casualty.exit_code == -signal.SIGKILL:
        return f"Look for the out-of-memory killer (`dmesg`) on its host. {logs} has its output."
    return f"Fix this one first. {logs} has the output that led to it."


def _script_error(case: Case) -> Finding:
    script = case.job.script
    heading, _, rest = script.error.partition("\n")
    evidence = _last_lines(rest)
    if script.frames:
        evidence.append(f"The script was at {case.line(own_entry(script.frames))}")
    summary = f"the script raised {heading.removeprefix('mesh_client.errors.').rstrip(':')[:300]}"
    advice = f"Fix that error. {case.command('logs')} has the procs' output."
    return Finding("script", summary, tuple(evidence), advice, time=case.job.updated)


def _last_lines(text: str) -> list[str]:
    lines = [line for line in text.splitlines() if line.strip(" ^~")]
    return [f"| {line[:300]}" for line in lines[-_LAST_LINES:]]


def _clock(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
