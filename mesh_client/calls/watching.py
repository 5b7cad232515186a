"""Tells a feature when an actor or a proc that holds something of its has ended."""

from mesh_api.v1.endpoints_pb2 import Frame
from mesh_client.calls.future import Future, Promise
from mesh_client.calls.scope import ProcContext
from mesh_server.agent.pending_calls import PendingCall
from mesh_server.model.ids import ProcId
from mesh_server.model.shape import Shape
from mesh_server.transport import waiting
from mesh_server.transport.bulk.segments import Segment

_RETRY_SECONDS = 1.0


def end_of(ctx: ProcContext, proc: ProcId, actor_mesh: int = 0) -> Future[None]:
    """Return a future that is done once an actor has stopped or failed, or its proc has ended.

    It is about that one generation of the proc, and never about a replacement. With no
    `actor_mesh`, it is about the proc alone. Any thread may call.
    """
    watch = _Watch(ctx, proc, actor_mesh)
    ctx.proc.loop.call_soon_threadsafe(watch.begin)
    return watch.ended


class _Watch(PendingCall):
    """A call that is never answered, and so ends only with its actor. It runs on the I/O loop."""

    def __init__(self, ctx: ProcContext, proc: ProcId, actor_mesh: int) -> None:
        super().__init__(ctx.router.target(proc.mesh, actor_mesh, Shape.single(proc.rank)))
        self.ended: Promise[None] = Promise()
        self._ctx = ctx
        self._proc = proc

    def begin(self) -> None:
        """Start to watch, once this proc's view of the mesh has caught up with that generation."""
        router, view = self._ctx.router, self.target.route.view
        known = view.proc(self._proc.rank).generation
        if view.ended or known > self._proc.generation:
            self.ended.settle(lambda: None)
        elif view.is_placed and known == self._proc.generation:
            self.waiting.add(self._proc.rank)
            router.watch(self)
        else:
            router.routes.listeners.append(self._on_routes_changed)

    def on_reply(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        failure, view = frame.failure, self.target.route.view
        if failure.id or failure.HasField("stop_reason") or self.target.lost_ranks(view):
            self.ended.settle(lambda: None)
        else:  # Only its link has stalled.
            self._ctx.proc.loop.call_later(_RETRY_SECONDS, self.begin)

    def _on_routes_changed(self) -> None:
        self._ctx.proc.loop.call_soon_threadsafe(self._begin_again)

    def _begin_again(self) -> None:
        if self._on_routes_changed in (listeners := self._ctx.router.routes.listeners):
            waiting.unlisten(listeners, self._on_routes_changed)
            self.begin()
