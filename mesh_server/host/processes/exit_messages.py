"""Builds the messages that say why a process ended or could not start."""

import errno
import functools
import re
import signal
from pathlib import Path

TAIL_BYTES = 1 << 15
"""How much of the end of stderr `stderr_tail` needs: faulthandler's deepest stack fits."""

NO_THREADS = "out of processes or threads (ulimit -u, pids.max), or of memory for their stacks"

_LAST_LINES = 20
_LINES_BEFORE_CRASH = 10
_CRASH_LINES = 40
_LINE_WIDTH = 500
_CGROUPS = Path("/sys/fs/cgroup")
_THREAD_ERRORS = (b"pthread_create failed", b"can't start new thread")


def describe_exit(code: int) -> str:
    """Return a phrase such as "exited with code 43". A negative code stands for a signal."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def summarize(code: int, oom_kills_at_start: int) -> str:
    """Return `describe_exit`, with a note if the kernel may have killed the process for memory."""
    if code == -signal.SIGKILL and oom_kills() > oom_kills_at_start:
        return f"{describe_exit(code)} (its cgroup recorded an out-of-memory kill)"
    return describe_exit(code)


def describe_fork_error(error: OSError) -> str:
    """Return why a fork failed. The system's own text for EAGAIN would not name the limit."""
    return NO_THREADS if error.errno == errno.EAGAIN else f"the template could not fork: {error}"


def lacks_threads(stderr: bytes) -> bool:
    """Whether the stderr of a starting proc shows that it could not create a thread.

    gRPC raises no error for that. It retries for ten seconds, and then aborts.
    """
    return any(sign in stderr for sign in _THREAD_ERRORS)


def stderr_tail(stderr: bytes) -> str:
    """Return the last lines of `stderr`, and the innermost frames of a crash reported in it."""
    lines = stderr[-TAIL_BYTES:].decode(errors="replace").splitlines()
    lines = [line for line in lines if line.strip() and not line.startswith("Extension modules:")]
    last = max(len(lines) - _LAST_LINES, 0)
    crashes = [index for index, line in enumerate(lines) if "Fatal Python error:" in line]
    earlier = []
    if crashes:
        start, end = max(crashes[-1] - _LINES_BEFORE_CRASH, 0), crashes[-1] + _CRASH_LINES
        earlier = lines[start:last] if end >= last else [*lines[start:end], "  ..."]
    return "\n".join(map(_shorten, earlier + lines[last:]))


def _shorten(line: str) -> str:
    half = _LINE_WIDTH // 2
    return line if len(line) <= _LINE_WIDTH else f"{line[:half]} ... {line[-half:]}"


def oom_kills() -> int:
    """How many processes of this memory cgroup the kernel has killed; 0 if it does not say."""
    counter = _oom_counter()
    match = re.search(r"^oom_kill (\d+)$", _read(counter), re.MULTILINE) if counter else None
    return int(match[1]) if match else 0


@functools.cache
def _oom_counter() -> Path | None:
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            mount, name = _CGROUPS / "memory", "memory.oom_control"
        elif not controllers:
            mount, name = _CGROUPS, "memory.events"
        else:
            continue
        # A container may have its own group mounted in place of an ancestor.
        path = Path(group.lstrip("/"))
        for directory in (path, *path.parents):
            if _read(mount / directory / name):
                return mount / directory / name
    return None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
