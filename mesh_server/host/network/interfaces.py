"""Finds the network interface through which other machines are reached."""

import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress

import psutil


def interface_towards(hosts: Iterable[str]) -> str | None:
    """Return the interface that leads to the first of `hosts` that is beyond loopback."""
    source = address_towards(hosts)
    return _interface_with(source) if source else None


def address_towards(hosts: Iterable[str]) -> str | None:
    """Return this machine's address on the way to the first of `hosts` that is beyond loopback."""
    for host in hosts:
        with suppress(OSError):
            source = source_address(host)
            if not ipaddress.ip_address(source).is_loopback:
                return source
    return None


def source_address(host: str) -> str:
    """Return the address from which this machine would reach `host`. Raises `OSError`."""
    family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # This picks a route, and sends nothing.
        return str(probe.getsockname()[0])


def _interface_with(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in addresses):
            return name
    return None
