"""What the coordinator does when a proc, a host agent or the coordinator itself is signalled."""

import functools
import signal
from collections.abc import Iterable

from mesh_api.v1.agent_pb2 import Breakdown, ProcCommand, Supervise
from mesh_api.v1.common_pb2 import Casualty, Patience
from mesh_api.v1.supervision_pb2 import EVENT_KIND_DRAINING
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.records import Phase, ProcMeshRecord, ProcRecord, Stop
from mesh_server.coordinator.state.teardown import when_ended
from mesh_server.host.processes import signals
from mesh_server.model import failures
from mesh_server.model.ids import CONTROLLER, LOCAL_HOST
from mesh_server.transport.tasks import ErrorHandler

_PATIENCE = Patience(drain_seconds=0.5, cleanup_seconds=signals.GONE_SECONDS)
_SPREAD_SECONDS = 1.0  # How much later than a proc its host may get a signal to the whole job.
_LINGER_SECONDS = 2.0  # Time for the script to end the coordinator. A notebook never does.


class DrainingJob(Job):
    """A job whose processes can be signalled.

    A signalled host is *draining*: it serves on for a while, so that the script can save. A spare
    takes its place at once, but its ranks move only when they are next replaced. A proc that is
    signalled on any other host fails, but cleans up before it goes.
    """

    def __init__(self, job_id: str, script_pid: int, on_error: ErrorHandler) -> None:
        super().__init__(job_id, script_pid, on_error)
        self._cleaning: set[ProcRecord] = set()
        """The procs that have failed of a signal, and have not ended yet."""
        self.observers["host_draining"].append(self._on_host_draining)
        self.observers["signalled"].append(self._on_proc_signalled)

    def on_signal(self, number: signal.Signals) -> None:
        """Drain the local host, and then end the job."""
        if not self.hosts[LOCAL_HOST].is_draining:
            self._drain(self.hosts[LOCAL_HOST])
            reason = f"the job's coordinator got {number.name}"
            last = signals.DRAIN_SECONDS + signals.CLEANUP_SECONDS
            self.clock.call_later(signals.DRAIN_SECONDS, lambda: self._end(reason))
            self.clock.call_later(last, self.exit_requested.set)

    def kill(self, proc: ProcRecord) -> None:
        """Kill a proc. One that has failed of a signal is spared until it has been told to exit."""
        if proc not in self._cleaning or proc.phase >= Phase.CLEANING:
            super().kill(proc)

    def _end(self, reason: str) -> None:
        root = self.ownership.meshes.get(CONTROLLER.mesh)
        if root and root.stop:  # That stop may have minutes of patience left.
            procs = [proc for host in self.hosts.values() for proc in host.procs.values()]
            self._end_procs(procs, f"ended because {reason}")
        else:
            end_job(self, Stop(reason, _PATIENCE))

    def _on_host_draining(self, host: Host, _: None) -> None:
        """A host agent says this twice: when it is signalled, and when its time is up."""
        if not host.is_draining:
            self._tasks.start(self.inquiries.ask(host.id))  # A pod's status goes with the pod.
            self._tasks.start(self.spares.replace(host))
            self._drain(host)
        elif host.pool:
            self._tasks.start(self._end_once_replaced(host))
        else:
            self._end_procs_of(host)

    async def _end_once_replaced(self, host: Host) -> None:
        await self.spares.replace(host)
        self._end_procs_of(host)

    def _end_procs_of(self, host: Host) -> None:
        reason = self.explain(host, "its host's agent was shut down")
        if host.lost is None:
            self._end_procs(host.procs.values(), f"ended because {reason}")

    def _drain(self, host: Host) -> None:
        host.is_draining = True
        ranks: dict[ProcMeshRecord, list[int]] = {}
        for proc in host.procs.values():
            if proc.mesh.owner:
                ranks.setdefault(proc.mesh, []).append(proc.id.rank)
        for mesh, here in ranks.items():
            self.announce(mesh, EVENT_KIND_DRAINING, sorted(set(here)))

    def _on_proc_signalled(self, proc: ProcRecord, name: str) -> None:
        def end_if_alone() -> None:
            if not self.hosts[proc.host].is_draining:
                self._end_procs([proc], f"was killed by {name}")

        self.clock.call_later(_SPREAD_SECONDS, end_if_alone)

    def _end_procs(self, procs: Iterable[ProcRecord], summary: str) -> None:
        """Fail procs now, and have each run its actors' cleanup and exit."""
        stop = Stop(f"its owner {summary}", _PATIENCE)
        procs = [proc for proc in procs if proc.mesh.owner and proc.phase < Phase.GONE]
        exiting = [proc for proc in procs if proc.phase is Phase.CLEANING]
        for proc in exiting:
            self.clock.call_later(signals.GONE_SECONDS, functools.partial(self._kill_live, proc))
        procs = [p for p in procs if Phase.WAITING < p.phase < Phase.CLEANING and not p.failure]
        self._cleaning.update(procs)
        for proc in procs:
            when_ended([proc], functools.partial(self._cleaning.discard, proc))
            self.ownership.deaths.on_breakdown(proc, Breakdown(casualty=Casualty(summary=summary)))
            actors, release = list(proc.actors.values()), self.ownership.teardown.release
            for actor in actors:
                release(actor, stop)
            when_ended(actors, functools.partial(release, proc, stop))

    def _kill_live(self, proc: ProcRecord) -> None:
        if proc.phase < Phase.GONE:
            self.kill(proc)


def end_job(job: Job, stop: Stop) -> None:
    """Stop every mesh, and then exit. The script gets an unhandled failure, which ends any wait."""
    root = job.ownership.meshes.get(CONTROLLER.mesh)
    if isinstance(root, ProcMeshRecord):
        failure = failures.stopped(root.name, stop.reason, of_procs=True)
        job.tell([root.members[0]], ProcCommand(supervise=Supervise(failure=failure)))
        job.give_up_joining(job.hosts.values())
        job.ownership.teardown.stop_mesh(root, stop)
    later = job.clock.call_later
    when_ended([root] if root else [], lambda: later(_LINGER_SECONDS, job.exit_requested.set))
