"""How users declare actors: the base class, the decorators, and what a handle knows of them."""

import functools
import inspect
import logging
import pickle
from collections.abc import Awaitable, Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    overload,
)

import cloudpickle

if TYPE_CHECKING:
    from collections.abc import Generator, Sequence

    from mesh_client.calls.endpoint import Endpoint
    from mesh_client.calls.future import Future
    from mesh_client.calls.port import Port
    from mesh_server.model.extent import Extent
    from mesh_server.model.shape import Selection, SplitArgument

P = ParamSpec("P")
R = TypeVar("R")

Propagate = Callable[..., Any] | Literal["cached", "inspect", "mocked"] | None
"""Tells the controller the shapes of a result that stays distributed."""

CLASS_KEY = "actor class"
"""Holds the class among a constructor's keyword arguments, so that all share one pickle."""

_MARK = "__mesh_endpoint__"


class Actor:
    """The base class of actors. Mark the methods that others may call with `@endpoint`.

    An actor may define `__supervise__(failure)` and `__cleanup__(error)`, sync or async.
    """

    @functools.cached_property
    def logger(self) -> logging.Logger:
        """A logger named after the actor's class."""
        return logging.getLogger(type(self).__name__)

    def __errand__(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Run the runtime's own work in this actor's turn."""
        return function(self, *args)

    if TYPE_CHECKING:
        # `spawn` is typed as returning the class, which is how a checker finds the endpoints.
        # So the class must appear to have the methods of the `ActorMesh` that really comes back.
        def slice(self, /, **selections: Selection) -> Self: ...
        def split(self, /, **arguments: SplitArgument) -> Self: ...
        def flatten(self, name: str) -> Self: ...
        def rename(self, /, **labels: str) -> Self: ...
        def size(self, dim: str | Sequence[str] | None = None) -> int: ...
        def stop(self, reason: str = ..., *, timeout: float = ...) -> Future[None]: ...
        def __len__(self) -> int: ...
        def __await__(self) -> Generator[Any, None, Self]: ...
        @property
        def sizes(self) -> dict[str, int]: ...
        @property
        def extent(self) -> Extent: ...
        @property
        def initialized(self) -> Future[None]: ...


class EndpointOptions(NamedTuple):
    """What a decorator says about a method."""

    concurrent: bool = False
    response_port: bool = False
    instrument: bool = True
    propagate: Propagate | bytes = None
    """In a handle it is pickled, so that only `rref` needs the user's code."""

    def propagator(self) -> Propagate:
        """Return `propagate` as it was given."""
        given = self.propagate
        return pickle.loads(given) if isinstance(given, bytes) else given

    def packed(self) -> "EndpointOptions":
        """Return the mark as a handle holds it."""
        if not callable(self.propagate):
            return self
        return self._replace(propagate=cloudpickle.dumps(self.propagate))


def check_propagate(propagate: Propagate) -> Propagate:
    """Return `propagate`, or raise `ValueError` if it is none."""
    if not (callable(propagate) or propagate in (None, "cached", "inspect", "mocked")):
        raise ValueError(
            f"propagate must be a function, 'cached', 'inspect' or 'mocked', not {propagate!r}"
        )
    return propagate


def options_of(method: object) -> EndpointOptions | None:
    """Return the mark of an endpoint, or None for any other object."""
    mark = getattr(method, _MARK, None)
    return mark if isinstance(mark, EndpointOptions) else None


class _Plain(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Awaitable[R]], /
    ) -> "Endpoint[P, R, Awaitable[R]]": ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> "Endpoint[P, R, R]": ...


class _WithPort(Protocol):
    def __call__(
        self, method: Callable[Concatenate[Any, "Port[R]", P], Any], /
    ) -> "Endpoint[P, R, Any]": ...


