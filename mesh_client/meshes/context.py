"""Where the running code is: its host, its proc, its actor and its message."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from mesh_client.actors.actor import Actor
from mesh_client.calls.future import Future, finished, mapped
from mesh_client.calls.scope import ProcContext, Scope, here
from mesh_client.meshes.actor_mesh import spawn_actors
from mesh_client.meshes.hosts_and_procs import HostMesh, ProcMesh
from mesh_client.meshes.placement import HostSet, ProcMeshInfo
from mesh_server.model.extent import Point
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_from_proto

A = TypeVar("A", bound=Actor)


class ActorInstance:
    """The running actor. Outside any actor, it stands for the proc itself."""

    def __init__(self, scope: Scope) -> None:
        self._ctx = scope.ctx
        self._actor = actor = scope.actor
        self._shape = actor.shape if actor else shape_from_proto(scope.ctx.proc.place.shape)

    @property
    def actor_id(self) -> str:
        """A name that no other actor of the job has."""
        proc, actor = self._ctx.proc, self._actor
        name, mesh = (actor.name, actor.mesh) if actor else (proc.place.mesh_name, proc.id.mesh)
        return f"{name}.{mesh}[{self.rank.rank}]"

    @property
    def rank(self) -> Point:
        """Its position in the mesh that it was spawned as."""
        return self._shape.point_of(self._ctx.proc.id.rank)

    @property
    def generation(self) -> int:
        """How many times it has been replaced. Zero in its first life."""
        return self._actor.generation if self._actor else self._ctx.proc.place.restarts

    @property
    def proc(self) -> ProcMesh:
        """Its own proc, as a mesh with no dimensions."""
        return ProcMesh(_own_proc_mesh(self._ctx), Shape.single(self._ctx.proc.id.rank))

    @property
    def proc_mesh(self) -> ProcMesh:
        """The procs that its mesh was spawned on."""
        return ProcMesh(_own_proc_mesh(self._ctx), self._shape)

    @property
    def host_address(self) -> str:
        """The IP address at which the other hosts of the job reach its host."""
        return self._ctx.proc.place.host_address

    def abort(self, reason: str | None = None) -> None:
        """Fail this actor on purpose. Its owner gets a `MeshFailure` that gives `reason`.

        It returns, and the running endpoint has a second to reply. No later message runs. Any
        thread may call it.

        Raises:
            RuntimeError: This stands for the script or a proc, and not for an actor.

        Example:
            context().actor_instance.abort("the loss is NaN")
        """
        if self._actor is None:
            raise RuntimeError("only an actor can abort, and this code runs outside any")
        self._actor.abort("no reason was given" if reason is None else str(reason))

    def __repr__(self) -> str:
        return f"ActorInstance({self.actor_id})"


class Context:
    """The actor and the message that the running code belongs to. Get it from `context()`."""

    def __init__(self, scope: Scope) -> None:
        self._message = scope.message
        self._rank = scope.ctx.proc.id.rank
        self.actor_instance = ActorInstance(scope)
        """The running actor."""

    @property
    def message_rank(self) -> Point:
        """The actor's position in the slice that the message was sent to."""
        if self._message is None:
            return self.actor_instance.rank
        return shape_from_proto(self._message.frame.ranks).point_of(self._rank)


def _own_proc_mesh(ctx: ProcContext) -> ProcMeshInfo:
    place = ctx.proc.place
    return describe_procs(ctx.job, ctx.proc.id.mesh, shape_from_proto(place.shape), place.hosts)


def describe_procs(job: str, mesh: int, shape: Shape, ids: Sequence[int]) -> ProcMeshInfo:
    """Describe a proc mesh on the hosts `ids`. Its leading dimensions are taken to be theirs."""
    if not ids:
        return ProcMeshInfo(job, mesh, len(shape), None)
    hosts: dict[str, int] = {}
    for label, size in shape.extent.items():
        if math.prod(hosts.values()) >= len(ids) and label != "hosts":
            break
        hosts[label] = size
    if math.prod(hosts.values()) != len(ids):
        hosts = {"hosts": len(ids)}
    host_set = HostSet(job, list(ids), Shape.from_sizes(hosts))
    return ProcMeshInfo(job, mesh, len(shape), finished(host_set))


def context() -> Context:
    """Return the context of the running code. In a script, the first use starts the job."""
    return Context(here())


def this_host() -> HostMesh:
    """Return the machine that this code runs on, as a mesh with no dimensions."""
    ctx = here().ctx
    return HostMesh(HostSet(ctx.job, [ctx.proc.place.host], Shape.unity()))


def this_proc() -> ProcMesh:
    """Return the proc that this code runs in, as a mesh with no dimensions."""
    return context().actor_instance.proc


def current_rank() -> Point:
    """Return this actor's position in the slice that the current message was sent to.

    Example:
        point = current_rank()  # point.rank is its number, and point["gpus"] a coordinate.
    """
    return context().message_rank


def current_size() -> dict[str, int]:
    """Return the sizes of the slice that the current message was sent to."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    """Return a name for the running actor that no other actor of the job has."""
    return context().actor_instance.actor_id


def get_or_spawn_controller(name: str, Class: type[A], /, *args: Any, **kwargs: Any) -> Future[A]:
    """Return a future of the job's one actor of this name, which any proc can ask for.

    The first caller spawns it in the script's proc, as `Class(*args, **kwargs)`. The job owns it:
    if it fails, later callers get the error, and the job goes on.

    Example:
        registry = get_or_spawn_controller("registry", Registry).get()
    """
    job, shape = here().ctx.job, Shape.unity()
    actor = spawn_actors(job, CONTROLLER.mesh, shape, name, Class, (args, kwargs), shared=True)
    return mapped(actor.initialized, lambda _: cast(A, actor))
