"""From the hosts that an allocator has found to a running proc mesh."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from mesh_api.v1.allocation_pb2 import (
    AllocateRequest,
    AllocateResponse,
    Placement,
    PlaceRequest,
    Program,
)
from mesh_api.v1.common_pb2 import Piece
from mesh_client.calls.future import Future, mapped
from mesh_client.calls.remote_exceptions import headline_of
from mesh_client.calls.scope import FailureCallback, ProcContext, scope_in
from mesh_client.meshes import launch_options, lifecycle, patching, spawn_callbacks
from mesh_client.meshes.launch_options import BootstrapCommand, Restart, surroundings
from mesh_client.meshes.proc_mesh import ProcMesh, ProcMeshInfo
from mesh_client.monarch import aliases
from mesh_client.telemetry import switch
from mesh_server.model import descriptors
from mesh_server.model.errors import RefusedError
from mesh_server.model.extent import Point
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport import codec

if TYPE_CHECKING:
    from mesh_client.meshes.host_mesh import HostMesh

CommandChoice = BootstrapCommand | Callable[[Point], BootstrapCommand]


@dataclass(frozen=True)
class Provision:
    """What an allocator provides. The ranks are divided among `hosts` in equal blocks.

    `command` and `proc_bind` are the `bootstrap_command` and `proc_bind` of `spawn_procs`.
    """

    hosts: "HostMesh"
    command: CommandChoice | None = None
    proc_bind: Sequence[Mapping[str, str]] | None = None

    def _placement(self, shape: Shape, ctx: ProcContext) -> Placement:
        if self.hosts._job != ctx.job:
            raise ValueError("the hosts that the allocator provided belong to another job")
        hosts = self.hosts._hosts()
        if near := len(shape) // len(hosts) * hosts.count(ctx.proc.place.host):
            descriptors.require(near, "this process", "to call the new procs")
        return Placement(
            hosts=hosts,
            programs=self._programs(shape, ctx),
            surroundings=surroundings(ctx.proc.place.host),
            preload_torch=launch_options.uses_torch(),
        )

    def _programs(self, shape: Shape, ctx: ProcContext) -> list[Program]:
        binds, choice, per_host = self.proc_bind, self.command, len(shape) // len(self.hosts)
        if binds is not None and len(binds) != per_host:
            raise ValueError(f"proc_bind has {len(binds)} entries for {per_host} procs a host")
        programs = []
        for rank in range(len(shape) if binds or callable(choice) else 1):
            command = choice(Point(rank, shape.extent)) if callable(choice) else choice
            command = BootstrapCommand() if command is None else command
            if not isinstance(command, BootstrapCommand):
                raise TypeError(f"bootstrap_command must give a BootstrapCommand, not {command!r}")
            command = dataclasses.replace(command, program=command.program or self.hosts._python)
            if switch.active:
                command = command.with_env(switch.active.trace_sink.environment())
            if aliases.is_installed():
                command = command.with_env({aliases.VARIABLE: "1"})
            programs.append(command._to_proto(binds[rank % per_host] if binds else {}))
        return programs


class SpawnOptions(NamedTuple):
    """How a proc mesh begins and what its failures lead to, wherever it runs."""

    bootstrap: Callable[[], object] | None
    name: str | None
    restart: Restart | None
    on_failure: FailureCallback | None
    post_mortem: bool = False

    def check(self) -> None:
        """Raise `TypeError` for an argument of the wrong kind."""
        for argument, function in (("bootstrap", self.bootstrap), ("on_failure", self.on_failure)):
            if function is not None and not callable(function):
                raise TypeError(f"{argument} must be a function, not {function!r}")
        if not isinstance(self.restart, Restart | None):
            raise TypeError(f"restart must be a Restart, not {self.restart!r}")


def start_procs(
    job: str, shape: Shape, provision: Future[Provision], conduct: SpawnOptions
) -> ProcMesh:
    """Register a proc mesh now, and place it as soon as `provision` is done."""
    conduct.check()
    here = scope_in(job)
    ctx, is_known = here.ctx, provision.done() and not provision.exception()
    request = AllocateRequest(
        owner=here.owner,
        name="" if conduct.name is None else lifecycle.check_name(conduct.name),
        shape=shape_to_proto(shape),
        post_mortem=conduct.post_mortem,
        restart=conduct.restart._to_proto() if conduct.restart else None,
        placement=provision.get()._placement(shape, ctx) if is_known else None,
    )
    patching.publish(ctx)
    bootstrap = codec.encode(conduct.bootstrap, "the bootstrap") if conduct.bootstrap else None

    def ask(key: int, rest: list[Piece]) -> Awaitable[AllocateResponse]:
        whole = AllocateRequest(staged=key, bootstrap=rest)
        whole.MergeFrom(request)
        return ctx.proc.coordinator.allocation.Allocate(whole)

    with here.owned.registering:
        mesh = lifecycle.register(ctx, bootstrap, {}, ask).mesh
        here.owned.adopt(mesh, conduct.on_failure)
    if not is_known:
        provision._on_done(lambda: _place(ctx, mesh, shape, provision))
    hosts = mapped(provision, lambda found: found.hosts)
    procs = ProcMesh(ProcMeshInfo(job, mesh, len(shape), hosts), shape)
    spawn_callbacks.announce(procs)
    return procs


def _place(ctx: ProcContext, mesh: int, shape: Shape, provision: Future[Provision]) -> None:
    """Tell the coordinator of the hosts or, if there are none or it refuses them, of the error."""
    services = ctx.proc.coordinator

    def place(request: PlaceRequest) -> None:
        ctx.run(lambda: services.allocation.Place(request))

    try:
        place(PlaceRequest(mesh=mesh, placement=provision.get()._placement(shape, ctx)))
    except Exception as error:
        with contextlib.suppress(RefusedError, ConnectionError):  # The mesh or the job has ended.
            place(PlaceRequest(mesh=mesh, error=headline_of(error)))
