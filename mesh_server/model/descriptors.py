"""This process's budget of file descriptors."""

import errno
import os
import resource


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


def require(count: int, who: str, purpose: str) -> None:
    """Raise `OSError` unless `count` more can be opened. The soft limit rises if it takes that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    used = len(os.listdir("/proc/self/fd")) - 1 if has_one() else hard
    if used + count > hard:
        raise OSError(
            errno.EMFILE,
            f"{who} needs {count} more file descriptors {purpose}, but has {used} open "
            f"of the {hard} that `ulimit -n` allows",
        )
    if used + count > soft:
        raise_limit()


def _can_open() -> bool:
    try:
        os.close(os.open("/", os.O_PATH))
    except OSError:
        return False
    return True
