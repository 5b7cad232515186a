"""Finds the addresses at which the ranks of a world meet."""

import asyncio
import ipaddress
import socket
from collections.abc import Sequence
from typing import NamedTuple

from mesh_server.coordinator.hosts import Host


class Addresses(NamedTuple):
    """Where a world's ranks meet."""

    master: str
    """The value of `MASTER_ADDR`."""
    peers: list[str]
    """As `World.peers`: IP addresses by which each rank picks its network interface."""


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
