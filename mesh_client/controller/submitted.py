"""Gives the job of a submitted script the id that `mesh submit` has printed."""

import itertools
import os
from pathlib import Path

from mesh_server.model.job_directory import JobDirectory
from mesh_server.model.submission import SUBMITTED_VARIABLE

_numbers = itertools.count(1)


def is_submitted() -> bool:
    """Whether this process is a submitted script, and not merely a descendant of one."""
    return os.environ.get(SUBMITTED_VARIABLE, "").partition(":")[0] == str(os.getppid())


def new_job_id() -> str:
    """Return the id for a new job. A submitted script's later jobs add their number to the id."""
    if not is_submitted():
        return os.urandom(4).hex()
    job, number = os.environ[SUBMITTED_VARIABLE].split(":")[1], next(_numbers)
    return job if number == 1 else f"{job}x{number}"


def announce(job_dir: JobDirectory) -> None:
    """Show the host agent that runs this script, if one does, where its job now listens."""
    if is_submitted():
        link = Path(os.environ[SUBMITTED_VARIABLE].split(":", 2)[2])
        link.unlink(missing_ok=True)
        link.symlink_to(job_dir.path)
