"""What both ends of a workspace sync agree on."""

import os

WORKSPACE_VARIABLE = "WORKSPACE_DIR"
OWN_DIRECTORY = ".actormesh-sync"
"""The directory at the top of a host's workspace that holds its records and unfinished files."""
WORKSPACE_LINK = "workspace"
"""A symlink in the job directory to the job's workspace. It is made when that first changes."""
ENVIRONMENTS = ".conda/envs/"
"""How the tree of a conda environment begins. Its files name the workspace that they are in."""


def parts_of(path: str) -> list[str]:
    """Split a relative path, or raise `ValueError` if it could leave its tree. "" has no parts."""
    parts = path.split("/") if path else []
    if "\0" in path or not {"", ".", "..", OWN_DIRECTORY}.isdisjoint(parts):
        raise ValueError(
            f"{path!r} is not a path inside the workspace: it must be relative, "
            f"with no '.', '..' or {OWN_DIRECTORY!r} in it"
        )
    return parts


def identity_of(directory: str) -> str:
    """Return an id that is equal on machines that share `directory`, or "" if it is missing."""
    try:
        status = os.stat(directory)
    except OSError:
        return ""
    return f"{status.st_ino}:{status.st_ctime_ns}"
