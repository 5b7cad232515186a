"""`Spawn.Reload`: has procs reload code from a synced workspace, and collects their results."""

import contextlib
import itertools

from mesh_api.v1.agent_pb2 import ProcCommand, Refreshed
from mesh_api.v1.spawn_pb2 import ReloadOutcome, ReloadRequest
from mesh_server.coordinator.condition import Condition
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.records import ProcRecord

_LOAD_SECONDS = 60.0  # Added to the request's patience, for a proc to start and run the modules.
_ids = itertools.count(1)


async def reload(job: Job, request: ReloadRequest) -> list[ReloadOutcome]:
    """Tell the procs, and wait until each has answered or ended, or the time is up."""
    hosts = {job.latest(host) for host in request.hosts}
    everyone = (proc for host in hosts for proc in host.procs.values())
    procs = [proc for proc in everyone if proc.can_fail and _is_under(proc, request.proc_mesh)]
    request.refresh.id = next(_ids)
    command, awaited, changed = ProcCommand(refresh=request.refresh), set(procs), Condition()
    results: dict[ProcRecord, Refreshed | None] = dict.fromkeys(procs, Refreshed(deferred=True))

    def on_hello(proc: ProcRecord, _: object) -> None:
        if proc in awaited:  # It was still starting when the others were told.
            job.tell([proc], command)

    def on_result(proc: ProcRecord, result: Refreshed | None) -> None:
        if proc in awaited and (result is None or result.id == request.refresh.id):
            results[proc] = result
            awaited.remove(proc)
            changed.notify_all()

    with contextlib.ExitStack() as observing:
        for kind, observer in ("hello", on_hello), ("refreshed", on_result), ("gone", on_result):
            job.observers[kind].append(observer)
            observing.callback(job.observers[kind].remove, observer)
        job.tell([proc for proc in procs if proc.pid], command)
        limit = request.refresh.patience_seconds + _LOAD_SECONDS
        await changed.wait_for(lambda: not awaited, limit)
    return [
        ReloadOutcome(mesh_name=proc.mesh.name, rank=proc.id.rank, refreshed=result)
        for proc, result in results.items()
        if result is not None
    ]


def _is_under(proc: ProcRecord, mesh: int) -> bool:
    """Whether a spawned proc is in `mesh` or descends from it. Zero stands for any mesh."""
    while proc.mesh.owner:
        if mesh in (0, proc.mesh.id):
            return True
        proc = proc.mesh.owner.proc
    return False
