"""The handle to a mesh of actors."""

import inspect
import pickle
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, Self

from mesh_api.v1.common_pb2 import Piece
from mesh_api.v1.spawn_pb2 import SpawnActorsRequest, SpawnActorsResponse, StopActorsRequest
from mesh_client.actors.actor import CLASS_KEY, interface_of
from mesh_client.calls import scatter
from mesh_client.calls.actor_ref import ActorMeshInfo, ActorRef
from mesh_client.calls.endpoint import Endpoint
from mesh_client.calls.future import Future, with_source
from mesh_client.calls.interface import Propagate, check_propagate
from mesh_client.calls.mesh_waits import PendingStart
from mesh_client.calls.scope import scope_in
from mesh_client.calls.sender import EndpointSender, SpecialArgumentError
from mesh_client.meshes import lifecycle, patching
from mesh_server.model import failures
from mesh_server.model.shape import Shape
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport import codec


class ActorMesh(lifecycle.MeshHandle):
    """Actors of one class, one on each proc of a mesh. Each endpoint is an attribute.

    Get one from `ProcMesh.spawn`. The handle can be sent to any proc, and dropping it stops
    nothing. An endpoint named like a method of this class hides that method, which can still be
    called as in `ActorMesh.stop(mesh)`.

    Example:
        trainers = procs.spawn("trainers", Trainer)
        trainers.slice(gpus=0).save.call_one("model.pt").get()
    """

    def __init__(self, info: ActorMeshInfo, shape: Shape) -> None:
        self._shape = shape
        self._actors = ActorRef(info, shape)
        for name in _METHODS.intersection(info.interface.methods):
            if info.interface.methods[name].options:
                self.__getattr__(name)

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._actors.info, shape)

    @property
    def initialized(self) -> Future[None]:
        """A future for the end of the constructors. It raises `SupervisionError` if one failed."""
        info = self._actors.info
        here = scope_in(info.job)
        ready = lifecycle.ready(here.ctx, info.mesh, self._shape, None)
        if here.actor is None:
            return ready
        return with_source(ready, PendingStart(self._actors.target(here.ctx)))

    def stop(
        self, reason: str = "stop() was called", *, timeout: float | None = None
    ) -> Future[None]:
        """Let the actors finish their work, stop what they own, and run their `__cleanup__`.

        Args:
            reason: What later callers are told, in a `StoppedError`.
            timeout: The most seconds to wait for any one message, and for a cleanup. What is
                dropped is named on stderr. By default it is 10 minutes, and dropping is an error.

        Raises:
            RuntimeError: This is a slice. Only a whole mesh can be stopped.
        """
        info, patience = self._actors.info, lifecycle.patience_for(timeout)
        if len(self._shape) != len(info.whole):
            raise RuntimeError(f"only the whole of {info.name!r} can be stopped, not a slice")
        here, reason = scope_in(info.job), failures.printable(reason)
        ctx = here.ctx
        target, ending = self._actors.target(ctx), failures.stopped(info.name, reason)
        if ctx.proc.id.mesh != info.proc_mesh:
            ctx.router.refuse_later_messages(target, ending)  # Or their own sends would fail too.

        async def stop() -> None:
            sender = await lifecycle.late_sender(ctx, {info.proc_mesh: self._shape})
            if ctx.proc.closed:
                return
            request = StopActorsRequest(
                mesh=info.mesh, reason=reason, patience=patience, sender=sender
            )
            response = await ctx.proc.coordinator.spawn.StopActors(request)
            if response.abandoned:
                ctx.router.routes.on_abandoned(target, ending)

        return lifecycle.start_stop(here, stop, target)

    def __getattr__(self, name: str) -> Any:
        if name == "_actors":
            raise AttributeError(name)
        interface = self._actors.info.interface
        method = interface.methods.get(name)
        if method is None:
            raise AttributeError(f"{interface.class_name} has no endpoint {name!r}")
        if method.options is None:
            return PlainMethod(self._actors, name)
        sender = EndpointSender(self._actors, name, method.options.response_port)
        return self.__dict__.setdefault(name, Endpoint(sender))

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._actors.info.interface.endpoints})

    def _key(self) -> tuple[str, int, Shape]:
        return self._actors.info.job, self._actors.info.mesh, self._shape

    def __reduce__(self) -> tuple[object, ...]:
        return ActorMesh, (self._actors.info, self._shape)

    def __repr__(self) -> str:
        info = self._actors.info
        return f"ActorMesh({info.name!r}, {info.interface.class_name}, {self._shape.extent})"


