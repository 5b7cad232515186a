"""The interface through which a host agent starts procs, and its form for real processes."""

import contextlib
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from mesh_api.v1.allocation_pb2 import Program
from mesh_api.v1.host_pb2 import Launch
from mesh_server.devices.visible import VISIBLE_VARIABLE, visible_gpus
from mesh_server.host.capacity import usable_cores
from mesh_server.host.processes.launcher import ProcessLauncher, failed_process
from mesh_server.host.processes.process import Observer
from mesh_server.host.processes.recipe import Recipe
from mesh_server.host.workspace.mirror import Mirror
from mesh_server.model.errors import RefusedError
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.workspace import WORKSPACE_VARIABLE

PROC_VARIABLE = "MESH_PROC"
"""Tells a new process which proc it is."""


class Started(Protocol):
    """A proc that was launched."""

    @property
    def pid(self) -> int:
        """Its process id, or zero while that is unknown."""

    def kill(self) -> None:
        """End it now. Its observer is told of the exit."""


class Launcher(Protocol):
    """Starts the procs of one host."""

    def launch(self, proc: ProcId, program: Program, order: Launch, observer: Observer) -> Started:
        """Start `proc` and return at once. Any failure goes to the observer, never from here."""

    def warm(self, order: Launch) -> None:
        """Prepare for a later launch of these programs. Any failure is left for that to report."""

    async def close(self) -> None:
        """End every proc, and wait for that."""


class ProcessStarter:
    """A `Launcher` of real processes."""

    def __init__(self, job_dir: JobDirectory, processes: ProcessLauncher, mirror: Mirror) -> None:
        self._mirror = mirror
        self._job_dir = job_dir
        self._processes = processes
        self._order: Launch | None = None
        self._refusal = ""
        self._gpu_setting: dict[str, str] = {}
        self._cores = 1
        self._latest: tuple[Program, Recipe] | None = None

    def launch(self, proc: ProcId, program: Program, order: Launch, observer: Observer) -> Started:
        """Start `proc`, if this host has room for all the procs of `order`."""
        if order is not self._order:
            self._order, self._refusal, self._latest = order, "", None
            try:
                relayed = not order.HasField("surroundings")
                self._processes.check_room(len(order.procs), relayed=relayed)
                self._gpu_setting, self._cores = _gpu_setting(order.devices), usable_cores()
            except RefusedError as error:
                self._refusal = str(error)
        if self._refusal:
            return failed_process(observer, self._refusal)
        if self._latest is None or self._latest[0] != program:
            self._latest = program, self._recipe(program, order)
        return self._processes.launch(self._latest[1], observer, {PROC_VARIABLE: str(proc)})

    def warm(self, order: Launch) -> None:
        with contextlib.suppress(RefusedError):
            self._order, self._gpu_setting = None, _gpu_setting(order.devices)
            for program in order.programs:
                if not program.HasField("inside"):
                    self._processes.warm(self._recipe(program, order))

    async def close(self) -> None:
        await self._processes.close()

    def _recipe(self, program: Program, order: Launch) -> Recipe:
        """Build a proc's recipe from the spawner's settings, or else from this process's."""
        given = order.surroundings
        if order.HasField("surroundings"):
            env = dict(os.fsdecode(entry).partition("=")[::2] for entry in given.env)
            python, cwd = os.fsdecode(given.python), os.fsdecode(given.cwd)
            path, user_path = _decoded(given.sys_path), _decoded(given.user_path)
        else:
            env, python, cwd = dict(os.environ), sys.executable, str(Path.cwd())
            path, user_path = tuple(sys.path), ()
        is_foreign = bool(program.command) or program.python not in ("", python)
        has_own_path = is_foreign or "PYTHONPATH" in program.env
        env[WORKSPACE_VARIABLE] = self._mirror.directory
        return Recipe(
            python=program.python or python,
            command=tuple(program.command),
            env=env | dict(program.env) | self._gpu_setting | self._job_dir.to_environ(),
            cwd=cwd,
            sys_path=None if has_own_path else path,
            extra_path=self._mirror.import_path + (user_path if has_own_path else ()),
            preload_torch=order.preload_torch,
            bind=dict(program.bind),
            threads=max(1, self._cores // order.per_host),
            umask=program.umask if program.HasField("umask") else None,
            preload=tuple(program.preload),
        )


def _gpu_setting(devices: Sequence[int]) -> dict[str, str]:
    """Return the variable that shows a mesh's procs its GPUs, if it was given any.

    Each proc sees them all, because NCCL's direct paths to a peer's GPU may need that.
    """
    if not devices:
        return {}
    gpus = visible_gpus()
    if max(devices) >= len(gpus):  # The host agent has been restarted with fewer.
        raise RefusedError(f"it needs GPU {max(devices)}, but its host now has {len(gpus)}")
    return {VISIBLE_VARIABLE: ",".join(gpus[index] for index in dict.fromkeys(devices))}


def _decoded(paths: Iterable[bytes]) -> tuple[str, ...]:
    return tuple(map(os.fsdecode, paths))
