"""Replica pools: send each request to one of several copies of an actor."""

from mesh_client.pool.api import Pool, PoolEndpoint

__all__ = ["Pool", "PoolEndpoint"]
