"""What both ends of a workspace sync agree on."""

import os

WORKSPACE_VARIABLE = "WORKSPACE_DIR"
OWN_DIRECTORY = ".actormesh-sync"
"""Holds a host's records and unfinished files, at the top of its workspace."""


def parts_of(path: str) -> list[str]:
    """Split a path that stays below where it starts, or raise `ValueError`. "" has no parts."""
    parts = path.split("/") if path else []
    if "\0" in path or not {"", ".", "..", OWN_DIRECTORY}.isdisjoint(parts):
        raise ValueError(
            f"{path!r} is not a path inside the workspace: it must be relative, "
            f"with no '.', '..' or {OWN_DIRECTORY!r} in it"
        )
    return parts


def identity_of(directory: str) -> str:
    """Return what two machines that see the same directory agree on. "" if there is none."""
    try:
        status = os.stat(directory)
    except OSError:
        return ""
    return f"{status.st_ino}:{status.st_ctime_ns}"
