"""Reads the command line, and reports a command's error in one line."""

import argparse
import os
import sys
from collections.abc import Sequence

import grpc

from mesh_client.cli import call, debug, events, hosts, jobs, logs, stacks, status, stop


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    parser = argparse.ArgumentParser(prog="mesh", description="Run and inspect actormesh jobs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for group in (jobs, status, stacks, logs, events, call, debug, stop, hosts):
        group.add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options) or 0)
    except BrokenPipeError:  # As with `mesh logs | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OSError, ValueError, LookupError, RuntimeError) as error:
        print(f"mesh: {error}", file=sys.stderr)
        return 1
    except grpc.RpcError as error:
        print(f"mesh: {error.details()}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
