"""Reaps child processes, and finds and kills the processes that a dead proc leaves behind.

Each proc has a mark: a random id in its environment, which its children inherit. A process
belongs to a proc if it is in the proc's session or has the proc's mark. The session survives a
cleared environment, and the mark survives `setsid`.
"""

import os
import signal
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

MARK_VARIABLE = "MESH_PROC_MARK"
NO_MARK = "0" * 16
"""A template's mark: as long as a proc's, which overwrites it in place."""

_KILL_SECONDS = 1.0
_TRACKER_SECONDS = 0.5
_EXEC_SECONDS = 0.1
_POLL_SECONDS = 0.002
_PF_EXITING = 0x4
_PF_KTHREAD = 0x200000


def new_mark() -> str:
    """A mark that no other proc has."""
    return os.urandom(len(NO_MARK) // 2).hex()


def reap() -> Iterator[tuple[int, int]]:
    """Reap the children that have ended, giving each pid and exit code."""
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def kill_orphans(live: Mapping[int, str]) -> set[int]:
    """Kill and return the children that belong to none of the `live` procs (pid to mark).

    Their own children are adopted as they die, so call this again when one has been reaped.
    """
    marks = set(live.values())
    others = set(children_of(os.getpid())).difference(live)
    unclaimed = {pid for pid in others if not _belongs(pid, live, marks)}
    return {pid for pid in unclaimed if not _ends_by_itself(pid) and _kill(pid)}


def kill_descendants() -> Iterator[tuple[int, int]]:
    """Kill and reap all of a subreaper's descendants, for a bounded time. Yields as `reap`.

    Descendants at every depth are killed at once: a large process may take longer than that time
    to die, and only then would its children be adopted.
    """
    start, me = time.monotonic(), os.getpid()
    while (spent := time.monotonic() - start) < _KILL_SECONDS:
        if not (family := [pid for pid in _descendants(me) if not _is_shm_manager(pid)]):
            return
        for pid in family:
            if spent > _TRACKER_SECONDS or not _is_resource_tracker(pid):
                _kill(pid)
        time.sleep(_POLL_SECONDS)
        yield from reap()


def kill_strays(sessions: Collection[int], marks: Collection[str]) -> None:
    """Kill the processes of procs whose template has died. Blocks for a bounded time."""
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        strays = [pid for pid in _pids() if _belongs(pid, sessions, marks) and _is_running(pid)]
        if not [pid for pid in strays if not _ends_by_itself(pid) and _kill(pid)]:
            return
        time.sleep(_POLL_SECONDS)


def _belongs(pid: int, sessions: Collection[int], marks: Collection[str]) -> bool:
    with suppress(OSError):
        if os.getsid(pid) in sessions:
            return True
    _, _, rest = (b"\0" + _environment(pid)).partition(f"\0{MARK_VARIABLE}=".encode())
    return os.fsdecode(rest[: len(NO_MARK)]) in marks


def _environment(pid: int) -> bytes:
    deadline = time.monotonic() + _EXEC_SECONDS
    while not (data := _read(pid, "environ")) and _is_in_exec(pid) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return data or _read(pid, "environ")


def _is_in_exec(pid: int) -> bool:
    """Whether a process is in the middle of `exec`, when it shows no arguments or environment."""
    status = _status(pid)
    if not status or status[0] == b"Z" or int(status[6]) & (_PF_EXITING | _PF_KTHREAD):
        return False
    return not _read(pid, "cmdline")


def _ends_by_itself(pid: int) -> bool:
    return _is_resource_tracker(pid) or _is_shm_manager(pid)


def _is_shm_manager(pid: int) -> bool:
    # It counts the users of torch's shared-memory files, and a user crashes if it has gone. That
    # may be another proc, or the script after its job. It exits 2 s after the last one.
    return _read(pid, "cmdline") == b"torch_shm_manager\0"


def _is_resource_tracker(pid: int) -> bool:
    # It exits by itself after its last client, once it has unlinked what they left in /dev/shm.
    return b"\0from multiprocessing.resource_tracker import main;" in _read(pid, "cmdline")


def _descendants(ancestor: int) -> list[int]:
    family = children_of(ancestor)
    for pid in family:
        family += children_of(pid)
    return family


def children_of(parent: int) -> list[int]:
    """Return the pids of a process's children, those that wait to be reaped included."""
    if not os.path.exists("/proc/thread-self/children"):  # It is an option of the kernel's build.
        return [pid for pid in _pids() if _status(pid)[1:2] == [b"%d" % parent]]
    try:
        threads = os.listdir(f"/proc/{parent}/task")
    except OSError:
        return []
    return [int(pid) for each in threads for pid in _read(parent, f"task/{each}/children").split()]


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _is_running(pid: int) -> bool:
    return _status(pid)[:1] not in ([], [b"Z"])


def _status(pid: int) -> list[bytes]:
    """Return the fields of `/proc/PID/stat` after the command's name: state, parent and so on."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return False
    return True
