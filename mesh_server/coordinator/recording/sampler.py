"""Asks every host and proc for a sample, in rounds, and joins their answers."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from mesh_api.v1 import inspection_pb2 as states
from mesh_api.v1.agent_pb2 import ProcCommand
from mesh_api.v1.history_pb2 import (
    ActorSample,
    HostReport,
    HostSample,
    ProcessUsage,
    ProcReport,
    ProcSample,
    Sample,
    TakeSample,
)
from mesh_api.v1.host_pb2 import HostCommand
from mesh_api.v1.inspection_pb2 import Finding
from mesh_server.coordinator.condition import Condition
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.alerts import rank_of
from mesh_server.coordinator.state.records import ActorRecord, Phase, ProcRecord
from mesh_server.model.ids import GATEWAY

SHORTEST_INTERVAL = 1.0
# A proc's sample costs under a millisecond in all. These rates keep that to a fraction of a
# percent of a host's cores, and to a few percent of the coordinator's one.
_SAMPLES_A_CORE = 4
_SAMPLES_A_JOB = 250
# Reading a silent proc's stacks takes a process, so it is done ever more rarely, and for a few.
_ROUNDS_FOR_STACKS = (2, 8, 32)
_ROUNDS_BETWEEN_STACKS = 128
_STACKS_A_HOST = 2


@dataclass
class _ProcState:
    sample: ProcSample
    actors: dict[int, ActorSample] = field(default_factory=dict)
    """The latest sample of each of its actors, by the id of their mesh."""
    members: dict[int, ActorRecord] = field(default_factory=dict)
    """The records of those actors, which the proc's own record drops when they end."""
    is_busy: bool = False
    io_thread: int = 0
    unanswered: int = 0
    """For how many rounds it has owed an answer. It is not asked again meanwhile."""
    wants_stacks: bool = False
    is_frozen: bool = False
    cpu: tuple[float, float] | None = None
    """Its host's clock, and its CPU time, when that was last measured."""


@dataclass
class _HostState:
    asked_at: float | None = None
    """When it was asked for the answer that it owes."""
    memory_left: int | None = None