_PROPERTIES = frozenset(
    {"initialized", "sizes", "extent", "_actors", "_shape", "_with_shape", "_key"}
)
_METHODS = frozenset(name for name in dir(ActorMesh) if not name.startswith("_")) - _PROPERTIES


class PlainMethod:
    """A method of an actor that is not marked as an endpoint."""

    def __init__(self, actors: ActorRef, name: str) -> None:
        self._actors = actors
        self._name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse, since the method lives in another proc."""
        raise RuntimeError(self._advice())

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name if name.startswith("_") else self._advice())

    def _advice(self) -> str:
        method = f"{self._actors.info.interface.class_name}.{self._name}"
        return f"{method} is not an endpoint; mark it with @endpoint, or use as_endpoint"


def as_endpoint(
    method: Callable[..., Any], *, propagate: Propagate = None, explicit_response_port: bool = False
) -> Endpoint[..., Any, Any]:
    """Return an endpoint for a method of an actor mesh that is not marked as one.

    The keyword arguments are those of `endpoint`.

    Example:
        as_endpoint(trainers.peek).call().get()
    """
    if isinstance(method, Endpoint):
        return method
    if not isinstance(method, PlainMethod):
        raise ValueError(f"as_endpoint takes a method of an actor mesh, not {method!r}")
    sender = EndpointSender(method._actors, method._name, explicit_response_port)  # noqa: SLF001
    return Endpoint(sender, check_propagate(propagate))


def actors_of(mesh: ActorMesh) -> ActorRef:
    """Return what a handle refers to, for features. An attribute could clash with an endpoint."""
    return mesh._actors  # noqa: SLF001 (this module's class)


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
    """Check a spawn, register it with the coordinator, and return without waiting for the actors.

    With `shared`, the job has one actor of this name, which is spawned only if it is not there yet.
    """
    here, real = scope_in(job), cls
    patching.publish(here.ctx)
    patches = patching.known(here.ctx)
    cls = patching.stand_in(real, patches)
    interface = interface_of(cls)
    if hidden := sorted(_PROPERTIES & interface.endpoints):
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
        interface=pickle.dumps(interface),
    )
    (args, kwargs), items = scatter.split(*arguments, shape.extent)
    try:
        constructor = codec.encode_constructor(args, {**kwargs, CLASS_KEY: cls})
    except TypeError as error:
        if not isinstance(error.__cause__, SpecialArgumentError):
            raise
        planned = ActorRef(ActorMeshInfo(job, proc_mesh, 0, name, shape, interface, procs), shape)
        asked = job, proc_mesh, shape, name, real, arguments
        actors = error.__cause__.respawn(
            planned, lambda: actors_of(spawn_actors(*asked, shared=shared, procs=procs))
        )
        return ActorMesh(actors.info, shape)

    def ask(key: int, rest: list[Piece]) -> Awaitable[SpawnActorsResponse]:
        whole = SpawnActorsRequest(staged=key, constructor=rest)
        whole.MergeFrom(request)
        return here.ctx.proc.coordinator.spawn.SpawnActors(whole)

    own = dict(zip(shape.ndslice, items, strict=False))
    response = lifecycle.register(here.ctx, constructor, own, ask)
    if response.HasField("patches"):  # This proc's copy was stale, so nothing was spawned.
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
