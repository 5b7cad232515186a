"""The handle to a mesh of machines."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from mesh_api.v1.allocation_pb2 import ReleaseHostsRequest, WaitHostsRequest
from mesh_client.calls.future import Future, finished, following
from mesh_client.calls.scope import FailureCallback, scope_in
from mesh_client.meshes import lifecycle
from mesh_client.meshes.launch_options import Restart
from mesh_client.meshes.placement import CommandChoice, Provision, SpawnOptions, start_procs
from mesh_client.meshes.proc_mesh import ProcMesh
from mesh_client.workspace.api import SyncResult, Workspace, start_sync
from mesh_server.agent.flush import flush
from mesh_server.model.limits import MAX_PROCS_PER_HOST
from mesh_server.model.mesh import Mesh
from mesh_server.model.shape import Shape

_FLUSH_SECONDS = 3.0


class HostMesh(Mesh, lifecycle.Startable):
    """Machines that can start procs. A handle can be sent to any proc."""

    def __init__(self, job: str, ids: Sequence[int], shape: Shape, python: str = "") -> None:
        self._job = job
        self._ids = ids
        self._shape = shape
        self._python = python

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._job, self._ids, shape, self._python)

    @property
    def initialized(self) -> Future[bool]:
        """Gives True when every agent has answered. `ConnectionError` names those that did not."""
        services = scope_in(self._job).ctx.proc.coordinator
        request = WaitHostsRequest(hosts=self._hosts())
        return following(
            services.start(lambda: services.allocation.WaitHosts(request)), lambda _: True
        )

    def with_python_executable(self, python_executable: str | os.PathLike[str]) -> Self:
        """Return these hosts, starting their procs with another interpreter."""
        return type(self)(self._job, self._ids, self._shape, os.fspath(python_executable))

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], object] | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        bootstrap_command: CommandChoice | None = None,
        *,
        restart: Restart | None = None,
        on_failure: FailureCallback | None = None,
        post_mortem: bool = False,
    ) -> ProcMesh:
        """Start procs with the dimensions `per_host` on each host, and return at once.

        `bootstrap`, sync or async, runs in each proc before any actor. `proc_bind` has an entry
        for each proc of a host, such as `{"cpus": "0-3"}`. `bootstrap_command` may be a function
        of the proc's `Point`. `restart` has failed procs replaced, and `on_failure` handles a
        failure by returning something truthy. With `post_mortem`, any exception in an endpoint
        opens the debugger.
        """
        each = Shape.from_sizes({} if per_host is None else per_host)
        if len(each) > MAX_PROCS_PER_HOST:
            raise ValueError(
                f"{each.extent} is past the limit of {MAX_PROCS_PER_HOST} procs a host"
            )
        if twice := [label for label in each.labels if label in self._shape.extent]:
            raise ValueError(f"the hosts already have the dimension {twice[0]!r}")
        shape = Shape.from_sizes({**self._shape.extent, **each.extent})
        provision = finished(Provision(self, bootstrap_command, proc_bind))
        return start_procs(
            self._job,
            shape,
            provision,
            SpawnOptions(bootstrap, name, restart, on_failure, post_mortem),
        )

    def sync_workspace(
        self, workspace: Workspace, conda: bool = False, auto_reload: bool = False
    ) -> Future[SyncResult]:
        """Mirror directories to `$WORKSPACE_DIR` on each host, and onto its procs' import path.

        Only changes travel. `conda` also mirrors the active conda environment, and `auto_reload`
        reloads the changed modules in live procs.
        """
        ctx, hosts = scope_in(self._job).ctx, finished(self._hosts())
        return start_sync(ctx, hosts, 0, workspace, conda=conda, reload=auto_reload)

    def stop(self) -> Future[None]:
        """Stop the procs on these hosts, and free the hosts for another controller."""
        return self._release(shutdown=False)

    def shutdown(self) -> Future[None]:
        """Stop the procs on these hosts, and end their agents. The controller's own host stays."""
        return self._release(shutdown=True)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, HostMesh) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"HostMesh({self._shape.extent})"

    def _key(self) -> tuple[object, ...]:
        return self._job, self._shape.extent, *self._hosts()

    def _hosts(self) -> list[int]:
        return [self._ids[index] for index in self._shape.ndslice]

    def _release(self, *, shutdown: bool) -> Future[None]:
        ctx = scope_in(self._job).ctx
        services, request = (
            ctx.proc.coordinator,
            ReleaseHostsRequest(hosts=self._hosts(), shutdown=shutdown),
        )

        async def release() -> None:
            await flush(ctx.router, None, _FLUSH_SECONDS)
            await services.allocation.ReleaseHosts(request)

        return following(services.start(release), lambda _: None)
