"""The handle to a mesh of actors."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Self

from mesh_api.v1.common_pb2 import Patience, Piece
from mesh_api.v1.spawn_pb2 import SpawnActorsRequest, SpawnActorsResponse, StopActorsRequest
from mesh_client.actors.actor import CLASS_KEY, Propagate, check_propagate, interface_of
from mesh_client.calls import scatter
from mesh_client.calls.endpoint import ActorMeshInfo, ActorRef, Endpoint
from mesh_client.calls.future import Future, following
from mesh_client.calls.scope import scope_in
from mesh_client.meshes import lifecycle, patching
from mesh_server.model import failures
from mesh_server.model.limits import STOP_SECONDS
from mesh_server.model.mesh import Mesh
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport import codec


class ActorMesh(Mesh, lifecycle.Startable):
    """Actors of one class, one on each proc of a mesh. Each endpoint is an attribute.

    An endpoint hides a method of the same name, which `ActorMesh.stop(mesh)` and the like still
    reach. Dropping a handle stops nothing, and a handle can be sent to any proc.
    """

    def __init__(self, address: ActorMeshInfo, shape: Shape) -> None:
        self._shape = shape
        self._reach = ActorRef(address, shape)
        for name in _METHODS.intersection(address.interface.methods):
            if address.interface.methods[name].mark:
                self.__getattr__(name)

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._reach.address, shape)

    @property
    def initialized(self) -> Future[None]:
        """Finishes when the constructors have returned, or raises `SupervisionError`."""
        address = self._reach.address
        return lifecycle.ready(scope_in(address.job).ctx, address.mesh, self._shape, None)

    def stop(
        self, reason: str = "stop() was called", *, timeout: float = STOP_SECONDS
    ) -> Future[None]:
        """Let the actors finish their mailboxes, stop what they own, and run their `__cleanup__`.

        An actor gets `timeout` seconds for each message and for its cleanup. Only a whole mesh
        can be stopped, or `RuntimeError`.
        """
        address, patience = self._reach.address, lifecycle.patience_for(timeout)
        if len(self._shape) != len(address.whole):
            raise RuntimeError(f"only the whole of {address.name!r} can be stopped, not a slice")
        ctx, reason = scope_in(address.job).ctx, failures.printable(reason)
        target, ending = self._reach.target(ctx), failures.stopped(address.name, reason)
        ctx.router.retire(target, ending)

        async def ask(patience: Patience) -> None:
            request = StopActorsRequest(mesh=address.mesh, reason=reason, patience=patience)
            response = await ctx.proc.coordinator.spawn.StopActors(request)
            if response.abandoned:
                ctx.router.on_abandoned(target, ending)

        work = ctx.proc.coordinator.start(
            lambda: lifecycle.stop_in_order(ctx, {address.proc_mesh: self._shape}, patience, ask)
        )
        return following(work, lambda _: None)

    def __getattr__(self, name: str) -> Any:
        if name == "_reach":
            raise AttributeError(name)
        interface = self._reach.address.interface
        method = interface.methods.get(name)
        if method is None:
            raise AttributeError(f"{interface.class_name} has no endpoint {name!r}")
        if method.mark is None:
            return PlainMethod(self._reach, name)
        return self.__dict__.setdefault(
            name, Endpoint(self._reach, name, method.mark.response_port)
        )

    def __dir__(self) -> list[str]:
        methods = self._reach.address.interface.methods
        return sorted({*super().__dir__(), *(name for name in methods if methods[name].mark)})

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, ActorMesh) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[str, int, Shape]:
        return self._reach.address.job, self._reach.address.mesh, self._shape

    def __reduce__(self) -> tuple[object, ...]:
        return ActorMesh, (self._reach.address, self._shape)

    def __repr__(self) -> str:
        address = self._reach.address
        return f"ActorMesh({address.name!r}, {address.interface.class_name}, {self._shape.extent})"


_PROPERTIES = frozenset(
    {"initialized", "sizes", "extent", "_reach", "_shape", "_with_shape", "_key"}
)
_METHODS = frozenset(name for name in dir(ActorMesh) if not name.startswith("_")) - _PROPERTIES


class PlainMethod:
    """A method of an actor that is not marked as an endpoint."""

    def __init__(self, reach: ActorRef, name: str) -> None:
        self._reach = reach
        self._name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse, since the method lives in another proc."""
        raise RuntimeError(self._advice())

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name if name.startswith("_") else self._advice())

    def _advice(self) -> str:
        method = f"{self._reach.address.interface.class_name}.{self._name}"
        return f"{method} is not an endpoint; mark it with @endpoint, or use as_endpoint"


def as_endpoint(
    method: Callable[..., Any], *, propagate: Propagate = None, explicit_response_port: bool = False
) -> Endpoint[..., Any, Any]:
    """Return an endpoint for a method that is not marked as one, as in `as_endpoint(mesh.peek)`."""
    if isinstance(method, Endpoint):
        return method
    if not isinstance(method, PlainMethod):
        raise ValueError(f"as_endpoint takes a method of an actor mesh, not {method!r}")
    return Endpoint(
        method._reach, method._name, explicit_response_port, None, check_propagate(propagate)
    )


def spawn_actors(
    job: str,
    proc_mesh: int,
    shape: Shape,
    name: str,
    cls: type,
    arguments: scatter.Arguments,
    *,
    shared: bool = False,
    procs: int = 1,
) -> ActorMesh:
    """Check a spawn, register it with the coordinator, and return without waiting for it."""
    here, real = scope_in(job), cls
    patching.publish(here.ctx)
    patches = patching.known(here.ctx)
    cls = patching.stand_in(real, patches)
    interface = interface_of(cls)
    if hidden := [
        each for each in _PROPERTIES if each in interface.methods and interface.methods[each].mark
    ]:
        raise ValueError(
            f"{cls.__name__}.{hidden[0]} cannot be an endpoint: a mesh needs that name"
        )
    _check_constructor(cls, arguments)
    request = SpawnActorsRequest(
        owner=here.owner,
        name=lifecycle.check_name(name),
        proc_mesh=proc_mesh,
        ranks=shape_to_proto(shape),
        is_async=interface.is_async,
        shared=shared,
        patches_version=patches.version,
    )
    (args, kwargs), items = scatter.split(*arguments, len(shape))
    constructor = codec.encode_call(args, {**kwargs, CLASS_KEY: cls})

    def ask(key: int, rest: list[Piece]) -> Awaitable[SpawnActorsResponse]:
        whole = SpawnActorsRequest(staged=key, constructor=rest)
        whole.MergeFrom(request)
        return here.ctx.proc.coordinator.spawn.SpawnActors(whole)

    own = dict(zip(shape.ndslice, items, strict=False))
    response = lifecycle.register(here.ctx, constructor, own, ask)
    if response.HasField("patches"):
        patching.learn(here.ctx, response.patches)
        where = job, proc_mesh, shape
        return spawn_actors(*where, name, real, arguments, shared=shared, procs=procs)
    here.owned.proc_meshes.add(proc_mesh)
    return ActorMesh(
        ActorMeshInfo(job, proc_mesh, response.mesh, name, shape, interface, procs), shape
    )


def _check_constructor(cls: type, arguments: scatter.Arguments) -> None:
    args, kwargs = arguments
    try:
        inspect.signature(cls).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{cls.__name__}(): {error}") from None
