"""Lets `multiprocessing` send functions and classes that its children cannot import.

A proc's `__main__` holds only what the script has sent, and a spawned child's starts empty too.
"""

import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from mesh_server.transport.codec import script


def install() -> None:
    """Make `multiprocessing` send such functions and classes as messages do."""
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(pickler: pickle.Pickler, value: object) -> Any:
    if (isinstance(value, type) or script.is_function(value)) and not _is_importable(value):
        return _load, (script.dumps(value),)
    return NotImplemented


def _is_importable(value: Any) -> bool:
    """Whether a child finds it by name, as it does in a program that really runs as `__main__`."""
    module = sys.modules.get("__main__" if script.is_from_script(value) else value.__module__)
    found: object = module
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    spec = getattr(module, "__spec__", None)
    is_skipped_by_children = spec is not None and spec.name.rpartition(".")[2] == "__main__"
    return found is value and not is_skipped_by_children


def _load(data: bytes) -> Any:
    if vars(ForkingPickler).get("reducer_override") is not _reduce:  # This is a spawned child.
        install()
        if "__file__" not in vars(sys.modules["__main__"]):
            script.open_main()
    return pickle.loads(data)
