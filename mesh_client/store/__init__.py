"""A store of versioned, sharded state in the hosts' memory, for weight sync and for recovery."""

from mesh_client.store.api import StateStore
from mesh_client.store.catalog import VersionGoneError
from mesh_client.store.pin import Pin
from mesh_client.store.states import TensorSlice

__all__ = ["Pin", "StateStore", "TensorSlice", "VersionGoneError"]
