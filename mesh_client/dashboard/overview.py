"""What the page shows of a whole job: findings, meshes, events and owners."""

from collections.abc import Collection, Sequence
from pathlib import PurePath
from typing import Any

from mesh_api.v1.history_pb2 import JOB_OUTCOME_RUNNING, JobOutcome, RecordedJob, RecordedMesh
from mesh_api.v1.supervision_pb2 import EVENT_KIND_FAILED, Event, EventKind
from mesh_client.dashboard import ranks
from mesh_client.dashboard.recording import Recording
from mesh_client.doctor import Finding
from mesh_server.model import failures
from mesh_server.model.ids import CONTROLLER, GATEWAY

_MOST_GRIDS = 64
_MOST_OWNED = 1000
_MOST_EVENTS = 500


def summary(job: RecordedJob) -> dict[str, Any]:
    """Return what the page's header says of a job."""
    return {
        "id": job.id,
        "name": PurePath(job.script.program).name or "python",
        "state": JobOutcome.Name(job.outcome).removeprefix("JOB_OUTCOME_").lower(),
        "started": job.started,
        "seconds": job.updated - job.started,
        "procs": job.procs,
        "hosts": job.hosts,
        "simulated": job.is_simulated,
    }


def overview(recording: Recording) -> dict[str, Any]:
    """Return all that does not depend on what the user has chosen to see."""
    meshes = recording.meshes
    with_actors = {mesh.proc_mesh for mesh in meshes.values() if mesh.id != mesh.proc_mesh}
    spawned = [mesh for mesh in meshes.values() if mesh.id != CONTROLLER.mesh]
    of_procs = [mesh for mesh in spawned if mesh.id == mesh.proc_mesh]
    if CONTROLLER.mesh in with_actors:
        of_procs.append(meshes[CONTROLLER.mesh])
    named = {meshes[each.mesh].proc_mesh for each in recording.findings if each.mesh in meshes}
    shown = _most_relevant(of_procs, named, _MOST_GRIDS)
    owned = _most_relevant(spawned, named, _MOST_OWNED)
    return {
        "job": summary(recording.job),
        "findings": [_finding(recording, each, shown) for each in recording.findings],
        "meshes": [ranks.grid(recording, mesh) for mesh in shown.values()],
        "more_meshes": len(of_procs) - len(shown),
        "events": [_event(event) for event in _latest_events(recording.events)],
        "owners": [_owned(recording, mesh, owned) for mesh in owned.values()],
    }


def _most_relevant(
    meshes: list[RecordedMesh], named: set[int], most: int
) -> dict[int, RecordedMesh]:
    """Prefer those that findings name, then live ones, then the latest. They keep their order."""
    ranked = sorted(meshes, key=lambda mesh: (mesh.id not in named, bool(mesh.ended), -mesh.id))
    kept = {mesh.id for mesh in ranked[:most]}
    return {mesh.id: mesh for mesh in meshes if mesh.id in kept}


def _finding(recording: Recording, finding: Finding, shown: Collection[int]) -> dict[str, Any]:
    """Return a finding, with its ranks as those of procs, which is what the grids show."""
    mesh = recording.meshes.get(finding.mesh, RecordedMesh())
    procs = recording.shapes[mesh.id].ranks() if mesh.proc_mesh in shown else []
    return {
        "kind": finding.kind,
        "summary": finding.summary,
        "evidence": "\n".join(finding.evidence),
        "advice": finding.advice,
        "mesh": mesh.proc_mesh,
        "ranks": [procs[rank] for rank in finding.ranks if rank < len(procs)],
    }


def _latest_events(events: Sequence[Event]) -> list[Event]:
    """Return the latest events, after the first failures among those that are left out."""
    implicit = CONTROLLER.mesh, GATEWAY.mesh
    events = [each for each in events if each.mesh not in implicit or each.detail or each.ranks]
    failed = [event for event in events[:-_MOST_EVENTS] if event.kind == EVENT_KIND_FAILED]
    return failed[:_MOST_EVENTS] + events[-_MOST_EVENTS:]


def _event(event: Event) -> dict[str, Any]:
    subject = f"{'procs' if event.mesh == event.proc_mesh else 'actors'} {event.mesh_name}"
    if event.ranks:
        subject += f", {failures.name_ranks(event.ranks)}"
    if reason := event.detail or event.failure.stop_reason:
        subject = reason if event.mesh == CONTROLLER.mesh else f"{subject}: {reason}"
    return {
        "time": event.time,
        "kind": EventKind.Name(event.kind).removeprefix("EVENT_KIND_").lower(),
        "subject": subject,
        "report": failures.report(event.failure) if event.failure.casualties else "",
    }


def _owned(recording: Recording, mesh: RecordedMesh, shown: Collection[int]) -> dict[str, Any]:
    owner = mesh.owner.actor_mesh or mesh.owner.proc.mesh
    procs = recording.meshes.get(mesh.proc_mesh, RecordedMesh())
    return {
        "id": mesh.id,
        "name": mesh.name,
        "size": len(recording.shapes[mesh.id]),
        "procs": None if mesh.id == mesh.proc_mesh else procs.name,
        "owner": owner if owner in shown else None,
        "ended": bool(mesh.ended) or recording.job.outcome != JOB_OUTCOME_RUNNING,
    }
