"""Helps to test programs that spawn actors."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from mesh_client import patching
from mesh_client.actor import Actor

__all__ = ["patch_actor"]

F = TypeVar("F", bound=Callable[..., Any])


class patch_actor:
    """Have every spawn of `real` make a `fake`, in any proc of the job, for a while.

    It is a context manager, and a decorator of sync or async functions. Patches nest.
    """

    def __init__(self, real: type[Actor], fake: type[Actor]) -> None:
        for cls in (real, fake):
            if not (isinstance(cls, type) and issubclass(cls, Actor)):
                raise TypeError(f"patch_actor takes two subclasses of Actor, not {cls!r}")
        self._classes = real, fake
        self._entered: list[AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        patch = patching.patched(*self._classes)
        patch.__enter__()
        self._entered.append(patch)

    def __exit__(self, *_: object) -> None:
        self._entered.pop().__exit__(None, None, None)

    def __call__(self, function: F) -> F:
        """Return `function`, with the patch in force during each call."""
        if isinstance(function, type):
            raise TypeError(f"patch_actor decorates a function, not the class {function.__name__}")
        classes = self._classes

        def run(*args: Any, **kwargs: Any) -> Any:
            with patching.patched(*classes):
                return function(*args, **kwargs)

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            with patching.patched(*classes):
                return await function(*args, **kwargs)

        wrapper = run_async if inspect.iscoroutinefunction(function) else run
        return cast(F, functools.wraps(function)(wrapper))
