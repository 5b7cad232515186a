"""Rules about procs that stand still because someone has stopped them."""

import collections
from collections.abc import Iterator

from mesh_api.v1.inspection_pb2 import CONDITION_FROZEN, StackFrame
from mesh_client.doctor.case import Case, Finding
from mesh_client.doctor.words import period
from mesh_server.agent.stacks import own_entry

_FROZEN_SAMPLES = 3


def paused_actors(case: Case) -> Iterator[Finding]:
    """Name the actors that wait in the debugger, or did when the job ended."""
    by_mesh = collections.defaultdict(list)
    for proc in case.procs:
        for pause in () if case.is_live and proc.ended else proc.pauses:
            by_mesh[pause.mesh].append(pause)
    for mesh, pauses in by_mesh.items():
        ranks, first = sorted({pause.rank for pause in pauses}), pauses[0]
        frame = StackFrame(file=first.file, line=first.line, function=first.function)
        yield case.finding(
            "paused",
            (mesh, ranks),
            case.job.updated,
            summary=f"{case.who(mesh, ranks)} {case.be(ranks)} paused in the debugger",
            evidence=[
                f"rank {first.rank} stopped at {case.line(frame)}",
                first.error and f"It had raised {first.error}",
            ],
            advice=f"Attach with {case.command('debug')}, and `continue` when you are done."
            if case.is_live
            else "Remove the breakpoint, or attach with `mesh debug` next time.",
        )


def frozen_procs(case: Case) -> Iterator[Finding]:
    """Name the procs that are suspended, or were when they were last seen."""
    by_mesh = collections.defaultdict(list)
    for proc, seen in case.sightings.items():
        states = [each.proc.state for each in seen[-_FROZEN_SAMPLES:]]
        is_present = not case.is_live or seen[-1].sample is case.samples[-1]
        if is_present and states == [CONDITION_FROZEN] * _FROZEN_SAMPLES:
            by_mesh[proc.mesh].append(proc)
    for mesh, procs in by_mesh.items():
        ranks, seen = [proc.rank for proc in procs], case.sightings[procs[0]]
        since = next((s for s in reversed(seen) if s.proc.state != CONDITION_FROZEN), seen[0])
        frames = next((actor.frames for actor in seen[-1].actors if actor.frames), ())
        yield case.finding(
            "frozen",
            (mesh, ranks),
            seen[-1].sample.time,
            summary=f"{case.who(mesh, ranks)} {case.be(ranks)} frozen, as by SIGSTOP",
            evidence=[
                f"{case.place(procs[0])} {case.be([0])} suspended for "
                f"{period(seen[-1].sample.time - since.sample.time)}",
                f"It was last seen at {case.line(own_entry(frames))}" if frames else "",
            ],
            advice="`kill -CONT` with that pid, on that host, resumes it."
            if case.is_live
            else "Find out what sent it the signal.",
        )
