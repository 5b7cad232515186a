"""Pickles a function of the script without its globals, which are those of its namespace."""

import contextlib
import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from mesh_server.transport.codec import unpickling

_OF_THE_MODULE = {"__name__", "__builtins__", "__spec__", "__loader__", "__package__"}
_ATTRIBUTES = (
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__annotations__",
)


class Names(NamedTuple):
    """The names in some code and in the code nested in it."""

    used: tuple[str, ...]
    """Globals that it reads, assigns or deletes, and builtins."""
    assigned: frozenset[str]
    """Globals that it assigns."""
    attributes: tuple[str, ...]
    """At least the names of the attributes that it reads."""


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """Return the names in a function's code."""
    used, assigned, attributes = set[str](), set[str](), set[str]()
    for each in _nested(code):
        pairs = [(step.opname, step.argval) for step in dis.get_instructions(each)]
        of_class = {name for operation, name in pairs if operation == "STORE_NAME"}
        for operation, name in pairs:
            if operation.endswith("_GLOBAL") or (operation == "LOAD_NAME" and name not in of_class):
                used.add(name)
            if operation == "STORE_GLOBAL":
                assigned.add(name)
        attributes.update(each.co_names)
    return Names(tuple(sorted(used - _OF_THE_MODULE)), frozenset(assigned), (*sorted(attributes),))


def reduce(function: types.FunctionType, namespace: object) -> tuple[Any, ...]:
    """Reduce a function. `namespace` must be unpickled as the dict of its globals."""
    arguments = function.__code__, namespace, function.__name__, function.__closure__
    attributes = [getattr(function, name) for name in _ATTRIBUTES]
    state = attributes, dict(vars(function)), _submodules(function)
    return make, arguments, state, None, None, fill


def reduce_cell(cell: types.CellType) -> tuple[Any, ...]:
    """Reduce a closure's variable. Functions that share it still do when they arrive."""
    try:
        return make_cell, (), (cell.cell_contents,), None, None, fill_cell
    except ValueError:
        return make_cell, ()


def make(
    code: types.CodeType, namespace: dict[str, Any], name: str, closure: Any
) -> types.FunctionType:
    """Make a function that lacks its attributes, which may refer back to it."""
    return types.FunctionType(code, namespace, name, None, closure)


def fill(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    """Give a function its attributes, and import the submodules that it uses."""
    attributes, own, submodules = state
    for name, value in zip(_ATTRIBUTES, attributes, strict=True):
        setattr(function, name, value)
    vars(function).update(own)
    for name in submodules:
        unpickling.import_module(name)


def make_cell() -> types.CellType:
    """Make an empty cell."""
    return types.CellType()


def fill_cell(cell: types.CellType, state: tuple[object]) -> None:
    """Give a cell its contents."""
    [cell.cell_contents] = state


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _submodules(function: types.FunctionType) -> list[str]:
    """Return the modules that it reaches as `package.module`, which need importing by name."""
    names = names_in(function.__code__)
    values: list[Any] = [function.__globals__.get(name) for name in names.used]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    packages = [each.__name__ for each in values if issubclass(type(each), types.ModuleType)]
    found = []
    while packages:
        package = packages.pop()
        inner = [full for name in names.attributes if (full := f"{package}.{name}") in sys.modules]
        packages += inner
        found += inner
    return found
