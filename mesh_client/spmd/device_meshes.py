"""`device_mesh`: torch's `DeviceMesh` for the mesh that the running actor belongs to."""

from __future__ import annotations

import os
import socket
import time
from typing import TYPE_CHECKING

from mesh_api.v1.allocation_pb2 import FormWorldRequest
from mesh_client.calls.scope import here
from mesh_client.meshes.context import current_rank
from mesh_client.spmd.environment import form_world
from mesh_server.devices.current import proc_device
from mesh_server.model.extent import Extent
from mesh_server.model.wire import shape_to_proto

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_POLL_SECONDS = 5.0

_made: dict[tuple[str, Extent], tuple[object, DeviceMesh]] = {}
"""For each device type and extent, the default process group and the mesh that was made on it."""


def device_mesh(device_type: str | None = None) -> DeviceMesh:
    """Return torch's `DeviceMesh` over the running actor's mesh, with its dimensions' names.

    The first call is a collective, which every rank must make. Unless torch has a default process
    group already, it sets torchrun's variables and starts one: NCCL for GPUs, and gloo for CPUs.

    The dimensions are those that the actors were spawned with or, in a message that was sent to
    all of them, those of the view that it was sent to.

    Args:
        device_type: "cuda" or "cpu". The default is that of `proc_device()`.

    Raises:
        RuntimeError: No actor is running, the default process group has other ranks, or "cuda" was
            asked for without a GPU.

    Example:
        trainers = procs.split(gpus=("dp", "tp"), tp=2).spawn("trainers", Trainer)
        fully_shard(model, mesh=device_mesh()["dp"])  # In the constructor of `Trainer`.
    """
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    scope = here()
    ctx, actor = scope.ctx, scope.actor
    if actor is None:
        raise RuntimeError("device_mesh() must be called by an actor, on each rank of its mesh")
    if device_type not in (None, "cpu", "cuda"):
        raise ValueError(f'device_type must be "cpu" or "cuda", not {device_type!r}')
    size = len(actor.shape)
    if size > 1 and not ctx.owns_process:
        raise RuntimeError("device_mesh() needs a process for each rank, but these procs share one")
    if not dist.is_initialized():
        ranks = shape_to_proto(actor.shape)
        request = FormWorldRequest(
            mesh=ctx.proc.id.mesh, ranks=ranks, member=ctx.proc.id.rank, keep_equal=True
        )
        form_world(ctx, request).get()  # First, because it can decide which GPUs CUDA will see.
        if actor.rank:
            _await_rank_zero()
        if device_type == "cpu" or (device := proc_device()).type == "cpu":
            if device_type == "cuda":
                raise RuntimeError('device_mesh("cuda") needs a GPU, but this proc has none')
            dist.init_process_group("gloo")
        else:
            dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
    if (dist.get_rank(), dist.get_world_size()) != (actor.rank, size):
        raise RuntimeError(
            f"this actor is rank {actor.rank} of {size} in {actor.name!r}, but its proc is rank "
            f"{dist.get_rank()} of {dist.get_world_size()} in torch's default process group"
        )
    view = current_rank().extent
    extent = view if view.nelements == size and view.labels else actor.shape.extent
    key = device_type or proc_device().type, extent
    if key not in _made or _made[key][0] is not dist.group.WORLD:
        sizes, names = tuple(extent.sizes) or (1,), tuple(extent.labels) or None
        _made[key] = dist.group.WORLD, init_device_mesh(key[0], sizes, mesh_dim_names=names)
    return _made[key][1]


def _await_rank_zero() -> None:
    """Wait a while for rank 0 to listen. torch sleeps up to a second after each refused connect."""
    address, start = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), time.monotonic()
    while (waited := time.monotonic() - start) < _POLL_SECONDS:
        try:
            socket.create_connection(address, _POLL_SECONDS).close()
            return
        except ConnectionRefusedError:
            time.sleep(0.002 + waited / 10)
        except OSError:  # torch reports it.
            return
