"""`mesh debug`: runs the debugger's console against a job."""

import argparse
import math

from mesh_client.cli.connect import AddCommand, add_job_options, open_channel


def add_commands(add_command: AddCommand) -> None:
    debug = add_command("debug", _debug, help="attach to actors that are paused at a breakpoint")
    add_job_options(debug)
    debug.add_argument(
        "--timeout",
        type=float,
        default=10,
        metavar="SECONDS",
        help="how long `cast` and piped input wait for code that runs (10; 0 for no limit)",
    )


def _debug(options: argparse.Namespace) -> int:
    if not 0 <= options.timeout < math.inf:
        raise ValueError(f"--timeout must be zero or more seconds, not {options.timeout}")
    from debugger import console  # Imported late, so that other commands start faster.

    with open_channel(options) as channel:
        return console.run(channel, options.timeout)
