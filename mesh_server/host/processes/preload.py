"""Imports the modules of `spawn_procs(preload=...)` in a template, as a proc would import them."""

import faulthandler
import json
import os
import pkgutil
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

from mesh_server.host.processes import fork_safety
from mesh_server.host.processes.recipe import Recipe

VARIABLE = "MESH_PRELOAD"
"""Tells a new template what to import, and from where."""

Stamp = tuple[int, int, int] | None

_TORCH_PARTS = (
    "torch._dynamo",  # The first optimizer imports it.
    "torch.distributed.tensor.parallel",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint.state_dict",
)
_LAZY_PARTS = {
    "torch": _TORCH_PARTS,
    "transformers": (
        *_TORCH_PARTS,
        "transformers.AutoModel",
        "transformers.AutoTokenizer",
        # Most of what a model's file imports is the same for all models.
        "transformers.LlamaForCausalLM",
    ),
}
"""What these packages import only when it is first used, which is most of their time."""


class PreloadError(Exception):
    """A module could not be imported, or procs cannot be forked after it."""


def setting_for(recipe: Recipe) -> str:
    """Return the value of `VARIABLE` for the template of `recipe`."""
    return json.dumps([recipe.preload, recipe.cwd, recipe.sys_path, recipe.extra_path])


def stamp_of(path: str) -> Stamp:
    """Return a value that changes when the file does, or None if it is gone."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def import_requested(on_source: Callable[[str, Stamp], None]) -> None:
    """Import what `VARIABLE` names, if anything, or raise `PreloadError`.

    `on_source` is told of each file that does not belong to the interpreter, before it is read.
    """
    if VARIABLE not in os.environ:
        return
    names, cwd, sys_path, extra_path = json.loads(os.environ.pop(VARIABLE))
    with suppress(OSError):  # Each proc reports that.
        os.chdir(cwd)
    sys.path[:] = [*extra_path, *(sys.path if sys_path is None else sys_path)]
    faulthandler.enable(all_threads=False)  # If an import crashes, the report shows which.
    with _reporting_sources(on_source):
        for name in names:
            with fork_safety.watch() as hazards:
                _import(name)
            if hazards:
                raise PreloadError(
                    f"can't preload {name!r}, because its import {hazards[0]}. "
                    "Take it out of preload, and each proc imports it for itself"
                )


def _import(name: str) -> None:
    try:
        pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        if _is_absent(name, error):
            raise PreloadError(f"can't preload {name!r}: {error}") from None
        traceback.print_exc()
        raise PreloadError(f"can't preload {name!r}: its import raised {error!r}") from None
    for part in _LAZY_PARTS.get(name, ()):
        with suppress(Exception):  # Another version or build of the package need not have it.
            pkgutil.resolve_name(part)


def _is_absent(name: str, error: BaseException) -> bool:
    is_lookup = isinstance(error, ModuleNotFoundError | AttributeError)
    return is_lookup and getattr(error, "name", None) in name.split(".")


class _SourceReporter:
    """A finder that asks the other finders, and reports the files that they find."""

    def __init__(self, on_source: Callable[[str, Stamp], None]) -> None:
        self._on_source = on_source
        installed = (sysconfig.get_path("stdlib"), *site.getsitepackages())
        self._installed = tuple(os.path.join(each, "") for each in installed)
        self._asking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._asking:  # Another finder is asking the others too.
            return None
        self._asking.add(name)
        try:
            finders = (each for each in list(sys.meta_path) if hasattr(each, "find_spec"))
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._asking.discard(name)
        if spec and spec.has_location and spec.origin:
            file = os.path.abspath(spec.origin)
            if not file.startswith(self._installed):
                self._on_source(file, stamp_of(file))
        return spec


@contextmanager
def _reporting_sources(on_source: Callable[[str, Stamp], None]) -> Iterator[None]:
    sys.meta_path.insert(0, reporter := _SourceReporter(on_source))
    try:
        yield
    finally:
        sys.meta_path.remove(reporter)
