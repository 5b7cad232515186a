"""`SPMDActor`: runs a torchrun script in an endpoint, at an address that the caller chooses."""

import socket
from collections.abc import Sequence

from mesh_api.v1.allocation_pb2 import FormWorldRequest
from mesh_client.actors.actor import Actor, endpoint
from mesh_client.calls.scope import here
from mesh_client.meshes.context import context
from mesh_client.spmd.environment import AddrType, form_world, reachable_address
from mesh_server.host.network.ports import reserve_port
from mesh_server.host.processes.run_main import run_as_main
from mesh_server.model.wire import shape_to_proto


class SPMDActor(Actor):
    """Gives its proc torchrun's variables, and runs an unmodified script under them.

    The world is the mesh on which the actors were spawned.

    Example:
        procs.spawn("ranks", SPMDActor).main.call("10.0.0.1", 29500, ["train.py"]).get()
    """

    _port: socket.socket | None = None

    @endpoint
    def get_host_port(self, use_ipaddr: AddrType | None = None) -> tuple[str, int]:
        """Return the address at which other ranks reach this proc's host, and a port held there."""
        address = reachable_address(here().ctx)
        address = _resolve(address, use_ipaddr) if use_ipaddr else address
        earlier, self._port = self._port, reserve_port()
        if earlier:
            earlier.close()
        return address, self._port.getsockname()[1]

    @endpoint
    def get_host(self) -> str:
        """Return the address at which the job reaches this proc's host."""
        return context().actor_instance.host_address

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        """Set torchrun's variables. Rank 0 will listen at the address given."""
        _enter_world(master_addr, master_port)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: Sequence[str]) -> bool:
        """Set the variables, then run `[script, *args]` or `["-m", module, *args]` as `__main__`.

        Returns `True` when the program ends or exits with status 0. Any other status raises.
        """
        _enter_world(master_addr, master_port)
        try:
            run_as_main(script_args)
        except SystemExit as ending:
            raise RuntimeError(f"{script_args} exited with {ending.code!r}") from ending
        return True

    def __cleanup__(self, error: BaseException | None) -> None:
        if self._port:
            self._port.close()


def _enter_world(master_addr: str, master_port: int) -> None:
    """Make the running actor's mesh a world with this address, unless another rank has."""
    ctx, procs = here().ctx, context().actor_instance.proc_mesh
    request = FormWorldRequest(
        mesh=procs.info.mesh,
        ranks=shape_to_proto(procs.shape),
        master_addr=master_addr,
        master_port=int(master_port),
        member=ctx.proc.id.rank,
        keep_equal=True,
    )
    form_world(ctx, request).get()


def _resolve(address: str, family: AddrType) -> str:
    try:
        return str(socket.getaddrinfo(address, None, family.value)[0][4][0])
    except socket.gaierror as error:
        raise ValueError(
            f"the job reaches rank 0's host at {address}, which gives no address for "
            f"use_ipaddr={family} ({error.strerror}); pass master_addr instead"
        ) from error
