"""Takes a class of the script apart, and puts it together in another process.

The script's own metaclasses and `__init_subclass__` hooks do not run again there: what they did is
in the attributes and globals that travel. Those of libraries do, on the class while it is empty.
"""

import abc
import contextlib
import enum
import types
from collections.abc import Iterator
from typing import Any

MAIN = "__main__"
MP_MAIN = "__mp_main__"
"""The script's name in a child that `multiprocessing` has started by running it again."""
SCRIPT_NAMES = (MAIN, MP_MAIN)

EXTRAS = "<extras>"
"""Names the state that is in no attribute: an ABC's virtual subclasses, an enum's members' own."""

_IN_SKELETON = ("__module__", "__slots__", "__orig_bases__")
_MADE_BY_PYTHON = {"__dict__", "__weakref__", "__slotnames__", "_abc_impl", "__annotate_func__"}
_ENUM_HOOKS = ("_missing_", "_generate_next_value_", "_boundary_")
_MEMBER_INTERNALS = ("_name_", "_sort_order_", "_inverted_", "__objclass__")


def is_from_script(definition: object) -> bool:
    """Whether a class or a function was defined in a script or a notebook."""
    return getattr(definition, "__module__", None) in SCRIPT_NAMES


def is_dunder(name: str) -> bool:
    """Whether the name is of the form `__name__`."""
    return name[:2] == name[-2:] == "__"


def skeleton_of(cls: type) -> tuple[Any, ...]:
    """Return the arguments of `make_empty`."""
    body = {name: vars(cls)[name] for name in _IN_SKELETON if name in vars(cls)}
    body["__qualname__"] = cls.__qualname__
    if isinstance(cls, enum.EnumType):
        members: dict[str, enum.Enum] = dict(cls.__members__)
        body |= {name: _raw_value(member) for name, member in members.items()}
    return type(cls), cls.__name__, cls.__bases__, body


def make_empty(meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    """Make a class that has no attributes yet."""
    maker: Any = _library_base(meta)
    if meta.__name__ == "_TypedDictMeta":
        maker = type  # That metaclass refuses the bases that it gives its own classes.
    namespace = maker.__prepare__(name, bases)
    for key, value in body.items():
        namespace[key] = value
    with _without_script_hooks(bases):
        cls: type = maker.__new__(meta, name, bases, namespace)
        maker.__init__(cls, name, bases, namespace)
    return cls


def attribute_names(cls: type) -> list[str]:
    """Return the names of the attributes that must be sent, with the special ones first."""
    is_enum = isinstance(cls, enum.EnumType)
    names = [
        name
        for name, value in vars(cls).copy().items()
        if name not in _MADE_BY_PYTHON
        and name not in _IN_SKELETON
        and not (type(value) is types.MemberDescriptorType and value.__objclass__ is cls)
        and not (is_enum and _is_enum_internal(cls, name))
    ]
    has_extras = is_enum or isinstance(cls, abc.ABCMeta)
    return sorted(names, key=lambda name: not is_dunder(name)) + [EXTRAS] * has_extras


def extras_of(cls: Any) -> tuple[list[type], dict[str, dict[str, Any]]]:
    """Return the value of `EXTRAS`."""
    registry = vars(abc)["_get_dump"](cls)[0] if isinstance(cls, abc.ABCMeta) else ()
    members: Any = cls.__members__ if isinstance(cls, enum.EnumType) else {}
    return sorted(filter(None, (ref() for ref in registry)), key=id), {
        name: {key: value for key, value in vars(each).items() if key not in _MEMBER_INTERNALS}
        for name, each in members.items()
    }


def set_attribute(cls: Any, name: str, value: Any) -> None:
    """Set an attribute, or the `EXTRAS`."""
    if name != EXTRAS:
        _library_base(type(cls)).__setattr__(cls, name, value)
        return
    subclasses, members = value
    for subclass in subclasses:
        abc.ABCMeta.register(cls, subclass)
    for member, state in members.items():
        vars(cls[member]).update(state)
        with contextlib.suppress(TypeError):  # The value is unhashable.
            vars(cls)["_value2member_map_"].setdefault(state["_value_"], cls[member])


def delete_attribute(cls: type, name: str) -> None:
    """Delete an attribute, if the class has it."""
    if name in vars(cls):
        _library_base(type(cls)).__delattr__(cls, name)


def _library_base(meta: type) -> Any:
    return next(
        each for each in meta.__mro__ if issubclass(each, type) and not is_from_script(each)
    )


def _raw_value(member: enum.Enum) -> object:
    """Return what a member is made from. A custom `__new__` may have given it another value."""
    if isinstance(member, str):
        return str.__str__(member)
    return int.__int__(member) if isinstance(member, int) else member.value


def _is_enum_internal(cls: Any, name: str) -> bool:
    is_sunder = name[0] == name[-1] == "_" and not is_dunder(name)
    return name in cls.__members__ or (is_sunder and name not in _ENUM_HOOKS)


@contextlib.contextmanager
def _without_script_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """Hide the script's `__init_subclass__` methods, which `type` offers no way to skip."""
    name = "__init_subclass__"
    ancestors = (each for base in bases for each in base.__mro__)
    with contextlib.ExitStack() as stack:
        for cls in ancestors:
            if is_from_script(cls) and name in vars(cls):
                stack.callback(set_attribute, cls, name, vars(cls)[name])
                delete_attribute(cls, name)
        yield
