"""Unpickles values, so that threads which do so at once import their modules one after another.

Python locks each module by itself, and a submodule before its package. So two threads that enter
one package at different modules can deadlock, or be given a module that is half initialised. Each
actor unpickles on its own thread, and so would meet that in code that a plain program imports well.
"""

import builtins
import itertools
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

lock = threading.RLock()
"""Is held to import a module for a pickle, and to install the script's code."""

_whole: dict[str, types.ModuleType] = {}
"""Modules that have been seen fully imported, with their packages."""


def import_module(name: str) -> types.ModuleType:
    """Import a module, each of its packages first. One that is fully imported takes no lock."""
    module = sys.modules.get(name)
    if module is not None and _whole.get(name) is module:
        return module
    path = list(itertools.accumulate(name.split("."), "{}.{}".format))
    if module is not None and not any(map(_is_being_imported, path)):
        _whole[name] = module
        return module
    with lock:
        for each in path:
            builtins.__import__(each)
    return sys.modules[name]


def _is_being_imported(name: str) -> bool:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return bool(getattr(spec, "_initializing", False))


def _import(name: str, *arguments: Any) -> types.ModuleType:
    """Stand in for `__import__`. C code passes an empty list, and then looks in `sys.modules`."""
    if arguments[2:] == ([], 0):
        return import_module(name)
    return builtins.__import__(name, *arguments)


def _with_our_import(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make C code that `function` calls import through `import_module`.

    The unpickler uses the `__import__` in its caller's builtins. Overriding its `find_class`
    instead would need a file object, which slows small messages and copies large ones.
    """
    names = globals() | {"__builtins__": vars(builtins) | {"__import__": _import}}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)


@_with_our_import
def loads(data: bytes | memoryview, buffers: Iterable[Any] | None = None) -> Any:
    """As `pickle.loads`."""
    return pickle.loads(data, buffers=buffers)


def _renew_lock() -> None:
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
