"""Forms worlds: finds the addresses at which their ranks meet, and waits until they know them."""

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from typing import NamedTuple

from mesh_api.v1.agent_pb2 import World
from mesh_api.v1.allocation_pb2 import FormWorldRequest
from mesh_api.v1.common_pb2 import Failure
from mesh_server.coordinator.hosts import Host
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state import worlds
from mesh_server.coordinator.state.teardown import ending_of
from mesh_server.model.errors import RefusedError
from mesh_server.model.wire import shape_from_proto


class Addresses(NamedTuple):
    """Where a world's ranks meet."""

    master: str
    """The value of `MASTER_ADDR`."""
    peers: list[str]
    """As `World.peers`: IP addresses by which each rank picks its network interface."""


async def form_world(job: Job, request: FormWorldRequest) -> Failure | None:
    """Carry out `Allocation.FormWorld`. Returns the failure of a rank, if there is one."""
    mesh, shape = job.ownership.procs(request.mesh), shape_from_proto(request.ranks)
    ranks = [proc.id.rank for proc in job.ownership.select(mesh, shape)]
    if request.master_port >= 2**16 or "\0" in request.master_addr:
        raise ValueError(f"{request.master_addr!r}:{request.master_port} is not an address")
    # A member may be in its bootstrap, which must not wait for itself.
    is_member = request.HasField("member") and mesh.placement is not None
    if failure := await job.ready(mesh, ranks, set() if is_member else None):
        return failure

    def can_keep() -> bool:
        return request.keep_equal and worlds.exists(mesh, ranks, request)

    if not can_keep():
        hosts = [job.hosts[each] for each in dict.fromkeys(mesh.members[r].host for r in ranks)]
        family = request.address_family if request.HasField("address_family") else None
        master, peers = await find_addresses(hosts, request.master_addr, family)
        if not (mesh.ended or can_keep()):  # Another member may have been quicker.
            port = request.master_port
            world = World(ranks=request.ranks, master_addr=master, master_port=port, peers=peers)
            worlds.form(job, mesh, world)
    elif is_member and request.member in ranks:
        worlds.remind(job, mesh.members[request.member])
    failure = ending_of(mesh) if mesh.ended else await job.ready(mesh, ranks, mesh.entering_world)
    if failure is None and not mesh.worlds.keys() >= set(ranks):
        raise RefusedError(f"rank 0's host has no port for torch.distributed: {mesh.world_error}")
    return failure


async def find_addresses(
    hosts: Sequence[Host], master_addr: str = "", family: int | None = None
) -> Addresses:
    """Return the addresses for a world on these hosts, of which the first has rank 0.

    The script may reach a host on its own machine through loopback, or by a name that resolves to
    127.0.1.1 there. Other hosts cannot, so they get the address that they see the script at.

    Args:
        master_addr: The user's choice, or "" for the first host's address.
        family: The `socket.AF_` constant that the default address must have. None keeps a name.

    Raises:
        ValueError: The first host has no address of that family.
    """
    for host in hosts:
        await host.joined()
    seen = (host.controller_ip for host in hosts)
    outside = next(filter(_is_outside, seen), "") if len(hosts) > 1 else ""
    names = [outside if outside and not _is_outside(h.controller_ip) else h.address for h in hosts]
    master = master_addr or names[0]
    if family is not None and not master_addr:
        try:
            master = await _resolve(master, family)
        except socket.gaierror as error:
            raise ValueError(_no_address(master, family, error)) from None
    # A few are enough, since the route to any other host shows the interface.
    lookups = [_resolve(name) for name in ([master, *names[:3]] if len(hosts) > 1 else [])]
    found = await asyncio.gather(*lookups, return_exceptions=True)
    return Addresses(master, [ip for ip in found if isinstance(ip, str) and _is_outside(ip)])


def _no_address(host: str, family: int, error: OSError) -> str:
    """Return the message for a host whose name gives no address of this family."""
    version = "IPv6" if family == socket.AF_INET6 else "IPv4" if family else "IP"
    return (
        f"the job reaches rank 0's host at {host}, which gives no {version} address "
        f"({error.strerror}); pass master_addr instead"
    )


async def _resolve(name: str, family: int = socket.AF_UNSPEC) -> str:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, family=family)
    return str(found[0][4][0])


def _is_outside(ip: str) -> bool:
    return bool(ip) and not ipaddress.ip_address(ip).is_loopback
