"""The attributes of spans, log records and metrics."""

import threading

from mesh_client.calls import scope
from mesh_server.model.ids import CONTROLLER

PROC = "actormesh.proc"
ACTOR = "actormesh.actor"
RANK = "actormesh.rank"
MESH = "actormesh.mesh"
ENDPOINT = "actormesh.endpoint"
OUTCOME = "actormesh.outcome"
THREAD = "thread.name"


def location() -> dict[str, str | int]:
    """Return the labels that name the running code's proc, and its actor or else its thread."""
    here = scope.current.get() or scope.outermost
    labels: dict[str, str | int] = {PROC: _proc_name(here.ctx) if here else "controller"}
    if here and (actor := here.actor):
        rank = actor.shape.ndslice.index(here.ctx.proc.id.rank)
        return labels | {ACTOR: f"{actor.name}.{actor.mesh}[{rank}]", RANK: rank}
    return labels | {THREAD: threading.current_thread().name}


def _proc_name(ctx: scope.ProcContext) -> str:
    """Return a name that no other proc of the job has, nor this one before a restart."""
    me, place = ctx.proc.id, ctx.proc.place
    if me == CONTROLLER:
        return "controller"
    restart = f", restart {place.restarts}" if place.restarts else ""
    return f"{place.mesh_name}.{me.mesh}[{me.rank}] on {place.host_name}{restart}"
