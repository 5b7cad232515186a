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
from mesh_client import aliasing, launching, lifetime, patching, spawn_callbacks
from mesh_client.future import Future, mapped
from mesh_client.launching import BootstrapCommand, Restart, surroundings
from mesh_client.procs import ProcMesh, Whole
from mesh_client.raised import headline_of
from mesh_client.scope import FailureCallback, Home, scope_in
from mesh_client.telemetry import switch
from mesh_server.model import descriptors
from mesh_server.model.errors import RefusedError
from mesh_server.model.extent import Point
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport import codec

if TYPE_CHECKING:
    from mesh_client.host_mesh import HostMesh

CommandChoice = BootstrapCommand | Callable[[Point], BootstrapCommand]


@dataclass(frozen=True)
class Provision:
    """What an allocator provides. The ranks are divided among `hosts` in equal blocks.

    `command` and `proc_bind` are the `bootstrap_command` and `proc_bind` of `spawn_procs`.
    """

    hosts: "HostMesh"
    command: CommandChoice | None = None
    proc_bind: Sequence[Mapping[str, str]] | None = None

    def _placement(self, shape: Shape, home: Home) -> Placement:
        if self.hosts._job != home.job:
            raise ValueError("the hosts that the allocator provided belong to another job")
        hosts = self.hosts._hosts()
        if near := len(shape) // len(hosts) * hosts.count(home.proc.place.host):
            descriptors.require(near, "this process", "to call the new procs")
        return Placement(
            hosts=hosts,
            programs=self._programs(shape, home),
            surroundings=surroundings(home.proc.place.host),
            preload_torch=launching.uses_torch(),
        )

    def _programs(self, shape: Shape, home: Home) -> list[Program]:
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
                command = command.with_env(switch.active.home_line.environment())
            if aliasing.is_installed():
                command = command.with_env({aliasing.VARIABLE: "1"})
            programs.append(command._to_proto(binds[rank % per_host] if binds else {}))
        return programs


class Conduct(NamedTuple):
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


def start_procs(job: str, shape: Shape, provision: Future[Provision], conduct: Conduct) -> ProcMesh:
    """Register a proc mesh now, and place it as soon as `provision` is done."""
    conduct.check()
    here = scope_in(job)
    home, is_known = here.home, provision.done() and not provision.exception()
    request = AllocateRequest(
        owner=here.owner,
        name="" if conduct.name is None else lifetime.check_name(conduct.name),
        shape=shape_to_proto(shape),
        post_mortem=conduct.post_mortem,
        restart=conduct.restart._to_proto() if conduct.restart else None,
        placement=provision.get()._placement(shape, home) if is_known else None,
    )
    patching.publish(home)
    bootstrap = codec.encode(conduct.bootstrap, "the bootstrap") if conduct.bootstrap else None

    def ask(key: int, rest: list[Piece]) -> Awaitable[AllocateResponse]:
        whole = AllocateRequest(staged=key, bootstrap=rest)
        whole.MergeFrom(request)
        return home.proc.services.allocation.Allocate(whole)

    with here.estate.registering:
        mesh = lifetime.register(home, bootstrap, {}, ask).mesh
        here.estate.adopt(mesh, conduct.on_failure)
    if not is_known:
        provision._on_done(lambda: _place(home, mesh, shape, provision))
    hosts = mapped(provision, lambda found: found.hosts)
    procs = ProcMesh(Whole(job, mesh, len(shape), hosts), shape)
    spawn_callbacks.announce(procs)
    return procs


def _place(home: Home, mesh: int, shape: Shape, provision: Future[Provision]) -> None:
    """Tell the coordinator of the hosts or, if there are none or it refuses them, of the error."""
    services = home.proc.services

    def place(request: PlaceRequest) -> None:
        home.run(lambda: services.allocation.Place(request))

    try:
        place(PlaceRequest(mesh=mesh, placement=provision.get()._placement(shape, home)))
    except Exception as error:
        with contextlib.suppress(RefusedError, ConnectionError):  # The mesh or the job has ended.
            place(PlaceRequest(mesh=mesh, error=headline_of(error)))
