"""A store of versioned, sharded state in the hosts' memory, for weight sync and for recovery."""

import importlib
import typing

if typing.TYPE_CHECKING:
    from mesh_client.store.api import StateStore
    from mesh_client.store.catalog import VersionGoneError
    from mesh_client.store.pin import Pin
    from mesh_client.store.states import TensorSlice

__all__ = ["Pin", "StateStore", "TensorSlice", "VersionGoneError"]

# The names load on first use, because a keeper imports this package and must not import torch.
_MODULES = dict(zip(__all__, ["pin", "api", "states", "catalog"], strict=True))

if not typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        return globals().setdefault(name, getattr(module, name))
