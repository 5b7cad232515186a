"""Asks the coordinator for a new proc mesh, and tells it where and how to start the procs."""

import collections
import contextlib
import dataclasses
import operator
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from mesh_api.v1.allocation_pb2 import (
    AllocateRequest,
    AllocateResponse,
    DeviceChoice,
    Placement,
    PlaceRequest,
    Program,
)
from mesh_api.v1.common_pb2 import Piece
from mesh_client.actors import hooks
from mesh_client.calls import features
from mesh_client.calls.future import Future, finished, mapped, when_done
from mesh_client.calls.remote_exceptions import headline_of
from mesh_client.calls.scope import FailureCallback, ProcContext, scope_in
from mesh_client.meshes import launch_options, lifecycle, patching
from mesh_client.meshes.launch_options import BootstrapCommand, Restart
from mesh_server.devices.visible import VISIBLE_VARIABLE
from mesh_server.model import descriptors, failures
from mesh_server.model.errors import RefusedError
from mesh_server.model.extent import Point
from mesh_server.model.host_table import HostTable
from mesh_server.model.ids import NO_HOST
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport import codec

CommandChoice = BootstrapCommand | Callable[[Point], BootstrapCommand]


class HostSet(NamedTuple):
    """Some hosts of a job: all that a `HostMesh` holds."""

    job: str
    all_ids: Sequence[int]
    """The ids of the whole mesh's hosts, which the ranks of `shape` index."""
    shape: Shape
    python: str = ""
    """The interpreter of their procs. Empty for each host's default."""

    @property
    def ids(self) -> list[int]:
        """The ids of these hosts, in rank order."""
        return [self.all_ids[index] for index in self.shape.ndslice]

    def select(self, ranks: Iterable[int]) -> "HostSet":
        """Return the hosts at these positions, as a mesh of their own."""
        try:
            chosen = [operator.index(rank) for rank in ranks]
        except TypeError:
            raise TypeError(f"select takes a list of ranks or a function, not {ranks!r}") from None
        ids, extent = self.ids, self.shape.extent
        if not chosen:
            raise ValueError(f"no host of {extent} was selected")
        for rank, count in collections.Counter(chosen).items():
            if not 0 <= rank < len(ids):
                raise IndexError(f"rank {rank} is out of range for {extent}")
            if count > 1:
                raise ValueError(f"rank {rank} is selected more than once")
        shape = Shape.from_sizes({"hosts": len(chosen)})
        return self._replace(all_ids=[ids[rank] for rank in chosen], shape=shape)

    def table(self, procs: int) -> HostTable:
        """Return how a mesh of this many procs is divided among these hosts."""
        return HostTable(self.ids, procs)


class Layout(NamedTuple):
    """Where a mesh's procs run, and what starts them."""

    hosts: HostSet
    command: CommandChoice | None = None
    proc_bind: Sequence[Mapping[str, str]] | None = None
    in_this_process: bool = False
    devices: DeviceChoice | None = None
    preload: Sequence[str] = ()
    needs_torch: bool = True
    """False for procs that should start without torch, even if their spawner has imported it."""


class SpawnOptions(NamedTuple):
    """The arguments of `spawn_procs` that do not depend on where the procs run."""

    bootstrap: Callable[[], object] | None
    name: str | None
    restart: Restart | None
    on_failure: FailureCallback | None
    post_mortem: bool = False
    auxiliary: bool = False
    """Whether the procs only serve their host. They do not keep it from being set aside."""

    def check(self) -> None:
        """Raise `TypeError` for an argument of the wrong kind."""
        for argument, function in (("bootstrap", self.bootstrap), ("on_failure", self.on_failure)):
            if function is not None and not callable(function):
                raise TypeError(f"{argument} must be a function, not {function!r}")
        if not isinstance(self.restart, Restart | None):
            raise TypeError(f"restart must be a Restart, not {self.restart!r}")


class ProcMeshInfo:
    """What all the slices of a proc mesh share."""

    def __init__(self, job: str, mesh: int, size: int, hosts: Future[HostSet] | None) -> None:
        self.job = job
        self.mesh = mesh
        self.size = size
        self.stop_reason: str | None = None
        """Set once this handle has asked for the mesh to stop."""
        self._hosts = hosts

    def found_hosts(self) -> Future[HostSet]:
        """Return a future of the mesh's hosts, which an allocator may still be finding."""
        if self._hosts is None:
            raise RuntimeError("this handle was sent before an allocator had found its hosts")
        return self._hosts

    def refuse_if_stopped(self) -> None:
        """Raise `SupervisionError` if the mesh is known to be stopping, or to have ended."""
        ctx = scope_in(self.job).ctx
        if self.stop_reason is not None:
            raise ctx.failures.error(failures.stopped("", self.stop_reason))
        if ending := ctx.router.routes.get(self.mesh).ended:
            raise ctx.failures.error(ending)

    def __reduce__(self) -> tuple[object, ...]:
        is_known = self._hosts and self._hosts.done() and not self._hosts.exception()
        hosts = self.found_hosts().get() if is_known else None
        return _restore, (self.job, self.mesh, self.size, hosts), {"stop_reason": self.stop_reason}


