"""actormesh and Monarch, which share an API. `BENCH_MESH_API` names the module to use."""

import importlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from benchmarks.adapters import Workers, free_ports
from benchmarks.async_worker import AsyncWorker
from benchmarks.worker import Worker

api = importlib.import_module(os.environ["BENCH_MESH_API"])

# Monarch keeps its `SupervisionError`, which is a `RuntimeError` too, out of this module.
DEATH = getattr(api, "SupervisionError", RuntimeError)

_TRUST_ALL = "trust_all_connections"
_AGENT = f"""
import importlib, os, sys
api = importlib.import_module(os.environ["BENCH_MESH_API"])
api.run_worker_loop_forever(address=sys.argv[1], ca={_TRUST_ALL!r})
"""


def _actor_class(plain: type) -> type:
    endpoints = {name: api.endpoint(each) for name, each in vars(plain).items() if name[0] != "_"}
    return type(f"{plain.__name__}Actor", (plain, api.Actor), {"__module__": __name__, **endpoints})


WorkerActor, AsyncWorkerActor = _actor_class(Worker), _actor_class(AsyncWorker)


@dataclass(frozen=True)
class _Mesh:
    procs: Any
    actors: Any

    def call_one(self, method: str, *args: object) -> Any:
        return getattr(self.actors, method).call_one(*args).get()

    def begin(self, method: str, *args: object) -> Callable[[], Any]:
        wait: Callable[[], Any] = getattr(self.actors, method).call_one(*args).get
        return wait

    def call(self, method: str, *args: object) -> list[Any]:
        return list(getattr(self.actors, method).call(*args).get().values())

    def pipeline(self, method: str, arguments: Iterable[object]) -> list[Any]:
        futures = list(map(getattr(self.actors, method).call_one, arguments))
        return [future.get() for future in futures]

    def share(self, value: object) -> object:
        return value

    def puller(self, owner: Self) -> Callable[[], Any]:
        buffer = owner.call_one("lend")
        return lambda: self.call_one("fetch", buffer)

    def first(self, count: int) -> Self:
        return replace(self, actors=self.actors.slice(procs=slice(count)))

    def last(self) -> Self:
        count = self.actors.size()
        return replace(self, actors=self.actors.slice(procs=slice(count - 1, count)))

    def stop(self) -> None:
        self.procs.stop().get()


def spawn(count: int) -> Workers:
    """Start `count` procs with a worker on each."""
    procs = api.this_host().spawn_procs({"procs": count})
    return _Mesh(procs, procs.spawn("workers", WorkerActor))


def time_awaited_calls(at_once: int) -> float:
    """Start two async workers, and have one time its calls to the other."""
    procs = api.this_host().spawn_procs({"procs": 2})
    workers = procs.spawn("workers", AsyncWorkerActor)
    caller, callee = workers.slice(procs=0), workers.slice(procs=1)
    seconds: float = caller.time_calls.call_one(callee, "call_one", at_once).get()
    procs.stop().get()
    return seconds


def spawn_on_hosts(hosts: int, count: int) -> Workers:
    """Start `count` procs, divided among host agents on loopback. Must be the system's first use.

    The trial's pid namespace ends the agents.
    """
    addresses = _free_addresses(hosts)
    for address in addresses:
        subprocess.Popen([sys.executable, "-c", _AGENT, address])
    api.enable_transport("tcp://127.0.0.1:0")
    attached = api.attach_to_workers(workers=addresses, ca=_TRUST_ALL)
    attached.initialized.get()
    procs = attached.spawn_procs({"gpus": count // hosts})
    return _Mesh(procs, procs.spawn("workers", WorkerActor).flatten("procs"))


def mirror(source: Path, workspace: Path) -> Callable[[], object]:
    """Return a function that syncs to a host agent with a live proc. Not on Monarch."""
    os.environ["WORKSPACE_DIR"] = str(workspace)
    [address] = _free_addresses(1)
    subprocess.Popen([sys.executable, "-c", _AGENT, address])
    hosts = api.attach_to_workers(workers=[address], ca=_TRUST_ALL)
    hosts.spawn_procs().initialized.get()
    return lambda: hosts.sync_workspace(api.Workspace(dirs=[source])).get()


def _free_addresses(count: int) -> list[str]:
    return [f"tcp://127.0.0.1:{port}" for port in free_ports(count)]


def spawn_for_tensors(count: int) -> Any:
    """Start procs to activate. Without a GPU, Monarch needs their dimension to be "gpus"."""
    return api.this_host().spawn_procs({"gpus": count})


def tensor_api() -> Any:
    """Import the module that has `fetch_shard`."""
    modules = {"mesh_client": "mesh_client.tensor", "monarch.actor": "monarch"}
    return importlib.import_module(modules[api.__name__])


def spawn_mortal(restarts: int) -> Workers:
    """Start a worker whose death spares the script. Monarch has no `restarts`."""
    vars(api)["unhandled_fault_hook"] = lambda failure: None
    policy = {"restart": api.Restart(max_restarts=restarts)} if restarts else {}
    procs = api.this_host().spawn_procs({"procs": 1}, **policy)
    return _Mesh(procs, procs.spawn("workers", WorkerActor))
