"""The handle to a mesh of machines."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from mesh_api.v1.allocation_pb2 import AllocateRequest, Placement, Program
from mesh_client import lifetime
from mesh_client.future import Future, finished
from mesh_client.launching import BootstrapCommand, Restart, surroundings
from mesh_client.mesh import Mesh
from mesh_client.proc_mesh import ProcMesh, Whole
from mesh_client.scope import FailureCallback, scope_in
from mesh_server.model.extent import Point
from mesh_server.model.limits import MAX_PROCS_PER_HOST
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport import codec

CommandChoice = BootstrapCommand | Callable[[Point], BootstrapCommand]


class HostMesh(Mesh, lifetime.Startable):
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
        """Gives True when the hosts are ready."""
        return finished(True)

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
    ) -> ProcMesh:
        """Start procs with the dimensions `per_host` on each host, and return at once.

        `bootstrap`, sync or async, runs in each proc before any actor. `proc_bind` has an entry
        for each proc of a host, such as `{"cpus": "0-3"}`. `bootstrap_command` may be a function
        of the proc's `Point`. `restart` has failed procs replaced, and `on_failure` handles a
        failure by returning something truthy.
        """
        each = Shape.from_sizes({} if per_host is None else per_host)
        if len(each) > MAX_PROCS_PER_HOST:
            raise ValueError(
                f"{each.extent} is past the limit of {MAX_PROCS_PER_HOST} procs a host"
            )
        if twice := [label for label in each.labels if label in self._shape.extent]:
            raise ValueError(f"the hosts already have the dimension {twice[0]!r}")
        for argument, function in (("bootstrap", bootstrap), ("on_failure", on_failure)):
            if function is not None and not callable(function):
                raise TypeError(f"{argument} must be a function, not {function!r}")
        shape = Shape.from_sizes({**self._shape.extent, **each.extent})
        here = scope_in(self._job)
        request = AllocateRequest(
            owner=here.owner,
            name="" if name is None else lifetime.check_name(name),
            shape=shape_to_proto(shape),
            restart=restart._to_proto() if restart else None,
            placement=Placement(
                hosts=[self._ids[index] for index in self._shape.ndslice],
                programs=self._programs(shape, len(each), proc_bind, bootstrap_command),
                surroundings=surroundings(here.home.proc.place.host),
                preload_torch="torch" in sys.modules,
            ),
        )
        pieces = lifetime.pieces_of(codec.encode(bootstrap, "the bootstrap")) if bootstrap else []
        services = here.home.proc.services

        async def register() -> int:
            request.staged, rest = await services.stage(pieces)
            request.bootstrap.extend(rest)
            return (await services.allocation.Allocate(request)).mesh

        with here.estate.registering:
            mesh = services.start(register).result()
            here.estate.adopt(mesh, on_failure)
        return ProcMesh(Whole(self._job, mesh, len(shape), self), shape)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, HostMesh) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"HostMesh({self._shape.extent})"

    def _key(self) -> tuple[object, ...]:
        return self._job, self._shape.extent, *(self._ids[index] for index in self._shape.ndslice)

    def _programs(
        self,
        shape: Shape,
        per_host: int,
        binds: Sequence[Mapping[str, str]] | None,
        choice: CommandChoice | None,
    ) -> list[Program]:
        if binds is not None and len(binds) != per_host:
            raise ValueError(f"proc_bind has {len(binds)} entries for {per_host} procs a host")
        programs = []
        for rank in range(len(shape) if binds or callable(choice) else 1):
            command = choice(Point(rank, shape.extent)) if callable(choice) else choice
            command = BootstrapCommand() if command is None else command
            if not isinstance(command, BootstrapCommand):
                raise TypeError(f"bootstrap_command must give a BootstrapCommand, not {command!r}")
            command = dataclasses.replace(command, program=command.program or self._python)
            programs.append(command._to_proto(binds[rank % per_host] if binds else {}))
        return programs
