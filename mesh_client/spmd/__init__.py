"""Running `torch.distributed` programs on a proc mesh, as torchrun would."""

from mesh_client.spmd.actor import SPMDActor
from mesh_client.spmd.device_meshes import device_mesh
from mesh_client.spmd.environment import (
    AddrType,
    setup_torch_elastic_env,
    setup_torch_elastic_env_async,
)

__all__ = [
    "AddrType",
    "SPMDActor",
    "device_mesh",
    "setup_torch_elastic_env",
    "setup_torch_elastic_env_async",
]
