"""Ray's compiled graphs, which fix beforehand what each actor runs: here, `echo` on all of them."""

import functools
import importlib
from typing import Any

from benchmarks.adapters import ray as plain

dag = importlib.import_module("ray.dag")


class _Graph:
    def __init__(self, count: int) -> None:
        self._workers = plain.spawn(count)

    @functools.cached_property
    def _compiled(self) -> Any:
        with dag.InputNode() as value:
            echoes = [actor.echo.bind(value) for actor in self._workers.actors]
        return dag.MultiOutputNode(echoes).experimental_compile()

    def call_one(self, method: str, *args: object) -> Any:
        return self.call(method, *args)[0]

    def call(self, method: str, *args: object) -> list[Any]:
        if method != "echo":
            return self._workers.call(method, *args)
        return list(plain.ray.get(self._compiled.execute(*args)))

    def stop(self) -> None:
        self._compiled.teardown()
        self._workers.stop()


def spawn(count: int) -> _Graph:
    """Start `count` actors. Their graph is compiled for the first `echo`, which is a warm-up."""
    return _Graph(count)