class Sampler:
    """Takes a `Sample` of the job every second, or less often in a large one.

    `on_actor_ended` gets the last sample of each actor. In a simulation, processes are not
    measured, since all its procs are in the script's.
    """

    def __init__(
        self, job: Job, on_actor_ended: Callable[[ActorSample], object], *, is_simulated: bool
    ) -> None:
        self._job = job
        self._on_actor_ended = on_actor_ended
        self._is_simulated = is_simulated
        self._procs: dict[ProcRecord, _ProcState] = {}
        self._hosts: dict[Host, _HostState] = {}
        self._awaited: set[ProcRecord | Host] = set()
        self._answered = Condition()
        job.observers["report"].append(self._on_proc_report)
        job.observers["host_report"].append(self._on_host_report)
        job.observers["finding"].append(self._on_finding)
        job.observers["started"].append(self._on_started)

    def add(self, proc: ProcRecord) -> None:
        """Begin to sample a proc."""
        if proc.id != GATEWAY:
            self._procs[proc] = _ProcState(ProcSample(id=proc.id.to_proto(), host=proc.host))

    def remove(self, proc: ProcRecord) -> ProcSample:
        """Stop sampling a proc that has ended, and return its last sample."""
        state = self._procs.pop(proc, None) or _ProcState(ProcSample(id=proc.id.to_proto()))
        for sample in list(state.actors.values()):
            self._end_actor(proc, state, sample)
        self._on_answer(proc)
        state.sample.state = (
            states.CONDITION_FAILED if why_failed(proc) else states.CONDITION_STOPPED
        )
        return state.sample

    async def run(self, on_sample: Callable[[Sample], object]) -> None:
        """Take samples until cancelled."""
        began = time.monotonic()
        while True:
            # The job may grow or shrink meanwhile.
            while (left := began + self._interval() - time.monotonic()) > 0:
                await asyncio.sleep(min(left, SHORTEST_INTERVAL))
            began, interval = time.monotonic(), self._interval()
            self._ask(interval)
            await self._answered.wait_for(lambda: not self._awaited, interval / 2)
            on_sample(self._join())

    def _present_hosts(self) -> list[Host]:
        return [h for h in self._job.hosts.values() if h.lost is None and not h.is_joining]

    def _interval(self) -> float:
        crowding = (len(h.procs) / max(h.capacity.cores, 1) for h in self._present_hosts())
        for_hosts = 0 if self._is_simulated else max(crowding, default=0) / _SAMPLES_A_CORE
        return max(SHORTEST_INTERVAL, for_hosts, len(self._procs) / _SAMPLES_A_JOB)

    def _ask(self, interval: float) -> None:
        procs = [proc for proc, state in self._procs.items() if not state.unanswered]
        for state in self._procs.values():
            rounds, state.unanswered = state.unanswered, state.unanswered + 1
            if rounds and (rounds in _ROUNDS_FOR_STACKS or not rounds % _ROUNDS_BETWEEN_STACKS):
                state.wants_stacks = True
        self._job.tell(procs, ProcCommand(take_sample=TakeSample(interval_seconds=interval)))
        self._hosts = {host: self._hosts.get(host, _HostState()) for host in self._present_hosts()}
        hosts = [host for host, state in self._hosts.items() if state.asked_at is None]
        for host in hosts:
            self._hosts[host].asked_at = time.monotonic()
            host.send(HostCommand(take_sample=self._request_for(host)))
        self._awaited = {*procs, *hosts}

    def _request_for(self, host: Host) -> TakeSample:
        request = TakeSample()
        for proc in () if self._is_simulated else host.procs.values():
            if (state := self._procs.get(proc)) and proc.pid not in request.pids:
                request.pids.append(proc.pid)
                if state.is_busy:
                    request.busy_pids.append(proc.pid)
                    request.io_threads.append(state.io_thread)
                if state.wants_stacks and proc.actors and len(request.silent_pids) < _STACKS_A_HOST:
                    request.silent_pids.append(proc.pid)
                    state.wants_stacks = False
        return request

    def _on_answer(self, who: ProcRecord | Host) -> None:
        self._awaited.discard(who)
        if not self._awaited:
            self._answered.notify_all()

    def _actor(self, proc: ProcRecord, mesh: int) -> ActorSample | None:
        """Return the latest sample of a live actor, which is empty if it has sent none."""
        state, actor = self._procs.get(proc), proc.actors.get(mesh)
        if state and actor and mesh not in state.actors and actor.phase < Phase.CLEANING:
            state.actors[mesh] = ActorSample(mesh=mesh, rank=rank_of(actor), proc=state.sample.id)
            state.members[mesh] = actor
        return state.actors.get(mesh) if state else None

    def _on_started(self, proc: ProcRecord, mesh: int) -> None:
        self._actor(proc, mesh)

    def _on_finding(self, proc: ProcRecord, finding: Finding) -> None:
        """Note which thread an actor has, in case it takes the GIL before its first sample."""
        for found in finding.actors:
            if actor := self._actor(proc, found.mesh):
                actor.thread = found.thread

    def _on_proc_report(self, proc: ProcRecord, report: ProcReport) -> None:
        if not (state := self._procs.get(proc)):
            return
        for actor in report.actors:
            if report.is_final:
                self._end_actor(proc, state, actor)
            elif self._actor(proc, actor.mesh):
                state.actors[actor.mesh] = actor
        if not report.is_final:
            state.unanswered, state.is_busy, state.wants_stacks = 0, report.is_busy, False
            state.sample.compute_threads, state.io_thread = report.compute_threads, report.io_thread
            self._on_answer(proc)

    def _end_actor(self, proc: ProcRecord, state: _ProcState, sample: ActorSample) -> None:
        state.actors.pop(sample.mesh, None)
        actor = state.members.pop(sample.mesh, None) or proc.actors.get(sample.mesh)
        sample.failure = why_failed(actor or proc)
        sample.state = states.CONDITION_FAILED if sample.failure else states.CONDITION_STOPPED
        self._on_actor_ended(sample)

    def _on_host_report(self, host: Host, report: HostReport) -> None:
        has_memory = report.HasField("memory_left_bytes")
        self._hosts[host] = _HostState(memory_left=report.memory_left_bytes if has_memory else None)
        processes = {process.pid: process for process in report.processes}
        for proc in host.procs.values():
            if (state := self._procs.get(proc)) and (process := processes.get(proc.pid)):
                _note_usage(state, process, report.clock)
                if proc.mesh.owner and report.gpus and (gpu := _gpu_of(proc)) < len(report.gpus):
                    if report.gpus[gpu].HasField("percent"):
                        state.sample.gpu_percent = report.gpus[gpu].percent
                    if report.gpus[gpu].HasField("memory_bytes"):
                        state.sample.gpu_memory_bytes = report.gpus[gpu].memory_bytes
        self._on_answer(host)

    def _join(self) -> Sample:
        sample, now = Sample(time=time.time()), time.monotonic()
        for host, of_host in self._hosts.items():
            if host.lost is None:
                silence = 0 if of_host.asked_at is None else now - of_host.asked_at
                left = of_host.memory_left
                sample.hosts.append(
                    HostSample(id=host.id, silent_seconds=silence, memory_left_bytes=left)
                )
        paused = {(each.proc, each.pause.mesh) for each in self._job.debug_sessions.paused()}
        for proc, state in self._procs.items():
            state.sample.state = _condition(proc, state, (proc, proc.mesh.id) in paused)
            sample.procs.append(state.sample)
            for mesh in state.actors.keys() - proc.actors.keys():  # It has ended without a word.
                self._end_actor(proc, state, state.actors[mesh])
            for mesh, member in proc.actors.items():
                if actor := self._actor(proc, mesh):
                    actor.state = _condition(member, state, (proc, mesh) in paused)
                    actor.failure = why_failed(member)
                    sample.actors.append(actor)
                    for name in ("profile", "profile_seconds", "profile_ticks"):
                        actor.ClearField(name)
        return sample


