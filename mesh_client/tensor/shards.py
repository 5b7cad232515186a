"""What one proc holds for one engine: its shards, their failures, and what others have posted."""

import linecache
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from mesh_client.calls.remote_exceptions import RemoteException
from mesh_client.calls.scope import ProcContext, here
from mesh_client.errors import ActorError
from mesh_client.tensor.source_lines import SourceLine

_POLL_SECONDS = 0.05


class Poison(NamedTuple):
    """Takes the place of a value that could not be computed, and of all that depend on it."""

    what: str
    source_line: SourceLine
    rank: int
    raised: RemoteException

    def error(self) -> ActorError:
        """Return what a fetch raises."""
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


class Board:
    """Values that other threads leave under keys. The first under a key counts."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._changed = threading.Condition()
        self._is_closed = False

    def put(self, key: Hashable, value: object) -> None:
        """Leave a value."""
        with self._changed:
            self._values.setdefault(key, value)
            self._changed.notify_all()

    def has(self, key: Hashable) -> bool:
        """Whether a value is there."""
        return key in self._values

    def read(self, key: Hashable, check: Callable[[], object] = lambda: None) -> Any:
        """Wait for a value. `check` runs now and then, and raises if none will come."""
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: key in self._values, _POLL_SECONDS):
                    return self._values[key]
            if self._is_closed:
                raise RuntimeError("the tensor engine of this proc has stopped")
            check()

    def take(self, key: Hashable, check: Callable[[], object]) -> Any:
        """Wait for a value, and remove it."""
        self.read(key, check)
        return self._values.pop(key)

    def discard(self, key: Hashable) -> None:
        """Remove a value, if it is there."""
        self._values.pop(key, None)

    def close(self) -> None:
        """Drop the values, and end every wait."""
        self._is_closed = True
        self._values.clear()


class Shards:
    """Values by their ids. Only the engine's thread changes them."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.values: dict[int, Any] = {}
        self.board = Board()
        self._spoiled: weakref.WeakKeyDictionary[object, Poison] = weakref.WeakKeyDictionary()
        self._has_spoiled = False

    def get(self, number: int) -> Any:
        """Return a value, or raise `PoisonedError`."""
        try:
            value = self.values[number]
        except KeyError:
            raise RuntimeError("this tensor was lost when its proc was replaced") from None
        if type(value) is Poison:
            raise PoisonedError(value)
        is_suspect = self._has_spoiled and isinstance(value, torch.Tensor)
        if is_suspect and (poison := self._spoiled.get(value.untyped_storage())):
            raise PoisonedError(poison)
        return value

    def spoil(self, numbers: Iterable[int], poison: Poison) -> None:
        """Poison the memory of these tensors, and so every view of it."""
        for value in map(self.values.get, numbers):
            if isinstance(value, torch.Tensor):
                self._spoiled.setdefault(value.untyped_storage(), poison)
                self._has_spoiled = True

    def blame(self, error: BaseException, what: str, source_line: SourceLine) -> Poison:
        """Return the poison for a command that raised: the first cause, if it had one."""
        if isinstance(error, PoisonedError):
            return error.poison
        return Poison(what, source_line, self.rank, RemoteException.of(error))

    def close(self) -> None:
        """Let go of everything."""
        self.board.close()
        self.values.clear()


_held: weakref.WeakKeyDictionary[ProcContext, dict[str, Shards]] = weakref.WeakKeyDictionary()


def shards_of(engine: str) -> Shards:
    """Return this proc's shards for an engine, even before that has been constructed."""
    ctx = here().ctx
    held = _held.setdefault(ctx, {})
    return held.get(engine) or held.setdefault(engine, Shards(ctx.proc.id.rank))


def shard(engine: str, number: int) -> torch.Tensor:
    """Return a shard for user code, which cannot reshape the engine's own through it."""
    tensor: torch.Tensor = shards_of(engine).get(number)
    return tensor.detach()
