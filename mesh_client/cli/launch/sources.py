"""Finds the directory that ranks start in, and mirrors the program to hosts that cannot see it."""

import dataclasses
import hashlib
import importlib.machinery
import os
from pathlib import Path
from typing import NamedTuple

from mesh_client.actors.actor import Actor, endpoint
from mesh_client.cli.launch.program import Program
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_client.workspace import Workspace


class Directory(NamedTuple):
    """A directory on the hosts: one in their workspace, or else the launcher's own path."""

    path: str
    is_mirrored: bool = False

    def enter(self) -> None:
        """Make it this proc's working directory, if this host has it."""
        path = os.path.join(os.environ["WORKSPACE_DIR"] if self.is_mirrored else "", self.path)
        if os.path.isdir(path):
            os.chdir(path)
            os.environ["PWD"] = path


class _Viewer(Actor):
    @endpoint
    def stamp(self, path: Path) -> tuple[int, bytes] | None:
        return _stamp(path)


def make_available(hosts: HostMesh, program: Program) -> tuple[Directory, Program]:
    """Return where the ranks start, and the program as it is found from there.

    If any host lacks this machine's copy of the program, its directory is mirrored to them all.
    That is the working directory, if the program lies below it.
    """
    cwd = Path.cwd()
    if (file := _local_file(program)) is None or _is_seen_by_all(hosts, file):
        return Directory(str(cwd)), program
    path = file if program.kind == "module" else Path(os.path.abspath(program.target))
    candidates = [cwd] if program.kind == "module" else [cwd, path.parent]
    roots = [each for each in candidates if path.is_relative_to(each) and _is_project(each)]
    if not roots:
        raise ValueError(
            f"the hosts cannot see {path}, and {candidates[-1]} holds too much else to send them; "
            "move the program to a directory of its own"
        )
    root = roots[0]
    result = hosts.sync_workspace(Workspace([root])).get()
    mirrored = Path(root.name, file.relative_to(root))
    if ignored := [each for each in result.skipped if mirrored.is_relative_to(each)]:
        raise ValueError(
            f"the hosts cannot see {path}, and it is not sent: git ignores {ignored[0]}"
        )
    if program.kind != "module":
        target = os.path.join(
            os.curdir if program.kind == "command" else "", path.relative_to(root)
        )
        program = dataclasses.replace(program, target=target)
    return Directory(root.name, is_mirrored=True), program


def _local_file(program: Program) -> Path | None:
    """Return a file of the program on this machine. None if it is installed, or only on hosts."""
    if program.kind == "module":
        base = Path.cwd().joinpath(*program.target.split("."))
        suffixes = importlib.machinery.all_suffixes()
        candidates = [base / "__main__.py", *(Path(f"{base}{suffix}") for suffix in suffixes)]
    elif program.kind == "command" and os.sep not in program.target:
        candidates = []
    else:
        base = Path(os.path.abspath(program.target))
        candidates = [base / "__main__.py", base]
    found = next(filter(Path.is_file, candidates), None)
    is_installed = program.kind == "command" and found and not found.is_relative_to(Path.cwd())
    return None if is_installed else found


def _is_seen_by_all(hosts: HostMesh, file: Path) -> bool:
    with hosts.spawn_procs(name="viewers") as procs:
        stamps = procs.spawn("viewers", _Viewer).stamp.call(file).get().values()
    return set(stamps) == {_stamp(file)}


def _stamp(path: Path) -> tuple[int, bytes] | None:
    """Tell a shared file from an equal one in another checkout, where the rest may differ."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
            return int(os.fstat(file.fileno()).st_mtime), digest
    except OSError:
        return None


def _is_project(directory: Path) -> bool:
    """Whether it may be mirrored unasked. A home directory holds keys, and others share /tmp."""
    is_shared = directory.stat().st_mode & 0o1000
    return not (is_shared or Path.home().resolve().is_relative_to(directory.resolve()))
