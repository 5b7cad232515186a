"""`monarch.utils`, which has the older name of a function in `monarch.spmd`."""

from mesh_client.spmd import setup_torch_elastic_env_async

setup_env_for_distributed = setup_torch_elastic_env_async
