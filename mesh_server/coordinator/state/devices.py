"""Which meshes hold a host's GPUs, and which GPUs a new mesh gets.

A mesh holds its GPUs for as long as it exists, so a replacement gets its old one, and nothing has
to be given back.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from mesh_api.v1.allocation_pb2 import DeviceChoice
from mesh_server.coordinator.state.records import AnyMesh, ProcMeshRecord
from mesh_server.model.errors import RefusedError

Holders = dict[int, list[str]]
"""For each GPU of a host that is held, by its index, the names of the meshes that hold it."""


class HostGpus(NamedTuple):
    """One host's GPUs."""

    name: str
    total: int
    holders: Mapping[int, Sequence[str]]


def holdings(meshes: Iterable[AnyMesh], latest: Callable[[int], int]) -> dict[int, Holders]:
    """Return the holders by host id. `latest` gives the id that a host has now, after any loss."""
    found: dict[int, Holders] = {}
    for mesh in meshes:
        if isinstance(mesh, ProcMeshRecord):
            for host, devices in zip(mesh.host_table.hosts, mesh.devices, strict=False):
                for index in set(devices):
                    found.setdefault(latest(host), {}).setdefault(index, []).append(mesh.name)
    return found


def choose(choice: DeviceChoice, procs: int, host: HostGpus) -> list[int]:
    """Return the GPUs for the `procs` procs that a new mesh has on `host`.

    Raises:
        ValueError: `choice` lists a GPU that the host does not have.
        RefusedError: It asks for free ones, and there are too few.
    """
    if not choice.free:
        if missing := [index for index in choice.indices if index >= host.total]:
            raise ValueError(
                f"devices lists GPU {missing[0]}, but {host.name} has {_gpus(host.total)}"
                + (", numbered from 0" if host.total else "")
            )
        return list(choice.indices)
    free = [index for index in range(host.total) if index not in host.holders]
    if len(free) < procs:
        names = sorted({name for names in host.holders.values() for name in names})
        held = f"; the others are held by {', '.join(map(repr, names))}" if names else ""
        raise RefusedError(
            f'devices="free" needs {_gpus(procs)} on {host.name}, '
            f"which has {len(free)} free of {host.total}{held}"
        )
    return free[:procs]


def _gpus(count: int) -> str:
    return f"{count} GPU{'' if count == 1 else 's'}"
