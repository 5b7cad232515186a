"""The workers of one trial, which its measurements share because peers start them slowly."""

import importlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.adapters import Workers

HOSTS, REMOTE_PROCS = 2, 8


def check(actual: object, expected: object) -> None:
    """Fail the measurement unless the work gave the right result."""
    if actual != expected:
        raise RuntimeError(f"wrong result: expected {expected!r:.200}, got {actual!r:.200}")


class Job:
    """Keeps at most one set of workers alive. The system is imported on first use."""

    def __init__(self, adapter: str) -> None:
        self._adapter = f"benchmarks.adapters.{adapter}"
        self._workers: Workers | None = None
        self._pids: set[int] = set()
        self._use_torch = False
        self._remote: Workers | None = None

    def workers(self, count: int, *, use_torch: bool = False) -> Workers:
        """Return workers that have all replied once: the present ones if they match."""
        if self._workers and (len(self._pids), self._use_torch) == (count, use_torch):
            return self._workers
        self.stop_workers()
        if use_torch:
            importlib.import_module("torch")
        workers: Workers = importlib.import_module(self._adapter).spawn(count)
        pids = set(workers.call("pid", use_torch)) - {os.getpid()}
        check(len(pids), count)
        self._workers, self._pids, self._use_torch = workers, pids, use_torch
        return workers

    def remote_workers(self) -> Workers:
        """Return `REMOTE_PROCS` workers on `HOSTS` host agents, which have all replied once."""
        if self._remote is None:
            workers = importlib.import_module(self._adapter).spawn_on_hosts(HOSTS, REMOTE_PROCS)
            check(len(set(workers.call("pid", False)) - {os.getpid()}), REMOTE_PROCS)
            self._remote = workers
        return self._remote

    def mortal(self, restarts: int = 0) -> tuple[Workers, type[Exception]]:
        """Return a new worker that may be killed, and the error that its callers then get."""
        adapter = importlib.import_module(self._adapter)
        return adapter.spawn_mortal(restarts), adapter.DEATH

    def tensor_engine(self, count: int) -> tuple[Any, Callable[..., Any]]:
        """Return new procs along "gpus" for distributed tensors, and the system's `fetch_shard`."""
        adapter = importlib.import_module(self._adapter)
        return adapter.spawn_for_tensors(count), adapter.tensor_api().fetch_shard

    def time_awaited_calls(self, at_once: int) -> float:
        """Return the seconds that a new async worker waits for `at_once` calls to another."""
        seconds: float = importlib.import_module(self._adapter).time_awaited_calls(at_once)
        return seconds

    def mirror(self, source: Path, workspace: Path) -> Callable[[], object]:
        """Return a function that brings `workspace / source.name` up to date, over loopback."""
        sync: Callable[[], object]
        sync = importlib.import_module(self._adapter).mirror(source, workspace)
        return sync

    def training(self, size: str) -> Any:
        """Return a new run that trains a Llama of one of `llama.SIZES`, and survives a kill."""
        folder = Path(tempfile.mkdtemp())
        os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
        importlib.import_module("benchmarks.llama").save_model(size, folder)
        return importlib.import_module(f"{self._adapter}_training").Training(folder)

    def stop_workers(self) -> None:
        """Return once the workers' processes are gone. The trial's time limit bounds the wait."""
        if self._workers:
            self._workers.stop()
            self._workers = None
        while any(map(_is_running, self._pids)):
            time.sleep(0.01)
        self._pids = set()


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
