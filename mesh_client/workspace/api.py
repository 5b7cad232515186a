"""What a sync is given, and what it gives back."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from mesh_server.model.workspace import parts_of

StrPath = str | os.PathLike[str]


class CondaEnvironment:
    """The conda environment at `prefix`, or else the one that is active.

    Raises:
        ValueError: There is no such environment.
    """

    def __init__(self, prefix: StrPath | None = None) -> None:
        if not (given := prefix or os.environ.get("CONDA_PREFIX")):
            raise ValueError("no conda environment is active: CONDA_PREFIX is not set")
        self.prefix = Path(os.path.abspath(given))
        if not (self.prefix / "conda-meta").is_dir():
            raise ValueError(f"{self.prefix} is not a conda environment: it has no conda-meta")

    def __repr__(self) -> str:
        return f"CondaEnvironment({str(self.prefix)!r})"


class Workspace:
    """Directories to mirror, and perhaps an environment.

    Args:
        dirs: Each of a list goes to `$WORKSPACE_DIR/ITS_NAME`. A mapping gives each its path there.
        env: A conda environment to mirror too.

    Raises:
        ValueError: Two directories would overlap on the host, or one would leave the workspace.

    Example:
        hosts.sync_workspace(Workspace(dirs=["~/project"]), auto_reload=True).get()
    """

    def __init__(
        self,
        dirs: Iterable[StrPath] | Mapping[Any, StrPath] | None = None,
        env: CondaEnvironment | None = None,
    ) -> None:
        if isinstance(dirs, str | os.PathLike):
            raise TypeError(f"dirs must be a list or a mapping, such as [{dirs!r}]")
        if not isinstance(env, CondaEnvironment | None):
            raise TypeError(f"env must be a CondaEnvironment or None, not {env!r}")
        self.env = env
        self.dirs: dict[Path, str] = {}
        for each in dirs or ():
            local = Path(os.path.abspath(os.path.expanduser(each)))
            remote = PurePosixPath(dirs[each] if isinstance(dirs, Mapping) else local.name)
            self.dirs[local] = "/".join(parts_of(str(remote) if remote.parts else ""))
        for (one, here), (other, there) in itertools.permutations(self.dirs.items(), 2):
            if PurePosixPath(here).is_relative_to(there):
                raise ValueError(
                    f"{one} and {other} would overlap in the workspace, as {here!r} and {there!r}; "
                    "name them with dirs={local: remote}"
                )

    def __repr__(self) -> str:
        return f"Workspace(dirs={self.dirs}, env={self.env})"


@dataclass(frozen=True)
class SyncResult:
    """What a sync did. Paths are relative to `$WORKSPACE_DIR`, and each is listed once."""

    sent: list[str]
    """The files and symlinks whose content or mode some host lacked."""
    deleted: list[str]
    """What is no longer mirrored."""
    skipped: list[str]
    """What was left out: ignored files and directories, sockets, pipes and devices."""
    unchanged: int
    """How many files and symlinks every host had already."""
    bytes_sent: int
    """The content that travelled, summed over the hosts."""
    reloaded: list[str]
    """The names of the modules that `auto_reload` reloaded."""
    environment: str | None
    """Where the conda environment is, if one was mirrored."""
