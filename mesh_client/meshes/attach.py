"""Host agents on other machines: running one, and making a mesh of them."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mesh_api.v1.allocation_pb2 import AttachHostsRequest
from mesh_client.calls.future import Future
from mesh_client.calls.scope import ProcContext, here
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_client.meshes.placement import HostSet
from mesh_client.meshes.spares import add_spares, keep_supplied
from mesh_server.model.address import Address
from mesh_server.model.limits import ATTACH_SECONDS, LEASE_SECONDS
from mesh_server.model.shape import Shape
from mesh_server.transport.grpc.credentials import Credentials, access_to

TRUST_ALL = "trust_all_connections"
_ANSWER_SECONDS = 5.0

Authority = str | os.PathLike[str] | Credentials | None


def credentials_of(ca: Authority) -> Credentials | None:
    """Return the credentials that a `ca` argument stands for."""
    if ca is None or ca == TRUST_ALL:
        return None
    return ca if isinstance(ca, Credentials) else Credentials.load(ca)


class Dialler(NamedTuple):
    """Has the coordinator dial host agents with these settings. Its methods run on the I/O loop."""

    credentials: Credentials | None
    lease: float
    timeout: float = ATTACH_SECONDS

    async def attach(self, ctx: ProcContext, addresses: Sequence[str]) -> list[int]:
        """Return the ids of the hosts at these addresses, without waiting for them."""
        request = AttachHostsRequest(
            hosts=[access_to(Address.parse(each), self.credentials) for each in addresses],
            lease_seconds=self.lease,
            timeout_seconds=self.timeout,
        )
        coordinator = ctx.proc.coordinator
        return list(
            (await coordinator.call(lambda: coordinator.allocation.AttachHosts(request))).hosts
        )

    async def attach_if_answering(self, ctx: ProcContext, address: str) -> int | None:
        """Return the id of the host at `address`, or None if no host agent answers there."""
        from mesh_server.transport.grpc import tcp  # It loads gRPC.

        if await tcp.answers(access_to(Address.parse(address), self.credentials), _ANSWER_SECONDS):
            return (await self.attach(ctx, [address]))[0]
        return None


def attach_to_workers(
    *,
    workers: Iterable[str | Future[str]],
    ca: Authority = None,
    name: str | None = None,
    lease: float = LEASE_SECONDS,
    timeout: float = ATTACH_SECONDS,
    spares: int | Iterable[str | Future[str]] = 0,
) -> HostMesh:
    """Return a mesh of running host agents, with a `hosts` dimension, without waiting for them.

    Its `initialized` raises a `ConnectionError` that names the agents which did not answer.

    Args:
        workers: The address of each agent, such as "tcp://node0:7777".
        ca: The directory that `mesh credentials` made. Without it, only loopback can be used.
        name: Has no effect. Monarch's programs pass it.
        lease: A host that is silent for this many seconds is lost, and its procs fail.
        timeout: The seconds that each agent gets for its first answer.
        spares: The addresses of more agents, or how many of the last `workers` to hold back. One
            takes the place of a host that is lost, and a host that comes back becomes a spare.

    Example:
        hosts = attach_to_workers(workers=["tcp://node0:7777", "tcp://node1:7777"], ca="creds")
    """
    addresses = _addresses("workers", workers)
    if not addresses:
        raise ValueError("workers is empty")
    if not isinstance(spares, int):
        count = len(addresses)
        addresses += _addresses("spares", spares)
    elif type(spares) is not int or not 0 < (count := len(addresses) - spares) <= len(addresses):
        raise ValueError(f"spares must be from 0 to {len(addresses) - 1}, not {spares!r}")
    dialler, ctx = Dialler(credentials_of(ca), lease, timeout), here().ctx
    ids = ctx.run(lambda: dialler.attach(ctx, addresses))
    if ids[count:]:
        pool = add_spares(ctx, ids[:count], ids[count:])
        keep_supplied(
            ctx,
            pool,
            dict(enumerate(ids)),
            lambda at: dialler.attach_if_answering(ctx, addresses[at]),
        )
    return HostMesh(HostSet(ctx.job, ids[:count], Shape.from_sizes({"hosts": count})))


def _addresses(what: str, given: Iterable[str | Future[str]]) -> list[str]:
    if isinstance(given, str):
        raise TypeError(f"{what} must be a list of addresses, such as [{given!r}]")
    return [str(Address.parse(each.get() if isinstance(each, Future) else each)) for each in given]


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
