"""Helps to test programs that spawn actors."""

import functools
from contextlib import AbstractContextManager

from mesh_client.actors.actor import Actor
from mesh_client.actors.decorators import F, within
from mesh_client.meshes import patching

__all__ = ["patch_actor"]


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
        return within(functools.partial(patching.patched, *self._classes), function)
