"""Waits until what a proc has sent has arrived, by sending a ping behind it."""

import asyncio
from collections.abc import Mapping

from mesh_api.v1.endpoints_pb2 import FRAME_KIND_PING, Frame
from mesh_server.agent.pending_calls import PendingCall
from mesh_server.agent.router import Router
from mesh_server.agent.routes import Route, Target
from mesh_server.model.shape import Shape
from mesh_server.transport import tasks
from mesh_server.transport.bulk.segments import Segment

_PING = Frame(kind=FRAME_KIND_PING, gather=True).SerializeToString()


async def flush(
    router: Router, meshes: Mapping[int, Shape | None] | None, timeout: float | None
) -> bool:
    """Wait until all that was sent to these ranks of proc meshes has arrived, or never will.

    None stands for all ranks, or all meshes. Returns False if `timeout` ran out first.
    """
    pings = [
        asyncio.ensure_future(_ping(router, route, meshes[route.mesh] if meshes else None))
        for route in router.routes.all()
        if route.sent > route.arrived and (meshes is None or route.mesh in meshes)
    ]
    if not pings:
        return True
    try:
        done, late = await asyncio.wait(pings, timeout=timeout)
    finally:
        for ping in pings:
            ping.cancel()
    await asyncio.gather(*done)
    return not late


async def _ping(router: Router, route: Route, ranks: Shape | None) -> None:
    sent, placed = route.sent, asyncio.get_running_loop().create_future()
    route.backlog.append(lambda: tasks.finish(placed))
    route.send_backlog()
    await placed
    if route.ended:
        return
    size = route.view.table.size
    ping = _Ping(Target(route, 0, ranks or Shape.from_sizes({"procs": size})))
    router.send(ping.target, _PING, (b"", None), ping)
    try:
        await ping.finished
        if len(ping.target.ranks) == size:
            route.arrived = max(route.arrived, sent)
    finally:
        router.calls.abandon(ping)


class _Ping(PendingCall):
    needs_all = False

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def on_reply(self, rank: int, frame: Frame, segment: Segment | None) -> None:
        if not self.waiting:
            tasks.finish(self.finished)
