"""Reads the command line, and reports a command's error in one line."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import grpc

from mesh_client.cli import (
    call,
    dashboard,
    debug,
    doctor,
    events,
    hosts,
    jobs,
    logs,
    stacks,
    status,
    stop,
    submit,
)
from mesh_client.cli.launch import execute, run


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    parser = argparse.ArgumentParser(prog="mesh", description="Run and inspect actormesh jobs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: object, **details: Any) -> argparse.ArgumentParser:
        command = commands.add_parser(name, **details)
        command.set_defaults(run=run)
        return command

    for group in (
        run,
        submit,
        execute,
        jobs,
        doctor,
        dashboard,
        status,
        stacks,
        logs,
        events,
        call,
        debug,
        stop,
        hosts,
    ):
        group.add_commands(add_command)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A job's text need not fit this terminal.
        sys.stdout.reconfigure(errors="replace")
    try:
        return int(options.run(options) or 0)
    except BrokenPipeError:  # As with `mesh logs | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OSError, ValueError, LookupError, RuntimeError) as error:
        print(f"mesh: {error}", file=sys.stderr)
        return 1
    except grpc.RpcError as error:
        print(f"mesh: {_explain(error, options)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _explain(error: grpc.RpcError, options: argparse.Namespace) -> str:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer came before the deadline"
    if error.code() != grpc.StatusCode.UNAVAILABLE:
        return error.details() or error.code().name
    if not (address := getattr(options, "address", None)):
        return f"cannot reach the job: {error.details()}"
    hint = "" if options.credentials else "; an agent that has credentials needs --credentials"
    return f"cannot reach the job through {address}: {error.details()}{hint}"
