"""What a handle knows of an actor class: its methods' names and signatures, without its code."""

import functools
import inspect
import pickle
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from mesh_server.transport.codec import script

Propagate = Callable[..., Any] | Literal["cached", "inspect", "mocked"] | None
"""Tells the controller the shapes of a result whose tensors stay on the procs."""

APPLY = "__apply__"
"""A method of every actor, for features: it runs `function(actor, *args)` as a message."""


class EndpointOptions(NamedTuple):
    """What an endpoint's decorator says about it."""

    concurrent: bool = False
    response_port: bool = False
    instrument: bool = True
    daemon: bool = False
    propagate: Propagate | bytes = None
    """A handle holds a function pickled, so that only `rref` needs the user's code."""

    def propagator(self) -> Propagate:
        """Return `propagate` as it was given."""
        given = self.propagate
        return pickle.loads(given) if isinstance(given, bytes) else given

    def for_handle(self) -> "EndpointOptions":
        """Return these options as a handle holds them."""
        if not callable(self.propagate):
            return self
        return self._replace(propagate=script.dumps(self.propagate))


def check_propagate(propagate: Propagate) -> Propagate:
    """Return `propagate`, or raise `ValueError` if it is not one of the allowed values."""
    if not (callable(propagate) or propagate in (None, "cached", "inspect", "mocked")):
        raise ValueError(
            f"propagate must be a function, 'cached', 'inspect' or 'mocked', not {propagate!r}"
        )
    return propagate


class Method(NamedTuple):
    """A method as its callers see it. The signature has no annotations and no real defaults."""

    signature: inspect.Signature
    options: EndpointOptions | None
    """None if the method is not marked as an endpoint."""
    yields: bool | None = False
    """Whether it is a generator. None for a wrapper around one, which may return anything."""


class Interface:
    """The methods of an actor class. It has none of the class's code, so it can travel anywhere."""

    def __init__(self, class_name: str, methods: dict[str, Method], *, is_async: bool) -> None:
        self.class_name = class_name
        self.methods = methods
        self.is_async = is_async
        self.checked: dict[tuple[str, bool, bool], set[object]] = {}
        """For each method, with or without a port or a stream, the forms of call that fit it."""

    @property
    def endpoints(self) -> set[str]:
        """The names of the methods that are marked as endpoints."""
        return {name for name, method in self.methods.items() if method.options}

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((self.class_name, self.methods, self.is_async))

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self._pickled,)


@functools.lru_cache(maxsize=256)
def _restore(pickled: bytes) -> Interface:
    class_name, methods, is_async = pickle.loads(pickled)
    return Interface(class_name, methods, is_async=is_async)
