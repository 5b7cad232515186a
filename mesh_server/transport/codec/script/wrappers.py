"""Reduces what libraries wrap around the script's functions, and objects that stand for modules.

A wrapper holds caches, locks or compiled code, so the receiver wraps the function again.
"""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

from cloudpickle import cloudpickle

from mesh_server.transport.codec import unpickling
from mesh_server.transport.codec.script.classes import MAIN, MP_MAIN, SCRIPT_NAMES

CACHED = type(functools.cache(len))

KINDS = (
    types.FunctionType,
    CACHED,
    functools.cached_property,
    typing.NewType,
    typing.TypeVar,
    typing.ParamSpec,
    typing.TypeVarTuple,
    type(dataclasses.MISSING),
    types.ModuleType,
)
"""`reduce` takes only instances of these."""

_DISPATCHING = typing.cast(types.FunctionType, functools.singledispatch(len)).__code__
_DYNAMO = "torch._dynamo.eval_frame"
_OF_DYNAMO = ("_torchdynamo", "_isolate_recompiles", "get_compiler_config", "aot_compile")
_OF_DISPATCH = ("register", "dispatch", "registry", "_clear_cache")


def reduce(obj: Any) -> tuple[Any, ...] | None:
    """Reduce `obj` if it is one of these, and cannot be imported by name."""
    kind = type(obj)
    if kind is types.FunctionType:
        if obj.__code__ is _DISPATCHING and not _is_importable(obj):
            return _reduce_dispatching(obj)
        if obj.__globals__.get("__name__") == _DYNAMO and not _is_importable(obj):
            return _reduce_compiled(obj)
    elif kind is CACHED and not _is_importable(obj):
        state = _attributes(obj, ("cache_parameters",))
        return _cache, (obj.__wrapped__, obj.cache_parameters()), state
    elif kind is functools.cached_property:
        return kind, (obj.func,), {"attrname": obj.attrname}
    elif kind is typing.NewType and not _is_importable(obj):
        return kind, (obj.__qualname__, obj.__supertype__), {"__module__": obj.__module__}
    elif kind is typing.TypeVar and obj.__module__ == MP_MAIN:  # cloudpickle would only name it.
        return cloudpickle._make_typevar, cloudpickle._decompose_typevar(obj)  # noqa: SLF001
    elif kind in (typing.ParamSpec, typing.TypeVarTuple) and not _is_importable(obj):
        return kind, (obj.__name__,)
    elif obj is dataclasses.MISSING:  # Fields are compared with it by identity.
        return getattr, (dataclasses, "MISSING")
    elif _is_module_like(obj):
        return unpickling.import_module, (obj.__name__,)
    return None


def _is_module_like(obj: Any) -> bool:
    """Whether it is of a subclass of module, and has taken a module's place."""
    is_subclass = issubclass(type(obj), types.ModuleType) and type(obj) is not types.ModuleType
    return is_subclass and sys.modules.get(obj.__name__) is obj


def _is_importable(obj: Any) -> bool:
    module = getattr(obj, "__module__", MAIN)
    found: object = sys.modules.get(module)
    for part in getattr(obj, "__qualname__", getattr(obj, "__name__", "")).split("."):
        found = getattr(found, part, None)
    return found is obj and module not in SCRIPT_NAMES


def _attributes(wrapper: object, without: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in vars(wrapper).items() if not name.startswith(without)}


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_dispatching(wrapper: Any) -> tuple[Any, ...]:
    state = dict(wrapper.registry), _attributes(wrapper, _OF_DISPATCH)
    return functools.singledispatch, (wrapper.__wrapped__,), state, None, None, _register


def _register(wrapper: Any, state: tuple[dict[type, Any], dict[str, Any]]) -> None:
    for kind, function in state[0].items():
        wrapper.register(kind, function)
    vars(wrapper).update(state[1])


def _reduce_compiled(wrapper: Any) -> tuple[Any, ...] | None:
    """Reduce what `torch.compile` or `torch.compiler.disable` returned.

    torch keeps no record of the arguments, so they are read from the wrapper's dynamo context.
    """
    if getattr(wrapper, "_torchdynamo_wrapper_id", None) != id(wrapper):
        return None
    function, state = vars(wrapper)["_torchdynamo_orig_callable"], _attributes(wrapper, _OF_DYNAMO)
    if wrapper.__code__.co_name != "compile_wrapper":
        return sys.modules["torch"].compiler.disable, (function,), state
    context = vars(inspect.getclosurevars(wrapper).nonlocals["self"])
    options = {"nopython": context["fullgraph"], "dynamic": context["_dynamic"]}
    if context.get("_isolate_recompiles_id", -1) >= 0:
        options["isolate_recompiles"] = True
    backend = context["callback"]
    if guard_filter := backend.hooks.guard_filter_fn:
        options["guard_filter_fn"] = guard_filter
    while inner := getattr(backend, "_torchdynamo_orig_backend", None):
        if (limit := getattr(backend, "_recompile_limit", None)) is not None:
            options["recompile_limit"] = limit
        backend = inner
    return _compile, (function, backend, options), state


def _compile(function: Callable[..., Any], backend: object, options: dict[str, Any]) -> object:
    return unpickling.import_module("torch._dynamo").optimize(backend, **options)(function)
