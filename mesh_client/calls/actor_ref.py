"""What a handle holds in order to reach its actors. It has no address and no user code."""

from typing import NamedTuple

from mesh_client.calls.interface import Interface
from mesh_client.calls.scope import ProcContext
from mesh_server.agent.routes import Target
from mesh_server.model.shape import Shape


class ActorMeshInfo(NamedTuple):
    """What all the slices of an actor mesh share."""

    job: str
    proc_mesh: int
    mesh: int
    name: str
    whole: Shape
    """The proc ranks of the whole actor mesh."""
    interface: Interface
    procs: int = 1
    """The size of the whole proc mesh."""


class ActorRef:
    """Some ranks of an actor mesh. It caches the router's target for the proc that last used it."""

    __slots__ = ("_cached", "info", "shape")

    def __init__(self, info: ActorMeshInfo, shape: Shape) -> None:
        self.info = info
        self.shape = shape
        self._cached: tuple[ProcContext, Target] | None = None

    def target(self, ctx: ProcContext) -> Target:
        """Return the target by which the proc of `ctx` reaches these ranks."""
        cached = self._cached
        if cached is None or cached[0] is not ctx:
            info = self.info
            target = ctx.router.target(info.proc_mesh, info.mesh, self.shape, info.whole)
            self._cached = cached = ctx, target
        return cached[1]

    def __reduce__(self) -> tuple[object, ...]:
        return ActorRef, (self.info, self.shape)
