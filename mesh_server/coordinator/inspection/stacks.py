"""Turns a survey into groups of ranks that are at the same place in their code."""

import collections
import linecache
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from mesh_api.v1 import inspection_pb2 as api
from mesh_api.v1.inspection_pb2 import RankPlace, StackGroup, ThreadStack
from mesh_server.coordinator.inspection.survey import Survey, why_failed
from mesh_server.coordinator.state.records import ActorRecord, Phase, ProcRecord

_NO_ACTOR = 0
_LONGEST_CODE = 200


def group_stacks(
    procs: Sequence[ProcRecord], survey: Survey, host_name: Callable[[int], str]
) -> list[StackGroup]:
    """Return the groups by mesh, largest first. A rank with several stacks is in several."""
    groups: dict[object, StackGroup] = {}
    in_process = collections.defaultdict(list)
    for proc in procs:
        in_process[proc.host, proc.pid].append(proc)
    for proc in procs:
        for member, stack in _stacks_in(proc, in_process[proc.host, proc.pid], survey):
            group = _empty_group(member, stack, survey)
            ranks = groups.setdefault(_group_key(group), group).ranks
            place = _place(member, host_name(proc.host))
            if place not in ranks[-1:]:
                ranks.append(place)
    return sorted(groups.values(), key=lambda group: (group.mesh, -len(group.ranks)))


def add_code(groups: Iterable[StackGroup]) -> None:
    """Fill in each frame's line of source from this machine's files. This blocks on the disk."""
    linecache.checkcache()
    for frame in (frame for group in groups for frame in group.frames):
        if os.path.isfile(frame.file):
            frame.code = linecache.getline(frame.file, frame.line).strip()[:_LONGEST_CODE]


def _stacks_in(
    proc: ProcRecord, in_process: Sequence[ProcRecord], survey: Survey
) -> Iterator[tuple[ProcRecord | ActorRecord, ThreadStack]]:
    """Yield at least one stack for each actor. `in_process` are the procs that share a process."""
    owned = _stacks_by_actor_mesh(proc, in_process, survey)
    meshes = [mesh for mesh in proc.mesh.actor_meshes.values() if proc.id.rank in mesh.members]
    for mesh in meshes:
        for stack in owned[mesh.id] or [ThreadStack()]:
            yield mesh.members[proc.id.rank], stack
    if proc is in_process[0]:
        yield from ((proc, stack) for stack in owned[_NO_ACTOR])
    if not (meshes or owned[_NO_ACTOR]):
        yield proc, ThreadStack()


def _stacks_by_actor_mesh(
    proc: ProcRecord, in_process: Sequence[ProcRecord], survey: Survey
) -> dict[int, list[ThreadStack]]:
    source = survey.of_procs.get(proc) or survey.process(proc)
    stacks = source.stacks if source else ()
    owners = {thread: mesh for mesh, thread in survey.threads[proc].items()}
    others = {t for each in in_process if each is not proc for t in survey.threads[each].values()}
    # An actor may take the GIL before its proc has said which thread it has.
    without_thread = [
        mesh
        for mesh, actor in proc.actors.items()
        if mesh not in survey.threads[proc] and actor.phase > Phase.WAITING
    ]
    unowned = {stack.thread for stack in stacks if stack.in_actor} - owners.keys()
    if len(without_thread) == len(unowned) == len(in_process) == 1:
        owners[unowned.pop()] = without_thread[0]
    owned = collections.defaultdict(list)
    for stack in stacks:
        if stack.thread not in others:
            owned[owners.get(stack.thread, _NO_ACTOR)].append(stack)
    return owned


def _empty_group(
    member: ProcRecord | ActorRecord, stack: ThreadStack, survey: Survey
) -> StackGroup:
    state = survey.condition(member)
    group = StackGroup(mesh=member.mesh.id, name=member.mesh.name, state=state)
    group.of_procs, group.detail = isinstance(member, ProcRecord), why_failed(member)
    group.endpoint = stack.endpoint
    group.frames.extend(stack.frames)
    if state in (api.CONDITION_SILENT, api.CONDITION_FROZEN):
        process = survey.process(member.proc)
        group.tool = process.tool if process else ""
        group.detail = process.error if process else "its host did not answer"
    return group


def _group_key(group: StackGroup) -> object:
    """Return what equal groups share. Directories are ignored, since they differ among hosts."""
    frames = tuple((os.path.basename(f.file), f.line, f.function) for f in group.frames)
    return group.mesh, group.state, group.endpoint, group.detail, frames


def _place(member: ProcRecord | ActorRecord, host: str) -> RankPlace:
    point = member.mesh.shape.point_of(member.proc.id.rank)
    return RankPlace(rank=point.rank, coordinates=str(point), host=host, pid=member.proc.pid)
