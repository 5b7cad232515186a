"""A proc's side of a reload: it notes which modules are stale, and reloads them."""

import contextlib
import filecmp
import importlib
import importlib.util
import logging
import os
import sys
import threading
import time
from pathlib import Path

from mesh_api.v1.agent_pb2 import ProcEvent, Refresh, Refreshed
from mesh_client.actors import hooks
from mesh_client.calls import scope
from mesh_client.calls.remote_exceptions import RemoteException
from mesh_client.workspace.reload import modules
from mesh_client.workspace.reload.pause import actors_paused
from mesh_server.model.workspace import WORKSPACE_LINK, WORKSPACE_VARIABLE

_log = logging.getLogger("actormesh")


def install() -> None:
    """Have every proc answer `Refresh`. One that shares another's process changes nothing."""

    @hooks.on_proc_start.register
    def on_proc_start(ctx: scope.ProcContext) -> None:
        def decline(command: Refresh) -> None:
            ctx.proc.emit(ProcEvent(refreshed=Refreshed(id=command.id)))

        ctx.proc.on_command("refresh", _Reloader(ctx).start if ctx.owns_process else decline)


class _Reloader:
    def __init__(self, ctx: scope.ProcContext) -> None:
        self._ctx = ctx
        self._one_at_a_time = threading.Lock()
        self._last_check = time.time()
        self._link = ctx.proc.job_dir.path / WORKSPACE_LINK
        self._stale: dict[str, Path] = {}
        """The loaded modules that are out of date, and their new sources."""

    def start(self, command: Refresh) -> None:
        threading.Thread(None, self._refresh, "mesh-reload", [command], daemon=True).start()

    def _refresh(self, command: Refresh) -> None:
        answer = Refreshed(id=command.id)
        try:
            if self._link.is_symlink():
                self._move_to(self._link.readlink())
            if workspace := os.environ.get(WORKSPACE_VARIABLE):
                self._find_stale(Path(workspace), command)
            if command.reload and self._stale:
                self._reload_when_idle(command, answer)
        except Exception as error:
            self._ctx.proc.loop.call_soon_threadsafe(self._ctx.proc.on_error, error)
        else:
            self._ctx.proc.emit(ProcEvent(refreshed=answer))

    def _move_to(self, workspace: Path) -> None:
        """Import from `workspace` from now on, in place of the job's earlier one."""
        old = Path(os.environ.get(WORKSPACE_VARIABLE, workspace))
        if old == workspace:
            return

        def moved(path: str) -> str:
            if not (isinstance(path, str) and Path(path).is_relative_to(old)):
                return path
            new = workspace / Path(path).relative_to(old)
            return str(new) if new.exists() else path

        os.environ[WORKSPACE_VARIABLE] = str(workspace)
        sys.path[:] = map(moved, sys.path)
        for name, module, file in modules.reloadable():
            if (new := moved(file)) == file or not file.endswith(".py"):
                continue
            module.__file__ = new
            if "__path__" in vars(module):
                module.__path__ = list(map(moved, module.__path__))
            if name in self._stale or not (os.path.exists(file) and filecmp.cmp(file, new, False)):
                self._stale[name] = Path(new)

    def _find_stale(self, workspace: Path, command: Refresh) -> None:
        roots = [str(workspace / os.fsdecode(each)) for each in command.paths]
        sys.path[:0] = [root for root in roots if root not in sys.path]
        files = [workspace / os.fsdecode(each) for each in command.changed]
        files += self._rewritten(workspace)
        for file in files:  # Bytecode goes by the source's size and its time in whole seconds.
            with contextlib.suppress(OSError):
                os.unlink(importlib.util.cache_from_source(file))
        importlib.invalidate_caches()
        self._stale.update(modules.loaded_from(files, roots))

    def _rewritten(self, workspace: Path) -> list[Path]:
        """Return loaded files written since the last check. Another sync may have sent them."""
        since, self._last_check, files = self._last_check, time.time(), []
        for _, _, name in modules.reloadable():
            if name.startswith(f"{workspace}{os.sep}") and name.endswith(".py"):
                with contextlib.suppress(OSError):
                    if os.stat(name).st_mtime > since:
                        files.append(Path(name))
        return files

    def _reload_when_idle(self, command: Refresh, answer: Refreshed) -> None:
        proc, is_late = self._ctx.proc, threading.Event()

        def defer() -> None:
            is_late.set()
            proc.emit(ProcEvent(refreshed=Refreshed(id=command.id, deferred=True)))

        timer = threading.Timer(command.patience_seconds, defer)
        timer.daemon = True
        timer.start()
        exempt = command.caller.actor_mesh if command.caller.proc == proc.id.to_proto() else 0
        with self._one_at_a_time, actors_paused(self._ctx, exempt):
            timer.cancel()
            self._reload(answer)
        if is_late.is_set() and answer.HasField("failure"):
            _log.error("reloading %s failed:\n%s", answer.failure.summary, answer.failure.detail)

    def _reload(self, answer: Refreshed) -> None:
        taken = {name: self._stale.pop(name) for name in list(self._stale)}
        try:
            answer.modules.extend(modules.reload(taken))
        except modules.LoadError as failed:
            self._stale.update(taken)
            answer.failure.CopyFrom(RemoteException.of(failed.error).as_bootstrap_casualty())
            answer.failure.summary = failed.module
