"""The `Workspace` service: the coordinator forwards each call to the host that it names."""

from typing import Any

from mesh_api.v1.workspace_pb2 import ReserveRequest
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.host.workspace.mirror import Mirror
from mesh_server.model.errors import RefusedError, UnreachableError
from mesh_server.model.ids import LOCAL_HOST


async def route(job: Job, local: Mirror, method: str, request: Any, _: object) -> Any:
    """Call `method` on the request's host, and return its response. An error names the host."""
    if method == "Reserve":
        await _fill_place(job, request)
    host = job.usable(request.host)
    await host.joined()
    if host.lost is not None:
        raise UnreachableError(f"host {host.name} {host.lost}")
    if host.pool and method in ("Update", "Publish") and not host.synced.is_syncing:
        raise UnreachableError(f"{host.name} took a host's place during the sync; sync again")
    try:
        if host.id == LOCAL_HOST:
            return await getattr(local, method)(request)
        return await _ask_remote(job, host, method, request)
    except (RefusedError, UnreachableError) as error:
        raise type(error)(f"host {host.name}: {error}") from None


async def _ask_remote(job: Job, host: Host, method: str, request: Any) -> Any:
    """Make the call, and note what it has synced, which the host's spares must get too."""
    if method == "Publish":
        sync, request.sync = request.sync, 0  # Or a host would remember each sync's call apart.
    response = await host.ask_workspace(method, request)
    if method == "Reserve":
        host.synced.on_reserved(request)
    elif method == "Publish":
        host.synced.on_published(request.paths, sync)
        await job.spares.on_synced(host)
    return response


async def _fill_place(job: Job, request: ReserveRequest) -> None:
    """Replace a lost host before a sync. Its spare may lack the trees that are about to be sent."""
    await job.spares.fill([request.host])
    if (host := job.latest(request.host)).pool and host.lost is not None:
        for each in request.trees:
            host.synced.trees.pop(each.tree, None)
        await job.spares.fill([request.host])
