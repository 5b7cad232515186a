"""`HostMesh` and `ProcMesh`, the handles to machines and to processes. Each gives the other."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, cast

from mesh_api.v1.allocation_pb2 import (
    CheckHostsRequest,
    GetResourcesRequest,
    ReleaseHostsRequest,
    ReleaseRequest,
    RespawnRequest,
    WaitHostsRequest,
)
from mesh_api.v1.common_pb2 import Patience
from mesh_client.actors.actor import Actor
from mesh_client.calls import features
from mesh_client.calls.future import Future, finished, mapped, with_source
from mesh_client.calls.mesh_waits import PendingRespawn
from mesh_client.calls.scope import FailureCallback, scope_in
from mesh_client.meshes import lifecycle, log_options
from mesh_client.meshes.actor_mesh import spawn_actors
from mesh_client.meshes.launch_options import Restart, checked_preload
from mesh_client.meshes.monitor import Monitor, open_monitor
from mesh_client.meshes.placement import (
    CommandChoice,
    HostSet,
    Layout,
    ProcMeshInfo,
    SpawnOptions,
    allocate_procs,
)
from mesh_client.meshes.resources import Devices, HostResources, device_choice, resources_of
from mesh_client.value_mesh import ValueMesh
from mesh_server.agent.flush import flush
from mesh_server.model import failures
from mesh_server.model.errors import UnreachableError
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.limits import MAX_PROCS_PER_HOST
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto

if TYPE_CHECKING:
    import torch

A = TypeVar("A", bound=Actor)

HostChoice = Iterable[int] | Callable[[HostResources], object]

_FLUSH_SECONDS = 3.0

on_spawn: features.Hook[Callable[["ProcMesh"], object]] = features.Hook()
"""Called on the spawning thread with each proc mesh that this process spawns."""


class HostMesh(lifecycle.MeshHandle):
    """A grid of machines that can start procs. The handle can be sent to any proc.

    Get one from `this_host()`, `attach_to_workers` or a job of `mesh_client.job`.

    Example:
        procs = hosts.spawn_procs({"gpus": 8})
    """

    def __init__(self, info: HostSet) -> None:
        self.info = info
        """Which hosts these are, for features."""
        self._shape = info.shape

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self.info._replace(shape=shape))

    @property
    def initialized(self) -> Future[bool]:
        """A future of True, once every host agent has answered.

        It raises a `ConnectionError` that names the host agents which did not.
        """
        ctx, request = scope_in(self.info.job).ctx, WaitHostsRequest(hosts=self.info.ids)
        answered = ctx.start(lambda: ctx.proc.coordinator.allocation.WaitHosts(request))
        return mapped(answered, lambda _: True)

    def resources(self) -> Future[ValueMesh[HostResources]]:
        """Return a future of each host's cores, memory and GPUs, and of what the job has taken.

        It waits for the hosts as `initialized` does, and starts neither a proc nor CUDA.

        Example:
            gpus = min(host.gpus for host in hosts.resources().get().values())
        """
        ctx, request = scope_in(self.info.job).ctx, GetResourcesRequest(hosts=self.info.ids)
        usage = ctx.start(lambda: ctx.proc.coordinator.allocation.GetResources(request))
        return mapped(usage, lambda got: ValueMesh(self._shape, list(map(resources_of, got.hosts))))

    def healthy(self) -> Self:
        """Return a mesh of those hosts that are not lost, draining or released, in their order.

        It blocks until each host has joined or has been given up. The result has the one dimension
        `hosts`, unless all are healthy: then it equals this mesh.

        Raises:
            ConnectionError: None of the hosts is healthy.

        Example:
            procs = hosts.healthy().spawn_procs({"gpus": 8})
        """
        ctx, request = scope_in(self.info.job).ctx, CheckHostsRequest(hosts=self.info.ids)
        troubles = ctx.run(lambda: ctx.proc.coordinator.allocation.CheckHosts(request)).troubles
        if all(troubles):
            raise UnreachableError(f"none of the hosts is healthy: {'; '.join(troubles[:4])}")
        ranks = [rank for rank, trouble in enumerate(troubles) if not trouble]
        return self.select(ranks) if any(troubles) else self

    def select(self, hosts: HostChoice) -> Self:
        """Return a mesh of any of these hosts, with the one dimension `hosts`.

        Args:
            hosts: Their ranks in this mesh, in the order wanted. Or a function that is given the
                `HostResources` of each healthy host, and says whether to take it.

        Raises:
            IndexError: A rank is negative or too large.
            ValueError: A rank occurs twice, or no host is selected.

        Example:
            hosts.select([0, 2, 3])
            hosts.select(lambda host: len(host.free_gpus) >= 4)
        """
        if callable(hosts):
            healthy = self.healthy()
            found = enumerate(healthy.resources().get().values())
            return healthy.select([rank for rank, host in found if hosts(host)])
        return type(self)(self.info.select(hosts))

    def with_python_executable(self, python_executable: str | os.PathLike[str]) -> Self:
        """Return these hosts, starting their procs with the interpreter at this path."""
        return type(self)(self.info._replace(python=os.fspath(python_executable)))

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], object] | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        bootstrap_command: CommandChoice | None = None,
        *,
        devices: Devices | None = None,
        preload: Iterable[str] = (),
        restart: Restart | None = None,
        on_failure: FailureCallback | None = None,
        post_mortem: bool = False,
    ) -> "ProcMesh":
        """Start processes on each host, and return their handle without waiting for them.

        The caller, which is the running actor or else the script, owns the new mesh.

        Args:
            per_host: The dimensions of each host's procs, such as `{"gpus": 8}`. They follow the
                hosts' own dimensions. By default each host gets one proc.
            bootstrap: A function, sync or async, that runs in each proc before any actor.
            name: Names the mesh in output and in errors.
            proc_bind: The cores or NUMA node for each proc of a host, such as `{"cpus": "0-3"}`.
            bootstrap_command: The `BootstrapCommand` that starts each proc, or a function that
                gives one for a proc's `Point`.
            devices: The GPUs of each host that its procs take in turn, such as `[4, 5]`, or "free"
                for one each that no other mesh holds. The call then waits for the hosts to join.
            preload: Modules that each host imports once, such as `["transformers"]`, so that its
                procs and their replacements start with them. If one is missing there, or is unsafe
                to fork after, the procs fail to start, with an error that names it.
            restart: Has failed procs replaced automatically.
            on_failure: Is given each `MeshFailure` of the procs and their actors, and returns
                something truthy if it has handled it. Otherwise the failure goes to the owner.
            post_mortem: Whether any exception in an endpoint opens the debugger.

        Raises:
            ValueError: `per_host` repeats a dimension of the hosts, or asks for too many procs,
                or `devices` lists a GPU that a host lacks.
            RuntimeError: A host has too few free GPUs.

        Example:
            procs = this_host().spawn_procs({"gpus": 4}, restart=Restart(max_restarts=3))
        """
        each = Shape.from_sizes({} if per_host is None else per_host)
        if len(each) > MAX_PROCS_PER_HOST:
            raise ValueError(
                f"{each.extent} is past the limit of {MAX_PROCS_PER_HOST} procs a host"
            )
        if twice := [label for label in each.labels if label in self._shape.extent]:
            raise ValueError(f"the hosts already have the dimension {twice[0]!r}")
        shape = Shape.from_sizes({**self._shape.extent, **each.extent})
        gpus = None if devices is None else device_choice(devices)
        modules = checked_preload(preload)
        layout = Layout(self.info, bootstrap_command, proc_bind, devices=gpus, preload=modules)
        options = SpawnOptions(bootstrap, name, restart, on_failure, post_mortem)
        return start_procs(self.info.job, shape, finished(layout), options)

    def sync_workspace(
        self, workspace: Any, conda: bool = False, auto_reload: bool = False
    ) -> Future[Any]:
        """Mirror directories to `$WORKSPACE_DIR` on each host, and onto its procs' import path.

        Only what has changed is sent.

        Args:
            workspace: The `Workspace` that names the directories.
            conda: Also mirror the active conda environment.
            auto_reload: Reload the changed modules in the procs that are running.

        Returns:
            A future of a `SyncResult`.

        Example:
            hosts.sync_workspace(Workspace(dirs=["src"])).get()
        """
        ctx, hosts = scope_in(self.info.job).ctx, finished(self.info.ids)
        sync = features.provided("sync_workspace")
        return cast(Future[Any], sync(ctx, hosts, 0, workspace, conda=conda, reload=auto_reload))

    def stop(self) -> Future[None]:
        """Stop the meshes that have procs on these hosts, and free the hosts for another job."""
        return self._release(shutdown=False)

    def shutdown(self) -> Future[None]:
        """Do as `stop`, and also end the host agents. The script's own host stays."""
        return self._release(shutdown=True)

    def __repr__(self) -> str:
        return f"HostMesh({self._shape.extent})"

    def _key(self) -> tuple[object, ...]:
        return self.info.job, self._shape.extent, *self.info.ids

    def _release(self, *, shutdown: bool) -> Future[None]:
        ctx = scope_in(self.info.job).ctx
        request = ReleaseHostsRequest(hosts=self.info.ids, shutdown=shutdown)

        async def release() -> None:
            if not await flush(ctx.router, None, _FLUSH_SECONDS):
                request.sender.CopyFrom(ctx.proc.id.to_proto())
            await ctx.proc.coordinator.allocation.ReleaseHosts(request)

        return ctx.start(release)


