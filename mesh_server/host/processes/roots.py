"""Starts another interpreter on this process's own copy of the runtime."""

import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path

_RUNTIME_PACKAGES = ("mesh_server", "mesh_api", "debugger")
_BOOT = str(Path(__file__).with_name("boot.py"))


def find_roots(entry: str) -> dict[str, str]:
    """The directory from which this process imports each runtime package, and that of `entry`."""
    roots = {}
    for name in (entry.partition(".")[0], *_RUNTIME_PACKAGES):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            depth = 0 if spec.submodule_search_locations is None else 1
            roots[name] = str(Path(spec.origin).absolute().parents[depth])
    return roots


def boot_command(python: str, roots: Mapping[str, str], module: str) -> list[str]:
    """The command that runs `module` with the packages in `roots`, which shadow nothing else."""
    return [python, "-P", "-u", _BOOT, json.dumps(roots), module]
