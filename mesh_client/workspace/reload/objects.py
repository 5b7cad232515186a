"""Gives a reloaded module's classes and functions new code, while they keep their identity."""

import builtins
import contextlib
import enum
import inspect
from collections.abc import Iterator, Mapping
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from mesh_client.actors.actor import Actor

_PLAIN_METACLASSES = ("builtins", "abc", "typing")


@contextlib.contextmanager
def keeping_classes(
    namespace: dict[str, Any], old: Mapping[str, Any], undo: contextlib.ExitStack
) -> Iterator[None]:
    """Have each class statement of `namespace` update and return its class from `old`.

    Decorators, subclasses and new instances then all get the class that live objects have. The
    steps that restore the old classes are pushed on `undo`.
    """
    build, updated = builtins.__build_class__, set[int]()

    def rebuild(body: Any, name: str, /, *bases: Any, **keywords: Any) -> Any:
        new = build(body, name, *bases, **keywords)
        if body.__globals__ is not namespace or not isinstance(new, type):
            return new
        outer, *inner = new.__qualname__.split(".")
        kept = old.get(outer)
        for part in inner:
            kept = vars(kept).get(part) if isinstance(kept, type) else None
        if not isinstance(kept, type) or id(kept) in updated or not _can_become(kept, new):
            return new
        updated.add(id(kept))
        return kept if _update_class(kept, new, undo) else new

    vars(builtins)["__build_class__"] = rebuild
    try:
        yield
    finally:
        vars(builtins)["__build_class__"] = build


def _can_become(old: Any, new: Any) -> bool:
    if _class_identity(old) != _class_identity(new) or old in new.__mro__:
        return False
    if issubclass(new, enum.Enum):
        return _members(old) == _members(new)
    return type(new).__module__ in _PLAIN_METACLASSES or issubclass(new, Actor)


def _class_identity(cls: type) -> tuple[object, ...]:
    return type(cls), cls.__module__, cls.__qualname__, vars(cls).get("__slots__")


def _members(cls: Any) -> list[tuple[str, str]]:
    return [(name, repr(member.value)) for name, member in cls.__members__.items()]


def _contents(cls: type) -> dict[str, Any]:
    """Return the attributes that are not tied to the class object itself."""
    if issubclass(cls, enum.Enum):
        code = FunctionType, property, classmethod, staticmethod
        return {name: each for name, each in vars(cls).items() if isinstance(each, code)}
    layout = GetSetDescriptorType | MemberDescriptorType
    return {k: v for k, v in vars(cls).items() if k != "_abc_impl" and not isinstance(v, layout)}


def _set_contents(cls: type, contents: Mapping[str, Any]) -> None:
    for name in _contents(cls).keys() - contents.keys():
        type.__delattr__(cls, name)
    for name, value in contents.items():
        type.__setattr__(cls, name, value)


def _update_class(old: type, new: type, undo: contextlib.ExitStack) -> bool:
    if (bases := old.__bases__) != new.__bases__:
        try:
            old.__bases__ = new.__bases__
        except TypeError:  # The layout of the instances differs.
            return False
        undo.callback(setattr, old, "__bases__", bases)
    undo.callback(_set_contents, old, _contents(old))
    contents = _contents(new)
    _set_contents(old, contents)
    for function in _functions_in(list(contents.values())):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if "__class__" in cells and cells["__class__"].cell_contents is new:
            cells["__class__"].cell_contents = old  # What `super()` goes by.
    # `__init_subclass__` may have registered `new`, whose `super()` now needs `old` as a base.
    if new.__bases__ != (object,) and not issubclass(new, enum.Enum):
        with contextlib.suppress(TypeError):
            new.__bases__ = (old,)
    return True


def _functions_in(values: list[Any]) -> Iterator[FunctionType]:
    """Yield the functions among `values`, and those that descriptors and wrappers there hold."""
    seen = {}
    while values:
        if id(value := values.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            yield value
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # It is empty.
                    values.append(cell.cell_contents)
        elif isinstance(value, property):
            values += [value.fget, value.fset, value.fdel]
        elif isinstance(value, classmethod | staticmethod):
            values.append(value.__func__)
        else:
            values += [
                inspect.getattr_static(value, name, None) for name in ("__wrapped__", "func")
            ]


def update_functions(module: ModuleType, old: Mapping[str, Any]) -> None:
    """Give the module's old functions the code of their successors, and bind them again."""
    namespace = vars(module)
    for name, function in old.items():
        new = namespace.get(name)
        if not (isinstance(function, FunctionType) and isinstance(new, FunctionType)):
            continue
        is_own = (function.__module__, function.__qualname__) == (module.__name__, name)
        if is_own and function is not new and _identity(function) == _identity(new):
            _update_function(function, new)
            namespace[name] = function


def _identity(function: FunctionType) -> tuple[object, ...]:
    return id(function.__globals__), function.__code__.co_qualname, function.__code__.co_freevars


def _update_function(old: FunctionType, new: FunctionType) -> None:
    for name in ("__code__", "__defaults__", "__kwdefaults__", "__doc__", "__dict__"):
        setattr(old, name, getattr(new, name))
    for ours, theirs in zip(old.__closure__ or (), new.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is empty.
            ours.cell_contents = theirs.cell_contents
