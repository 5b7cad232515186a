"""The ways in which Monarch 0.1 got hosts and procs, which torchforge imports.

Those for a scheduler can be imported but raise when they are used, since jobs do that work here.
"""

from mesh_client.meshes.context import this_host
from mesh_client.meshes.hosts_and_procs import ProcMesh


def proc_mesh(*, gpus: int = 1) -> ProcMesh:
    """Spawn procs on this host, along the dimension "gpus"."""
    return this_host().spawn_procs({"gpus": gpus})


class _NeedsTorchX:
    """Stands for a class or function that allocates hosts through TorchX."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(
            "Monarch's allocators and monarch.tools need TorchX, which actormesh does not use; "
            "get hosts from a job in monarch.job, such as SlurmJob or KubernetesJob"
        )


AllocConstraints = RemoteAllocator = TorchXRemoteAllocInitializer = _NeedsTorchX
Config = Workspace = create = get_or_create = info = kill = _NeedsTorchX