def _restore(job: str, mesh: int, size: int, hosts: HostSet | None) -> ProcMeshInfo:
    return ProcMeshInfo(job, mesh, size, None if hosts is None else finished(hosts))


def allocate_procs(
    job: str, shape: Shape, layout: Future[Layout], options: SpawnOptions
) -> ProcMeshInfo:
    """Register a proc mesh with the coordinator now, and place it as soon as `layout` is done."""
    options.check()
    here = scope_in(job)
    ctx, is_known = here.ctx, layout.done() and not layout.exception()
    request = AllocateRequest(
        owner=here.owner,
        name="" if options.name is None else lifecycle.check_name(options.name),
        shape=shape_to_proto(shape),
        post_mortem=options.post_mortem,
        auxiliary=options.auxiliary,
        restart=launch_options.policy_of(options.restart) if options.restart else None,
        placement=_placement(ctx, shape, layout.get()) if is_known else None,
    )
    patching.publish(ctx)
    bootstrap = codec.encode(options.bootstrap, "the bootstrap") if options.bootstrap else None

    def allocate(key: int, rest: list[Piece]) -> Awaitable[AllocateResponse]:
        whole = AllocateRequest(staged=key, bootstrap=rest)
        whole.MergeFrom(request)
        return ctx.proc.coordinator.allocation.Allocate(whole)

    with here.owned.registering:
        mesh = lifecycle.register(ctx, bootstrap, {}, allocate).mesh
        here.owned.add(mesh, options.on_failure)
    if not is_known:
        once = threading.Lock()
        when_done(layout, lambda: once.acquire(blocking=False) and _place(ctx, mesh, shape, layout))
    return ProcMeshInfo(job, mesh, len(shape), mapped(layout, lambda found: found.hosts))


def _place(ctx: ProcContext, mesh: int, shape: Shape, layout: Future[Layout]) -> object:
    """Tell the coordinator of the hosts or, if there are none or it refuses them, of the error."""

    def place(request: PlaceRequest) -> object:
        return ctx.run(lambda: ctx.proc.coordinator.allocation.Place(request))

    try:
        return place(PlaceRequest(mesh=mesh, placement=_placement(ctx, shape, layout.get())))
    except Exception as error:
        with contextlib.suppress(RefusedError, ConnectionError):  # The mesh or the job has ended.
            place(PlaceRequest(mesh=mesh, error=headline_of(error)))
        return None


def _placement(ctx: ProcContext, shape: Shape, layout: Layout) -> Placement:
    if layout.hosts.job != ctx.job:
        raise ValueError("the hosts that the allocator provided belong to another job")
    table, here = layout.hosts.table(len(shape)), ctx.router.host
    if layout.in_this_process and here == NO_HOST:
        raise RuntimeError("a guest on another machine cannot hold procs inside its own process")
    if near := table.count_on(here):
        descriptors.require(near, "this process", "to call the new procs")
    if layout.in_this_process:
        programs = [Program(inside=ctx.proc.id.to_proto())]
    else:
        programs = _programs(shape, layout, table.ranks_per_host)
    return Placement(
        hosts=table.hosts,
        programs=programs,
        devices=layout.devices,
        surroundings=None if here == NO_HOST else launch_options.surroundings(here),
        preload_torch=layout.needs_torch and launch_options.uses_torch(),
    )


def _programs(shape: Shape, layout: Layout, per_host: int) -> list[Program]:
    """Return the program of each rank, or a single one if all are the same."""
    binds, choice = layout.proc_bind, layout.command
    if binds is not None and len(binds) != per_host:
        raise ValueError(f"proc_bind has {len(binds)} entries for {per_host} procs a host")
    env = features.environment()
    for hook in hooks.proc_environment:
        env |= hook()
    programs = []
    for rank in range(len(shape) if binds or callable(choice) else 1):
        command = choice(Point(rank, shape.extent)) if callable(choice) else choice
        command = BootstrapCommand() if command is None else command
        if not isinstance(command, BootstrapCommand):
            raise TypeError(f"bootstrap_command must give a BootstrapCommand, not {command!r}")
        if layout.devices and VISIBLE_VARIABLE in command.env:
            raise ValueError(f"give either devices or {VISIBLE_VARIABLE}, not both")
        command = dataclasses.replace(command, program=command.program or layout.hosts.python)
        bind = binds[rank % per_host] if binds else {}
        programs.append(launch_options.program_of(command.with_env(env), bind, layout.preload))
    return programs
