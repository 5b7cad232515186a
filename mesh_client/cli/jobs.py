"""`mesh jobs`: lists the user's jobs on this machine."""

import argparse
import shlex
import textwrap

import grpc

from mesh_api.v1.inspection_pb2 import GetJobRequest, GetJobResponse
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_client.cli import connect, display
from mesh_server.transport.grpc import rpc

_SILENT_SECONDS = 2.0


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command("jobs", _jobs, help="list your jobs on this machine")
    connect.add_job_options(parser, json=True)


def _jobs(options: argparse.Namespace) -> None:
    if options.address or options.job or options.credentials:
        with connect.open_channel(options) as channel:
            jobs = [InspectionStub(channel).GetJob(GetJobRequest(), timeout=connect.ANSWER_SECONDS)]
    else:
        jobs = _local_jobs()
    if options.json:
        display.print_json(list(map(display.plain, jobs)))
    elif jobs:
        head = ["JOB", "PID", "UP", "HOSTS", "PROCS", "ACTORS", "COMMAND"]
        print(display.table([head, *map(_row, jobs)]))
    else:
        print("no job is running on this machine")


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
    command = " ".join(shlex.join(job.command).split())[:120]
    up = display.duration(job.seconds)
    return [job.job, str(job.pid), up, str(job.hosts), str(job.procs), actors or "-", command]
