"""The `Workspace` service: the coordinator forwards each call to the host that it names."""

from typing import Any

from mesh_server.coordinator.job import Job
from mesh_server.coordinator.remote_host import RemoteHost
from mesh_server.host.workspace.mirror import Mirror
from mesh_server.model.errors import RefusedError, UnreachableError


async def route(job: Job, local: Mirror, method: str, request: Any, _: object) -> Any:
    """Call `method` on the request's host, and return its response. An error names the host."""
    host = job.usable(request.host)
    await host.joined()
    if host.lost is not None:
        raise UnreachableError(f"host {host.name} {host.lost}")
    try:
        if isinstance(host, RemoteHost):
            return await host.ask_workspace(method, request)
        return await getattr(local, method)(request)
    except (RefusedError, UnreachableError) as error:
        raise type(error)(f"host {host.name}: {error}") from None
