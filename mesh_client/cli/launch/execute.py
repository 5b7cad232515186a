"""`mesh exec`: runs a command once on each host, and shows equal results once."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, NamedTuple

from mesh_client.actors.actor import Actor, endpoint
from mesh_client.cli import connect
from mesh_client.cli.launch import hosts
from mesh_client.cli.launch.sources import Directory
from mesh_client.errors import SupervisionError
from mesh_server.host.processes.exit_messages import describe_exit
from mesh_server.model.failures import name_places, rank_ranges
from mesh_server.model.limits import MIB

_KEPT_BYTES = 16 * MIB
_CANNOT_RUN, _NOT_FOUND = 126, 127  # A shell's statuses.


class _Result(NamedTuple):
    code: int
    """The exit status, or minus the signal that killed the command."""
    stdout: bytes
    stderr: bytes


class _Shell(Actor):
    @endpoint
    def run(self, directory: Directory, command: Sequence[str]) -> tuple[str, _Result]:
        directory.enter()
        # With pipes, a child that the command leaves in the background would hold up the result.
        with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            try:
                code = subprocess.call(command, stdout=out, stderr=err)
            except OSError as error:
                code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
                err.write(f"cannot run {command[0]!r}: {error.strerror}\n".encode())
            return socket.gethostname(), _Result(code, _end_of(out), _end_of(err))


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command(
        "exec",
        _exec,
        help="run a command once on each host",
        usage="%(prog)s [--hosts NAME] -- COMMAND [ARGS]",
        allow_abbrev=False,
    )
    hosts.add_option(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to run")


def _exec(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ValueError("name a command to run, as in: mesh exec --hosts trainers -- nvidia-smi")
    chosen, alike = hosts.chosen(options), dict[_Result, dict[int, str]]()
    # One mesh for each host, so that a host which is lost costs only its own result.
    meshes = [
        chosen.slice(hosts=index).spawn_procs(name="exec", on_failure=lambda _: True)
        for index in range(chosen.size())
    ]
    directory = Directory(os.getcwd())
    calls = [procs.spawn("exec", _Shell).run.call_one(directory, command) for procs in meshes]
    for index, call in enumerate(calls):
        try:
            name, result = call.get()
        except SupervisionError as error:
            name, result = "", _Result(1, b"", f"{error}\n".encode())
        alike.setdefault(result, {})[index] = name
    for result, names in alike.items():
        _show(result, names, has_heading=len(calls) > 1)
    return max(128 - result.code if result.code < 0 else result.code for result in alike)


def _show(result: _Result, names: dict[int, str], *, has_heading: bool) -> None:
    """Print one result. The heading goes to stderr, so that stdout has only the command's own."""
    if has_heading:
        where = f"host{'s' * (len(names) > 1)} {rank_ranges(names)}{name_places([*names.values()])}"
        ending = f" {describe_exit(result.code)}" if result.code else ""
        print(f"== {where}{ending}", file=sys.stderr, flush=True)
    for stream, data in (sys.stdout, result.stdout), (sys.stderr, result.stderr):
        is_unfinished = has_heading and data[-1:] not in b"\n"
        stream.buffer.write(data + b"\n" * is_unfinished)
        stream.flush()


def _end_of(file: IO[bytes]) -> bytes:
    skipped = max(0, file.seek(0, os.SEEK_END) - _KEPT_BYTES)
    file.seek(skipped)
    notice = f"[actormesh] skipped the first {skipped} bytes\n".encode() if skipped else b""
    return notice + file.read(_KEPT_BYTES)
