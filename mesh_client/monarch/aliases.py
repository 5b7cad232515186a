"""Makes `import monarch.actor` and the like give our modules, for `mesh run --monarch`."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from mesh_client.monarch import allocation, config, members
from mesh_client.monarch.names import MODULES

if TYPE_CHECKING:
    from importlib.abc import Loader

_IMPORTABLE = str(Path(__file__).with_name("importable"))


def _is_module(name: str) -> bool:
    """Whether `name` is in the table, or is a package around something that is."""
    return any(f"{each}.".startswith(f"{name}.") for each in MODULES)


class _Importer:
    """The finder and loader of every module whose name starts with `monarch`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if _is_module(name):
            return ModuleSpec(name, cast("Loader", self), is_package=True)
        if name.startswith("monarch."):  # Or a module of ours would load twice, under two names.
            offered = ", ".join(each for each in MODULES if "._" not in each)
            raise ModuleNotFoundError(
                f"No module named {name!r}; mesh run --monarch provides {offered}", name=name
            )
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "monarch.actor":
            # The module itself and no copy, so that an assignment to `unhandled_fault_hook` counts.
            sys.modules[module.__name__] = importlib.import_module("mesh_client")
        else:
            vars(module)["__getattr__"] = attribute_finder(module.__name__)


def attribute_finder(module: str) -> Callable[[str], Any]:
    """Return the `__getattr__` of one of Monarch's modules. It loads torch only if it must."""

    def find(name: str) -> Any:
        if _is_module(f"{module}.{name}"):
            return importlib.import_module(f"{module}.{name}")
        is_private = name.startswith("_") and name != "__all__"  # Tools ask any module for those.
        offered: list[str] = []
        for source in MODULES.get(module, ()):
            real, _, listed = source.partition(":")
            names = (
                listed.split() if listed or is_private else importlib.import_module(real).__all__
            )
            if name in names:
                return pkgutil.resolve_name(f"{real}:{name}")
            offered += names
        if name == "__all__":
            return offered
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def install() -> None:
    """Alias the imports here and in child interpreters, ahead of any installed Monarch."""
    sys.meta_path.insert(0, _Importer())
    if _IMPORTABLE not in sys.path:
        sys.path.insert(0, _IMPORTABLE)
    inherited = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    if _IMPORTABLE not in inherited:
        os.environ["PYTHONPATH"] = os.pathsep.join([_IMPORTABLE, *inherited])
    vars(sys.modules["mesh_client"]).update(
        config=config, ChannelTransport=config.ChannelTransport, proc_mesh=allocation.proc_mesh
    )
    config.install()
    members.install()
