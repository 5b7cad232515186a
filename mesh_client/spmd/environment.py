"""Gives the procs of a mesh torchrun's variables. The coordinator keeps them for replacements."""

import enum
import socket

from mesh_api.v1.allocation_pb2 import FindPeersRequest, FormWorldRequest
from mesh_client.calls.future import Future, mapped
from mesh_client.calls.scope import ProcContext, scope_in
from mesh_client.meshes import lifecycle
from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_server.host.network.interfaces import address_towards
from mesh_server.model.wire import shape_to_proto


class AddrType(enum.Enum):
    """The family of address that `MASTER_ADDR` must have. `Default` takes either."""

    Default = socket.AF_UNSPEC
    IPv4 = socket.AF_INET
    IPv6 = socket.AF_INET6


def setup_torch_elastic_env(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Set torchrun's variables in every proc, so that `init_process_group` needs no arguments.

    `LOCAL_RANK` and `GROUP_RANK` follow the machines that the procs are on, whatever the view of
    the mesh. A proc that is replaced has the variables before its actors' constructors run.

    Args:
        proc_mesh: The world, which may be a slice.
        master_addr: Where rank 0 will listen. The default is its host's address.
        master_port: By default a free port is held there, and a new one is taken whenever all the
            ranks are replaced.
        use_ipaddr: The family that the default address must have.

    Raises:
        ValueError: The port is out of range, or rank 0's host has no address of that family.
        SupervisionError: A proc has failed or was stopped.

    Example:
        setup_torch_elastic_env(procs)  # Now an actor can call dist.init_process_group("gloo").
    """
    _set_up(proc_mesh, master_addr, master_port, use_ipaddr).get()


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Do what `setup_torch_elastic_env` does, without blocking the event loop."""
    await _set_up(proc_mesh, master_addr, master_port, use_ipaddr)


def form_world(ctx: ProcContext, request: FormWorldRequest) -> Future[None]:
    """Return a future that finishes when the procs of `request` have their variables."""
    formed = ctx.start(lambda: ctx.proc.coordinator.allocation.FormWorld(request))
    return mapped(formed, lambda response: lifecycle.unless_failed(ctx, response, None))


def reachable_address(ctx: ProcContext) -> str:
    """Return an address of this proc's host that the mesh's other hosts can connect to.

    It is the one by which the job reaches the host, unless that leads to loopback here.
    """
    place = ctx.proc.place
    if len(place.hosts) == 1 or address_towards([place.host_address]):
        return place.host_address
    request = FindPeersRequest(hosts=place.hosts)
    found = ctx.run(lambda: ctx.proc.coordinator.allocation.FindPeers(request))
    return address_towards(found.peers) or place.host_address


def _set_up(
    procs: ProcMesh, master_addr: str | None, master_port: int | None, use_ipaddr: AddrType | None
) -> Future[None]:
    if not isinstance(procs, ProcMesh):
        raise TypeError(f"proc_mesh must be a ProcMesh, not {procs!r}")
    if master_port is not None and not 0 <= master_port < 2**16:
        raise ValueError(f"master_port must be from 0 to 65535, not {master_port}")
    if not isinstance(use_ipaddr, AddrType | None):
        raise TypeError(f"use_ipaddr must be a mesh_client.spmd.AddrType, not {use_ipaddr!r}")
    procs.info.refuse_if_stopped()
    ctx = scope_in(procs.info.job).ctx
    request = FormWorldRequest(
        mesh=procs.info.mesh,
        ranks=shape_to_proto(procs.shape),
        master_addr=master_addr or "",
        master_port=master_port or 0,
        address_family=use_ipaddr.value if use_ipaddr else None,
        member=ctx.proc.id.rank if ctx.proc.id.mesh == procs.info.mesh else None,
    )
    return form_world(ctx, request)
