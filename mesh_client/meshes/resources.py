"""`HostResources`: what a host has, and how much of that the job has taken."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from mesh_api.v1.allocation_pb2 import DeviceChoice, HostUsage

Devices = Sequence[int] | Literal["free"]

_MAX_DEVICES = 1024


@dataclass(frozen=True)
class HostResources:
    """One host's share of `HostMesh.resources`.

    Attributes:
        name: The host's name.
        cores: How many it may use, given its CPU affinity and its cgroup's quota.
        memory: How many bytes it may use, given its cgroup's limit.
        gpus: How many its host agent sees. `devices` numbers them from zero.
        gpu_ids: What `CUDA_VISIBLE_DEVICES` calls each of them: a number or a UUID.
        procs: How many procs the job has spawned there.
        taken_gpus: For each GPU that was given out with `devices`, the proc meshes that hold it.
    """

    name: str
    cores: int
    memory: int
    gpus: int
    gpu_ids: tuple[str, ...]
    procs: int
    taken_gpus: Mapping[int, tuple[str, ...]]

    @property
    def free_gpus(self) -> list[int]:
        """The GPUs that no mesh of the job holds."""
        return [index for index in range(self.gpus) if index not in self.taken_gpus]


def resources_of(usage: HostUsage) -> HostResources:
    """Return the public form of a `HostUsage`."""
    has = usage.capacity
    taken = {each.index: tuple(each.meshes) for each in usage.held_gpus}
    return HostResources(
        usage.name, has.cores, has.memory_bytes, len(has.gpus), tuple(has.gpus), usage.procs, taken
    )


def device_choice(devices: object) -> DeviceChoice:
    """Return the wire form of the `devices` of `spawn_procs`, or raise if it is malformed."""
    expected = f'devices must be "free" or a list of GPU numbers such as [0, 1], not {devices!r}'
    if isinstance(devices, str):
        if devices != "free":
            raise ValueError(expected)
        return DeviceChoice(free=True)
    if not isinstance(devices, Sequence) or any(type(each) is not int for each in devices):
        raise TypeError(expected)
    if not (0 < len(devices) <= _MAX_DEVICES and all(0 <= each < _MAX_DEVICES for each in devices)):
        raise ValueError(expected)
    return DeviceChoice(indices=devices)
