"""The addresses of host agents: TCP ports, and Unix sockets."""

import ipaddress
import os
import re
import socket
from typing import NamedTuple, Self

_FORM = re.compile(
    r"(?:tcp://)?(?:\[(?P<six>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|(?P<name>\*|\w[\w.-]{0,252})):(?P<port>[0-9]{1,5})",
    re.ASCII,
)
_IPC = "ipc://"
_MAX_PATH_BYTES = 107


class Address(NamedTuple):
    """A host name or IP address and a port, or else a Unix socket on this machine."""

    host: str
    port: int
    path: str = ""
    """A Unix socket's file, or "@" and its abstract name. `host` is then loopback, and `port` 0."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `host:port`, `tcp://host:port`, `[IPv6]:port`, `ipc://path` or `ipc://@name`.

        The host `*` is every interface. Of `advertised@bound`, this gives the advertised address.
        """
        return cls.parse_pair(text)[0]

    @classmethod
    def parse_pair(cls, text: str) -> tuple[Self, Self]:
        """Return the two addresses of `advertised@bound`, or else the one address twice."""
        stripped = text.strip() if isinstance(text, str) else ""
        if stripped.startswith(_IPC):
            found = [cls._parse_path(stripped.removeprefix(_IPC))]
        else:
            found = [cls._parse_tcp(each) for each in stripped.split("@", 1)]
        if not (found[0] and found[-1]):
            raise ValueError(
                f"{text!r} is not an address such as 'node1:7777', 'tcp://10.0.0.1:7777', "
                f"'[::1]:7777' or 'ipc:///tmp/agent' (a path of up to {_MAX_PATH_BYTES} bytes)"
            )
        return found[0], found[-1]

    @classmethod
    def _parse_path(cls, text: str) -> Self | None:
        if not (text.removeprefix("@") and text.isprintable()):
            return None
        path = text if text.startswith("@") else os.path.abspath(text)
        return cls("127.0.0.1", 0, path) if len(path.encode()) <= _MAX_PATH_BYTES else None

    @classmethod
    def _parse_tcp(cls, text: str) -> Self | None:
        match = _FORM.fullmatch(text)
        if not match or int(match["port"]) > 65535 or (match["six"] and not is_ipv6(match["six"])):
            return None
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

    @property
    def is_abstract(self) -> bool:
        """Whether it is a Unix socket that has no file, and therefore no permissions."""
        return self.path.startswith("@")

    def __str__(self) -> str:
        if self.path:
            return _IPC + self.path
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_ipv6(text: str) -> bool:
    """Whether `text` is an IPv6 address, without brackets."""
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
