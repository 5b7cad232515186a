"""Finds the job that a command is about, and opens a channel to its coordinator."""

import argparse
import errno
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from mesh_server.model.address import Address
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.job_directory import JobDirectory, runtime_parent
from mesh_server.transport.grpc import rpc, tcp
from mesh_server.transport.grpc.credentials import Credentials, access_to

AddCommand = Callable[..., argparse.ArgumentParser]
"""`add_command(name, run, help=...)` adds a subcommand, which calls `run(options)`."""

ANSWER_SECONDS = 10.0
"""How long a command waits for a coordinator to answer a question."""

JOB_IS_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.CANCELLED)
"""What a call to a job that has ended fails with, locally or through a host agent."""


class NotRunningError(LookupError):
    """The job that a command is about is not running, as far as this machine knows."""


def add_job_options(
    parser: argparse.ArgumentParser, *, json: bool = False, past: bool = False
) -> None:
    """Add the options that `open_channel` reads.

    With `json` the command can print that, and with `past` it can read a job's history.
    """
    which = parser.add_mutually_exclusive_group()
    when = "one of several, or one that has ended" if past else "needed only if several are running"
    which.add_argument("--job", metavar="ID", help=f"the job: {when}")
    if past:
        which.add_argument("--last", action="store_true", help="the job that started last")
    parser.add_argument("--address", metavar="ADDR", help="reach the job through a host agent")
    parser.add_argument("--credentials", metavar="DIR", help="those of that agent")
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")


def seconds(text: str) -> float:
    """Read an option that is a length of time."""
    if not 0 < (value := float(text)) < 1e9:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return value


def local_job_directories() -> list[JobDirectory]:
    """Return one job directory for each of this user's jobs that is running on this machine."""
    found: dict[str, JobDirectory] = {}
    for directory in sorted(runtime_parent().glob("actormesh-*-*")):
        job_dir = JobDirectory(directory.name.split("-")[1], directory, unix_links=False)
        # Prefer the coordinator's directory to a host agent's: it answers even if that is frozen.
        is_better = job_dir.job not in found or os.path.exists(job_dir.grpc_socket(CONTROLLER))
        if is_better and _is_ours(directory) and _is_listening(job_dir.grpc_socket()):
            found[job_dir.job] = job_dir
    return list(found.values())


def open_channel(options: argparse.Namespace) -> grpc.Channel:
    """Return a blocking channel on which the coordinator's services answer."""
    if options.address:
        credentials = Credentials.load(options.credentials) if options.credentials else None
        access = access_to(Address.parse(options.address), credentials)
        interceptor = _MetadataInterceptor(tcp.metadata(access, job=options.job or ""))
        return grpc.intercept_channel(tcp.blocking_channel(access), interceptor)
    if options.credentials:
        raise ValueError("--credentials needs --address")
    running = local_job_directories()
    chosen = [job_dir for job_dir in running if options.job in (None, job_dir.job)]
    if len(chosen) == 1:
        return rpc.blocking_channel(chosen[0].grpc_socket())
    ids = ", ".join(job_dir.job for job_dir in running)
    if chosen:
        raise LookupError(f"several jobs are running; choose with --job: {ids}")
    if running:
        raise NotRunningError(f"no job {options.job} is running; choose with --job: {ids}")
    hint = ", and --last one that has ended" if "last" in options and not options.job else ""
    raise NotRunningError(
        f"no job is running on this machine; --address reaches one elsewhere{hint}"
    )


def _is_ours(directory: Path) -> bool:
    try:
        return directory.lstat().st_uid == os.getuid()
    except FileNotFoundError:
        return False


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # The backlog of a frozen server fills up.
        return probe.connect_ex(path) in (0, errno.EAGAIN)


class _MetadataInterceptor(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Adds the token and the job's id to the metadata of every call."""

    def __init__(self, metadata: tuple[tuple[str, str], ...]) -> None:
        self._metadata = metadata

    def _add_metadata(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return continuation(client_call_details._replace(metadata=self._metadata), request)

    intercept_unary_unary = intercept_unary_stream = _add_metadata
    intercept_stream_stream = _add_metadata  # type: ignore[assignment]
