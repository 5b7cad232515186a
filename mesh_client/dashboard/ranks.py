"""What the page shows of ranks: a grid for each proc mesh, and the details of one rank."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from mesh_api.v1 import inspection_pb2 as api
from mesh_api.v1.history_pb2 import ActorSample, RecordedMesh, RecordedProc
from mesh_client.dashboard.activity import Usage
from mesh_client.dashboard.recording import Recording
from mesh_server.model import failures

MOST_POINTS = 240
"""How many samples of a rank's CPU and memory are charted."""

_UNKNOWN = [Usage(0, None, None, None, None)]
# A rank's cell shows the first of these that its proc, or one of its actors, is in.
_TROUBLES = (api.CONDITION_FAILED, api.CONDITION_PAUSED)


def grid(recording: Recording, mesh: RecordedMesh) -> dict[str, Any]:
    """Return a proc mesh, with a list for each thing that its ranks can be colored by."""
    procs = [recording.proc(mesh.id, rank) for rank in range(len(recording.shapes[mesh.id]))]
    on_it = [each for each in recording.meshes.values() if each.proc_mesh == mesh.id != each.id]
    hosts = {host: index for index, host in enumerate(dict.fromkeys(p.host for p in procs))}
    step, step_times = _step_times(recording, on_it, len(procs))
    usage = [recording.activity.usage.get((mesh.id, n), _UNKNOWN)[-1] for n in range(len(procs))]
    return {
        "id": mesh.id,
        "name": mesh.name,
        "labels": list(mesh.shape.labels),
        "sizes": list(mesh.shape.sizes),
        "actors": list(dict.fromkeys(each.name for each in on_it if each.name != mesh.name)),
        "hosts": [recording.host_names.get(host, "") for host in hosts],
        "step": step,
        "ranks": {
            "state": [_state(proc, recording.actors(proc)) for proc in procs],
            "host": [hosts[proc.host] for proc in procs],
            "restarts": [proc.restarts for proc in procs],
            "cpu": [each.cpu for each in usage],
            "memory": [each.memory for each in usage],
            "gpu": [each.gpu for each in usage],
            "step": step_times,
        },
    }


def details(
    recording: Recording, mesh: int, rank: int, points: int = MOST_POINTS
) -> dict[str, Any]:
    """Return one rank of a proc mesh, with at most `points` samples of its resources."""
    if mesh not in recording.shapes or rank not in recording.shapes[mesh].ndslice:
        raise LookupError(f"the job has no rank {rank} in mesh {mesh}")
    proc = recording.proc(mesh, rank)
    actors = recording.actors(proc)
    usage = recording.activity.usage.get((mesh, rank), [])
    usage = usage[:: -math.ceil(len(usage) / points) or 1][::-1]
    columns = zip(Usage._fields, zip(*usage, strict=True), strict=False)
    point = str(recording.shapes[mesh].point_of(rank))
    return {
        "state": _state(proc, actors),
        "place": failures.name_place(point, recording.host_names.get(proc.host, ""), proc.pid),
        "failures": [
            {
                "time": each.ended,
                "text": f"{f'pid {each.pid}' if each.pid else 'It'} {each.failure}",
            }
            for each in recording.generations(mesh, rank)
            if each.failure
        ],
        "actors": [_actor(recording, actor, proc) for actor in actors],
        "stacks": [stack for actor in actors for stack in _last_stack(recording, actor)],
        "usage": {name: values for name, values in columns if set(values) != {None}},
    }


def frames(recording: Recording, stack: Iterable[api.StackFrame]) -> list[dict[str, Any]]:
    """Return a stack's frames, outermost first, each with its line of source if that is known."""
    return [
        {
            "file": frame.file,
            "line": frame.line,
            "function": frame.function,
            "code": frame.code or recording.code(frame.file, frame.line),
        }
        for frame in stack
    ]


def state_word(state: "api.Condition.ValueType") -> str:
    """Return a state's name. A proc of which nothing is known yet is starting."""
    return api.Condition.Name(state or api.CONDITION_STARTING).removeprefix("CONDITION_").lower()


def _state(proc: RecordedProc, actors: Sequence[ActorSample]) -> str:
    """Return one state for a proc and its actors. A running proc is as busy as they are."""
    own, theirs = proc.last.state, {actor.state for actor in actors}
    if troubles := [state for state in _TROUBLES if state == own or state in theirs]:
        return state_word(troubles[0])
    if own != api.CONDITION_RUNNING or api.CONDITION_RUNNING in theirs:
        return state_word(own)
    return "starting" if api.CONDITION_STARTING in theirs else "idle"


def _step_times(
    recording: Recording, meshes: Sequence[RecordedMesh], size: int
) -> tuple[str, list[float | None]]:
    """Return the step's name, and its recent time on each proc.

    The step is the endpoint that has taken the most time, of those that were called repeatedly.
    """
    activity, names = recording.activity, {mesh.id: mesh.name for mesh in meshes}
    times: list[float | None] = [None] * size

    def weight(key: tuple[int, str]) -> tuple[bool, float]:
        calls = activity.calls[key].values()
        is_repeated = sum(each.count for each in calls) > len(recording.shapes[key[0]])
        return is_repeated, sum(each.seconds for each in calls)

    if not (called := [key for key in activity.calls if key[0] in names]):
        return "", times
    mesh, endpoint = max(called, key=weight)
    for rank, proc_rank in enumerate(recording.shapes[mesh].ndslice):
        mean = activity.recent_mean(mesh, rank, endpoint)
        times[proc_rank] = mean and round(mean, 7)
    return f"{names[mesh]}.{endpoint}", times


def _actor(recording: Recording, actor: ActorSample, proc: RecordedProc) -> dict[str, Any]:
    return {
        "name": f"{recording.meshes[actor.mesh].name}[{actor.rank}]",
        "state": state_word(actor.state),
        "failure": "" if actor.failure == proc.failure else actor.failure,
        "queued": actor.queued,
        "running": [{"endpoint": call.endpoint, "seconds": call.seconds} for call in actor.running],
    }


def _last_stack(recording: Recording, actor: ActorSample) -> list[dict[str, Any]]:
    if not (found := recording.activity.stacks.get((actor.mesh, actor.rank))):
        return []
    time, sample = found
    return [
        {
            "name": recording.meshes[actor.mesh].name,
            "time": time,
            "frames": frames(recording, sample.frames),
        }
    ]
