"""A proc's first steps, which make it behave as a fresh interpreter does."""

import faulthandler
import gc
import importlib
import io
import json
import multiprocessing.process
import os
import site
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TextIO

from mesh_server.host.processes import multiprocessing_pickling, thread_pools
from mesh_server.host.processes.orphans import MARK_VARIABLE
from mesh_server.host.processes.recipe import THREADS_VARIABLE, Recipe
from mesh_server.transport.codec import script

_SETUP_VARIABLE = "MESH_PROC_SETUP"


class _ThreadSetting:
    """Values of OMP_NUM_THREADS in this process."""

    applied: str | None = None
    """The value that the thread pools of the loaded libraries were sized by."""
    share: str | None = None
    """The value that the host agent chose, if the user set none."""


_thread_setting = _ThreadSetting()


class EnvironmentChange:
    """The difference from this process's environment to `env`, computed once for many forks."""

    def __init__(self, env: Mapping[str, str]) -> None:
        current = dict(os.environ)
        self._removed = list(current.keys() - env.keys())
        self._added = list(env.items() - current.items())

    def apply(self) -> None:
        """Change `os.environ`. A variable that keeps its value is not moved in memory."""
        for name in self._removed:
            del os.environ[name]
        os.environ.update(self._added)


def set_up_forked(recipe: Recipe, change: EnvironmentChange, own: Mapping[str, str]) -> None:
    """Set up a forked proc: reset the template's state, and apply `recipe` and `own` variables."""
    _thread_setting.applied = os.environ.get(THREADS_VARIABLE)
    change.apply()
    os.environ.update(own)
    follow_thread_setting()
    time.tzset()
    tempfile.tempdir = None
    vars(multiprocessing.process)["ORIGINAL_DIR"] = os.getcwd()
    del sys.argv[1:]
    _reseed()
    if recipe.preload:  # The template has the recipe's path, and what its imports added to it.
        _set_up(None, (), _share(recipe, own))
    else:
        _set_up(recipe.sys_path, recipe.extra_path, _share(recipe, own))


def environment_for_exec(
    recipe: Recipe, env: Mapping[str, str], roots: Sequence[str]
) -> dict[str, str]:
    """Return `env` plus what a command needs to import from `roots` and run `set_up_execed`."""
    inherited = env.get("PYTHONPATH")
    # Another interpreter must not see this one's installed packages ahead of its own.
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    search = os.pathsep.join(path for path in (inherited, *roots) if path and path not in installed)
    settings = [recipe.sys_path, recipe.extra_path, _share(recipe, env), inherited, search]
    return {**env, "PYTHONPATH": search, _SETUP_VARIABLE: json.dumps(settings)}


def set_up_execed() -> None:
    """Set up a proc that was started by a bootstrap command instead of a plain fork."""
    if _SETUP_VARIABLE not in os.environ:
        raise SystemExit(f"only a host agent can start a proc: {_SETUP_VARIABLE} is not set")
    sys_path, extra_path, share, inherited, search = json.loads(os.environ.pop(_SETUP_VARIABLE))
    if os.environ.get("PYTHONPATH") == search:
        del os.environ["PYTHONPATH"]
        os.environ.update({} if inherited is None else {"PYTHONPATH": inherited})
    _thread_setting.applied = os.environ.get(THREADS_VARIABLE)
    _set_up(sys_path, extra_path, share)


def clear_import_caches() -> None:
    """Drop what the import system remembers about the contents of directories."""
    sys.path_importer_cache.clear()
    importlib.invalidate_caches()


def follow_thread_setting() -> None:
    """Make a loaded torch follow OMP_NUM_THREADS, if that has changed since it last did."""
    setting = os.environ.get(THREADS_VARIABLE, "")
    outermost = setting.partition(",")[0].strip()
    if setting != _thread_setting.applied and outermost.isdecimal() and int(outermost):
        thread_pools.resize_pools(int(outermost))
        _thread_setting.applied = setting


def inheritable_environment() -> dict[str, str]:
    """Return the environment for new procs, without this proc's mark and thread share."""
    env = dict(os.environ)
    env.pop(MARK_VARIABLE, None)
    if env.get(THREADS_VARIABLE) == _thread_setting.share:
        env.pop(THREADS_VARIABLE, None)
    return env


def flush_files() -> None:
    """Flush every file object that is open for writing, as the end of the interpreter would."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if io.IOBase in kind.__mro__}
    kinds |= {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
    for file in (item for item in objects if type(item) in kinds):
        with suppress(Exception):
            if file.writable():
                file.flush()


def _share(recipe: Recipe, env: Mapping[str, str]) -> str | None:
    return None if THREADS_VARIABLE in recipe.env else env[THREADS_VARIABLE]


def _set_up(sys_path: Sequence[str] | None, extra_path: Sequence[str], share: str | None) -> None:
    _thread_setting.share = share
    sys.path[:] = [*extra_path, *(sys.path if sys_path is None else sys_path)]
    clear_import_caches()
    for name in ("stdout", "stderr"):
        stream = _write_through(getattr(sys, f"__{name}__"))
        vars(sys).update({name: stream, f"__{name}__": stream})
    faulthandler.enable(all_threads=False)
    multiprocessing_pickling.install()
    script.open_main()


def _write_through(stream: TextIO) -> TextIO:
    stream.flush()
    raw = io.FileIO(stream.fileno(), "w", closefd=False)
    raw.name = stream.name
    text = io.TextIOWrapper(raw, stream.encoding, stream.errors, write_through=True)
    vars(text)["mode"] = "w"
    return text


def _reseed() -> None:
    # `random` reseeds itself after a fork.
    multiprocessing.current_process().authkey = os.urandom(32)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
