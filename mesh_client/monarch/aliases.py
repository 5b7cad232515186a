"""Makes `import monarch.actor` and the like give our modules, for `mesh run --monarch`."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from importlib.abc import Loader

_ALIASES = {
    "monarch.actor": "mesh_client",
    "monarch.job": "mesh_client.job",
    "monarch.rdma": "mesh_client.rdma",
    "monarch.spmd": "mesh_client.spmd",
}


class _Importer:
    """The finder and loader of every module whose name starts with `monarch`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "monarch" or name in _ALIASES:
            return ModuleSpec(name, cast("Loader", self), is_package=name == "monarch")
        if name.startswith("monarch."):  # Or a module of ours would load twice, under two names.
            offered = ", ".join(["monarch", *_ALIASES])
            raise ModuleNotFoundError(
                f"No module named {name!r}; mesh run --monarch provides {offered}", name=name
            )
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if real := _ALIASES.get(module.__name__):
            # The module itself and no copy, so that an assignment to `unhandled_fault_hook` counts.
            sys.modules[module.__name__] = importlib.import_module(real)
        else:
            vars(module)["__getattr__"] = _top_level


def _top_level(name: str) -> Any:
    """Load torch only for a program that asks for one of the tensor names."""
    if real := _ALIASES.get(f"monarch.{name}"):
        return importlib.import_module(real)
    if name == "__all__" or not name.startswith("_"):
        tensor = importlib.import_module("mesh_client.tensor")
        if name == "__all__" or name in tensor.__all__:
            return getattr(tensor, name)
    raise AttributeError(f"module 'monarch' has no attribute {name!r}")


def install() -> None:
    """Alias the imports in this process, ahead of any installed Monarch."""
    sys.meta_path.insert(0, _Importer())
