"""The job directory: where a job keeps its sockets on one host."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mesh_server.model.ids import ProcId

_LONGEST_PARENT = 50  # A socket's path holds 107 bytes, and our own part of it takes the rest.


@dataclass(frozen=True)
class JobDirectory:
    """One job's directory on one host, and the kind of link that its procs use there.

    Only the job's user can enter it, so a peer that connects to a socket in it is trusted.
    """

    job: str
    path: Path
    unix_links: bool

    @classmethod
    def create(cls, job: str, environ: Mapping[str, str] = os.environ) -> Self:
        """Make the directory, as `MESH_RUNTIME_DIR` and `MESH_TRANSPORT` ask."""
        transport = environ.get("MESH_TRANSPORT") or "unix"
        if transport not in ("unix", "grpc"):
            raise ValueError(f"MESH_TRANSPORT is {transport!r}; it must be 'unix' or 'grpc'")
        directory = tempfile.mkdtemp(prefix=f"actormesh-{job}-", dir=runtime_parent(environ))
        return cls(job, Path(directory), transport == "unix")

    @classmethod
    def from_environ(cls, environ: Mapping[str, str]) -> Self:
        """Read what `to_environ` wrote."""
        unix_links = environ["MESH_TRANSPORT"] == "unix"
        return cls(environ["MESH_JOB"], Path(environ["MESH_JOB_DIR"]), unix_links)

    def to_environ(self) -> dict[str, str]:
        """Return the variables that pass this job directory on to a child process."""
        transport = "unix" if self.unix_links else "grpc"
        return {"MESH_JOB": self.job, "MESH_JOB_DIR": str(self.path), "MESH_TRANSPORT": transport}

    def grpc_socket(self, proc: ProcId | None = None) -> str:
        """Return the path of a proc's gRPC socket, or by default of the host agent's."""
        return str(self.path / f"{proc or 'host'}.sock")

    def link_socket(self, proc: ProcId | None = None) -> str:
        """Return the path at which a proc, or by default the host agent, accepts links."""
        if self.unix_links:
            return str(self.path / f"{proc or 'host'}.link")
        return self.grpc_socket(proc)


def runtime_parent(environ: Mapping[str, str] = os.environ) -> Path:
    """Return the parent of the job directories. It is not `TMPDIR`, which is often too long."""
    parent = Path(environ.get("MESH_RUNTIME_DIR") or "/tmp").absolute()
    if len(bytes(parent)) > _LONGEST_PARENT:
        raise ValueError(
            f"MESH_RUNTIME_DIR is {parent}, but sockets need a path of at most "
            f"{_LONGEST_PARENT} bytes"
        )
    return parent


def state_directory() -> Path:
    """Return where what outlasts this user's jobs is kept. It may not exist."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else Path.home() / ".local/state", "actormesh")
