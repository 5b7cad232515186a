"""After a workspace sync: how a script has live procs take up the new code, and how they do."""

import contextlib
import importlib
import importlib.util
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from mesh_api.v1.agent_pb2 import ProcEvent, Refresh, Refreshed
from mesh_api.v1.spawn_pb2 import ReloadOutcome, ReloadRequest, ReloadResponse
from mesh_client import reloading_modules, scope
from mesh_client.cell import Cell
from mesh_client.errors import ActorError
from mesh_client.future import Future, following
from mesh_client.raised import Raised
from mesh_server.model import failures

PATIENCE_SECONDS = 10.0
"""How long a sync waits for a busy actor, before it leaves the reload to happen later."""

_HOLD_SECONDS = 0.5  # A busy actor may be waiting for one that is held.
_WAKE_SECONDS = 5.0  # One with no message may be slow to wake, or still in its constructor.
_POLL_SECONDS = 0.05

_log = logging.getLogger("actormesh")


def refresh(
    home: scope.Home,
    *,
    hosts: list[int],
    proc_mesh: int = 0,
    paths: list[str],
    changed: list[str],
    reload: bool,
) -> Future[list[str]]:
    """Put `paths` on the import path of the hosts' procs, or of one mesh and those it owns.

    With `reload`, the loaded modules among `changed` are reloaded, and the future gives their
    names or raises `ActorError`. Both lists are relative to each proc's `$WORKSPACE_DIR`.
    """
    order = Refresh(
        paths=map(os.fsencode, paths),
        changed=[os.fsencode(each) for each in changed if each.endswith(".py")],
        reload=reload,
        caller=here.owner if (here := scope.current.get()) else None,
        patience_seconds=PATIENCE_SECONDS,
    )
    request = ReloadRequest(hosts=hosts, proc_mesh=proc_mesh, refresh=order)
    services = home.proc.services
    return following(services.start(lambda: services.spawn.Reload(request)), _conclude)


def _conclude(response: ReloadResponse) -> list[str]:
    outcomes = response.outcomes
    busy = [each for each in outcomes if each.refreshed.deferred]
    for name in dict.fromkeys(each.mesh_name for each in busy):
        ranks = failures.name_ranks(each.rank for each in busy if each.mesh_name == name)
        _log.warning("%s of %r will take up the new code when no longer busy", ranks, name)
    if failed := [each for each in outcomes if each.refreshed.HasField("failure")]:
        name, failure = failed[0].mesh_name, failed[0].refreshed.failure
        alike = [e.rank for e in failed if _gist(e) == _gist(failed[0])]
        others = len(failed) - len(alike)
        message = (
            f"reloading {failure.summary} raised on {failures.name_ranks(alike)} of {name!r}, "
            f"where the old code stays live:\n{failure.detail.rstrip()}"
        ) + (f"\nThe reload also failed in {others} more of the procs" if others else "")
        error = Raised(failure.summary, failure.detail, failure.error, "").rebuild()
        raise ActorError(error, message, tuple(sorted(alike)))
    return sorted({name for each in outcomes for name in each.refreshed.modules})


def _gist(outcome: ReloadOutcome) -> tuple[str, str, list[str]]:
    """Whole tracebacks cannot be compared, since each host has its own paths."""
    failure = outcome.refreshed.failure
    return outcome.mesh_name, failure.summary, failure.detail.splitlines()[-1:]


def install(home: scope.Home, *, is_outermost: bool) -> None:
    """Called on the I/O loop when a proc starts. One inside another process changes nothing."""
    home.proc.observers["refresh"].append(
        _Reloader(home).start
        if is_outermost
        else lambda order: home.proc.emit(ProcEvent(refreshed=Refreshed(id=order.id)))
    )


