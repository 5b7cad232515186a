"""The script's side of a reload: it asks the procs, and sums up their answers."""

import logging
import os

from mesh_api.v1.agent_pb2 import Refresh
from mesh_api.v1.spawn_pb2 import ReloadOutcome, ReloadRequest, ReloadResponse
from mesh_client.calls import scope
from mesh_client.calls.future import Future, mapped
from mesh_client.calls.remote_exceptions import RemoteException
from mesh_client.errors import ActorError
from mesh_server.model import failures

PATIENCE_SECONDS = 10.0
"""How long a sync waits for a busy actor, before it leaves the reload to happen later."""

_log = logging.getLogger("actormesh")


def refresh(
    ctx: scope.ProcContext,
    *,
    hosts: list[int],
    proc_mesh: int = 0,
    paths: list[str],
    changed: list[str],
    reload: bool,
) -> Future[list[str]]:
    """Put `paths` on the import path of the hosts' procs, or of one mesh and those it owns.

    With `reload`, the loaded modules among `changed` are reloaded, and the future gives their
    names or raises `ActorError`. Both lists are relative to each proc's `$WORKSPACE_DIR`.
    """
    command = Refresh(
        paths=map(os.fsencode, paths),
        changed=[os.fsencode(each) for each in changed if each.endswith(".py")],
        reload=reload,
        caller=here.owner if (here := scope.current.get()) else None,
        patience_seconds=PATIENCE_SECONDS,
    )
    request = ReloadRequest(hosts=hosts, proc_mesh=proc_mesh, refresh=command)
    return mapped(ctx.start(lambda: ctx.proc.coordinator.spawn.Reload(request)), _reloaded_modules)


def _reloaded_modules(response: ReloadResponse) -> list[str]:
    outcomes = response.outcomes
    busy = [each for each in outcomes if each.refreshed.deferred]
    for name in dict.fromkeys(each.mesh_name for each in busy):
        ranks = failures.name_ranks(each.rank for each in busy if each.mesh_name == name)
        _log.warning("%s of %r will take up the new code when no longer busy", ranks, name)
    if failed := [each for each in outcomes if each.refreshed.HasField("failure")]:
        name, failure = failed[0].mesh_name, failed[0].refreshed.failure
        alike = [e.rank for e in failed if _failure_key(e) == _failure_key(failed[0])]
        others = len(failed) - len(alike)
        message = (
            f"reloading {failure.summary} raised on {failures.name_ranks(alike)} of {name!r}, "
            f"where the old code stays live:\n{failure.detail.rstrip()}"
        ) + (f"\nThe reload also failed in {others} more of the procs" if others else "")
        error = RemoteException(failure.summary, failure.detail, failure.error, "").rebuild()
        raise ActorError(error, message, tuple(sorted(alike)))
    return sorted({name for each in outcomes for name in each.refreshed.modules})


def _failure_key(outcome: ReloadOutcome) -> tuple[str, str, list[str]]:
    """Return what equal failures share. Not the whole traceback: each host has its own paths."""
    failure = outcome.refreshed.failure
    return outcome.mesh_name, failure.summary, failure.detail.splitlines()[-1:]
