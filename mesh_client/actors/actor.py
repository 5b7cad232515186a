"""How users declare actors: the base class and the endpoint decorators."""

import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    overload,
)

from mesh_client.calls.interface import (
    APPLY,
    EndpointOptions,
    Interface,
    Method,
    Propagate,
    check_propagate,
)

if TYPE_CHECKING:
    from collections.abc import Generator, Sequence

    from mesh_client.calls.endpoint import Endpoint
    from mesh_client.calls.future import Future
    from mesh_client.calls.port import Port
    from mesh_server.model.extent import Extent
    from mesh_server.model.shape import Selection, SplitArgument

P = ParamSpec("P")
R = TypeVar("R")

CLASS_KEY = "actor class"
"""The keyword under which an actor's class travels with its arguments, so all share one pickle."""

_MARK = "__mesh_endpoint__"


class Actor:
    """The base class of actors. Mark the methods that others may call with `@endpoint`.

    Each actor has one thread, and runs one message at a time. Its endpoints are all sync or all
    async. It may also define two methods, each sync or async:

    - `__supervise__(self, failure)` is given the `MeshFailure` of a mesh that the actor spawned.
      Return something truthy to say that it is handled. Otherwise the actor fails in turn.
    - `__cleanup__(self, error)` runs when the actor stops. `error` is what failed it, or None.

    Example:
        class Counter(Actor):
            def __init__(self, start):
                self.value = start

            @endpoint
            def add(self, amount):
                self.value += amount
                return self.value

        counters = this_host().spawn_procs({"gpus": 2}).spawn("counters", Counter, 0)
    """

    @functools.cached_property
    def logger(self) -> logging.Logger:
        """A logger named after the actor's class."""
        return logging.getLogger(type(self).__name__)

    def __apply__(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Run a feature's function in this actor's turn."""
        return function(self, *args)

    if TYPE_CHECKING:
        # `spawn` is typed as returning the class, which is how a checker finds the endpoints.
        # So the class must appear to have the methods of the `ActorMesh` that really comes back.
        def slice(self, /, **selections: Selection) -> Self: ...
        def split(self, /, **arguments: SplitArgument) -> Self: ...
        def flatten(self, name: str) -> Self: ...
        def rename(self, /, **labels: str) -> Self: ...
        def size(self, dim: str | Sequence[str] | None = None) -> int: ...
        def stop(self, reason: str = ..., *, timeout: float | None = ...) -> Future[None]: ...
        def __len__(self) -> int: ...
        def __await__(self) -> Generator[Any, None, Self]: ...
        @property
        def sizes(self) -> dict[str, int]: ...
        @property
        def extent(self) -> Extent: ...
        @property
        def initialized(self) -> Future[None]: ...


def options_of(method: object) -> EndpointOptions | None:
    """Return the options of an endpoint, or None for any other object."""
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
        daemon: bool = ...,
        instrument: bool = ...,
        propagate: Propagate = ...,
    ) -> _WithPort: ...
    @overload
    def __call__(
        self,
        *,
        explicit_response_port: Literal[False] = ...,
        daemon: bool = ...,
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
    daemon: bool = False,
    instrument: bool = True,
    propagate: Propagate = None,
) -> Any:
    """Let other code call a method through the actor's handle. It stays a plain method too.

    Each call runs to its end before the actor starts the next, even if the method is async.
    A method that yields is read with `Endpoint.iter`, and lets other calls run at each `yield`.

    Args:
        explicit_response_port: The method takes a `Port` as its first argument, and replies through
            it, now or later. What it returns is ignored.
        daemon: Marks a loop that never ends. A stop, or the script's end, does not wait for it,
            and cancels it once the other work is finished.
        instrument: Whether telemetry records spans for its calls.
        propagate: Gives the shapes of the result's tensors, for `Endpoint.rref`.

    Example:
        @endpoint
        def step(self, lr: float) -> float: ...
    """
    return _marked(
        method,
        EndpointOptions(
            False, explicit_response_port, instrument, daemon, check_propagate(propagate)
        ),
    )


@_decorator
def concurrent_endpoint(
    method: Any = None,
    *,
    explicit_response_port: bool = False,
    daemon: bool = False,
    instrument: bool = True,
    propagate: Propagate = None,
) -> Any:
    """Like `endpoint`, for an async method that later messages do not wait for.

    Calls still start in the order sent. The arguments are those of `endpoint`.

    Raises:
        ValueError: The method is not async.

    Example:
        @concurrent_endpoint
        async def generate(self, prompt: str) -> str: ...
    """
    mark = EndpointOptions(
        True, explicit_response_port, instrument, daemon, check_propagate(propagate)
    )
    return _marked(method, mark)


def _marked(method: Any, mark: EndpointOptions) -> Any:
    if method is None:
        return functools.partial(_marked, mark=mark)
    if not inspect.isfunction(method):
        raise TypeError(f"only a plain method can be an endpoint, not {method!r}")
    if mark.concurrent and not _is_async(method):
        raise ValueError(f"{method.__qualname__} must be async to be a concurrent endpoint")
    if mark.response_port and _yields(method):
        raise ValueError(f"{method.__qualname__} yields, so it cannot reply through a port")
    setattr(method, _MARK, mark)
    return method


def _is_async(method: Callable[..., Any]) -> bool:
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (method, inspect.unwrap(method))
    )


def _yields(method: Callable[..., Any]) -> bool | None:
    """Whether a method is a generator, sync or async. None if it only wraps one."""
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        return True
    wrapped = getattr(method, "__wrapped__", None)
    return False if wrapped is None or _yields(wrapped) is False else None


def interface_of(cls: type) -> Interface:
    """Describe an actor class. `ValueError` if it is no `Actor`, or mixes sync and async."""
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise ValueError(f"{cls!r} cannot be spawned, because it is not a subclass of Actor")
    members = {name: member for base in cls.__mro__[::-1] for name, member in vars(base).items()}
    functions = {
        name: member
        for name, member in members.items()
        if inspect.isfunction(member)
        and (options_of(member) or name == APPLY or not name.startswith("__"))
    }
    kinds = {_is_async(member): name for name, member in functions.items() if options_of(member)}
    if len(kinds) > 1:
        raise ValueError(
            f"{cls.__name__} has the async endpoint {kinds[True]} and the sync endpoint "
            f"{kinds[False]}; an actor's endpoints must be all async or all sync"
        )
    methods = {
        name: Method(
            _outline(each), (mark := options_of(each)) and mark.for_handle(), _yields(each)
        )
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
