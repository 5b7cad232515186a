"""The small things in Monarch's modules that have no counterpart in our own API."""

from mesh_client.actors.actor import options_of
from mesh_client.calls import scope
from mesh_client.meshes.context import Context

DEFAULT_JOB_PATH = ".monarch/job_state.pkl"
"""A `cached_path` like any other. The file holds JSON, whatever its name says."""


def is_ibverbs_available() -> bool:
    """Return False. Buffers work without InfiniBand, and Monarch's verbs are not used."""
    return False


is_rdma_available = is_ibverbs_available


def get_rdma_backend() -> str:
    """Return "tcp", which is Monarch's name for buffers that work on any network."""
    return "tcp"


class _MatchesEndpoints(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return options_of(instance) is not None


class EndpointProperty(metaclass=_MatchesEndpoints):
    """For `isinstance`, which finds the endpoints of a class. Here they are plain functions."""


class _ContextVariable:
    """Libraries read this to learn whether the runtime has started, without starting it."""

    def get(self, default: Context | None = None) -> Context | None:
        here = scope.current.get() or scope.outermost
        return Context(here) if here else default


_context = _ContextVariable()
