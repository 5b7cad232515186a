"""Turns a context manager into a decorator that suits async functions too."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def within(block: Callable[[], AbstractContextManager[object]], function: F) -> F:
    """Return `function`, with each call inside a new `block()`.

    `contextlib`'s decorators would leave the block before a coroutine had run.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        with block():
            return function(*args, **kwargs)

    async def run_async(*args: Any, **kwargs: Any) -> Any:
        with block():
            return await function(*args, **kwargs)

    wrapper = run_async if inspect.iscoroutinefunction(function) else run
    return cast(F, functools.wraps(function)(wrapper))
