"""The first code of a template or coordinator, run by path: `boot.py ROOTS ENTRY ARGUMENTS...`.

It runs the module ENTRY with its parent's own copy of the runtime, installed or not. ROOTS
is a JSON map from each of the runtime's packages to the directory that holds it. A user's
modules may lie there too, so those directories are searched last for anything else.

Imports make little garbage, so garbage collection is off. ENTRY turns it on once it has loaded.
"""

import gc
import json
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder


class _RuntimeFinder:
    def __init__(self, roots: dict[str, str]) -> None:
        self._roots = roots

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._roots[name]]) if name in self._roots else None


def _main() -> None:
    gc.disable()
    roots, entry = json.loads(sys.argv.pop(1)), sys.argv.pop(1)
    sys.meta_path.insert(0, _RuntimeFinder(roots))
    sys.path += [root for root in dict.fromkeys(roots.values()) if root not in sys.path]
    runpy.run_module(entry, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
