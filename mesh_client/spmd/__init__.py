"""Running `torch.distributed` programs on a proc mesh, as torchrun would."""

import enum
import os
import socket
import uuid
from collections.abc import Sequence

from mesh_client.actors.actor import Actor, endpoint
from mesh_client.meshes.context import context
from mesh_client.meshes.hosts_and_procs import ProcMesh
from mesh_server.host.network.interfaces import interface_towards
from mesh_server.host.processes.run_main import run_as_main
from mesh_server.model.extent import Point

__all__ = ["AddrType", "SPMDActor", "setup_torch_elastic_env", "setup_torch_elastic_env_async"]


class AddrType(enum.Enum):
    """The family of address that `MASTER_ADDR` must have. `Default` takes either."""

    Default = socket.AF_UNSPEC
    IPv4 = socket.AF_INET
    IPv6 = socket.AF_INET6


class SPMDActor(Actor):
    """Gives its proc torchrun's variables, and runs an unmodified script under them.

    The world is the mesh on which the actors were spawned. Its last dimension counts the ranks
    of one machine (`LOCAL_RANK`), unless that dimension is `hosts`.

    Example:
        procs.spawn("ranks", SPMDActor).main.call("10.0.0.1", 29500, ["train.py"]).get()
    """

    @endpoint
    def get_host_port(self, use_ipaddr: AddrType | None = None) -> tuple[str, int]:
        """Return the address at which the job reaches this proc's host, and a port free there."""
        address = context().actor_instance.host_address
        return _resolve(address, use_ipaddr) if use_ipaddr else address, _free_port()

    @endpoint
    def get_host(self) -> str:
        """Return the address at which the job reaches this proc's host."""
        return context().actor_instance.host_address

    @endpoint
    def setup_env(self, master_addr: str, master_port: int, hosts: Sequence[str] = ()) -> None:
        """Set torchrun's variables in this proc. Rank 0 will listen at the address given.

        `hosts` are the addresses of the world's hosts, which help to choose gloo's interface.
        """
        _set_variables(context().actor_instance.rank, master_addr, master_port, hosts)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: Sequence[str]) -> bool:
        """Set the variables, then run `[script, *args]` or `["-m", module, *args]` as `__main__`.

        Returns `True` when the program ends or exits with status 0. Any other status raises.
        """
        _set_variables(context().actor_instance.rank, master_addr, master_port)
        try:
            run_as_main(script_args)
        except SystemExit as ending:
            raise RuntimeError(f"{script_args} exited with {ending.code!r}") from ending
        return True


def setup_torch_elastic_env(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Set torchrun's variables in every proc, so that `init_process_group` needs no arguments.

    On several hosts, `GLOO_SOCKET_IFNAME` defaults to the interface that leads to the others.

    Args:
        proc_mesh: The world, which may be a slice. `SPMDActor` says how its points become ranks.
        master_addr: Where rank 0 will listen. The default is its host's address.
        master_port: The default is a port that is free there now.
        use_ipaddr: The family that the default address must have.

    Example:
        setup_torch_elastic_env(procs)  # Now an actor can call dist.init_process_group("gloo").
    """
    helpers = _spawn_helpers(proc_mesh, master_port, use_ipaddr)
    try:
        if not (master_addr and master_port):
            address, port = _first(helpers).get_host_port.call_one(use_ipaddr).get()
            master_addr, master_port = master_addr or address, master_port or port
        hosts = sorted(set(helpers.get_host.call().get().values()))
        helpers.setup_env.call(master_addr, master_port, hosts).get()
    finally:
        helpers.stop().get()


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Do what `setup_torch_elastic_env` does, without blocking the event loop."""
    helpers = _spawn_helpers(proc_mesh, master_port, use_ipaddr)
    try:
        if not (master_addr and master_port):
            address, port = await _first(helpers).get_host_port.call_one(use_ipaddr)
            master_addr, master_port = master_addr or address, master_port or port
        hosts = sorted(set((await helpers.get_host.call()).values()))
        await helpers.setup_env.call(master_addr, master_port, hosts)
    finally:
        await helpers.stop()


def _spawn_helpers(
    proc_mesh: ProcMesh, master_port: int | None, use_ipaddr: AddrType | None
) -> SPMDActor:
    if master_port is not None and not 0 <= master_port < 2**16:
        raise ValueError(f"master_port must be from 0 to 65535, not {master_port}")
    if not isinstance(use_ipaddr, AddrType | None):
        raise TypeError(f"use_ipaddr must be a mesh_client.spmd.AddrType, not {use_ipaddr!r}")
    return proc_mesh.spawn(f"torch_env_{uuid.uuid4().hex[:8]}", SPMDActor)


def _first(actors: SPMDActor) -> SPMDActor:
    return actors.slice(**dict.fromkeys(actors.sizes, 0))


def _resolve(address: str, family: AddrType) -> str:
    try:
        return str(socket.getaddrinfo(address, None, family.value)[0][4][0])
    except socket.gaierror as error:
        raise ValueError(
            f"the job reaches rank 0's host at {address}, which gives no address for "
            f"use_ipaddr={family} ({error.strerror}); pass master_addr instead"
        ) from error


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _local_size(point: Point) -> int:
    labels = point.extent.labels
    return point.extent[labels[-1]] if labels and labels[-1] != "hosts" else 1


def _set_variables(
    point: Point, master_addr: str, master_port: int, hosts: Sequence[str] = ()
) -> None:
    world_size, local_size = point.extent.nelements, _local_size(point)
    variables = {
        "MASTER_ADDR": master_addr,
        "MASTER_PORT": master_port,
        "RANK": point.rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": point.rank % local_size,
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_RANK": point.rank // local_size,
        "GROUP_WORLD_SIZE": world_size // local_size,
        "ROLE_NAME": "default",
        "ROLE_RANK": point.rank,
        "ROLE_WORLD_SIZE": world_size,
        "TORCHELASTIC_RUN_ID": f"{master_addr}_{master_port}",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # There is no torchrun agent to serve the store, so rank 0 must.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    # Left alone, gloo advertises what the host's name resolves to, which is often loopback.
    spans_hosts = len(hosts) > 1 or point.extent.get("hosts", 1) > 1
    if spans_hosts and (name := interface_towards([master_addr, *hosts])):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