class _Allocation(Protocol):
    """An `AllocHandle`, which is defined on top of this module."""

    def spawn_procs(
        self,
        setup: Callable[..., object] | None = None,
        *,
        name: str | None = None,
        restart: Restart | None = None,
        on_failure: FailureCallback | None = None,
    ) -> "ProcMesh": ...


class ProcMesh(lifecycle.MeshHandle):
    """A grid of processes that can hold actors. Get one from `HostMesh.spawn_procs`.

    The handle can be sent to any proc, and dropping it stops nothing. Leaving a `with` or
    `async with` block stops the procs.

    Example:
        with this_host().spawn_procs({"gpus": 4}) as procs:
            trainers = procs.spawn("trainers", Trainer)
    """

    def __init__(self, info: ProcMeshInfo, shape: Shape) -> None:
        self.info = info
        """What all the slices of the mesh share, for features."""
        self.shape = self._shape = shape
        """Which ranks of the whole mesh this handle has."""

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self.info, shape)

    @property
    def host_mesh(self) -> HostMesh:
        """The hosts that the whole mesh was spawned on. Waits for an allocator to find them."""
        return HostMesh(self.info.found_hosts().get())

    @staticmethod
    def from_alloc(
        alloc: _Allocation,
        setup: Callable[..., object] | None = None,
        *,
        name: str | None = None,
        restart: Restart | None = None,
        on_failure: FailureCallback | None = None,
    ) -> "ProcMesh":
        """Start procs on what an allocator provides, and return without waiting for them.

        Args:
            alloc: The `AllocHandle` that `Allocator.allocate` returned.
            setup: Runs in each proc before any actor, with no argument or with the `Context`.
            name, restart, on_failure: As for `HostMesh.spawn_procs`.

        Example:
            procs = ProcMesh.from_alloc(ProcessAllocator().allocate(AllocSpec(gpus=2)))
        """
        return alloc.spawn_procs(setup, name=name, restart=restart, on_failure=on_failure)

    @property
    def initialized(self) -> Future[bool]:
        """A future of True, once the procs are up. It raises `ActorError` if a bootstrap raised."""
        return lifecycle.ready(scope_in(self.info.job).ctx, self.info.mesh, self._shape, True)

    def spawn(self, name: str, Class: type[A], /, *args: Any, **kwargs: Any) -> A:
        """Put an instance of `Class` on each proc, and return without waiting for them.

        The actors can be called at once. The caller, which is the running actor or else the script,
        owns them: if a constructor raises, or an actor fails later, the failure goes to it.

        Args:
            name: Names the actors in output, in errors and to the `mesh` command.
            Class: A subclass of `Actor`.
            *args, **kwargs: Go to each constructor. `per_rank` gives each rank its own.

        Returns:
            An `ActorMesh`. It is typed as `Class`, so that a type checker knows its endpoints.

        Raises:
            ValueError: `Class` is no `Actor`, or mixes sync and async endpoints.
            TypeError: The arguments do not fit the constructor, or cannot be pickled.
            StoppedError: The procs have been stopped.

        Example:
            trainers = procs.spawn("trainers", Trainer, lr=0.1)
            losses = trainers.step.call().get()
        """
        info = self.info
        info.refuse_if_stopped()
        where = info.job, info.mesh, self._shape
        return cast(A, spawn_actors(*where, name, Class, (args, kwargs), procs=info.size))

    def stop(
        self, reason: str = "stop() was called", *, timeout: float | None = None
    ) -> Future[None]:
        """Let the actors finish their work, stop them, newest mesh first, and end the procs.

        Args:
            reason: What later callers are told.
            timeout: The most seconds to wait for any one message, for a `__cleanup__` and for a
                proc's exit. What is dropped is named on stderr. By default it is 10 minutes, and
                dropping is an error.

        Returns:
            A future that finishes when the procs are gone.

        Raises:
            RuntimeError: This is a slice. Only a whole mesh can be stopped.
        """
        return self._stop(reason, lifecycle.patience_for(timeout))

    def respawn(self, *, all: bool = False) -> Future[None]:
        """Replace the procs of this mesh or slice that have failed.

        The bootstrap and the actors' constructors run again in each new proc.

        Args:
            all: Replace the live procs too. They are killed, with no cleanup.

        Returns:
            A future that finishes when every handle in the job reaches the new actors.
        """
        self.info.refuse_if_stopped()
        ctx = scope_in(self.info.job).ctx
        request = RespawnRequest(mesh=self.info.mesh, ranks=shape_to_proto(self._shape), all=all)
        pending = PendingRespawn(ctx.router.target(self.info.mesh, 0, self._shape))
        done = with_source(
            ctx.start(lambda: ctx.proc.coordinator.allocation.Respawn(request)), pending
        )
        return mapped(done, lambda response: lifecycle.unless_failed(ctx, response, None))

    def monitor(self) -> Future[Monitor]:
        """Return a future of a `Monitor`, which yields the events of these procs and their actors.

        Example:
            for event in procs.monitor().get():
                print(event.kind, event.mesh_name, event.ranks)
        """
        return open_monitor(scope_in(self.info.job).ctx, self.info.mesh)

    def logging_option(
        self,
        stream_to_client: bool = True,
        aggregate_window_sec: float | None = None,
        level: int = logging.INFO,
    ) -> Future[None]:
        """Set how the output of the whole mesh reaches the script's terminal.

        Args:
            stream_to_client: Whether to show the output. If not, it is only kept, for `mesh logs`.
            aggregate_window_sec: Lines that several ranks write within this time are shown once.
            level: The level of Python's `logging` in the procs.

        Returns:
            A future that finishes when the options are in force.
        """
        ctx, mesh = scope_in(self.info.job).ctx, self.info.mesh
        return log_options.set_options(ctx, mesh, stream_to_client, aggregate_window_sec, level)

    def sync_workspace(
        self, workspace: Any = None, conda: bool = False, auto_reload: bool = False
    ) -> Future[Any]:
        """Do as `HostMesh.sync_workspace` for these procs' hosts.

        By default it mirrors the working directory. Only this mesh's procs reload their modules.
        """
        info, ranks = self.info, self._shape.ndslice
        info.refuse_if_stopped()
        ctx, sync = scope_in(info.job).ctx, features.provided("sync_workspace")
        ids = mapped(
            info.found_hosts(), lambda hosts: list(map(hosts.table(info.size).host_of, ranks))
        )
        workspace = features.provided("Workspace")(["."]) if workspace is None else workspace
        return cast(
            Future[Any], sync(ctx, ids, info.mesh, workspace, conda=conda, reload=auto_reload)
        )

    def activate(self) -> AbstractContextManager["ProcMesh"]:
        """Within the `with` block, new torch tensors are made on every proc of this mesh.

        Example:
            with procs.activate():
                x = torch.rand(3, 4)  # Each proc has its own.
        """
        return cast(AbstractContextManager[ProcMesh], features.provided("activate")(self))

    def rank_tensor(self, dim: str | Sequence[str]) -> "torch.Tensor":
        """Return a distributed integer: each proc's position along one dimension, or several."""
        return cast("torch.Tensor", features.provided("rank_tensor")(self, dim))

    def rank_tensors(self) -> dict[str, "torch.Tensor"]:
        """Return the `rank_tensor` of each dimension, by its label."""
        return {dim: self.rank_tensor(dim) for dim in self.extent}

    def to_table(self) -> str:
        """Return a table of each proc's coordinates, host and process id. Waits for the procs."""
        return str(features.provided("to_table")(self))

    def __enter__(self) -> Self:
        self.info.refuse_if_stopped()
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        self._leave_block(error).get()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        await self._leave_block(error)

    def __repr__(self) -> str:
        return f"ProcMesh({self._shape.extent})"

    def _key(self) -> tuple[str, int, Shape]:
        return self.info.job, self.info.mesh, self._shape

    def _leave_block(self, error: BaseException | None) -> Future[None]:
        is_clean = isinstance(error, GeneratorExit | None) or (
            isinstance(error, SystemExit) and not error.code
        )
        patience = lifecycle.patience_for(None) if is_clean else lifecycle.AFTER_ERROR
        return self._stop("its with block ended", patience)

    def _stop(self, reason: str, patience: Patience) -> Future[None]:
        info = self.info
        if len(self._shape) != info.size:
            raise RuntimeError("only a whole proc mesh can be stopped, not a slice")
        if info.mesh == CONTROLLER.mesh:
            raise RuntimeError("the controller's proc cannot be stopped; use shutdown_context()")
        here, reason = scope_in(info.job), failures.printable(reason)
        info.stop_reason = info.stop_reason or reason
        ctx = here.ctx
        target = ctx.router.target(info.mesh, 0, self._shape)
        if ctx.proc.id.mesh != info.mesh:
            ending = failures.stopped(
                ctx.router.routes.get(info.mesh).view.name, reason, of_procs=True
            )
            ctx.router.refuse_later_messages(target, ending)

        async def release() -> None:
            sender = await lifecycle.late_sender(ctx, {info.mesh: None})
            if ctx.proc.closed:
                return
            request = ReleaseRequest(
                mesh=info.mesh, reason=reason, patience=patience, sender=sender
            )
            await ctx.proc.coordinator.allocation.Release(request)
            here.owned.forget(info.mesh)

        return lifecycle.start_stop(here, release, target)


def start_procs(job: str, shape: Shape, layout: Future[Layout], options: SpawnOptions) -> ProcMesh:
    """Return a new proc mesh at once. Its procs start as soon as `layout` is done."""
    procs = ProcMesh(allocate_procs(job, shape, layout, options), shape)
    for hook in on_spawn:
        hook(procs)
    return procs
