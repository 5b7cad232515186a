"""How features join the core without being imported by it: by name, and through hooks."""

import importlib
import logging
import os
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_log = logging.getLogger("actormesh")

_VARIABLE = "MESH_FEATURES"
# Settings of built-in features. A proc on another host has its agent's environment, and these.
_SETTINGS = ("MESH_RDMA",)

_built_in: list[str] = []
_added: list[str] = []
_installed: set[str] = set()
_providers: dict[str, str] = {}


class Hook(list[F]):
    """The functions that the core calls at one point, in the order that they were registered."""

    def register(self, function: F) -> F:
        """Add a function for this process, and return it, so that this works as a decorator."""
        self.append(function)
        return function

    def notify(self, *args: object) -> None:
        """Call each function. An exception is logged, since it is no fault of the work in hand."""
        for function in self:
            try:
                function(*args)
            except Exception:
                _log.exception("the hook %r raised", function)


def register_feature(module: str) -> None:
    """Install a feature in this process, and in every proc that it spawns from now on.

    A feature is a module with a function `install()`, which registers its hooks. Each process calls
    that once, before its proc starts. Register a feature before the job's first use, if it should
    see the script's own proc start.

    Args:
        module: The module's dotted name. Every host must be able to import it.

    Raises:
        ImportError: This process cannot import it.
        AttributeError: It has no `install`.

    Example:
        register_feature("my_project.call_audit")
    """
    _install(module)
    if module not in _added:
        _added.append(module)


def register_built_in(*modules: str) -> None:
    """Name features that every process installs, but only when it becomes a proc."""
    _built_in.extend(modules)


def install_built_in() -> None:
    """Install the features that `register_built_in` has named."""
    for module in _built_in:
        _install(module)


def environment() -> dict[str, str]:
    """Return the variables that pass this process's features to a proc that it spawns."""
    settings = {name: os.environ[name] for name in _SETTINGS if os.environ.get(name)}
    return settings | {_VARIABLE: ",".join(_added)} if _added else settings


def inherit() -> None:
    """In a new proc, register the features of its spawner."""
    for module in filter(None, os.environ.pop(_VARIABLE, "").split(",")):
        register_feature(module)


def provide(**paths: str) -> None:
    """Say where the functions are that the core calls by name, each as "module:function"."""
    _providers.update(paths)


def provided(name: str) -> Callable[..., Any]:
    """Return the function that was provided under `name`. Its module is imported now."""
    function: Callable[..., Any] = pkgutil.resolve_name(_providers[name])
    return function


def _install(module: str) -> None:
    if module not in _installed:
        importlib.import_module(module).install()
        _installed.add(module)
