"""Starts procs from templates, and keeps the few templates that are worth their memory."""

import asyncio
import importlib.util
import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from mesh_server.host.processes import protocol, reaping
from mesh_server.host.processes.process import Observer, Process
from mesh_server.host.processes.recipe import Recipe, TemplateKey, template_key
from mesh_server.host.processes.template_handle import TemplateHandle

__all__ = ["IDLE_TEMPLATES", "Observer", "Process", "ProcessLauncher"]

IDLE_TEMPLATES = 3
"""How many templates without procs are kept."""

_RUNTIME_PACKAGES = ("mesh_server", "mesh_api", "debugger")
_BOOT = str(Path(__file__).with_name("boot.py"))


class ProcessLauncher:
    """Starts and ends this machine's procs. Use it from one event loop, which it never blocks."""

    def __init__(self, entry: str, scratch: Path) -> None:
        """Procs run the module `entry`. If this process dies, its templates remove `scratch`."""
        self._entry = entry
        self._scratch = scratch.absolute()
        self._roots = _find_roots(entry.partition(".")[0], *_RUNTIME_PACKAGES)
        self._by_last_use: dict[TemplateKey, TemplateHandle] = {}
        self._unfinished: set[asyncio.Task[None]] = set()
        self._closed = False

    def launch(self, recipe: Recipe, observer: Observer) -> Process:
        """Ask for a proc and return at once. Any failure to start is told to `on_exit`."""
        recipe = replace(recipe, env=dict(recipe.env), bind=dict(recipe.bind))
        if self._closed:
            return _stillborn(observer, "the host agent is shutting down")
        try:
            template = self._template_for(recipe)
        except (OSError, ValueError) as error:
            return _stillborn(observer, f"can't run the interpreter {recipe.python!r}: {error}")
        return template.launch(recipe, observer)

    def prepare(self, *, preload_torch: bool) -> None:
        """Start now the template that procs with this process's own settings would need."""
        recipe = Recipe(sys.executable, (), os.environ, os.getcwd(), None, (), preload_torch, {}, 1)
        self._template_for(recipe)

    async def close(self) -> None:
        """Kill all procs and templates, and wait for their end. `scratch` is left to the caller."""
        self._closed = True
        while self._by_last_use:
            self._by_last_use.popitem()[1].quit()
        await asyncio.shield(asyncio.gather(*self._unfinished))

    def _template_for(self, recipe: Recipe) -> TemplateHandle:
        key = template_key(recipe)
        template = self._by_last_use.pop(key, None)
        if template is None or not template.usable:
            template = self._start_template(key, recipe)
        self._by_last_use[key] = template
        return template

    def _start_template(self, key: TemplateKey, recipe: Recipe) -> TemplateHandle:
        env = {name: value for name, value in recipe.env.items() if not name.startswith("MESH_")}
        env |= {**dict(key.variables), reaping.MARK_VARIABLE: reaping.NO_MARK}
        given = protocol.Configure(env, tuple(dict.fromkeys(self._roots.values())))
        template = TemplateHandle(partial(self._command, key), given, self._retire_idle)
        self._unfinished.add(template.finished)
        template.finished.add_done_callback(self._unfinished.discard)
        return template

    def _command(self, key: TemplateKey, requests: int, reports: int) -> list[str]:
        boot = [key.python, "-P", "-u", _BOOT, json.dumps(self._roots), self._entry]
        arguments = [protocol.TEMPLATE_FLAG, str(requests), str(reports), str(self._scratch)]
        return boot + arguments + (["torch"] if key.preload_torch else [])

    def _retire_idle(self) -> None:
        idle = [key for key, template in self._by_last_use.items() if template.idle]
        for key in idle[:-IDLE_TEMPLATES]:
            self._by_last_use.pop(key).quit()


def _stillborn(observer: Observer, reason: str) -> Process:
    process = Process(observer, kill=lambda: None)
    process.failed(reason)
    process.ended("")
    return process


def _find_roots(*names: str) -> dict[str, str]:
    """The directory from which this process would import each top-level module."""
    roots = {}
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            depth = 0 if spec.submodule_search_locations is None else 1
            roots[name] = str(Path(spec.origin).absolute().parents[depth])
    return roots
