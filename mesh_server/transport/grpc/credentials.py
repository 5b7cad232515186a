"""A token and TLS certificates, and the file that holds them."""

import dataclasses
import json
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from mesh_api.v1.common_pb2 import Access
from mesh_server.model.address import Address

FILE_NAME = "credentials.json"
FORMAT_VERSION = 1

SERVER_NAME = "actormesh"
"""The name in every certificate. Host agents share one certificate, which names no address."""

_TOKEN = re.compile(r"[!-~]{16,1024}")


@dataclass(frozen=True)
class Credentials:
    """The secrets that a controller and its host agents share.

    Whoever has `token` can run code on those host agents. The other fields are PEM text: the host
    agents' `certificate`, its private `key`, and the `authority` that signed it.
    """

    token: str = field(repr=False)
    authority: str = field(repr=False)
    certificate: str = field(repr=False)
    key: str = field(repr=False)

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. `ValueError` names the file and what is wrong with it."""
        path = Path(directory, FILE_NAME)
        try:
            return cls.from_json(path.read_bytes())
        except FileNotFoundError:
            raise ValueError(f"{path} does not exist; `mesh credentials DIR` makes it") from None
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(f"cannot use the credentials in {path}: {error}") from None

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` gave."""
        document = json.loads(text)
        version = document.get("version") if isinstance(document, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"their format is {version!r}, and this release reads {FORMAT_VERSION}"
            )
        values = {each.name: document.get(each.name) for each in dataclasses.fields(cls)}
        for name, value in values.items():
            if not (isinstance(value, str) and value and value.isascii()):
                raise ValueError(f"{name!r} is missing or is not ASCII text")
        credentials = cls(**values)
        credentials._check()
        return credentials

    def _check(self) -> None:
        # gRPC would quote a token that it cannot send, and be vague about a bad certificate.
        if not _TOKEN.fullmatch(self.token):
            raise ValueError("'token' must be 16 to 1024 printable characters, with no spaces")
        for name, text in ("authority", self.authority), ("certificate", self.certificate):
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
            except ssl.SSLError:
                raise ValueError(f"{name!r} is not a certificate in PEM") from None

    def to_json(self) -> str:
        """Return the credentials as text, which is as secret as they are."""
        return json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2) + "\n"

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Write a file that only this user can read. `FileExistsError` if there is one already."""
        Path(directory).mkdir(mode=0o700, parents=True, exist_ok=True)
        path = Path(directory, FILE_NAME)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(self.to_json())
        return path


def access_to(address: Address, credentials: Credentials | None) -> Access:
    """Return what a client needs to dial a host agent. That leaves out the private key."""
    if credentials is None:
        return Access(address=str(address))
    authority = credentials.authority.encode()
    return Access(address=str(address), token=credentials.token, authority=authority)
