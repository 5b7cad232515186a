"""Host agents on other machines: running one, and making a mesh of them."""

import os
from collections.abc import Iterable

from mesh_api.v1.allocation_pb2 import AttachHostsRequest
from mesh_client.calls.future import Future
from mesh_client.calls.scope import here
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_client.meshes.placement import HostSet
from mesh_server.model.address import Address
from mesh_server.model.limits import ATTACH_SECONDS, LEASE_SECONDS
from mesh_server.model.shape import Shape
from mesh_server.transport.grpc.credentials import Credentials, access_to

TRUST_ALL = "trust_all_connections"

Authority = str | os.PathLike[str] | Credentials | None


def credentials_of(ca: Authority) -> Credentials | None:
    """Return the credentials that a `ca` argument stands for."""
    if ca is None or ca == TRUST_ALL:
        return None
    return ca if isinstance(ca, Credentials) else Credentials.load(ca)


def attach_to_workers(
    *,
    workers: Iterable[str | Future[str]],
    ca: Authority = None,
    name: str | None = None,
    lease: float = LEASE_SECONDS,
    timeout: float = ATTACH_SECONDS,
) -> HostMesh:
    """Return a mesh of running host agents, with a `hosts` dimension, without waiting for them.

    Its `initialized` raises a `ConnectionError` that names the agents which did not answer.

    Args:
        workers: The address of each agent, such as "tcp://node0:7777".
        ca: The directory that `mesh credentials` made. Without it, only loopback can be used.
        name: Has no effect. Monarch's programs pass it.
        lease: A host that is silent for this many seconds is lost, and its procs fail.
        timeout: The seconds that each agent gets for its first answer.

    Example:
        hosts = attach_to_workers(workers=["tcp://node0:7777", "tcp://node1:7777"], ca="creds")
    """
    if isinstance(workers, str):
        raise TypeError(f"workers must be a list of addresses, such as [{workers!r}]")
    addresses = [
        Address.parse(each.get() if isinstance(each, Future) else each) for each in workers
    ]
    if not addresses:
        raise ValueError("workers is empty")
    credentials, ctx = credentials_of(ca), here().ctx
    request = AttachHostsRequest(
        hosts=[access_to(address, credentials) for address in addresses],
        lease_seconds=lease,
        timeout_seconds=timeout,
    )
    ids = list(ctx.run(lambda: ctx.proc.coordinator.allocation.AttachHosts(request)).hosts)
    return HostMesh(HostSet(ctx.job, ids, Shape.from_sizes({"hosts": len(ids)})))


def run_worker_loop_forever(*, address: str, ca: Authority = None, bulk_port: int = 0) -> None:
    """Be a host agent, like `mesh host`, until a controller calls `shutdown()` on it.

    Args:
        address: Where to listen, such as "tcp://0.0.0.0:7777" or "ipc:///tmp/agent".
        ca: The directory that `mesh credentials` made. With "trust_all_connections", anyone who
            can reach the address can run code here.
        bulk_port: The second port, for large messages and buffers. Zero picks a free one.
    """
    from mesh_client.meshes import host_agent  # It loads gRPC.

    host_agent.serve(address, credentials_of(ca), insecure=ca == TRUST_ALL, bulk_port=bulk_port)


def enable_transport(transport: object) -> None:
    """Do nothing. Monarch needs this call before it can use TCP, and actormesh does not."""
