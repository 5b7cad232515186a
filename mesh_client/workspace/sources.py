"""The local trees that a sync mirrors, and how a conda environment is adapted to a host."""

import json
import os
import re
import urllib.parse
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from mesh_server.model.limits import PYTHON_VERSION
from mesh_server.model.workspace import ENVIRONMENTS


@dataclass(frozen=True)
class Source:
    """A directory and its path in the workspace."""

    local: Path
    remote: str
    is_environment: bool = False
    """Whether it is mirrored in full, and with its prefixes rewritten."""
    prefixed: frozenset[str] = frozenset()
    """The files that conda wrote the prefix into. In binary ones, it left room for another."""


class Relocation:
    """Rewrites the local paths in an environment's files to those of one host."""

    def __init__(self, moves: Mapping[bytes, bytes]) -> None:
        self._moves = moves
        olds = b"|".join(map(re.escape, sorted(moves, key=len, reverse=True)))
        self._prefix = re.compile(rb"(?:%s)(?![\w.-])" % olds)
        self._string = re.compile(rb"(?:%s)[^\0]*\0+" % olds)
        self.stamp_suffix = f"@{zlib.crc32(repr(sorted(moves.items())).encode()):x}"
        """Added to each file's stamp, so that it is read again when the paths change."""

    def text(self, content: bytes) -> bytes:
        """Rewrite a text file or a symlink's target."""
        return self._prefix.sub(lambda match: self._moves[match[0]], content)

    def binary(self, content: bytes, path: str) -> bytes:
        """Rewrite C strings within their padding, so that no offset moves."""

        def replace(match: re.Match[bytes]) -> bytes:
            string, room = self.text(match[0].rstrip(b"\0")), len(match[0])
            if len(string) >= room:
                raise ValueError(
                    f"{path} has room for {room - 1} bytes where {string!r} must go; "
                    "give the host a shorter WORKSPACE_DIR"
                )
            return string.ljust(room, b"\0")

        return self._string.sub(replace, content)


def conda_sources(prefix: Path, dirs: Mapping[Path, str]) -> list[Source]:
    """Return the environment, and then those of its editable projects that `dirs` lack."""
    prefixed = frozenset(_files_with_prefix(prefix))
    sources = [Source(prefix, ENVIRONMENTS + prefix.name, True, prefixed)]
    for project, name in sorted(set(_editable_projects(prefix))):
        covered = [*dirs, *(each.local for each in sources)]
        if project.is_dir() and not any(map(project.is_relative_to, covered)):
            sources.append(Source(project, f".conda/editable/{prefix.name}/{name}"))
    return sources


def conda_import_path(prefix: Path, sources: list[Source]) -> Iterator[str]:
    """Yield where the environment's packages are in the workspace, if they suit this Python."""
    packages = prefix / "lib" / f"python{PYTHON_VERSION}" / "site-packages"
    texts = [os.fsdecode(file.read_bytes()) for file in sorted(packages.glob("*.pth"))]
    lines = [line.rstrip() for text in texts for line in text.splitlines() if line.strip()]
    deepest_first = sorted(sources, key=lambda each: len(each.local.parts), reverse=True)
    for line in ["", *lines]:
        directory = Path(os.path.normpath(packages / line))
        holders = (each for each in deepest_first if directory.is_relative_to(each.local))
        if os.path.isdir(directory) and (holder := next(holders, None)):
            yield "/".join(Path(holder.remote, directory.relative_to(holder.local)).parts)


def _files_with_prefix(prefix: Path) -> Iterator[str]:
    for file in prefix.glob("conda-meta/*.json"):
        for path in json.loads(file.read_bytes()).get("paths_data", {}).get("paths", []):
            # micromamba keeps no `file_mode`, only the sign that it changed the file.
            is_changed = path.get("sha256_in_prefix") not in (None, path.get("sha256"))
            if is_changed or path.get("file_mode") == "binary":
                yield path["_path"]


def _editable_projects(prefix: Path) -> Iterator[tuple[Path, str]]:
    for file in prefix.glob("lib/python*/site-packages/*.dist-info/direct_url.json"):
        origin = json.loads(file.read_bytes())
        if origin.get("dir_info", {}).get("editable"):
            path = urllib.parse.unquote_to_bytes(urllib.parse.urlsplit(origin["url"]).path)
            yield Path(os.fsdecode(path)), file.parent.name.partition("-")[0]
