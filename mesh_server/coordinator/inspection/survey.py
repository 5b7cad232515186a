"""Asks procs and hosts what they are doing, with timeouts for those that do not respond."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from mesh_api.v1 import inspection_pb2 as api
from mesh_api.v1.agent_pb2 import ProcCommand
from mesh_api.v1.host_pb2 import HostCommand
from mesh_api.v1.inspection_pb2 import ActorFinding, Finding, Probe, ProcessFinding
from mesh_server.coordinator.condition import Condition
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.records import ActorRecord, Phase, ProcRecord

_STATUS_SECONDS = 0.5
_HOST_SECONDS = 1.0  # The extra wait for hosts, after the wait for procs.
_OWN_STACKS_SECONDS = 0.25
_OUTSIDE_STACKS_SECONDS = 4.0


class Survey:
    """The findings that procs and hosts sent in response to one `Probe`."""

    def __init__(self, paused: set[tuple[ProcRecord, int]]) -> None:
        self.of_procs: dict[ProcRecord, Finding] = {}
        self.of_actors: dict[tuple[ProcRecord, int], ActorFinding] = {}
        """By proc and actor mesh."""
        self.of_hosts: dict[int, dict[int, ProcessFinding]] = {}
        """By host id, and then by pid."""
        self.threads: dict[ProcRecord, dict[int, int]] = {}
        """For each proc, the thread id of each actor by mesh id, from this or earlier findings."""
        self.paused = paused
        """Each proc and mesh id that has a thread waiting in the debugger."""

    def process(self, proc: ProcRecord) -> ProcessFinding | None:
        """Return the host's finding about a proc's process, if the host responded."""
        return self.of_hosts.get(proc.host, {}).get(proc.pid)

    def actor(self, actor: ActorRecord) -> ActorFinding | None:
        """Return the proc's finding about an actor, if the proc responded."""
        return self.of_actors.get((actor.proc, actor.mesh.id))

    def condition(self, member: ProcRecord | ActorRecord) -> "api.Condition.ValueType":
        """Return the state to show for a proc or actor, from its record and these findings."""
        if member.failure and not member.failure.HasField("stop_reason"):
            return api.CONDITION_FAILED
        if member.phase >= Phase.GONE:
            return api.CONDITION_STOPPED
        if member.proc.pid and member.proc not in self.of_procs:
            process = self.process(member.proc)
            return api.CONDITION_FROZEN if process and process.frozen else api.CONDITION_SILENT
        if (member.proc, member.mesh.id) in self.paused:
            return api.CONDITION_PAUSED
        if member.phase < Phase.RUNNING:
            return api.CONDITION_STARTING
        if member.phase > Phase.RUNNING:
            return api.CONDITION_STOPPING
        if isinstance(member, ActorRecord) and not (self.actor(member) or ActorFinding()).running:
            return api.CONDITION_IDLE
        return api.CONDITION_RUNNING


def why_failed(member: ProcRecord | ActorRecord) -> str:
    """Return why a proc or actor failed, such as "was killed by SIGKILL", or an empty string."""
    casualties = member.failure.casualties if member.failure else ()
    rank = member.mesh.shape.ndslice.index(member.proc.id.rank)
    own = [each for each in casualties if each.rank == rank] or casualties
    return own[0].summary if own else ""


class Surveyor:
    """Runs surveys, any number at once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ids = itertools.count(1)
        self._open: dict[int, Survey] = {}
        self._threads: dict[ProcRecord, dict[int, int]] = {}
        self._changed = Condition()
        job.observers["finding"].append(self._on_finding)
        job.observers["host_finding"].append(self._on_host_finding)
        job.observers["gone"].append(lambda proc, _: self._threads.pop(proc, None))

    async def status(self, procs: Sequence[ProcRecord]) -> Survey:
        """Ask procs about their actors, and every host about those procs' processes."""
        with self._begin(procs, stacks=False) as (survey, probe):
            hosts = self._ask_hosts(probe, procs, self._job.hosts)
            await self._changed.wait_for(lambda: not _silent_procs(survey, procs), _STATUS_SECONDS)
            await self._changed.wait_for(lambda: hosts <= survey.of_hosts.keys(), _HOST_SECONDS)
        return survey

    async def stacks(self, procs: Sequence[ProcRecord]) -> Survey:
        """Ask procs for their stacks, and have hosts take those of the procs that do not answer."""
        with self._begin(procs, stacks=True) as (survey, probe):
            await self._changed.wait_for(
                lambda: not _silent_procs(survey, procs), _OWN_STACKS_SECONDS
            )
            silent = _silent_procs(survey, procs)
            self._ask_hosts(probe, silent, {proc.host for proc in silent})
            await self._changed.wait_for(
                lambda: all(proc.host in survey.of_hosts for proc in _silent_procs(survey, silent)),
                _OUTSIDE_STACKS_SECONDS,
            )
        survey.threads = {proc: self._threads.get(proc, {}) for proc in procs}
        return survey

    @contextlib.contextmanager
    def _begin(
        self, procs: Sequence[ProcRecord], *, stacks: bool
    ) -> Iterator[tuple[Survey, Probe]]:
        probe = Probe(id=next(self._ids), stacks=stacks)
        paused = {(each.proc, each.pause.mesh) for each in self._job.debug_sessions.paused()}
        self._open[probe.id] = survey = Survey(paused)
        try:
            self._job.tell(_silent_procs(survey, procs), ProcCommand(probe=probe))
            yield survey, probe
        finally:
            del self._open[probe.id]

    def _ask_hosts(
        self, probe: Probe, procs: Sequence[ProcRecord], hosts: Iterable[int]
    ) -> set[int]:
        present = [self._job.hosts[host] for host in hosts]
        present = [host for host in present if host.lost is None and not host.is_joining]
        for host in present:
            pids = [proc.pid for proc in procs if proc.host == host.id]
            host.send(HostCommand(probe=Probe(id=probe.id, stacks=probe.stacks, pids=pids)))
        return {host.id for host in present}

    def _on_finding(self, proc: ProcRecord, finding: Finding) -> None:
        threads = self._threads.get(proc, {}) | {each.mesh: each.thread for each in finding.actors}
        self._threads[proc] = {
            mesh: thread for mesh, thread in threads.items() if thread and mesh in proc.actors
        }
        if survey := self._open.get(finding.probe):
            survey.of_procs[proc] = finding
            survey.of_actors.update({(proc, each.mesh): each for each in finding.actors})
            self._changed.notify_all()

    def _on_host_finding(self, host: Host, finding: Finding) -> None:
        if survey := self._open.get(finding.probe):
            survey.of_hosts[host.id] = {each.pid: each for each in finding.processes}
            self._changed.notify_all()


def _silent_procs(survey: Survey, procs: Sequence[ProcRecord]) -> list[ProcRecord]:
    """Return the procs that have attached, still exist, and have not answered."""
    return [p for p in procs if p.pid and p.phase < Phase.GONE and p not in survey.of_procs]
