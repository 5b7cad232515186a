"""`Spawn.Reload`: has procs reload code from a synced workspace, and collects their results."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass, field

from mesh_api.v1.agent_pb2 import ProcCommand, Refreshed
from mesh_api.v1.spawn_pb2 import ReloadOutcome, ReloadRequest
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.records import ProcRecord

_LOAD_SECONDS = 60.0  # Added to the request's patience, for a proc to start and run the modules.


@dataclass
class _Reload:
    command: ProcCommand
    awaited: set[ProcRecord]
    results: dict[ProcRecord, Refreshed] = field(default_factory=dict)
    done: asyncio.Event = field(default_factory=asyncio.Event)

    def stop_awaiting(self, proc: ProcRecord) -> None:
        self.awaited.discard(proc)
        if not self.awaited:
            self.done.set()


class Reloads:
    """The reloads in progress in a job. A proc that is still starting is told once it connects."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._ids = itertools.count(1)
        self._reloads: dict[int, _Reload] = {}
        job.observers["hello"].append(self._on_hello)
        job.observers["refreshed"].append(self._on_refreshed)
        job.observers["gone"].append(self._on_gone)

    async def run(self, request: ReloadRequest) -> list[ReloadOutcome]:
        """Tell the procs, and wait until each has answered or ended, or the time is up."""
        hosts = {self._job.latest(host) for host in request.hosts}
        everyone = (proc for host in hosts for proc in host.procs.values())
        procs = [proc for proc in everyone if proc.can_fail and _is_under(proc, request.proc_mesh)]
        if not procs:
            return []
        request.refresh.id = key = next(self._ids)
        self._reloads[key] = reload = _Reload(ProcCommand(refresh=request.refresh), set(procs))
        try:
            self._job.tell([proc for proc in procs if proc.pid], reload.command)
            with contextlib.suppress(TimeoutError):
                limit = request.refresh.patience_seconds + _LOAD_SECONDS
                await asyncio.wait_for(reload.done.wait(), limit)
        finally:
            del self._reloads[key]
        results = reload.results | dict.fromkeys(reload.awaited, Refreshed(deferred=True))
        return [
            ReloadOutcome(mesh_name=proc.mesh.name, rank=proc.id.rank, refreshed=results[proc])
            for proc in procs
            if proc in results
        ]

    def _on_hello(self, proc: ProcRecord, _: object) -> None:
        for each in self._reloads.values():
            if proc in each.awaited:
                self._job.tell([proc], each.command)

    def _on_refreshed(self, proc: ProcRecord, result: Refreshed) -> None:
        if (reload := self._reloads.get(result.id)) and proc in reload.awaited:
            reload.results[proc] = result
            reload.stop_awaiting(proc)

    def _on_gone(self, proc: ProcRecord, _: None) -> None:
        for each in self._reloads.values():
            each.stop_awaiting(proc)


def _is_under(proc: ProcRecord, mesh: int) -> bool:
    """Whether a spawned proc is in `mesh` or descends from it. Zero stands for any mesh."""
    while proc.mesh.owner:
        if mesh in (0, proc.mesh.id):
            return True
        proc = proc.mesh.owner.proc
    return False
