"""The TCP addresses of host agents."""

import ipaddress
import re
import socket
from typing import NamedTuple, Self

_FORM = re.compile(
    r"(?:tcp://)?(?:\[(?P<six>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|(?P<name>\*|\w[\w.-]{0,252})):(?P<port>[0-9]{1,5})",
    re.ASCII,
)


class Address(NamedTuple):
    """A host name or IP address, and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `host:port`, `tcp://host:port` or `[IPv6]:port`. The host `*` is every interface."""
        match = _FORM.fullmatch(text.strip()) if isinstance(text, str) else None
        if not match or int(match["port"]) > 65535 or (match["six"] and not is_ipv6(match["six"])):
            raise ValueError(
                f"{text!r} is not an address such as 'node1:7777', 'tcp://10.0.0.1:7777' "
                "or '[::1]:7777'"
            )
        host = match["six"] or match["name"]
        return cls("::" if host == "*" else host, int(match["port"]))

    def is_loopback(self) -> bool:
        """Whether only this machine can reach it. `OSError` if the name does not resolve."""
        found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)

    def names_loopback(self) -> bool:
        """Whether it is "localhost" or a loopback IP address. No name is looked up."""
        try:
            return socket.inet_aton(self.host)[0] == 127
        except OSError:
            return self.host in ("localhost", "::1")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_ipv6(text: str) -> bool:
    """Whether `text` is an IPv6 address, without brackets."""
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
