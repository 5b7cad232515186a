"""Runs the new source of loaded modules: all of them or, if one fails, none."""

import ast
import contextlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from mesh_client.workspace.reload.objects import keeping_classes, update_functions

_RUNTIME = frozenset({"mesh_api", "mesh_client", "mesh_server", "debugger", "__main__"})
_INSTALLED = (os.path.join(sys.prefix, "lib"), os.path.join(sys.base_prefix, "lib"))


class LoadError(Exception):
    """The new source of `module` raised `error`."""

    def __init__(self, module: str, error: BaseException) -> None:
        super().__init__(module)
        self.module = module
        self.error = error


def reloadable() -> Iterator[tuple[str, ModuleType, str]]:
    """Yield the name, the module and the file of each loaded module that is not the runtime's."""
    for name, module in sys.modules.copy().items():
        # Not a subclass, which may load itself when it is looked at.
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and name.partition(".")[0] not in _RUNTIME:
            yield name, module, file


def loaded_from(files: Sequence[Path], roots: Sequence[str]) -> dict[str, Path]:
    """Return the loaded modules that `files` are the source of, by name.

    A module that came from another copy of the user's code counts, if a file has its name under
    one of `roots`. One of Python or of an installed package does not.
    """
    changed, found = set(map(str, files)), {}
    for name, module, origin in reloadable() if changed else ():
        candidates = [origin]
        if not origin.startswith(_INSTALLED):
            ending = "/__init__.py" if "__path__" in vars(module) else ".py"
            candidates += [os.path.join(root, *name.split(".")) + ending for root in roots]
        if file := next(filter(changed.__contains__, candidates), None):
            found[name] = Path(file)
    return found


def reload(sources: Mapping[str, Path]) -> list[str]:
    """Run each module's source in its old namespace. Return their names, or raise `LoadError`."""
    trees = {}
    for name, file in sources.items():
        if name in sys.modules and file.is_file():
            with _as_load_error(name):
                trees[name] = _parse(file)
    before = {name: dict(vars(sys.modules[name])) for name in _imports_first(trees)}
    with contextlib.ExitStack() as undo:
        for name, old in before.items():
            namespace = vars(sys.modules[name])
            undo.callback(_restore, namespace, old)
            _set_file(namespace, sources[name])
            with _as_load_error(name), keeping_classes(namespace, old, undo):
                exec(compile(trees[name], sources[name], "exec", dont_inherit=True), namespace)
        undo.pop_all()
    for name, old in before.items():
        update_functions(sys.modules[name], old)
    for name, old in before.items():
        _rebind_imports(name, old)
    return list(before)


@contextlib.contextmanager
def _as_load_error(module: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        raise LoadError(module, error) from error


def _parse(file: Path) -> ast.Module:
    linecache.cache.pop(str(file), None)
    return ast.parse(file.read_bytes(), str(file))


def _set_file(namespace: dict[str, Any], file: Path) -> None:
    if namespace["__file__"] != str(file):
        namespace["__file__"] = str(file)
        if "__path__" in namespace:
            namespace["__path__"] = [str(file.parent), *namespace["__path__"]]


def _restore(namespace: dict[str, Any], old: Mapping[str, Any]) -> None:
    namespace.update(old)
    for name in namespace.keys() - old.keys():
        # A submodule that was imported meanwhile stays loaded, and would not be bound again.
        if f"{old['__name__']}.{name}" not in sys.modules:
            del namespace[name]


def _from_imports(tree: ast.AST, module: ModuleType) -> Iterator[tuple[str, ast.alias]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                relative = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(relative, module.__package__)
                yield from ((source, alias) for alias in node.names)


def _imports_first(trees: Mapping[str, ast.AST]) -> list[str]:
    order, waiting = [], dict(trees)

    def visit(name: str) -> None:
        if tree := waiting.pop(name, None):
            for node in ast.walk(tree):
                for alias in node.names if isinstance(node, ast.Import) else ():
                    visit(alias.name)
            for source, alias in _from_imports(tree, sys.modules[name]):
                visit(f"{source}.{alias.name}")
                visit(source)
            order.append(name)

    for name in trees:
        visit(name)
    return order


def _rebind_imports(name: str, old: Mapping[str, Any]) -> None:
    """Give the new values to modules that took the old ones with `from name import ...`."""
    new = vars(sys.modules[name])
    replaced = {k: v for k, v in old.items() if new.get(k, v) is not v and not k.startswith("__")}
    identities = set(map(id, replaced.values()))
    for other, module, origin in reloadable() if replaced else ():
        namespace = vars(module)
        if origin.startswith(_INSTALLED) or identities.isdisjoint(map(id, namespace.values())):
            continue
        # Identity alone would not do: unrelated constants share objects such as 1 and None.
        before = dict(namespace)
        for key, local in _aliases(module, origin, name, list(replaced)):
            if local in namespace and namespace[local] is replaced[key]:
                namespace[local] = new[key]
        if any(namespace[key] is not value for key, value in before.items()):
            _rebind_imports(other, before)


def _aliases(module: ModuleType, file: str, source: str, keys: list[str]) -> list[tuple[str, str]]:
    """Return those of `keys` that a module imports from `source`, with its names for them."""
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):  # It has no source, or none that it could have run.
        return []
    aliases = [alias for origin, alias in _from_imports(tree, module) if origin == source]
    return [(key, a.asname or key) for a in aliases for key in keys if a.name in (key, "*")]