def why_failed(member: ProcRecord | ActorRecord) -> str:
    """Return why a proc or an actor has failed. One replaced for another's sake has not."""
    failure = member.failure
    if failure is None or not (failure.of_procs or failure.mesh_name == member.mesh.name):
        return ""
    rank = member.proc.id.rank if failure.of_procs else rank_of(member)
    return next((each.summary for each in failure.casualties if each.rank == rank), "")


def _note_usage(state: _ProcState, process: ProcessUsage, clock: float) -> None:
    sample, state.is_frozen = state.sample, process.frozen
    if state.cpu and clock > state.cpu[0]:
        sample.cpu_percent = 100 * (process.cpu_seconds - state.cpu[1]) / (clock - state.cpu[0])
    state.cpu = clock, process.cpu_seconds
    sample.memory_bytes, sample.runnable_threads = process.memory_bytes, process.runnable_threads
    sample.anonymous_bytes = process.anonymous_bytes
    if process.HasField("address_space_left_bytes"):
        sample.address_space_left_bytes = process.address_space_left_bytes
    if not (process.stacks and state.unanswered > 1):
        return
    in_actors = [stack for stack in process.stacks if stack.in_actor]
    for actor in state.actors.values():
        own = [stack for stack in process.stacks if stack.thread == actor.thread]
        # An actor may take the GIL before its proc has said which thread it has.
        if own := own or (in_actors if len(in_actors) == len(state.actors) == 1 else []):
            del actor.frames[:]
            actor.frames.extend(own[0].frames)


def _gpu_of(proc: ProcRecord) -> int:
    """Return the position of a proc's own GPU among its host's, which may not have so many."""
    mesh = proc.mesh
    host, slot = divmod(proc.id.rank, mesh.host_table.ranks_per_host)
    held = mesh.devices[host] if mesh.devices else ()
    return held[slot % len(held)] if held else slot


def _condition(
    member: ProcRecord | ActorRecord, state: _ProcState, is_paused: bool
) -> "states.Condition.ValueType":
    if member.failure:
        return states.CONDITION_FAILED if why_failed(member) else states.CONDITION_STOPPING
    if state.unanswered:
        return states.CONDITION_FROZEN if state.is_frozen else states.CONDITION_SILENT
    if is_paused:
        return states.CONDITION_PAUSED
    if member.phase != Phase.RUNNING:
        is_starting = member.phase < Phase.RUNNING
        return states.CONDITION_STARTING if is_starting else states.CONDITION_STOPPING
    is_idle = isinstance(member, ActorRecord) and not state.actors[member.mesh.id].running
    return states.CONDITION_IDLE if is_idle else states.CONDITION_RUNNING
