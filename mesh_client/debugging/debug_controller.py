"""The debugger's sessions, for scripts."""

import builtins
from dataclasses import dataclass
from typing import cast

from mesh_api.v1.debugger_pb2 import DebuggerListRequest, Pause
from mesh_client.actors.actor import Actor, concurrent_endpoint
from mesh_client.calls.scope import here
from mesh_client.debugging.breakpoints import is_being_stopped
from mesh_client.meshes.actor_mesh import spawn_actors
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.shape import Shape

_WAIT_SECONDS = 0.25  # For each request, so that a wait does not hold up the end of the job.


@dataclass(frozen=True)
class DebugSessionInfo:
    """Where an actor is paused. In a post-mortem, `error` names the exception."""

    actor_name: str
    rank: int
    coords: dict[str, int]
    hostname: str
    function: str
    lineno: int
    error: str = ""


class DebugController(Actor):
    """The actor that `debug_controller()` returns."""

    @concurrent_endpoint
    async def list(self, print_output: bool = False) -> builtins.list[DebugSessionInfo]:
        """Return the paused actors by name and rank, and optionally print their table."""
        pauses = await _pauses(DebuggerListRequest())
        if print_output:
            from debugger.display import table  # It loads tabulate.

            print(table(pauses))
        return [_info(pause) for pause in pauses]

    @concurrent_endpoint
    async def wait_pending_session(self, count: int = 1) -> None:
        """Wait until at least `count` actors are paused. `ValueError` if it is negative."""
        if count < 0:
            raise ValueError(f"count must be zero or more, not {count}")
        request = DebuggerListRequest(at_least=count, timeout_seconds=_WAIT_SECONDS)
        actor = here().actor
        while len(await _pauses(request)) < count:
            if actor and is_being_stopped(actor):
                raise RuntimeError(f"the job ended before {count} actors had paused")


def debug_controller() -> DebugController:
    """Return the job's actor with the endpoints `list` and `wait_pending_session`.

    Example:
        debug_controller().wait_pending_session.call_one(2).get()
        paused = debug_controller().list.call_one().get()
    """
    job, name, kind = here().ctx.job, "debug_controller", DebugController
    actor = spawn_actors(job, CONTROLLER.mesh, Shape.unity(), name, kind, ((), {}), shared=True)
    return cast(DebugController, actor)


async def _pauses(request: DebuggerListRequest) -> list[Pause]:
    from mesh_api.v1.debugger_pb2_grpc import DebuggerStub  # Both load gRPC.
    from mesh_server.transport.grpc import rpc

    ctx = here().ctx

    async def ask() -> list[Pause]:
        async with rpc.local_channel(ctx.proc.job_dir.grpc_socket()) as channel:
            return list((await DebuggerStub(channel).List(request)).sessions)

    return await ctx.start(ask)


def _info(pause: Pause) -> DebugSessionInfo:
    coords = {name: pause.coordinates[name] for name in pause.dimensions}
    return DebugSessionInfo(
        pause.actor, pause.rank, coords, pause.host, pause.function, pause.line, pause.error
    )
