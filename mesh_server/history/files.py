"""Where histories are kept, and whether the job that wrote one still runs."""

import os
import re
import time
from pathlib import Path

from mesh_api.v1.history_pb2 import JOB_OUTCOME_RUNNING, RecordedJob
from mesh_server.model.job_directory import state_directory

SUFFIX = ".sqlite"

_UNHEARD_SECONDS = 120.0  # A live job writes every few seconds. Clocks of machines may differ.


def directory() -> Path:
    """Return the directory of this user's histories. It may not exist."""
    return state_directory()


def path_of(job: str) -> Path:
    """Return where the history of a job is, if it has one."""
    if not re.fullmatch(r"[\w-]{1,64}", job):
        raise LookupError(f"{job!r} is not the id of a job")
    return directory() / f"{job}{SUFFIX}"


def all_files(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """Return the histories in a directory, from the one that was written to last."""
    found = []
    for path in folder.glob(f"*{SUFFIX}"):
        try:
            found.append((path, path.stat()))
        except FileNotFoundError:  # Another job has just pruned it.
            continue
    return sorted(found, key=lambda each: -each[1].st_mtime)


def pid_space() -> str:
    """Return a text that two processes share if a process id means the same to both."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:  # A sandbox hides them, so every job counts as one of another machine.
        return os.urandom(8).hex()


def start_of(pid: int) -> int | None:
    """Return when a process started, in clock ticks since the boot, or None if it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else int(fields[19])


def may_be_running(job: RecordedJob, unheard_seconds: float = _UNHEARD_SECONDS) -> bool:
    """Whether a job runs. One on another machine does until it has not written for that long."""
    if job.outcome != JOB_OUTCOME_RUNNING:
        return False
    if job.pid_space == pid_space():
        return start_of(job.pid) == job.pid_started
    return time.time() - job.updated < unheard_seconds
