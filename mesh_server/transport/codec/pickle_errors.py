"""Finds which part of a value cannot be pickled. Runs only after a failure, so it may be slow."""

import contextlib
import reprlib
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from mesh_server.transport.codec.pickling import PROTOCOL, Pickled, Pickler
from mesh_server.transport.codec.script import wrappers

Part = tuple[str, Any]
"""A step along a path, such as `.lock` or `[2]`, and the object that it leads to."""

_MAX_DEPTH = 32
_HARMLESS = frozenset({type(None), bool, int, float, str, bytes})


def arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Part]:
    """Name a call's arguments: positional ones count from 1, as in Python's own errors."""
    return [
        *((f"argument {number}", value) for number, value in enumerate(args, 1)),
        *((f"argument {name!r}", value) for name, value in kwargs.items()),
    ]


def describe(roots: list[Part], error: Exception) -> str:
    """Return a message that names the innermost part of `roots` that fails, and its path."""
    path: list[Part] = []
    parts: Iterable[Part] = roots
    while len(path) < _MAX_DEPTH and (found := _first_failure(parts, path)):
        part, error = found
        path.append(part)
        if isinstance(error.__cause__ or error, RecursionError):
            break
        parts = _parts(part[1])
    reason = str(error) or type(error).__name__
    if not path:
        return f"cannot pickle {' or '.join(name for name, _ in roots)}: {reason}"
    where = "".join(step for step, _ in path)
    return f"cannot pickle {where}, a {_type_name(type(path[-1][1]))}: {reason}"


class _Probe(Pickler):
    """A pickler that skips the objects on the path, so that a cycle back to them is not blamed."""

    def __init__(self, skipped: set[int]) -> None:
        super().__init__(Pickled())
        self._skipped = skipped

    def persistent_id(self, obj: object) -> int | None:
        return 0 if id(obj) in self._skipped else None

    def reducer_override(self, obj: Any) -> Any:
        return wrappers.reduce(obj) or super().reducer_override(obj)


def _first_failure(parts: Iterable[Part], path: list[Part]) -> tuple[Part, Exception] | None:
    skipped = {id(value) for _, value in path}
    # Listing the parts runs the user's code, which may fail again; the search then ends here.
    with contextlib.suppress(Exception):
        for step, value in parts:
            if type(value) in _HARMLESS:
                continue
            try:
                _Probe(skipped).dump(value)
            except Exception as error:
                return (step, value), error
    return None


def _parts(value: Any) -> Iterator[Part]:
    if wrappers.reduce(value) and hasattr(value, "__wrapped__"):
        yield ".__wrapped__", value.__wrapped__
    elif isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, types.MethodType):
        yield from ((".__self__", value.__self__), (".__func__", value.__func__))
    elif isinstance(value, type):
        yield from _attributes({k: v for k, v in vars(value).items() if k != "_abc_impl"})
        yield from ((f".__bases__[{i}]", base) for i, base in enumerate(value.__bases__))
    elif isinstance(value, staticmethod | classmethod):
        yield "", value.__func__
    elif type(value) in (dict, list, tuple, set, frozenset):
        yield from _items(value)
    else:
        yield from _object_parts(value)


def _items(value: Any) -> Iterator[Part]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield " (a key)", key
            yield f"[{reprlib.repr(key)}]", item
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, set | frozenset):
        yield from ((" (a member)", item) for item in value)


def _object_parts(value: Any) -> Iterator[Part]:
    """Yield only what pickle follows: an attribute that `__getstate__` drops is not blamed."""
    yield from _items(value)
    _, args, *rest = value.__reduce_ex__(PROTOCOL)
    state = rest[0] if rest else None
    for group in (state, *args) if not isinstance(state, tuple) else (*state, *args):
        if isinstance(group, dict):
            yield from _attributes(group)
        elif group is type(value):
            yield ".__class__", group
        else:
            yield " (its state)", group


def _attributes(attributes: dict[str, Any]) -> Iterator[Part]:
    return ((f".{name}", value) for name, value in attributes.items())


def _function_parts(function: types.FunctionType) -> Iterator[Part]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield f" -> captured {name!r}", cell.cell_contents
    for name in _names(function.__code__):
        yield f" -> global {name!r}", function.__globals__.get(name)
    yield ".__defaults__", function.__defaults__
    yield ".__kwdefaults__", function.__kwdefaults__
    yield from _attributes(vars(function))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
