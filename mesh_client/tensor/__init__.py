"""Distributed tensors: under `procs.activate()`, torch code runs on every proc of the mesh.

In the script, `handle.dispatch` takes each operator, `inference` works out its results' shapes, and
`stream` sends it as a command. On each proc, the actor in `engine` runs it on that proc's `shards`.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
    from mesh_client.tensor.activation import get_active_mesh, no_mesh
    from mesh_client.tensor.fetching import call_on_shard_and_fetch, fetch_shard, inspect, show
    from mesh_client.tensor.functions import Remote, remote
    from mesh_client.tensor.handle import Tensor
    from mesh_client.tensor.inference import DataDependentError
    from mesh_client.tensor.trees import reduce, reduce_, slice_mesh, to_mesh

__all__ = [
    "DataDependentError",
    "Remote",
    "Tensor",
    "call_on_shard_and_fetch",
    "fetch_shard",
    "get_active_mesh",
    "inspect",
    "no_mesh",
    "reduce",
    "reduce_",
    "remote",
    "show",
    "slice_mesh",
    "to_mesh",
]

# Loaded on first use. Two actors of a proc may unpickle names from two of these modules at once,
# and their imports could deadlock if this file imported those modules too.
_MODULES = {
    "activation": ("get_active_mesh", "no_mesh"),
    "fetching": ("call_on_shard_and_fetch", "fetch_shard", "inspect", "show"),
    "functions": ("Remote", "remote"),
    "handle": ("Tensor",),
    "inference": ("DataDependentError",),
    "trees": ("reduce", "reduce_", "slice_mesh", "to_mesh"),
}

if not typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals().setdefault(name, value)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
