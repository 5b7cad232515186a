"""The handle to a mesh of procs."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from mesh_api.v1.allocation_pb2 import ReleaseRequest, RespawnRequest
from mesh_api.v1.common_pb2 import Patience
from mesh_client.actors.actor import Actor
from mesh_client.calls.future import Future, finished, following, mapped
from mesh_client.calls.scope import FailureCallback, scope_in
from mesh_client.meshes import lifecycle, log_options
from mesh_client.meshes.actor_mesh import spawn_actors
from mesh_client.meshes.monitor import Monitor, open_monitor
from mesh_client.workspace.api import SyncResult, Workspace, start_sync
from mesh_server.model import failures
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.limits import STOP_SECONDS
from mesh_server.model.mesh import Mesh
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto

if TYPE_CHECKING:
    from mesh_client.meshes.allocation import AllocHandle
    from mesh_client.meshes.host_mesh import HostMesh
    from mesh_client.meshes.launch_options import Restart
    from mesh_client.tensor import Tensor

A = TypeVar("A", bound=Actor)


class ProcMeshInfo:
    """What all the slices of a proc mesh share."""

    def __init__(self, job: str, mesh: int, size: int, hosts: "Future[HostMesh] | None") -> None:
        self.job = job
        self.mesh = mesh
        self.size = size
        self.hosts = hosts
        self.stop_reason: str | None = None

    def __reduce__(self) -> tuple[object, ...]:
        is_known = self.hosts and self.hosts.done() and not self.hosts.exception()
        hosts = self.hosts.get() if self.hosts and is_known else None
        return _restore, (self.job, self.mesh, self.size, hosts), {"stop_reason": self.stop_reason}


def _restore(job: str, mesh: int, size: int, hosts: "HostMesh | None") -> ProcMeshInfo:
    return ProcMeshInfo(job, mesh, size, None if hosts is None else finished(hosts))


class ProcMesh(Mesh, lifecycle.Startable):
    """Processes that can hold actors. Leaving a `with` or `async with` block stops them.

    Dropping a handle stops nothing, and a handle can be sent to any proc.
    """

    def __init__(self, whole: ProcMeshInfo, shape: Shape) -> None:
        self._whole = whole
        self._shape = shape

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._whole, shape)

    @property
    def host_mesh(self) -> "HostMesh":
        """The hosts that the whole mesh was spawned on. Waits for an allocator to find them."""
        if self._whole.hosts is None:
            raise RuntimeError("this handle was sent before an allocator had found its hosts")
        return self._whole.hosts.get()

    @staticmethod
    def from_alloc(
        alloc: "AllocHandle",
        setup: Callable[..., object] | None = None,
        *,
        name: str | None = None,
        restart: "Restart | None" = None,
        on_failure: FailureCallback | None = None,
    ) -> "ProcMesh":
        """Start procs on what an allocator provides, and return at once.

        `setup` runs in each proc before any actor, with no argument or with the context. The
        other arguments are those of `spawn_procs`.
        """
        return alloc._start(setup, name, restart, on_failure)

    @property
    def initialized(self) -> Future[bool]:
        """Gives True when the procs are up. Raises `ActorError` if a bootstrap raised."""
        return lifecycle.ready(scope_in(self._whole.job).ctx, self._whole.mesh, self._shape, True)

    def spawn(self, name: str, Class: type[A], /, *args: Any, **kwargs: Any) -> A:
        """Put an instance of `Class` on each proc, and return their `ActorMesh` at once.

        The mesh belongs to the caller, and is typed as the class so that endpoints are checked.
        """
        self._refuse_if_stopped()
        whole = self._whole
        where = whole.job, whole.mesh, self._shape
        return cast(A, spawn_actors(*where, name, Class, (args, kwargs), procs=whole.size))

    def stop(
        self, reason: str = "stop() was called", *, timeout: float = STOP_SECONDS
    ) -> Future[None]:
        """Stop the actors, newest mesh first, and then the procs. Finishes when they are gone.

        An actor gets `timeout` seconds for each message and for its cleanup, and a proc that
        does not exit is killed. Only a whole mesh can be stopped, or `RuntimeError`.
        """
        return self._stop(reason, lifecycle.patience_for(timeout))

    def _stop(self, reason: str, patience: Patience) -> Future[None]:
        whole = self._whole
        if len(self._shape) != whole.size:
            raise RuntimeError("only a whole proc mesh can be stopped, not a slice")
        if whole.mesh == CONTROLLER.mesh:
            raise RuntimeError("the controller's proc cannot be stopped; use shutdown_context()")
        here, reason = scope_in(whole.job), failures.printable(reason)
        whole.stop_reason = whole.stop_reason or reason
        services = here.ctx.proc.coordinator

        async def ask(patience: Patience) -> None:
            request = ReleaseRequest(mesh=whole.mesh, reason=reason, patience=patience)
            await services.allocation.Release(request)
            here.owned.forget(whole.mesh)

        work = services.start(
            lambda: lifecycle.stop_in_order(here.ctx, {whole.mesh: None}, patience, ask)
        )
        return following(work, lambda _: None)

    def respawn(self, *, all: bool = False) -> Future[None]:
        """Replace the procs of this mesh or slice that have failed, or with `all` every one.

        The bootstrap and the actors' constructors run again. When the future finishes, every
        handle in the job reaches the new actors. Live procs are killed, with no cleanup.
        """
        self._refuse_if_stopped()
        ctx = scope_in(self._whole.job).ctx
        request = RespawnRequest(mesh=self._whole.mesh, ranks=shape_to_proto(self._shape), all=all)
        services = ctx.proc.coordinator
        work = services.start(lambda: services.allocation.Respawn(request))
        return following(work, lambda response: lifecycle.unless_failed(ctx, response, None))

    def monitor(self) -> Future[Monitor]:
        """Give an iterator, async or not, of the events of these procs and their actors."""
        return open_monitor(scope_in(self._whole.job).ctx, self._whole.mesh)

    def logging_option(
        self,
        stream_to_client: bool = True,
        aggregate_window_sec: float | None = None,
        level: int = logging.INFO,
    ) -> Future[None]:
        """Set how the output of the whole mesh reaches the controller.

        With a window, lines that are identical across ranks within it are shown once. Without
        streaming, output is only kept. `level` is that of Python's `logging` in the procs.
        """
        ctx = scope_in(self._whole.job).ctx
        return log_options.set_options(
            ctx, self._whole.mesh, stream_to_client, aggregate_window_sec, level
        )

    def sync_workspace(
        self, workspace: Workspace | None = None, conda: bool = False, auto_reload: bool = False
    ) -> Future[SyncResult]:
        """Do as `HostMesh.sync_workspace` for these procs' hosts.

        By default it mirrors the working directory. Of the live procs, only this mesh's are told.
        """
        self._refuse_if_stopped()
        whole = self._whole
        workspace = Workspace(dirs=["."]) if workspace is None else workspace
        hosts = mapped(whole.hosts or finished(self.host_mesh), self._own_hosts)
        ctx = scope_in(whole.job).ctx
        return start_sync(ctx, hosts, whole.mesh, workspace, conda=conda, reload=auto_reload)

    def _own_hosts(self, hosts: "HostMesh") -> list[int]:
        ids = hosts._hosts()
        return [ids[rank * len(ids) // self._whole.size] for rank in self._shape.ndslice]

    def activate(self) -> AbstractContextManager["ProcMesh"]:
        """Within the `with` block, new torch tensors are made on every proc of this mesh."""
        from mesh_client.tensor import activation  # It loads torch.

        return activation.activate(self)

    def rank_tensor(self, dim: str | Sequence[str]) -> "Tensor":
        """Return a distributed integer: each proc's position along one dimension, or several."""
        from mesh_client.tensor import activation

        return activation.rank_tensor(self, dim)

    def rank_tensors(self) -> dict[str, "Tensor"]:
        """Return the `rank_tensor` of each dimension, by its label."""
        return {dim: self.rank_tensor(dim) for dim in self.extent}

    def to_table(self) -> str:
        """Return a table of each proc's coordinates, host and process id. Waits for the procs."""
        from mesh_client.tensor import activation

        return activation.to_table(self)

    def __enter__(self) -> Self:
        self._refuse_if_stopped()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._leave_block(error).get()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, error: object, *_: object) -> None:
        await self._leave_block(error)

    def _leave_block(self, error: object) -> Future[None]:
        patience = lifecycle.AFTER_ERROR if error else lifecycle.patience_for(STOP_SECONDS)
        return self._stop("its with block ended", patience)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, ProcMesh) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"ProcMesh({self._shape.extent})"

    def _key(self) -> tuple[str, int, Shape]:
        return self._whole.job, self._whole.mesh, self._shape

    def _refuse_if_stopped(self) -> None:
        ctx, reason = scope_in(self._whole.job).ctx, self._whole.stop_reason
        if reason is not None:
            raise ctx.failures.error(failures.stopped("", reason))
        if ending := ctx.router.route(self._whole.mesh).ended:
            raise ctx.failures.error(ending)
