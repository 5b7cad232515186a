"""Checks that this process, or one that it connects to, has file descriptors to spare."""

import os
import resource

from mesh_server.model.errors import RefusedError

BASE = 32
"""About how many descriptors the runtime uses in any process. A spawn leaves as many free."""

PER_PROC = 3
"""What a proc costs its host agent: two pipes and a stream. A link to other hosts is one more."""


def raise_limit() -> int:
    """Raise the soft limit to the hard one, and return it."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


def can_open_one() -> bool:
    """Whether a descriptor can be opened now. The soft limit rises if that is needed."""
    if _can_open():
        return True
    raise_limit()
    return _can_open()


def why_no_link(pid: int, dialler: str) -> str:
    """Say which end lacks a descriptor for a link from this process to `pid`, or return "".

    `dialler` names this process in the message. The check is made here because a process with no
    free descriptor leaves a connection waiting in its backlog, and cannot report that.
    """
    who = dialler if not can_open_one() else "it" if _is_full(pid) else ""
    return who and f"cannot be reached yet: {who} is out of file descriptors (ulimit -n)"


def require(count: int, who: str, purpose: str, promised: int = 0) -> None:
    """Raise `RefusedError` unless `count` more descriptors fit. The soft limit rises if needed.

    `who` and `purpose` go into the message. At least `promised` descriptors count as open already.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    used = max(promised, len(os.listdir("/proc/self/fd")) - 1) if can_open_one() else hard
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
        os.readlink(f"/proc/{pid}/fd/{most - 1}")  # A quick check: the highest is taken last.
        return len(os.listdir(f"/proc/{pid}/fd")) >= most
    except OSError:
        return False


def _can_open() -> bool:
    try:
        os.close(os.open("/", os.O_PATH))
    except OSError:
        return False
    return True
