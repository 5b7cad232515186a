"""What one proc holds for one engine: its shards, their failures, and its inbox."""

import linecache
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from mesh_client.calls.remote_exceptions import RemoteException
from mesh_client.calls.scope import ProcContext, here
from mesh_client.errors import ActorError
from mesh_client.tensor.source_lines import SourceLine
from mesh_server.transport import waiting

_POLL_SECONDS = 0.05


class Poison(NamedTuple):
    """Stored instead of a value that could not be computed, and of all that depend on it."""

    what: str
    source_line: SourceLine
    rank: int
    raised: RemoteException

    @property
    def cause(self) -> tuple[str, SourceLine]:
        """What failed and where it was issued, which is the same on every rank."""
        return self.what, self.source_line

    def error(self) -> ActorError:
        """Return the error that fetching the value raises."""
        file, line = self.source_line
        lines = [
            f"{self.what} failed on rank {self.rank}. It was issued at",
            f'  File "{file}", line {line}',
            f"    {linecache.getline(file, line).strip()}",
            self.raised.traceback.rstrip(),
        ]
        return ActorError(self.raised.rebuild(), "\n".join(filter(str.strip, lines)), (self.rank,))


class PoisonedError(Exception):
    """A command needed a value that could not be computed."""

    def __init__(self, poison: Poison) -> None:
        super().__init__(poison)
        self.poison = poison

    def __str__(self) -> str:
        return str(self.poison.error())


def checked(value: Any) -> Any:
    """Return `value`, or raise `PoisonedError` if it is a `Poison`."""
    if type(value) is Poison:
        raise PoisonedError(value)
    return value


class Inbox:
    """Values that the engine and other threads exchange by key. The first under a key counts."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._listeners: waiting.Listeners = []
        self._is_closed = False

    def put(self, key: Hashable, value: object) -> None:
        self._values.setdefault(key, value)
        waiting.notify(self._listeners)

    def has(self, key: Hashable) -> bool:
        return key in self._values

    def read(self, key: Hashable, check: Callable[[], object] = lambda: None) -> Any:
        """Wait for a value. `check` is polled meanwhile, and raises if none will come."""
        while not waiting.block_until(lambda: self.has(key), self._listeners, _POLL_SECONDS):
            if self._is_closed:
                raise RuntimeError("the tensor engine of this proc has stopped")
            check()
        return self._values[key]

    def take(self, key: Hashable, check: Callable[[], object]) -> Any:
        """Wait for a value, and remove it."""
        self.read(key, check)
        return self._values.pop(key)

    def discard(self, key: Hashable) -> None:
        self._values.pop(key, None)

    def close(self) -> None:
        """Drop the values, and end every wait."""
        self._is_closed = True
        self._values.clear()


class Shards:
    """One proc's shards, and whole results of user code, by id. Only the engine changes them."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.values: dict[int, Any] = {}
        self.inbox = Inbox()
        self._poisoned_storages: weakref.WeakKeyDictionary[object, Poison] = (
            weakref.WeakKeyDictionary()
        )
        self._has_poisoned_storage = False

    def get(self, value_id: int) -> Any:
        """Return a value, or raise `PoisonedError`."""
        try:
            value = self.values[value_id]
        except KeyError:
            raise RuntimeError("this tensor was lost when its proc was replaced") from None
        if type(value) is Poison:
            raise PoisonedError(value)
        is_suspect = self._has_poisoned_storage and isinstance(value, torch.Tensor)
        if is_suspect and (poison := self._poisoned_storages.get(value.untyped_storage())):
            raise PoisonedError(poison)
        return value

    def poison_storage(self, value_ids: Iterable[int], poison: Poison) -> None:
        """Poison the memory of these tensors, and so every view of it."""
        for value in map(self.values.get, value_ids):
            if isinstance(value, torch.Tensor):
                self._poisoned_storages.setdefault(value.untyped_storage(), poison)
                self._has_poisoned_storage = True

    def poison_for(self, error: BaseException, what: str, source_line: SourceLine) -> Poison:
        """Return the poison for a command that raised: that of its input, if that was why."""
        if isinstance(error, PoisonedError):
            return error.poison
        return Poison(what, source_line, self.rank, RemoteException.of(error))

    def close(self) -> None:
        """Drop every value, and end every wait."""
        self.inbox.close()
        self.values.clear()


_held: weakref.WeakKeyDictionary[ProcContext, dict[str, Shards]] = weakref.WeakKeyDictionary()


def shards_of(engine: str) -> Shards:
    """Return this proc's shards for an engine, even before that has been constructed."""
    ctx = here().ctx
    held = _held.setdefault(ctx, {})
    return held.get(engine) or held.setdefault(engine, Shards(ctx.proc.id.rank))


def shard(engine: str, value_id: int) -> torch.Tensor:
    """Return a shard for user code, which cannot reshape the engine's own through it."""
    tensor: torch.Tensor = shards_of(engine).get(value_id)
    return tensor.detach()
