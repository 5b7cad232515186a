"""Checks the arguments of `ProcMesh.logging_option`, and gives them to the coordinator."""

import math
import numbers

from mesh_api.v1.logs_pb2 import SetOptionsRequest
from mesh_client.calls.future import Future
from mesh_client.calls.scope import ProcContext


def set_options(
    ctx: ProcContext,
    mesh: int,
    stream_to_client: bool,
    aggregate_window_sec: float | None,
    level: int,
) -> Future[None]:
    """Return a future that finishes when the options of a proc mesh are in force."""
    if aggregate_window_sec is not None:
        _check_window(aggregate_window_sec, stream_to_client)
    if not isinstance(level, int):
        raise TypeError(f"level must be a number such as logging.INFO, not {level!r}")
    if not 0 <= level <= 255:
        raise ValueError(f"level must be from 0 to 255, not {level}")
    request = SetOptionsRequest(
        mesh=mesh,
        stream_to_client=bool(stream_to_client),
        window_seconds=aggregate_window_sec or 0,
        level=level,
    )
    coordinator = ctx.proc.coordinator

    async def set_in_turn() -> None:
        await coordinator.in_turn(mesh, lambda: coordinator.logs.SetOptions(request))

    return ctx.start(set_in_turn)


def _check_window(window: object, stream_to_client: bool) -> None:
    if not stream_to_client:
        raise ValueError(f"aggregate_window_sec={window!r} needs stream_to_client=True")
    if not isinstance(window, numbers.Real):
        raise TypeError(f"aggregate_window_sec must be a number of seconds or None, not {window!r}")
    if not 0 <= float(window) < math.inf:
        raise ValueError(f"aggregate_window_sec must be finite and not negative, not {window!r}")
