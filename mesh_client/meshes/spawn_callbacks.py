"""Lets tools follow the proc meshes that this process spawns."""

import logging
from collections.abc import Callable

from mesh_client.calls import scope
from mesh_client.meshes.hosts_and_procs import ProcMesh, on_spawn
from mesh_server.agent.routes import Route

_log = logging.getLogger("actormesh")

_callbacks: list[Callable[[ProcMesh], object]] = []
_spawned: dict[ProcMesh, Route] = {}


def register_proc_mesh_spawn_callback(callback: Callable[[ProcMesh], object]) -> None:
    """Call `callback` with each proc mesh that this process spawns, before the spawn returns.

    What it raises is logged, and the spawn goes on.
    """
    if not callable(callback):
        raise TypeError(f"the callback must be a function, not {callback!r}")
    _callbacks.append(callback)


def unregister_proc_mesh_spawn_callback(callback: Callable[[ProcMesh], object]) -> None:
    """Stop calling `callback`. `ValueError` if it is not registered."""
    if callback not in _callbacks:
        raise ValueError(f"{callback!r} is not a registered callback")
    _callbacks.remove(callback)


def get_active_proc_meshes() -> list[ProcMesh]:
    """Return the proc meshes that this process has spawned and that have not been stopped."""
    _forget_ended()
    return list(_spawned)


@on_spawn.register
def _announce(procs: ProcMesh) -> None:
    """Record a new mesh, and tell the callbacks of it."""
    _forget_ended()
    _spawned[procs] = scope.scope_in(procs.info.job).ctx.router.routes.get(procs.info.mesh)
    for callback in list(_callbacks):
        try:
            callback(procs)
        except Exception:
            _log.exception("the spawn callback %r raised", callback)


def _forget_ended() -> None:
    for procs, route in _spawned.copy().items():
        if route.ended or procs.info.stop_reason is not None:
            _spawned.pop(procs, None)
