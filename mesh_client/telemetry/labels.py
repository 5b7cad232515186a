"""Says on each span and log record where it was made."""

import threading

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span, SpanProcessor

from mesh_client.calls import scope
from mesh_server.model.ids import CONTROLLER

PROC = "actormesh.proc"
ACTOR = "actormesh.actor"
RANK = "actormesh.rank"
MESH = "actormesh.mesh"
ENDPOINT = "actormesh.endpoint"
OUTCOME = "actormesh.outcome"
THREAD = "thread.name"


def whereabouts() -> dict[str, str | int]:
    """Name the proc of the running code, and its actor or else its thread."""
    here = scope.current.get() or scope.outermost
    labels: dict[str, str | int] = {PROC: proc_name(here.ctx) if here else "controller"}
    if here and (actor := here.actor):
        rank = actor.shape.ndslice.index(here.ctx.proc.id.rank)
        return labels | {ACTOR: f"{actor.name}.{actor.mesh}[{rank}]", RANK: rank}
    return labels | {THREAD: threading.current_thread().name}


def proc_name(ctx: scope.ProcContext) -> str:
    """Return a name that no other proc of the job has, nor another life of this one."""
    me, place = ctx.proc.id, ctx.proc.place
    if me == CONTROLLER:
        return "controller"
    life = f", restart {place.restarts}" if place.restarts else ""
    return f"{place.mesh_name}.{me.mesh}[{me.rank}] on {place.host_name}{life}"


class Labeller(SpanProcessor):
    """Labels every span, the user's too."""

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        """Add the labels."""
        span.set_attributes(whereabouts())
