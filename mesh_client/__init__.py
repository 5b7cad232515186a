"""actormesh: start processes, put actors on them, and call whole meshes of actors at once."""

import sys as _sys
import typing as _typing

import mesh_server.transport  # noqa: F401 (it must set gRPC's variables before gRPC is imported)

# isort: split
from mesh_client.actors.actor import Actor, concurrent_endpoint, endpoint
from mesh_client.calls import features as _features
from mesh_client.calls.channel import Accumulator, Channel, send
from mesh_client.calls.endpoint import Endpoint
from mesh_client.calls.features import register_feature
from mesh_client.calls.future import Future
from mesh_client.calls.port import Port
from mesh_client.calls.receiver import PortReceiver
from mesh_client.calls.scatter import per_rank
from mesh_client.calls.stream import Stream
from mesh_client.controller.controller import shutdown_context
from mesh_client.controller.fault_hook import unhandled_fault_hook
from mesh_client.debugging.debug_controller import DebugSessionInfo, debug_controller
from mesh_client.errors import (
    ActorError,
    ChannelClosedError,
    MeshFailure,
    StoppedError,
    SupervisionError,
    UnpicklableError,
)
from mesh_client.meshes.actor_mesh import ActorMesh, as_endpoint
from mesh_client.meshes.allocation import (
    Allocator,
    AllocConstraints,
    AllocHandle,
    AllocSpec,
    Provision,
)
from mesh_client.meshes.allocators import (
    LocalAllocator,
    ProcessAllocator,
    RemoteAllocator,
    RemoteAllocInitializer,
    StaticRemoteAllocInitializer,
    local_proc_mesh,
    proc_mesh,
)
from mesh_client.meshes.attach import attach_to_workers, enable_transport, run_worker_loop_forever
from mesh_client.meshes.context import (
    ActorInstance,
    Context,
    context,
    current_actor_name,
    current_rank,
    current_size,
    get_or_spawn_controller,
    this_host,
    this_proc,
)
from mesh_client.meshes.hosts_and_procs import HostMesh, ProcMesh
from mesh_client.meshes.launch_options import BootstrapCommand, Restart, default_bootstrap_cmd
from mesh_client.meshes.monitor import MeshEvent, Monitor
from mesh_client.meshes.resources import HostResources
from mesh_client.meshes.spawn_callbacks import (
    get_active_proc_meshes,
    register_proc_mesh_spawn_callback,
    unregister_proc_mesh_spawn_callback,
)
from mesh_client.sim.allocator import SimAllocator, sim_proc_mesh
from mesh_client.telemetry import get_meter, get_tracer, span, traced
from mesh_client.value_mesh import ValueMesh
from mesh_client.workspace import CondaEnvironment, SyncResult, Workspace
from mesh_server.devices.current import proc_device
from mesh_server.model.extent import Extent, Point
from mesh_server.model.shape import Shape, Slice

if _typing.TYPE_CHECKING:
    from mesh_client.guest.api import Guest, connect
else:

    def __getattr__(name):
        """Load the guests' package when one of its names is first used."""
        if name not in ("Guest", "connect"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from mesh_client.guest import api

        return globals().setdefault(name, getattr(api, name))


# The core imports nothing that lies above it. These names are how it finds such code when needed.
_features.register_built_in(
    "mesh_client.debugging.breakpoints",
    "mesh_client.debugging.inspection",
    "mesh_client.debugging.sampling",
    "mesh_client.telemetry.api",
    "mesh_client.workspace.reload.reloader",
)
_features.provide(
    start_job="mesh_client.controller.controller:start_job",
    activate="mesh_client.tensor.activation:activate",
    rank_tensor="mesh_client.tensor.activation:rank_tensor",
    to_table="mesh_client.tensor.activation:to_table",
    rref="mesh_client.tensor.functions:rref",
    sync_workspace="mesh_client.workspace.syncing:start_sync",
    Workspace="mesh_client.workspace.api:Workspace",
)

# Pickles that earlier releases wrote, of events and of settings, name these modules.
_sys.modules.update(
    {
        "mesh_client.allocation": _sys.modules[AllocSpec.__module__],
        "mesh_client.debug_control": _sys.modules[DebugSessionInfo.__module__],
        "mesh_client.launching": _sys.modules[Restart.__module__],
        "mesh_client.monitor": _sys.modules[MeshEvent.__module__],
    }
)

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorInstance",
    "ActorMesh",
    "AllocConstraints",
    "AllocHandle",
    "AllocSpec",
    "Allocator",
    "BootstrapCommand",
    "Channel",
    "ChannelClosedError",
    "CondaEnvironment",
    "Context",
    "DebugSessionInfo",
    "Endpoint",
    "Extent",
    "Future",
    "Guest",
    "HostMesh",
    "HostResources",
    "LocalAllocator",
    "MeshEvent",
    "MeshFailure",
    "Monitor",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "ProcessAllocator",
    "Provision",
    "RemoteAllocInitializer",
    "RemoteAllocator",
    "Restart",
    "Shape",
    "SimAllocator",
    "Slice",
    "StaticRemoteAllocInitializer",
    "StoppedError",
    "Stream",
    "SupervisionError",
    "SyncResult",
    "UnpicklableError",
    "ValueMesh",
    "Workspace",
    "as_endpoint",
    "attach_to_workers",
    "concurrent_endpoint",
    "connect",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "debug_controller",
    "default_bootstrap_cmd",
    "enable_transport",
    "endpoint",
    "get_active_proc_meshes",
    "get_meter",
    "get_or_spawn_controller",
    "get_tracer",
    "local_proc_mesh",
    "per_rank",
    "proc_device",
    "proc_mesh",
    "register_feature",
    "register_proc_mesh_spawn_callback",
    "run_worker_loop_forever",
    "send",
    "shutdown_context",
    "sim_proc_mesh",
    "span",
    "this_host",
    "this_proc",
    "traced",
    "unhandled_fault_hook",
    "unregister_proc_mesh_spawn_callback",
]
