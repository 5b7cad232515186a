"""Two trainers and two generators, which can sync by a `StateStore`, by gloo or through files."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, init_device_mesh, zeros

from benchmarks.adapters import free_ports
from benchmarks.job import check
from benchmarks.worker import BUFFER_BYTES
from mesh_client import Actor, attach_to_workers, endpoint, this_host
from mesh_client.spmd import setup_torch_elastic_env
from mesh_client.store import StateStore

_SHAPE = (1024, 2048)
_TENSORS = BUFFER_BYTES // (4 * _SHAPE[0] * _SHAPE[1])


class Member(Actor):
    """A trainer, of the ranks 0 and 1 of one gloo world, or a generator, of 2 and 3."""

    def __init__(self, store: StateStore, dim: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo")
        self.mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("role", "rank"))["rank"]
        self.receivers = dist.new_group([0, 2, 3])
        self.store, self.room = store, torch.zeros(_SHAPE)
        self.state = {
            f"layer{at}": zeros(_SHAPE, device_mesh=self.mesh, placements=[Shard(dim)])
            for at in range(_TENSORS)
        }

    @endpoint
    def mark(self, serial: int) -> None:
        """Set the first and the last column of each shard."""
        for tensor in self.state.values():
            tensor.to_local()[:, [0, -1]] = serial

    @endpoint
    def marks(self) -> set[float]:
        """Return the values in the marked column that this rank has."""
        column = -self.mesh.get_local_rank()
        return {x for each in self.state.values() for x in each.to_local()[:, column].tolist()}

    @endpoint
    def publish(self, version: int) -> None:
        """Publish the shards."""
        self.store.publish(self.state, version).get()

    @endpoint
    def pull(self, version: int) -> None:
        """Pull the newest version."""
        check(self.store.pull(self.state).get(), version)

    @endpoint
    def send(self) -> None:
        """Gather each tensor, and broadcast it from rank 0."""
        for tensor in self.state.values():
            whole = tensor.full_tensor()
            if dist.get_rank() == 0:
                dist.broadcast(whole, 0, self.receivers)

    @endpoint
    def receive(self) -> None:
        """Receive each tensor, and keep this rank's columns."""
        for tensor in self.state.values():
            dist.broadcast(self.room, 0, self.receivers)
            tensor.to_local().copy_(self.room.chunk(2, dim=1)[self.mesh.get_local_rank()])

    @endpoint
    def save(self, path: str) -> None:
        """Write a checkpoint, only as far as the page cache."""
        writer = dcp.FileSystemWriter(path, sync_files=False)
        dcp.save(self.state, storage_writer=writer, process_group=self.mesh.get_group())

    @endpoint
    def load(self, path: str) -> None:
        """Read it."""
        dcp.load(self.state, checkpoint_id=path, process_group=self.mesh.get_group())


class Crew:
    """The four procs. The trial's pid namespace ends the host agents."""

    def __init__(self, between_hosts: bool) -> None:
        if between_hosts:
            addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]
            for address in addresses:
                command = [sys.executable, "-m", "mesh_client.cli", "host", "--listen", address]
                subprocess.Popen(command, stdout=subprocess.DEVNULL)
            hosts = attach_to_workers(workers=addresses, ca="trust_all_connections")
            procs = hosts.spawn_procs({"gpus": 2}).rename(hosts="role")
        else:
            procs = this_host().spawn_procs({"role": 2, "gpus": 2})
        setup_torch_elastic_env(procs)
        store = StateStore("weights")
        self._trainers = procs.slice(role=0).spawn("trainers", Member, store, 0)
        self._generators = procs.slice(role=1).spawn("generators", Member, store, 1)
        self._serials = itertools.count(1)

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Change the trainers' weights, and check that the block brings them to the generators."""
        self._trainers.mark.call(serial := next(self._serials)).get()
        yield
        check(self._generators.marks.call().get().values(), [{serial}] * 2)

    def publish(self, version: int) -> None:
        """The trainers' half of a sync by the store."""
        self._trainers.publish.call(version).get()

    def pull(self, version: int) -> None:
        """The generators' half."""
        self._generators.pull.call(version).get()

    def sync_by_gloo(self) -> None:
        """`full_tensor()`, and a broadcast."""
        for future in [self._trainers.send.call(), self._generators.receive.call()]:
            future.get()

    def sync_by_checkpoint(self) -> None:
        """`torch.distributed.checkpoint`'s save and load."""
        with tempfile.TemporaryDirectory() as path:
            self._trainers.save.call(path).get()
            self._generators.load.call(path).get()
