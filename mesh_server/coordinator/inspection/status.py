"""Turns a survey into the tree of hosts, procs and actors."""

from collections.abc import Sequence

from mesh_api.v1 import inspection_pb2 as api
from mesh_server.coordinator.hosts import Host, Hosts
from mesh_server.coordinator.inspection.survey import Survey, why_failed
from mesh_server.coordinator.state.records import ActorRecord, ProcRecord


def describe_hosts(
    hosts: Hosts, procs: Sequence[ProcRecord], survey: Survey
) -> list[api.HostStatus]:
    """Return the status of each machine with its procs. One that came back is listed once."""
    tree = {
        host.id: api.HostStatus(
            id=host.id,
            name=host.name,
            state=_condition(host, survey),
            detail=host.lost or "",
            is_spare=host.is_spare,
            replaced_by=host.spare.name if host.spare else "",
        )
        for host in hosts.hosts.values()
        if hosts.machine(host.id) is host
    }
    for proc in procs:
        tree[hosts.machine(proc.host).id].procs.append(_describe_proc(proc, survey))
    return list(tree.values())


def _condition(host: Host, survey: Survey) -> "api.Condition.ValueType":
    if host.lost is not None:
        return api.CONDITION_STOPPED if host.released else api.CONDITION_FAILED
    if host.is_joining:
        return api.CONDITION_STARTING
    return api.CONDITION_RUNNING if host.id in survey.of_hosts else api.CONDITION_SILENT


def _describe_proc(proc: ProcRecord, survey: Survey) -> api.ProcStatus:
    rank, process = proc.id.rank, survey.process(proc)
    meshes = [mesh for mesh in proc.mesh.actor_meshes.values() if rank in mesh.members]
    return api.ProcStatus(
        mesh=proc.mesh.id,
        name=proc.mesh.name,
        rank=rank,
        coordinates=str(proc.mesh.shape.point_of(rank)),
        pid=proc.pid,
        state=survey.condition(proc),
        detail=why_failed(proc),
        restarts=proc.restarts,
        cpu_percent=process.cpu_percent if process else None,
        memory_bytes=process.memory_bytes if process else None,
        actors=[_describe_actor(mesh.members[rank], survey) for mesh in meshes],
    )


def _describe_actor(actor: ActorRecord, survey: Survey) -> api.ActorStatus:
    finding = survey.actor(actor)
    return api.ActorStatus(
        mesh=actor.mesh.id,
        name=actor.mesh.name,
        rank=actor.mesh.shape.ndslice.index(actor.proc.id.rank),
        state=survey.condition(actor),
        detail=why_failed(actor),
        queued=finding.queued if finding else None,
        running=finding.running if finding else (),
    )
