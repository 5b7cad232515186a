"""`mesh debug`: runs the debugger's console against a job."""

import argparse
import math
import os
import socket

from mesh_client.cli.connect import AddCommand, add_job_options, open_channel
from mesh_server.model.address import Address
from mesh_server.transport.grpc import tcp


def add_commands(add_command: AddCommand) -> None:
    debug = add_command("debug", _debug, help="attach to actors that are paused at a breakpoint")
    add_job_options(debug)
    debug.add_argument(
        "--editor",
        action="store_true",
        help="attach VS Code or another DAP client to one rank, in place of the console",
    )
    debug.add_argument(
        "actor", nargs="?", metavar="ACTOR", help="with --editor; by default, the first paused"
    )
    debug.add_argument("rank", nargs="?", type=int, metavar="RANK", help="likewise")
    debug.add_argument(
        "--port", type=_port, help="the loopback port for --editor; by default, a free one"
    )
    debug.add_argument(
        "--timeout",
        type=float,
        default=10,
        metavar="SECONDS",
        help="how long `cast` and piped input wait for code that runs (10; 0 for no limit)",
    )


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _is_ours(connection: socket.socket) -> bool:
    caller, port = Address(*connection.getpeername()), connection.getsockname()[1]
    return tcp.local_user(caller, port) == os.geteuid()


def _debug(options: argparse.Namespace) -> int:
    if not 0 <= options.timeout < math.inf:
        raise ValueError(f"--timeout must be zero or more seconds, not {options.timeout}")
    if not options.editor and (options.actor, options.port) != (None, None):
        raise ValueError("ACTOR, RANK and --port need --editor; in the console, use `attach`")
    from debugger import console, editor_port  # Imported late, so that other commands start faster.

    with open_channel(options) as channel:
        if options.editor:
            return editor_port.run(
                channel, options.actor, options.rank, options.port or 0, _is_ours
            )
        return console.run(channel, options.timeout)
