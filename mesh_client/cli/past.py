"""Finds the history of the job that a command is about, and describes that job."""

import argparse
import time
from collections.abc import Iterator

from mesh_api.v1.history_pb2 import JOB_OUTCOME_RUNNING, JobOutcome, RecordedJob
from mesh_api.v1.inspection_pb2 import GetJobRequest
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_client.cli import connect, display
from mesh_server.history import files
from mesh_server.history.reader import History, HistoryError

_POLL_SECONDS = 0.25
_FIRST_WRITE_SECONDS = 5.0


def ended_history(options: argparse.Namespace) -> History | None:
    """Return the history to read in place of asking the job, or None if the job can be reached.

    That is so for a job that has ended, and for one on another machine that shares this home.
    """
    resolve_last(options)
    if options.job and not options.address:
        try:
            connect.open_channel(options).close()
        except connect.NotRunningError as error:
            try:
                return History.of(options.job)
            except LookupError:
                raise LookupError(f"{error}; nor has it a history in {files.directory()}") from None
    return None


def history_of(options: argparse.Namespace) -> History:
    """Return the history of the chosen job. Unless one is running, that is by default the last."""
    if not (options.job or options.address or connect.local_job_directories()):
        options.last = True
    return ended_history(options) or _history_of_live_job(options)


def readings(history: History, *, follow: bool, seconds: float = _POLL_SECONDS) -> Iterator[None]:
    """Yield once or, with `follow`, again and again, for the last time after the job's end."""
    while follow and history.job().outcome == JOB_OUTCOME_RUNNING:
        yield
        time.sleep(seconds)
    yield


def outcome_word(job: RecordedJob) -> str:
    """Return "running", "finished", "failed" or "killed"."""
    return display.enum_word(JobOutcome.Name(job.outcome))


def heading(job: RecordedJob) -> str:
    """Return a line that says which job this is, and how it has ended."""
    name, took = f"job {job.id} ({job.script.program or 'python'})", job.updated - job.started
    if job.outcome == JOB_OUTCOME_RUNNING:
        return f"{name} has run for {display.duration(took)} on {job.machine}"
    word = outcome_word(job).replace("killed", "was killed")
    status = f" with status {job.script.exit_status}" if job.script.exit_status else ""
    return f"{name} {word}{status} at {display.date(job.updated)}, after {display.duration(took)}"


def resolve_last(options: argparse.Namespace) -> None:
    """Turn `--last` into the id of that job."""
    if options.last and not options.job:
        if options.address:
            raise ValueError("--last reads this machine's histories, so it takes no --address")
        options.job = History.last().job().id


def _history_of_live_job(options: argparse.Namespace) -> History:
    deadline = time.monotonic() + _FIRST_WRITE_SECONDS
    job = options.job or _only_local_job(options)
    while True:
        if job and (history := _if_readable(job)):  # Even a frozen coordinator has one.
            return history
        with connect.open_channel(options) as channel:
            live = InspectionStub(channel).GetJob(GetJobRequest(), timeout=connect.ANSWER_SECONDS)
        if live.history_problem:
            raise LookupError(f"job {live.job} has no history: {live.history_problem}")
        if time.monotonic() > deadline:
            raise LookupError(
                f"job {live.job} has no history in {files.directory()}; run this on the machine "
                "of its script, with the same XDG_STATE_HOME"
            )
        time.sleep(_POLL_SECONDS if job else 0)
        job = live.job


def _only_local_job(options: argparse.Namespace) -> str | None:
    running = [] if options.address else connect.local_job_directories()
    return running[0].job if len(running) == 1 else None


def _if_readable(job: str) -> History | None:
    try:
        (history := History.of(job)).job()
    except (LookupError, HistoryError):
        return None
    return history
