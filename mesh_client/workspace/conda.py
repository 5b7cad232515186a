"""Finds the trees that make up a conda environment."""

import json
import os
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path

from mesh_client.workspace.source import Source
from mesh_server.model.limits import PYTHON_VERSION


def sources_of(prefix: Path, dirs: Mapping[Path, str]) -> list[Source]:
    """Return the environment, and then those of its editable projects that `dirs` lack."""
    sources = [Source(prefix, f".conda/envs/{prefix.name}", True, frozenset(_prefixed(prefix)))]
    for project, name in sorted(set(_editables(prefix))):
        covered = [*dirs, *(each.local for each in sources)]
        if project.is_dir() and not any(map(project.is_relative_to, covered)):
            sources.append(Source(project, f".conda/editable/{prefix.name}/{name}"))
    return sources


def import_path(prefix: Path, sources: list[Source]) -> Iterator[str]:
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


def _prefixed(prefix: Path) -> Iterator[str]:
    for file in prefix.glob("conda-meta/*.json"):
        for path in json.loads(file.read_bytes()).get("paths_data", {}).get("paths", []):
            # micromamba keeps no `file_mode`, only the sign that it changed the file.
            is_changed = path.get("sha256_in_prefix") not in (None, path.get("sha256"))
            if is_changed or path.get("file_mode") == "binary":
                yield path["_path"]


def _editables(prefix: Path) -> Iterator[tuple[Path, str]]:
    for file in prefix.glob("lib/python*/site-packages/*.dist-info/direct_url.json"):
        origin = json.loads(file.read_bytes())
        if origin.get("dir_info", {}).get("editable"):
            path = urllib.parse.unquote_to_bytes(urllib.parse.urlsplit(origin["url"]).path)
            yield Path(os.fsdecode(path)), file.parent.name.partition("-")[0]
