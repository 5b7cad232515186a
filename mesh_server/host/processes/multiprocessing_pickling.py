"""Lets `multiprocessing` send functions and classes that this process cannot name.

What a controller defines in `__main__` reaches a proc by value, so pickle can't find it again.
"""

import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle


def install() -> None:
    """Make `multiprocessing` fall back on cloudpickle for such functions and classes."""
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(pickler: pickle.Pickler, value: object) -> Any:
    if isinstance(value, FunctionType | type) and not _has_name(value):
        return _load, (cloudpickle.dumps(value),)
    return NotImplemented


def _has_name(value: FunctionType | type) -> bool:
    found: object = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value and value.__module__ != "__main__"


def _load(data: bytes) -> Any:
    # A spawned child may have to send instances of this class back.
    install()
    return pickle.loads(data)
