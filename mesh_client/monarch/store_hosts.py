"""`host_mesh_from_store`: makes one job out of the ranks that torchrun has started."""

import os
import socket
import tempfile
from typing import Protocol

from mesh_client.calls import scope
from mesh_client.job.host_agent_process import LOOPBACK, HostAgentProcess
from mesh_client.meshes.attach import attach_to_workers
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_client.meshes.launch_options import BootstrapCommand
from mesh_client.monarch import guests
from mesh_server.model.extent import Point
from mesh_server.transport.grpc import certificates
from mesh_server.transport.grpc.credentials import Credentials

_TRANSPORTS = ("ipc", "tcp", "metatls", "metatls-hostname")


class Store(Protocol):
    """What is used of a `torch.distributed.Store`."""

    def set(self, key: str, value: str, /) -> object:
        """Store a value."""

    def get(self, key: str, /) -> bytes:
        """Wait for a value."""


def host_mesh_from_store(
    store: Store,
    *,
    monarch_port: int = 0,
    name: str = "monarch",
    transport: str = "ipc",
    rank: int | None = None,
    local_rank: int | None = None,
    world_size: int | None = None,
    local_world_size: int | None = None,
) -> HostMesh | None:
    """Start a host agent on each machine, and give rank 0 the mesh of them. Every rank must call.

    Rank 0 becomes the job's script. The other ranks get None, and become procs of the job, so they
    can use the handles that rank 0 pickles for them.

    Args:
        store: Where the ranks meet. With several machines, the job's credentials pass through it.
        monarch_port: The host agents' port, if there are several machines. Zero picks a free one.
        name: Keeps the keys of several uses of one store apart.
        transport: "ipc" allows only one machine. Monarch's other values all mean TCP with TLS.
        rank, local_rank, world_size, local_world_size: By default, torchrun's variables.
    """
    rank, local_rank = _given(rank, "RANK"), _given(local_rank, "LOCAL_RANK")
    world, per_host = _given(world_size, "WORLD_SIZE"), _given(local_world_size, "LOCAL_WORLD_SIZE")
    if not 0 <= rank < world or per_host < 1 or world % per_host or rank % per_host != local_rank:
        raise ValueError(
            f"rank {rank} of {world} cannot be local rank {local_rank} of {per_host} on its machine"
        )
    count, key = world // per_host, f"actormesh/{name}"
    if transport not in _TRANSPORTS:
        raise ValueError(f"transport must be one of {_TRANSPORTS}, not {transport!r}")
    if transport == "ipc" and count > 1:
        raise ValueError(f"the transport 'ipc' cannot join {count} machines; use 'tcp'")
    if rank and scope.outermost:
        raise RuntimeError(f"rank {rank} cannot join the job of rank 0, as it is in a job already")

    if rank == 0:
        credentials = certificates.new_credentials()
        if count > 1:
            store.set(f"{key}/credentials", credentials.to_json())
    elif local_rank == 0:
        credentials = Credentials.from_json(store.get(f"{key}/credentials"))
    if local_rank == 0:
        listen = f"{socket.getfqdn()}:{monarch_port}@*:{monarch_port}" if count > 1 else LOOPBACK
        store.set(f"{key}/host/{rank // per_host}", _start_agent(listen, credentials))
    if rank:
        with guests.joining() as path:
            store.set(f"{key}/rank/{rank}", path)
        return None

    def command(point: Point) -> BootstrapCommand:
        if point.rank == 0:  # The script needs no stand-in, but a mesh has no holes.
            return BootstrapCommand()
        return guests.stand_in_command(store.get(f"{key}/rank/{point.rank}").decode())

    addresses = [store.get(f"{key}/host/{index}").decode() for index in range(count)]
    hosts = attach_to_workers(workers=addresses, ca=credentials)
    # A rank may end whenever it likes, and torchrun is the one to report its failure.
    ranks = hosts.spawn_procs(
        {"ranks": per_host}, name="ranks", bootstrap_command=command, on_failure=lambda _: True
    )
    hosts.initialized.get()
    ranks.initialized.exception()
    return hosts


def _given(value: int | None, variable: str) -> int:
    if value is None and variable not in os.environ:
        raise RuntimeError(f"pass {variable.lower()}, or set {variable} as torchrun does")
    return int(os.environ[variable]) if value is None else value


def _start_agent(listen: str, credentials: Credentials) -> str:
    """Start a host agent that ends with this process, and return its address."""
    with tempfile.TemporaryDirectory() as directory:
        credentials.save(directory)
        agent = HostAgentProcess(directory, {}, listen)
        agent.wait_until_listening()
    return agent.address