class _Decorator(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Awaitable[R]], /
    ) -> "Endpoint[P, R, Awaitable[R]]": ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> "Endpoint[P, R, R]": ...
    @overload
    def __call__(
        self,
        *,
        explicit_response_port: Literal[True],
        instrument: bool = ...,
        propagate: Propagate = ...,
    ) -> _WithPort: ...
    @overload
    def __call__(
        self,
        *,
        explicit_response_port: Literal[False] = ...,
        instrument: bool = ...,
        propagate: Propagate = ...,
    ) -> _Plain: ...


def _decorator(declared: Callable[..., Any]) -> _Decorator:
    return declared


@_decorator
def endpoint(
    method: Any = None,
    *,
    explicit_response_port: bool = False,
    instrument: bool = True,
    propagate: Propagate = None,
) -> Any:
    """Let other code call a method through the actor's handle. It stays a plain method too.

    Each call runs to its end before the actor starts the next. With `explicit_response_port`,
    the method takes a `Port` first and answers through it, now or later. With `instrument=False`,
    its calls and executions get no spans. `propagate` gives the result's shapes to `rref`.
    """
    return _marked(
        method,
        EndpointOptions(False, explicit_response_port, instrument, check_propagate(propagate)),
    )


@_decorator
def concurrent_endpoint(
    method: Any = None,
    *,
    explicit_response_port: bool = False,
    instrument: bool = True,
    propagate: Propagate = None,
) -> Any:
    """Like `endpoint`, for an async method that later messages need not wait for."""
    mark = EndpointOptions(True, explicit_response_port, instrument, check_propagate(propagate))
    return _marked(method, mark)


def _marked(method: Any, mark: EndpointOptions) -> Any:
    if method is None:
        return functools.partial(_marked, mark=mark)
    if not inspect.isfunction(method):
        raise TypeError(f"only a plain method can be an endpoint, not {method!r}")
    if mark.concurrent and not _is_async(method):
        raise ValueError(f"{method.__qualname__} must be async to be a concurrent endpoint")
    setattr(method, _MARK, mark)
    return method


def _is_async(method: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.iscoroutinefunction(
        inspect.unwrap(method)
    )


class Method(NamedTuple):
    """A method as its callers see it. The signature has no annotations and no real defaults."""

    signature: inspect.Signature
    mark: EndpointOptions | None


class Interface:
    """The methods of an actor class, with none of its code, so that a handle travels anywhere."""

    def __init__(self, class_name: str, methods: dict[str, Method], *, is_async: bool) -> None:
        self.class_name = class_name
        self.methods = methods
        self.is_async = is_async
        self.checked: dict[tuple[str, bool], set[object]] = {}
        """For each method, with or without a port, the forms of call that were found to fit."""

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((self.class_name, self.methods, self.is_async))

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (self._pickled,)


@functools.lru_cache(maxsize=256)
def _restore(pickled: bytes) -> Interface:
    class_name, methods, is_async = pickle.loads(pickled)
    return Interface(class_name, methods, is_async=is_async)


def interface_of(cls: type) -> Interface:
    """Describe an actor class. `ValueError` if it is none, or mixes sync and async endpoints."""
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise ValueError(f"{cls!r} cannot be spawned, because it is not a subclass of Actor")
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
    functions = {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member) and (options_of(member) or not name.startswith("__"))
    }
    kinds = {_is_async(member): name for name, member in functions.items() if options_of(member)}
    if len(kinds) > 1:
        raise ValueError(
            f"{cls.__name__} has the async endpoint {kinds[True]} and the sync endpoint "
            f"{kinds[False]}; an actor's endpoints must be all async or all sync"
        )
    methods = {
        name: Method(_outline(each), (mark := options_of(each)) and mark.packed())
        for name, each in functions.items()
    }
    return Interface(cls.__name__, methods, is_async=True in kinds)


def _outline(function: Callable[..., Any]) -> inspect.Signature:
    # A wrapper may supply arguments itself, so only its own signature is sure to hold.
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return inspect.Signature(
        [
            inspect.Parameter(
                each.name, each.kind, default=each.empty if each.default is each.empty else ...
            )
            for each in parameters
        ]
    )
