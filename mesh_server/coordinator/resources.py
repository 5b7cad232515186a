"""Gives out the hosts' GPUs, as `state/devices.py` decides, and says what the job has taken."""

from collections.abc import Iterable

from mesh_api.v1.allocation_pb2 import HeldGpu, HostUsage, Placement
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state import devices
from mesh_server.model.shape import Shape


async def choose_devices(job: Job, shape: Shape, placement: Placement) -> list[list[int]]:
    """Return a new mesh's GPUs on each host. Place the mesh before awaiting anything else."""
    if not placement.HasField("devices"):
        return []
    await job.wait_for_hosts(placement.hosts)
    held, per_host = _holdings(job), len(shape) // len(placement.hosts)
    gpus = [
        devices.HostGpus(host.name, len(host.capacity.gpus), held.get(host.id, {}))
        for host in map(job.latest, placement.hosts)
    ]
    return [devices.choose(placement.devices, per_host, each) for each in gpus]


def usage(job: Job, ids: Iterable[int]) -> list[HostUsage]:
    """Describe hosts that have joined."""
    held = _holdings(job)
    return [
        HostUsage(
            name=host.name,
            capacity=host.capacity,
            procs=sum(proc.mesh.owner is not None for proc in host.procs.values()),
            held_gpus=[
                HeldGpu(index=index, meshes=names)
                for index, names in sorted(held.get(host.id, {}).items())
            ],
        )
        for host in map(job.latest, ids)
    ]


def _holdings(job: Job) -> dict[int, devices.Holders]:
    return devices.holdings(job.ownership.meshes.values(), lambda host: job.latest(host).id)
