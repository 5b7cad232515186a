"""`mesh jobs`: lists the user's jobs on this machine, and with `--all` the past ones."""

import argparse
import shlex
import textwrap
import time

import grpc

from mesh_api.v1.history_pb2 import JOB_OUTCOME_RUNNING, RecordedJob
from mesh_api.v1.inspection_pb2 import GetJobRequest, GetJobResponse
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_client.cli import connect, display, past, submitted
from mesh_server.history import files
from mesh_server.history.reader import History, list_jobs
from mesh_server.transport.grpc import rpc

_SILENT_SECONDS = 2.0


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command("jobs", _jobs, help="list your jobs on this machine")
    parser.add_argument("-a", "--all", action="store_true", help="those that have ended too")
    connect.add_job_options(parser, json=True)


def _jobs(options: argparse.Namespace) -> None:
    if options.all:
        _all_jobs(options)
        return
    elsewhere = []
    if options.address or options.job or options.credentials:
        with connect.open_channel(options) as channel:
            jobs = [InspectionStub(channel).GetJob(GetJobRequest(), timeout=connect.ANSWER_SECONDS)]
    else:
        jobs = _local_jobs()
        elsewhere = submitted.unlisted_jobs(jobs)
    if options.json:
        others = [display.plain(job) | {"detail": state} for job, state in elsewhere]
        display.print_json([*map(display.plain, jobs), *others])
    elif jobs or elsewhere:
        head = ["JOB", "PID", "UP", "HOSTS", "PROCS", "ACTORS", "COMMAND"]
        rows = [*map(_row, jobs), *(_submitted_row(*each) for each in elsewhere)]
        print(display.table([head, *rows]))
    else:
        print("no job is running on this machine")


def _all_jobs(options: argparse.Namespace) -> None:
    if options.address or options.credentials:
        raise ValueError("--all reads this machine's histories, so it takes no --address")
    jobs = [History.of(options.job).job()] if options.job else list_jobs()[::-1]
    recorded = {job.id for job in jobs}
    jobs += [_as_recorded(job) for job in _local_jobs() if not (options.job or job.job in recorded)]
    if options.json:
        display.print_json([{"job": job.id} | display.plain(job) for job in jobs])
    elif jobs:
        head = ["JOB", "STATE", "STARTED", "TOOK", "HOSTS", "PROCS", "FAILURES", "PROGRAM"]
        print(display.table([head, *map(_recorded_row, jobs)]))
    else:
        print(f"no job is running on this machine, or has a history in {files.directory()}")


def _as_recorded(job: GetJobResponse) -> RecordedJob:
    """Describe a running job that has no history."""
    now = time.time()
    record = RecordedJob(id=job.job, outcome=JOB_OUTCOME_RUNNING, script_pid=job.pid)
    record.started, record.updated = now - job.seconds, now
    record.hosts, record.procs = job.hosts, job.procs
    return record


def _recorded_row(job: RecordedJob) -> list[str]:
    status = f" ({job.script.exit_status})" if job.script.exit_status else ""
    return [
        job.id,
        past.outcome_word(job) + status,
        display.date(job.started),
        display.duration(job.updated - job.started),
        *map(str, (job.hosts, job.procs, job.failures)),
        (job.script.program or "-") + (" (simulated)" if job.is_simulated else ""),
    ]


def _local_jobs() -> list[GetJobResponse]:
    """Describe each local job, oldest first. If its coordinator is silent, only the id is set."""
    jobs = []
    for job_dir in connect.local_job_directories():
        with rpc.blocking_channel(job_dir.grpc_socket()) as channel:
            try:
                stub = InspectionStub(channel)
                jobs.append(stub.GetJob(GetJobRequest(), timeout=_SILENT_SECONDS))
            except grpc.RpcError as error:
                if error.code() not in connect.JOB_IS_GONE:
                    jobs.append(GetJobResponse(job=job_dir.job))
    return sorted(jobs, key=lambda job: -job.seconds)


def _row(job: GetJobResponse) -> list[str]:
    if not job.pid:
        return [job.job, *"-----", "(not answering)"]
    actors = textwrap.shorten(", ".join(job.actors), 40, placeholder=" ...")
    up, command = display.duration(job.seconds), _command(job)
    return [job.job, str(job.pid), up, str(job.hosts), str(job.procs), actors or "-", command]


def _submitted_row(job: GetJobResponse, state: str) -> list[str]:
    return [job.job, "-", display.duration(job.seconds), *"---", f"{_command(job)} ({state})"]


def _command(job: GetJobResponse) -> str:
    return " ".join(shlex.join(job.command).split())[:120]
