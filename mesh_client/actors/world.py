"""A proc's GPU, and its part in a `torch.distributed` world: torchrun's variables, and aborts."""

import logging
import os
import sys
import threading

from mesh_api.v1.agent_pb2 import ProcEvent, World
from mesh_client.calls.scope import ProcContext
from mesh_server.devices import current, visible
from mesh_server.model.wire import shape_from_proto
from mesh_server.model.world import WorldPlace, device_index, gpus_by_local_rank, place_in_world

_log = logging.getLogger("actormesh")


class WorldMember:
    """Carries out one proc's `world` and `abort_world` commands, and gives it its GPU."""

    def __init__(self, ctx: ProcContext) -> None:
        self._ctx = ctx
        self._world: World | None = None
        self._has_bootstrapped = False
        self._narrowed: tuple[list[str], str] | None = None
        """The GPUs that the proc saw at first, and the `CUDA_VISIBLE_DEVICES` that it was given."""
        ctx.proc.on_command("world", self._on_world)
        ctx.proc.on_command("abort_world", self._on_abort)
        if ctx.owns_process:
            current.assign_device(index := self._device_of(ctx.proc.id.rank))
            if index and visible.may_have_gpus():
                current.when_cuda_starts(self._enter_device_everywhere)

    def on_bootstrapped(self) -> None:
        """Set a replacement's variables again: in its first life, they followed the bootstrap."""
        self._has_bootstrapped = True
        if self._world:
            self._enter(self._world)

    def _enter(self, world: World) -> None:
        proc, self._world = self._ctx.proc, world
        ranks, mesh = shape_from_proto(world.ranks), shape_from_proto(proc.place.shape)
        place = place_in_world(proc.id.rank, ranks, mesh, len(proc.place.hosts))
        os.environ.update(_variables(world, place, f"{proc.job}_{proc.id.mesh}_{world.id}"))
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        if world.peers:  # Gloo would advertise what the host's name resolves to: often loopback.
            from mesh_server.host.network.interfaces import interface_towards  # It loads psutil.

            if name := interface_towards(world.peers):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        if self._has_bootstrapped and self._ctx.owns_process and visible.may_have_gpus():
            self._match_gpu_to_local_rank(place)

    def _on_world(self, world: World) -> None:
        self._enter(world)
        self._ctx.proc.emit(ProcEvent(entered_world=world.id))

    def _on_abort(self, world_id: int) -> None:
        ctx = self._ctx
        if not (self._world and self._world.id == world_id and ctx.owns_process and _uses_nccl()):
            return
        _log.warning("another rank has died: aborting NCCL, and the endpoints that may wait for it")
        # An aborted collective returns garbage, with which no endpoint may go on, and perhaps save.
        for actor in ctx.actors():
            if len(actor.shape) > 1:
                actor.interrupt_running_code()
        threading.Thread(target=_abort_process_groups, name="mesh-abort", daemon=True).start()

    def _device_of(self, rank: int) -> int:
        place = self._ctx.proc.place
        per_host = len(shape_from_proto(place.shape)) // len(place.hosts)
        return device_index(rank % per_host, place.devices)

    def _enter_device_everywhere(self) -> None:
        for actor in self._ctx.actors():
            actor.between_messages(current.enter_device)

    def _match_gpu_to_local_rank(self, place: WorldPlace) -> None:
        """If the world has only some of the host's procs, hide the GPUs of the others."""
        gpus = now = visible.visible_gpus()
        if self._narrowed and self._narrowed[1] == os.environ.get(visible.VISIBLE_VARIABLE):
            gpus = self._narrowed[0]
        indices = [self._device_of(rank) for rank in place.neighbours]
        narrowed = gpus_by_local_rank(gpus, indices)
        if (narrowed or gpus) == now:
            return
        if visible.is_fixed():
            _log.warning(
                "cuda:%d is not this proc's GPU, though that is its LOCAL_RANK, because CUDA had "
                "started before the world was set up; use mesh_client.proc_device()",
                place.local_rank,
            )
            return
        os.environ[visible.VISIBLE_VARIABLE] = setting = ",".join(narrowed or gpus)
        self._narrowed = gpus, setting
        current.assign_device(place.local_rank if narrowed else indices[place.local_rank])


def _variables(world: World, place: WorldPlace, run_id: str) -> dict[str, str]:
    variables = {
        "MASTER_ADDR": world.master_addr,
        "MASTER_PORT": world.master_port,
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": len(place.neighbours),
        "GROUP_RANK": place.group_rank,
        "GROUP_WORLD_SIZE": place.groups,
        "ROLE_NAME": "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": place.size,
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": world.restarts,
        "TORCHELASTIC_MAX_RESTARTS": world.max_restarts,
        # There is no torchrun agent to serve the store, so rank 0 must.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    return {name: str(value) for name, value in variables.items()}


def _uses_nccl() -> bool:
    """Whether torch's default process group has NCCL. Gloo notices a dead peer by itself."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        return bool(c10d and c10d.is_initialized() and "nccl" in c10d.get_backend_config())
    except (AttributeError, ValueError):  # Another thread is importing it, or destroying the group.
        return False


def _abort_process_groups() -> None:
    c10d = sys.modules["torch.distributed.distributed_c10d"]
    try:
        c10d._abort_process_group()  # noqa: SLF001 (torch has no public way to abort them all)
    except Exception:
        _log.exception("a rank has died, and this proc's NCCL work could not be aborted")
