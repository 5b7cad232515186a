"""Keeps TCP ports free for `torch.distributed`'s store, until rank 0 listens on them."""

import contextlib
import socket

from mesh_api.v1.host_pb2 import HeldPort, HoldPort


def reserve_port(port: int = 0) -> socket.socket:
    """Bind `port`, or any free one, without listening. Close the socket to release it.

    The kernel then gives the port to no connection, and to nobody who asks for any free port. A
    server that names it and sets `SO_REUSEADDR`, as torch's store does, can still listen on it.
    """
    has_ipv6 = socket.has_dualstack_ipv6()
    holder = socket.socket(socket.AF_INET6 if has_ipv6 else socket.AF_INET)
    try:
        if has_ipv6:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", port))
    except OSError:
        holder.close()
        raise
    return holder


class PortKeeper:
    """One job's reserved ports on this host: two for each world whose rank 0 runs here."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, int], dict[int, socket.socket]] = {}
        """For each proc mesh and rank, the sockets by their ports."""

    def hold(self, order: HoldPort) -> HeldPort:
        """Hold the port of `order`, or else a new one, and a new spare. Release earlier ones."""
        held = self._held.setdefault((order.mesh, order.rank), {})
        reply = HeldPort(mesh=order.mesh, world=order.world)

        def reserve(port: int = 0) -> int:
            holder = reserve_port(port)
            bound: int = holder.getsockname()[1]
            held[bound] = holder
            return bound

        if order.port and order.port not in held:  # This host agent has been restarted.
            with contextlib.suppress(OSError):
                reserve(order.port)
        try:
            reply.port = order.port or reserve()
            reply.spare = reserve()
        except OSError as error:
            reply.error = str(error)
        for port in held.keys() - {reply.port, reply.spare}:
            held.pop(port).close()
        return reply

    def release(self, mesh: int | None = None) -> None:
        """Release the ports of one proc mesh, or of all."""
        for key in [key for key in self._held if mesh in (None, key[0])]:
            for holder in self._held.pop(key).values():
                holder.close()