class _Hold:
    """Keeps one actor between two messages."""

    def __init__(self, cell: Cell, news: threading.Condition) -> None:
        self.has_arrived = False
        self.release = threading.Event()
        self._cell = cell
        self._news = news
        cell.home.proc.loop.call_soon_threadsafe(cell.between_messages, self._wait)

    @property
    def is_still(self) -> bool:
        return self.has_arrived or self._cell.has_ended

    @property
    def is_busy(self) -> bool:
        return not self.is_still and bool(self._cell.running())

    def _wait(self) -> None:
        with self._news:
            self.has_arrived = True
            self._news.notify()
        self.release.wait()


def _come_to_rest(holds: list[_Hold], news: threading.Condition) -> bool:
    def are_still() -> bool:
        return all(hold.is_still for hold in holds)

    if news.wait_for(are_still, _HOLD_SECONDS):
        return True
    return not any(hold.is_busy for hold in holds) and news.wait_for(are_still, _WAKE_SECONDS)


@contextlib.contextmanager
def _between_messages(home: scope.Home, exempt: int) -> Iterator[None]:
    """Wait until all the proc's actors are between messages at once, and keep them so."""
    news, holds = threading.Condition(), dict[int, _Hold]()
    try:
        with news:
            while True:
                for mesh, cell in home.proc.residents.copy().items():
                    if mesh != exempt and mesh not in holds:
                        holds[mesh] = _Hold(cast(Cell, cell), news)
                if _come_to_rest(list(holds.values()), news):
                    break
                for mesh in [mesh for mesh, hold in holds.items() if hold.is_still]:
                    holds.pop(mesh).release.set()
                while holds and not any(hold.is_still for hold in holds.values()):
                    news.wait(_POLL_SECONDS)  # An actor that ends does not notify.
        yield
    finally:
        for hold in holds.values():
            hold.release.set()


class _Reloader:
    def __init__(self, home: scope.Home) -> None:
        self._home = home
        self._turn = threading.Lock()
        self._looked = time.time()
        self._stale: dict[str, Path] = {}
        """The loaded modules that are out of date, and their new sources."""

    def start(self, order: Refresh) -> None:
        threading.Thread(target=self._obey, args=[order], name="mesh-reload", daemon=True).start()

    def _obey(self, order: Refresh) -> None:
        answer = Refreshed(id=order.id)
        try:
            if workspace := os.environ.get("WORKSPACE_DIR"):
                self._notice(Path(workspace), order.paths, order.changed)
            if order.reload and self._stale:
                self._reload_in_turn(order, answer)
        finally:
            self._home.proc.emit(ProcEvent(refreshed=answer))

    def _notice(self, workspace: Path, paths: Sequence[bytes], changed: Sequence[bytes]) -> None:
        roots = [str(workspace / os.fsdecode(each)) for each in paths]
        sys.path[:0] = [root for root in roots if root not in sys.path]
        files = [workspace / os.fsdecode(each) for each in changed]
        files += self._rewritten(workspace)
        for file in files:  # Bytecode goes by the source's size and its time in whole seconds.
            with contextlib.suppress(OSError):
                os.unlink(importlib.util.cache_from_source(file))
        importlib.invalidate_caches()
        self._stale.update(reloading_modules.loaded_from(files, roots))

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
        proc, deferred = self._home.proc, ProcEvent(refreshed=Refreshed(id=order.id, deferred=True))
        is_late = threading.Event()

        def defer() -> None:
            is_late.set()
            proc.emit(deferred)

        timer = threading.Timer(order.patience_seconds, defer)
        timer.daemon = True
        timer.start()
        exempt = order.caller.actor_mesh if order.caller.proc == proc.id.to_proto() else 0
        with self._turn, _between_messages(self._home, exempt):
            timer.cancel()
            self._reload(answer)
        if is_late.is_set() and answer.HasField("failure"):
            _log.error("reloading %s failed:\n%s", answer.failure.summary, answer.failure.detail)

    def _reload(self, answer: Refreshed) -> None:
        taken = {name: self._stale.pop(name) for name in list(self._stale)}
        try:
            answer.modules.extend(reloading_modules.reload(taken))
        except reloading_modules.LoadError as failed:
            self._stale.update(taken)
            answer.failure.CopyFrom(Raised.of(failed.error).as_bootstrap_casualty())
            answer.failure.summary = failed.module
