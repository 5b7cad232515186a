"""Where a rank stands in a `torch.distributed` world, and which GPUs its machine's ranks have."""

from collections.abc import Sequence
from typing import NamedTuple

from mesh_server.model.shape import Shape


class WorldPlace(NamedTuple):
    """One rank's position, as torchrun's variables describe it."""

    rank: int
    size: int
    neighbours: list[int]
    """The proc ranks that the world has on this rank's machine, its own included."""
    local_rank: int
    group_rank: int
    groups: int


def place_in_world(proc_rank: int, world: Shape, mesh: Shape, hosts: int) -> WorldPlace:
    """Return a proc's position in a world.

    Args:
        proc_rank: Its rank in its proc mesh.
        world: The world's ranks in that mesh, in any view.
        mesh: The mesh as it was spawned. Its dimension `hosts` counts as machines, real or not.
        hosts: How many real hosts the mesh is divided among.
    """
    per_host, labels, sizes = len(mesh) // hosts, mesh.labels, mesh.extent.sizes
    stride, count = 1, 1
    if "hosts" in labels:
        stride, count = mesh.ndslice.strides[labels.index("hosts")], sizes[labels.index("hosts")]

    def machine_of(rank: int) -> tuple[int, int]:
        return rank // per_host, rank // stride % count

    ranks, machines = world.ranks(), dict[tuple[int, int], list[int]]()
    for rank in ranks:
        machines.setdefault(machine_of(rank), []).append(rank)
    neighbours = machines[machine_of(proc_rank)]
    return WorldPlace(
        rank=ranks.index(proc_rank),
        size=len(ranks),
        neighbours=neighbours,
        local_rank=neighbours.index(proc_rank),
        group_rank=list(machines).index(machine_of(proc_rank)),
        groups=len(machines),
    )


def device_index(slot: int, devices: Sequence[int]) -> int:
    """Return which of its visible GPUs belongs to the proc at position `slot` on its host.

    `devices` are the GPUs that the mesh was given there. The procs see each of them once, in that
    order, and take them in turn. If there are none, the procs see all the host's.
    """
    return list(dict.fromkeys(devices)).index(devices[slot % len(devices)]) if devices else slot


def gpus_by_local_rank(visible: Sequence[str], indices: Sequence[int]) -> list[str] | None:
    """Return the GPUs that a machine's ranks must see, for `cuda:LOCAL_RANK` to be each one's own.

    Args:
        visible: The GPUs that they see now.
        indices: The `device_index` of each, by local rank.

    Returns:
        None if `visible` is right already, or if ranks share a GPU, so that no list could be.
    """
    own = [visible[index % len(visible)] for index in indices] if visible else []
    return None if own == list(visible[: len(own)]) or len(set(own)) < len(own) else own
