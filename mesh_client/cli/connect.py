"""Finds the job that a command is about, and opens a channel to its coordinator."""

import argparse
from collections.abc import Callable

import grpc

from mesh_client.guest import lookup
from mesh_client.guest.lookup import NotRunningError as NotRunningError
from mesh_client.guest.lookup import local_job_directories as local_job_directories

AddCommand = Callable[..., argparse.ArgumentParser]
"""`add_command(name, run, help=...)` adds a subcommand, which calls `run(options)`."""

ANSWER_SECONDS = 10.0
"""How long a command waits for a coordinator to answer a question."""

JOB_IS_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.CANCELLED)
"""What a call to a job that has ended fails with, locally or through a host agent."""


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


def open_channel(options: argparse.Namespace) -> grpc.Channel:
    """Return a blocking channel on which the coordinator's services answer."""
    if options.credentials and not options.address:
        raise ValueError("--credentials needs --address")
    hint = ", and --last one that has ended" if "last" in options and not options.job else ""
    hints = lookup.Hints("choose with --job", f"--address reaches one elsewhere{hint}")
    place = lookup.find_job(options.job, options.address, options.credentials, hints)
    return lookup.open_channel(place)
