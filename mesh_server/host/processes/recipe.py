"""The settings that a proc starts with, and which of them decide its template."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass

THREADS_VARIABLE = "OMP_NUM_THREADS"

_BIND_KEYS = ("cpus", "physcpubind", "cpunodebind", "membind")
_RANGE = re.compile(r"\s*([0-9]{1,5})(?:-([0-9]{1,5}))?\s*")
_READ_AT_LOAD = re.compile(
    r"(LD|GLIBC|MALLOC|ASAN|LC|OMP|GOMP|KMP|MKL|OPENBLAS|GOTO|NPY|NUMPY)_.*"
    r"|(PYTORCH|ATEN|C10|DNNL|ONEDNN|GRPC|PROTOCOL_BUFFERS)_.*"
    r"|PYTHON.*|TORCH(?!ELASTIC).*|LANG|LANGUAGE|LOCPATH|HOME"
)


@dataclass(frozen=True)
class Recipe:
    """Everything that decides how one proc starts."""

    python: str
    """The interpreter of the template."""
    command: tuple[str, ...]
    """Empty to fork from the template; otherwise the template forks and execs this."""
    env: Mapping[str, str]
    """The proc's whole environment."""
    cwd: str
    sys_path: tuple[str, ...] | None
    """The proc's `sys.path`; None keeps the interpreter's own."""
    extra_path: tuple[str, ...]
    """Put in front of `sys.path`."""
    preload_torch: bool
    bind: Mapping[str, str]
    """The cpus and NUMA nodes to run on, as `check_bind` accepts them."""
    threads: int
    """This proc's share of the cores."""
    umask: int | None = None
    """None keeps the template's."""
    preload: tuple[str, ...] = ()
    """What the template imports, with this recipe's environment, directory and import path."""


@dataclass(frozen=True)
class TemplateKey:
    """The settings that a fork cannot change. Recipes with equal keys share a template."""

    python: str
    preload_torch: bool
    variables: frozenset[tuple[str, str]]
    preloaded: tuple[object, ...] = ()
    """The modules to preload, and what decides where they are found."""


def template_key(recipe: Recipe) -> TemplateKey:
    """The key of the template that can start `recipe`, with relative paths resolved."""
    variables = {name: text for name, text in recipe.env.items() if _READ_AT_LOAD.fullmatch(name)}
    preloaded: tuple[object, ...] = ()
    if recipe.preload:  # Those modules may read any variable.
        variables = template_environment(recipe)
        preloaded = recipe.preload, recipe.cwd, recipe.sys_path, recipe.extra_path
    if search := variables.get("PYTHONPATH"):
        entries = (os.path.join(recipe.cwd, entry) for entry in search.split(os.pathsep))
        variables["PYTHONPATH"] = os.pathsep.join(entries)
    # A pool of one has no threads to lose in a fork. Each proc then grows it to its own share.
    variables.setdefault(THREADS_VARIABLE, "1")
    preload_torch = recipe.preload_torch and not recipe.command
    return TemplateKey(_interpreter(recipe), preload_torch, frozenset(variables.items()), preloaded)


def template_environment(recipe: Recipe) -> dict[str, str]:
    """Return the variables of `recipe`, but for those that tie a process to a job."""
    return {name: value for name, value in recipe.env.items() if not name.startswith("MESH_")}


def _interpreter(recipe: Recipe) -> str:
    if os.sep in recipe.python:
        return os.path.join(recipe.cwd, recipe.python)
    return shutil.which(recipe.python, path=recipe.env.get("PATH")) or recipe.python


def check_bind(bind: Mapping[str, str]) -> None:
    """Raise ValueError, naming the key or value, unless `bind` is a well-formed `proc_bind`."""
    for key, value in bind.items():
        if key not in _BIND_KEYS:
            raise ValueError(f"proc_bind has no key {key!r}; its keys are {', '.join(_BIND_KEYS)}")
        try:
            parse_numbers(value)
        except ValueError as error:
            raise ValueError(f"proc_bind[{key!r}]: {error}") from None


def parse_numbers(text: object) -> set[int]:
    """The numbers in a list of the kernel's form, such as "0-3,8"."""
    numbers: set[int] = set()
    for part in text.split(",") if isinstance(text, str) else [""]:
        match = _RANGE.fullmatch(part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise ValueError(f"{text!r} is not a string of numbers and ranges such as '0-3,8'")
        numbers.update(span)
    return numbers
