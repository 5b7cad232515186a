"""Starts procs from templates, and keeps a few idle templates for later procs."""

import asyncio
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mesh_server.host.processes import exit_messages, orphans, preload, protocol
from mesh_server.host.processes.process import Observer, Process
from mesh_server.host.processes.recipe import (
    Recipe,
    TemplateKey,
    template_environment,
    template_key,
)
from mesh_server.host.processes.roots import boot_command, find_roots
from mesh_server.host.processes.template_handle import TemplateHandle
from mesh_server.host.processes.template_process import TemplateProcess
from mesh_server.model import descriptors

IDLE_TEMPLATES = 3
"""How many templates without procs are kept."""

WARM_TEMPLATES = 8
"""How many a spare host keeps, which has no procs at all."""


class ProcessLauncher:
    """Starts and ends this machine's procs. Use it from one event loop, which it never blocks."""

    def __init__(self, entry: str, scratch: Path) -> None:
        """Procs run the module `entry`. If this process dies, its templates remove `scratch`."""
        self._entry = entry
        self._scratch = scratch.absolute()
        self._roots = find_roots(entry)
        self._by_last_use: dict[TemplateKey, TemplateHandle] = {}
        self._outdated: set[TemplateHandle] = set()
        """Templates whose preloaded code has changed. Each ends with its last proc."""
        self._unfinished: set[asyncio.Task[None]] = set()
        self._closed = False

    def check_room(self, count: int, *, relayed: bool = False) -> None:
        """Raise `RefusedError` unless this process has the descriptors for `count` more procs."""
        present = sum(template.load for template in (*self._by_last_use.values(), *self._outdated))
        descriptors.require(
            count * (descriptors.PER_PROC + relayed) + descriptors.BASE,
            *("the host agent", f"for {count} proc{'s' * (count > 1)}"),
            promised=present * descriptors.PER_PROC + descriptors.BASE,
        )

    def launch(
        self, recipe: Recipe, observer: Observer, own: Mapping[str, str] | None = None
    ) -> Process:
        """Ask for a proc and return at once. A failure to start is reported to `observer.on_exit`.

        Put the variables that differ from proc to proc in `own`: a recipe that equals the previous
        one need not be sent to the template again.
        """
        recipe = replace(recipe, env=dict(recipe.env), bind=dict(recipe.bind))
        if self._closed:
            return failed_process(observer, "the host agent is shutting down")
        try:
            template = self._template_for(recipe)
        except BlockingIOError:
            return failed_process(observer, exit_messages.NO_THREADS)
        except (OSError, ValueError) as error:
            return failed_process(observer, f"can't run the interpreter {recipe.python!r}: {error}")
        return template.launch(recipe, dict(own or {}), observer)

    def warm(self, recipe: Recipe) -> None:
        """Have an up-to-date template ready for `recipe`. Only a later launch reports a failure."""
        if not self._closed:
            with suppress(OSError, ValueError):
                self._template_for(recipe)
            self._retire_idle(WARM_TEMPLATES)

    def fork_template(self, *, preload_torch: bool) -> Callable[[], object]:
        """Fork a template from this process, so that it need not repeat this process's imports.

        It serves the procs that have this process's settings. Call this before any thread, loop or
        gRPC has started, in a process that `boot_command` started with `NO_MARK`. Then call the
        result on the loop, before the first `launch`.
        """
        recipe = Recipe(sys.executable, (), os.environ, os.getcwd(), None, (), preload_torch, {}, 1)
        key = template_key(recipe)
        child, config = self._prepare(key, recipe)
        child.fork(self._entry, config.env)
        return lambda: self._by_last_use.setdefault(key, self._open_handle(child, config))

    async def close(self) -> None:
        """Kill all procs and templates, and wait for their end. `scratch` is left to the caller."""
        self._closed = True
        while self._by_last_use:
            self._by_last_use.popitem()[1].quit()
        while self._outdated:
            self._outdated.pop().quit()
        await asyncio.shield(asyncio.gather(*self._unfinished))

    def _template_for(self, recipe: Recipe) -> TemplateHandle:
        key = template_key(recipe)
        template = self._by_last_use.pop(key, None)
        if template and template.is_outdated():
            self._outdated.add(template)
            self._retire_idle(WARM_TEMPLATES)
            template = None
        if template is None or not template.usable:
            child, config = self._prepare(key, recipe)
            child.execute(boot_command(key.python, self._roots, self._entry), config.env)
            template = self._open_handle(child, config)
        self._by_last_use[key] = template
        return template

    def _prepare(
        self, key: TemplateKey, recipe: Recipe
    ) -> tuple[TemplateProcess, protocol.Configure]:
        """Return a template's process, not yet started, and its configuration."""
        env = template_environment(recipe)
        env |= {**dict(key.variables), orphans.MARK_VARIABLE: orphans.NO_MARK}
        if recipe.preload:
            env[preload.VARIABLE] = preload.setting_for(recipe)
        child = TemplateProcess([str(self._scratch), *(["torch"] if key.preload_torch else [])])
        return child, protocol.Configure(env, tuple(dict.fromkeys(self._roots.values())))

    def _open_handle(self, child: TemplateProcess, config: protocol.Configure) -> TemplateHandle:
        template = TemplateHandle(child, config, self._retire_idle)
        self._unfinished.add(template.finished)
        template.finished.add_done_callback(self._on_finished)
        return template

    def _on_finished(self, task: asyncio.Task[None]) -> None:
        self._unfinished.discard(task)
        if not task.cancelled():
            task.result()  # A bug comes out of this callback, which fails the loop's owner.

    def _retire_idle(self, kept: int = IDLE_TEMPLATES) -> None:
        idle = [key for key, template in self._by_last_use.items() if not template.load]
        for key in idle[:-kept]:
            self._by_last_use.pop(key).quit()
        for template in [each for each in self._outdated if not each.load]:
            self._outdated.remove(template)
            template.quit()


def failed_process(observer: Observer, reason: str) -> Process:
    """Return a `Process` that could not start, and report `reason` to `observer.on_exit`."""
    process = Process(observer, kill=lambda: None)
    process.failed(reason)
    process.ended("")
    return process
