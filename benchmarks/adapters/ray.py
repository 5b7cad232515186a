"""Ray, with no dashboard, and with actors that reserve no CPU so that any number of them fit."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from benchmarks.adapters import Workers
from benchmarks.async_worker import AsyncWorker
from benchmarks.worker import Worker

# Ray is only in the peers' environment, where the type checker does not look.
ray = importlib.import_module("ray")
ray.init(address="local", include_dashboard=False)

DEATH = ray.exceptions.RayActorError

WorkerActor = ray.remote(num_cpus=0)(Worker)
AsyncWorkerActor = ray.remote(num_cpus=0)(AsyncWorker)


@dataclass(frozen=True)
class _Actors:
    actors: list[Any]

    def call_one(self, method: str, *args: object) -> Any:
        return ray.get(getattr(self.actors[0], method).remote(*args))

    def begin(self, method: str, *args: object) -> Callable[[], Any]:
        return partial(ray.get, getattr(self.actors[0], method).remote(*args))

    def call(self, method: str, *args: object) -> list[Any]:
        return list(ray.get([getattr(actor, method).remote(*args) for actor in self.actors]))

    def pipeline(self, method: str, arguments: Iterable[object]) -> list[Any]:
        return list(ray.get(list(map(getattr(self.actors[0], method).remote, arguments))))

    def share(self, value: object) -> object:
        return ray.put(value)

    def puller(self, owner: Self) -> Callable[[], Any]:
        return lambda: self.call_one("copy_in", owner.actors[0].as_array.remote())

    def last(self) -> Self:
        return replace(self, actors=self.actors[-1:])

    def first(self, count: int) -> Self:
        return replace(self, actors=self.actors[:count])

    def stop(self) -> None:
        for actor in self.actors:
            ray.kill(actor)


def spawn(count: int) -> Workers:
    """Start `count` actors, each in a process of its own."""
    return _Actors([WorkerActor.remote() for _ in range(count)])


def time_awaited_calls(at_once: int) -> float:
    """Start two async actors, and have one time its calls to the other."""
    pair = _Actors([AsyncWorkerActor.remote() for _ in range(2)])
    seconds: float = pair.call_one("time_calls", pair.actors[1], "remote", at_once)
    pair.stop()
    return seconds


def spawn_mortal(restarts: int) -> Workers:
    """Start an actor. With `restarts`, calls wait for its replacement and need no polling."""
    retries = -1 if restarts else 0
    return _Actors([WorkerActor.options(max_restarts=restarts, max_task_retries=retries).remote()])
