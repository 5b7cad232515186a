"""A `TensorBundle` on actormesh. Monarch has none, so there each tensor is an `RDMABuffer`."""

import importlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks.adapters import free_ports
from benchmarks.adapters.mesh import api
from benchmarks.bundles import Pair, Weights

rdma = importlib.import_module(f"{api.__name__.partition('.')[0]}.rdma")

_HAS_BUNDLES = hasattr(rdma, "TensorBundle")
_AGENT = """
import importlib, sys
importlib.import_module(sys.argv[1]).run_worker_loop_forever(address=sys.argv[2], ca=sys.argv[3])
"""


class _Holder(Weights):
    def lend(self, count: int) -> Any:
        if _HAS_BUNDLES:
            return rdma.TensorBundle(self.sets[count])
        self._buffers = list(map(rdma.RDMABuffer, self.sets[count].values()))
        return self._buffers

    def keep(self, count: int, handle: Any) -> None:
        vars(self).setdefault("_handles", {})[count] = handle

    def fetch(self, count: int, way: str) -> list[float]:
        handle, tensors = vars(self)["_handles"][count], self.sets[count]
        if way == "bundle":
            handle.read_into(tensors).get()
        elif way == "action":
            action = rdma.RDMAAction()
            for buffer, tensor in zip(handle, tensors.values(), strict=True):
                action.read_remote(tensor, buffer)
            action.submit(timeout=60).get()
        else:
            pairs = zip(handle, tensors.values(), strict=True)
            for future in [buffer.read_into(tensor, timeout=60) for buffer, tensor in pairs]:
                future.get()
        return self.marks(count)


_ENDPOINTS = {
    name: api.endpoint(getattr(_Holder, name))
    for name in ("allocate", "mark", "lend", "keep", "fetch")
}
HolderActor = type("HolderActor", (_Holder, api.Actor), {"__module__": __name__, **_ENDPOINTS})


class _Pair:
    def __init__(self, procs: Any) -> None:
        self._procs = procs
        self._both = procs.spawn("holders", HolderActor).flatten("procs")
        self._owner, self._reader = (self._both.slice(procs=rank) for rank in range(2))

    def pullers(self, count: int) -> list[Callable[[], list[float]]]:
        self._both.allocate.call(count).get()
        self._reader.keep.call_one(count, self._owner.lend.call_one(count).get()).get()
        ways = ["bundle"] if _HAS_BUNDLES else ["action", "separately"]
        return [partial(self._fetch, count, way) for way in ways]

    def mark(self, count: int, serial: int) -> None:
        self._owner.mark.call_one(count, serial).get()

    def _fetch(self, count: int, way: str) -> list[float]:
        return list(self._reader.fetch.call_one(count, way).get())


def pair(between_hosts: bool, tls: bool) -> Pair:
    """Start the two workers. The trial's pid namespace ends the agents. Monarch has no `tls`."""
    if not between_hosts:
        return _Pair(api.this_host().spawn_procs({"procs": 2}))
    with tempfile.TemporaryDirectory() as folder:
        ca = folder if tls else "trust_all_connections"
        if tls:
            certificates = importlib.import_module("mesh_server.transport.grpc.certificates")
            certificates.new_credentials().save(folder)
        addresses = [f"tcp://127.0.0.1:{port}" for port in free_ports(2)]
        for address in addresses:
            subprocess.Popen([sys.executable, "-c", _AGENT, api.__name__, address, ca])
        api.enable_transport("tcp://127.0.0.1:0")
        hosts = api.attach_to_workers(workers=addresses, ca=ca)
        hosts.initialized.get()
    return _Pair(hosts.spawn_procs({"gpus": 1}))
