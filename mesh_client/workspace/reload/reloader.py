"""A proc's side of a reload: it notes which modules are stale, and reloads them in turn."""

import contextlib
import importlib
import importlib.util
import logging
import os
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from mesh_api.v1.agent_pb2 import ProcEvent, Refresh, Refreshed
from mesh_client.actors import hooks
from mesh_client.calls import scope
from mesh_client.calls.remote_exceptions import RemoteException
from mesh_client.workspace.reload import modules
from mesh_client.workspace.reload.pause import between_messages
from mesh_server.model.workspace import WORKSPACE_VARIABLE

_log = logging.getLogger("actormesh")


def install() -> None:
    """Have every proc answer refreshes. One inside another's process changes nothing."""

    @hooks.on_proc_start.register
    def on_proc_start(ctx: scope.ProcContext) -> None:
        def decline(order: Refresh) -> None:
            ctx.proc.emit(ProcEvent(refreshed=Refreshed(id=order.id)))

        ctx.proc.on_command("refresh", _Reloader(ctx).start if ctx.owns_process else decline)


class _Reloader:
    def __init__(self, ctx: scope.ProcContext) -> None:
        self._ctx = ctx
        self._turn = threading.Lock()
        self._looked = time.time()
        self._stale: dict[str, Path] = {}
        """The loaded modules that are out of date, and their new sources."""

    def start(self, order: Refresh) -> None:
        threading.Thread(target=self._obey, args=[order], name="mesh-reload", daemon=True).start()

    def _obey(self, order: Refresh) -> None:
        answer = Refreshed(id=order.id)
        try:
            if workspace := os.environ.get(WORKSPACE_VARIABLE):
                self._notice(Path(workspace), order.paths, order.changed)
            if order.reload and self._stale:
                self._reload_in_turn(order, answer)
        finally:
            self._ctx.proc.emit(ProcEvent(refreshed=answer))

    def _notice(self, workspace: Path, paths: Sequence[bytes], changed: Sequence[bytes]) -> None:
        roots = [str(workspace / os.fsdecode(each)) for each in paths]
        sys.path[:0] = [root for root in roots if root not in sys.path]
        files = [workspace / os.fsdecode(each) for each in changed]
        files += self._rewritten(workspace)
        for file in files:  # Bytecode goes by the source's size and its time in whole seconds.
            with contextlib.suppress(OSError):
                os.unlink(importlib.util.cache_from_source(file))
        importlib.invalidate_caches()
        self._stale.update(modules.loaded_from(files, roots))

    def _rewritten(self, workspace: Path) -> list[Path]:
        """Return loaded files that are new since the last look: another sync may have sent them."""
        since, self._looked, files = self._looked, time.time(), []
        for module in list(sys.modules.values()):
            name = getattr(module, "__dict__", {}).get("__file__")
            if (
                isinstance(name, str)
                and name.startswith(f"{workspace}{os.sep}")
                and name.endswith(".py")
            ):
                with contextlib.suppress(OSError):
                    if os.stat(name).st_mtime > since:
                        files.append(Path(name))
        return files

    def _reload_in_turn(self, order: Refresh, answer: Refreshed) -> None:
        proc, deferred = self._ctx.proc, ProcEvent(refreshed=Refreshed(id=order.id, deferred=True))
        is_late = threading.Event()

        def defer() -> None:
            is_late.set()
            proc.emit(deferred)

        timer = threading.Timer(order.patience_seconds, defer)
        timer.daemon = True
        timer.start()
        exempt = order.caller.actor_mesh if order.caller.proc == proc.id.to_proto() else 0
        with self._turn, between_messages(self._ctx, exempt):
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
