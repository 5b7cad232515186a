"""What a submitted script, the host agent that runs it and `mesh` agree on: names and files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mesh_server.model.job_directory import state_directory

FORMAT_VERSION = 1

OUTPUT_FILE = "output.log"
RESULT_FILE = "result.json"
"""Holds `code`: the script's exit status, or minus the signal that killed it."""

SUBMITTED_VARIABLE = "MESH_SUBMITTED"
"""`AGENT_PID:JOB_ID:LINK`. The script takes that id, and links LINK to its job directory."""

ALLOCATION_VARIABLE = "MESH_ALLOCATION"
"""The path of the saved job that describes a submitted script's hosts."""


def submissions_directory() -> Path:
    """Return where this user's submitted jobs are recorded. It may not exist."""
    return state_directory() / "submitted"


def make_private(directory: Path) -> None:
    """Make a directory, and its missing parents, such that only this user can enter them."""
    for each in [*reversed(directory.parents), directory]:
        if not each.is_dir():
            each.mkdir(mode=0o700, exist_ok=True)


def write_private(path: Path, data: bytes) -> None:
    """Replace a file in one step, with one that only this user can read."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def write_record(path: Path, fields: Mapping[str, object]) -> None:
    """Store fields as JSON, with the format's version."""
    write_private(
        path, json.dumps({"version": FORMAT_VERSION, **fields}, indent=2).encode() + b"\n"
    )


def parse_record(data: bytes, source: object, fields: Mapping[str, type]) -> dict[str, Any]:
    """Return these fields of what `write_record` stored. `ValueError` names `source`."""
    try:
        document = json.loads(data)
        version = document.get("version") if isinstance(document, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"its format is {version!r}, and this release reads {FORMAT_VERSION}")
        for name, kind in fields.items():
            if not isinstance(document.get(name), kind):
                raise ValueError(f"{name!r} is missing or is not a {kind.__name__}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot use {source}: {error}") from None
    return {name: document[name] for name in fields}


def shell_status(code: int) -> int:
    """Return the status that a shell gives for an exit code, or for minus a signal."""
    return code if code >= 0 else 128 - code
