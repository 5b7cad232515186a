"""What `mesh logs`, `status`, `stop` and `jobs` do for a submitted job, beyond any other job."""

import argparse
import contextlib
import sys
import time
from typing import TYPE_CHECKING

from mesh_api.v1.inspection_pb2 import GetJobResponse
from mesh_client.cli import display
from mesh_server.model.submission import submissions_directory

if TYPE_CHECKING:
    from mesh_client.submit.submission import State, Submission


def find(options: argparse.Namespace) -> "Submission | None":
    """Return the submitted job that `--job` names, if it names one."""
    if not options.job or getattr(options, "address", None):
        return None
    from mesh_client.submit.submission import Submission  # It loads every kind of job.

    return Submission.find(options.job)


def print_output(submission: "Submission", *, follow: bool) -> None:
    """Copy the script's output to stdout, byte for byte."""
    for data in submission.output(follow=follow):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def print_state(submission: "Submission", options: argparse.Namespace) -> "State":
    """Say what the job is doing, and return that.

    With `--watch`, a job that has no mesh yet is waited for.
    """
    if options.watch:
        submission.wait_until(lambda state: state.has_coordinator)
    state = submission.settled_state()
    if state.is_unreachable:
        raise ConnectionError(f"job {submission.job} {state.summary}")
    if options.json and not state.has_coordinator:
        word = "ended" if state.outcome else "queued" if state.is_queued else "running"
        status = state.outcome.status if state.outcome else None
        facts = {"state": word, "detail": state.summary, "exit_status": status}
        display.print_json({"job": submission.job, "hosts": [], **facts})
    elif not options.json:
        print(f"job {submission.job} {state.summary}", flush=True)
        if state.access and state.access.token:
            print(f"--address {state.access.address} --credentials {submission.directory}")
    return state


def unlisted_jobs(listed: list[GetJobResponse]) -> list[tuple[GetJobResponse, str]]:
    """Describe the submitted jobs that have not ended and are not in `listed`, with a state."""
    if not submissions_directory().exists():
        return []
    from mesh_client.submit.submission import Submission

    found = []
    for each in Submission.all():
        if any(job.job.startswith(each.job) for job in listed):
            continue
        summary = "cannot be queried"
        with contextlib.suppress(OSError, ValueError, LookupError, RuntimeError):
            if (state := each.state()).outcome:
                continue
            summary = state.summary
        command = [word.encode(errors="replace").decode() for word in each.command]
        job = GetJobResponse(job=each.job, command=command, seconds=time.time() - each.submitted)
        found.append((job, summary.removeprefix("is ") + f" [{each.hosts}]" * bool(each.hosts)))
    return found
