"""Builds what `mesh status` shows from the records of a history."""

import collections
from collections.abc import Sequence

from mesh_api.v1 import inspection_pb2 as api
from mesh_api.v1.history_pb2 import (
    JOB_OUTCOME_FAILED,
    JOB_OUTCOME_FINISHED,
    ActorSample,
    RecordedHost,
    RecordedJob,
    RecordedMesh,
    RecordedProc,
)
from mesh_server.model.ids import ProcId
from mesh_server.model.wire import shape_from_proto


def last_status(
    job: RecordedJob,
    hosts: Sequence[RecordedHost],
    meshes: Sequence[RecordedMesh],
    procs: Sequence[RecordedProc],
    actors: Sequence[ActorSample],
) -> api.GetStatusResponse:
    """Return the tree of hosts, procs and actors, with the last generation of each rank.

    Those of a job that was killed have the state that they were last seen in.
    """
    tree = {
        host.id: api.HostStatus(id=host.id, name=host.name, state=host.state, detail=host.detail)
        for host in hosts
    }
    for host in tree.values() if job.outcome in (JOB_OUTCOME_FINISHED, JOB_OUTCOME_FAILED) else ():
        if host.state == api.CONDITION_RUNNING:
            host.state = api.CONDITION_STOPPED
    names = {mesh.id: mesh.name for mesh in meshes}
    shapes = {mesh.id: shape_from_proto(mesh.shape) for mesh in meshes}
    in_proc = collections.defaultdict(list)
    for actor in actors:
        if actor.mesh in names:
            in_proc[ProcId.from_proto(actor.proc)].append(_actor_status(actor, names[actor.mesh]))
    for (mesh, rank), proc in {(each.id.mesh, each.id.rank): each for each in procs}.items():
        if mesh in names and proc.host in tree:
            last = proc.last
            tree[proc.host].procs.add(
                mesh=mesh,
                name=names[mesh],
                rank=rank,
                coordinates=str(shapes[mesh].point_of(rank)),
                pid=proc.pid,
                state=last.state,
                detail=proc.failure,
                restarts=proc.restarts,
                cpu_percent=last.cpu_percent if last.HasField("cpu_percent") else None,
                memory_bytes=last.memory_bytes if last.HasField("memory_bytes") else None,
                actors=in_proc[ProcId.from_proto(proc.id)],
            )
    return api.GetStatusResponse(job=job.id, hosts=tree.values())


def _actor_status(actor: ActorSample, name: str) -> api.ActorStatus:
    return api.ActorStatus(
        mesh=actor.mesh,
        name=name,
        rank=actor.rank,
        state=actor.state,
        detail=actor.failure,
        queued=actor.queued,
        running=actor.running,
    )
