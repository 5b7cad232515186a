"""The budget of file descriptors of this process, and of those that it dials."""

import os
import resource

from mesh_server.model.errors import RefusedError

BASE = 32
"""About what the runtime keeps open in any process, and again what a spawn leaves free."""

PER_PROC = 3
"""What a proc costs its host agent: two pipes and a stream. A link to other hosts is one more."""


def raise_limit() -> int:
    """Raise the soft limit to the hard one, and return it."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


def has_one() -> bool:
    """Whether a descriptor can be opened now, after raising the soft limit if it takes that."""
    if _can_open():
        return True
    raise_limit()
    return _can_open()


def why_no_link(pid: int, dialler: str) -> str:
    """Say which end lacks a descriptor for a link from this process to `pid`, or nothing.

    A full process would leave the dialler waiting in its backlog, and could not say so.
    """
    who = dialler if not has_one() else "it" if _is_full(pid) else ""
    return who and f"cannot be reached yet: {who} is out of file descriptors (ulimit -n)"


def require(count: int, who: str, purpose: str, promised: int = 0) -> None:
    """Raise `RefusedError` unless `count` more fit. The soft limit rises if it takes that.

    `promised` stands for the number that are open, if it is higher.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    used = max(promised, len(os.listdir("/proc/self/fd")) - 1) if has_one() else hard
    if used + count > hard:
        raise RefusedError(
            f"{who} needs {count} more file descriptors {purpose}, but uses {used} "
            f"of the {hard} that `ulimit -n` allows"
        )
    if used + count > soft:
        raise_limit()


def _is_full(pid: int) -> bool:
    try:
        _, most = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        os.readlink(f"/proc/{pid}/fd/{most - 1}")  # The last to be taken, so this is mostly all.
        return len(os.listdir(f"/proc/{pid}/fd")) >= most
    except OSError:
        return False


def _can_open() -> bool:
    try:
        os.close(os.open("/", os.O_PATH))
    except OSError:
        return False
    return True
