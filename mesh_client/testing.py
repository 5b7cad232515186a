"""Tools for testing programs that spawn actors."""

import functools
from contextlib import AbstractContextManager

from mesh_client.actors.actor import Actor
from mesh_client.actors.decorators import F, within
from mesh_client.meshes import patching

__all__ = ["patch_actor"]


class patch_actor:
    """Make spawns of the actor class `real` create a `fake` instead, in any proc of the job.

    It is a context manager, and a decorator of sync or async functions. Patches nest.
    In a guest, which must not change the job that it has joined, it raises `RuntimeError`.

    Example:
        with patch_actor(Trainer, FakeTrainer):
            run_training()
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
