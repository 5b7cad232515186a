"""`mesh submit`, which starts a script detached, and `mesh wait`, which gives its exit status."""

import argparse
import os
import signal
import sys

from mesh_client.cli import connect, submitted
from mesh_client.cli.launch import hosts, sources
from mesh_client.cli.launch.program import Program
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_server.host.processes import signals


def add_commands(add_command: connect.AddCommand) -> None:
    submit = add_command(
        "submit",
        _submit,
        help="start a script that outlives the terminal, and print its job's id",
        usage="%(prog)s [--hosts NAME] [-m] SCRIPT [ARGS]",
        allow_abbrev=False,
    )
    hosts.add_option(submit)
    submit.add_argument("-m", "--module", action="store_true", help="SCRIPT names a module")
    submit.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="what to run"
    )
    wait = add_command("wait", _wait, help="wait for a submitted script, and exit as it did")
    wait.add_argument("--job", metavar="ID", required=True, help="what `mesh submit` printed")


def _submit(options: argparse.Namespace) -> None:
    from mesh_client.submit.starting import Launch, submit  # Late, so others start faster.

    words: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise ValueError("name a script to run, as in: mesh submit train.py --epochs 3")
    if not (options.module or os.path.exists(words[0])):
        raise FileNotFoundError(f"there is no script {words[0]!r} in {os.getcwd()}")
    program = Program("module" if options.module else "script", words[0], words[1:])

    def send(to: HostMesh) -> Launch:
        directory, there = sources.make_available(to, program)
        return Launch(_arguments(there), directory.path, directory.is_mirrored)

    if not sys.flags.safe_path:
        del sys.path[0]  # Host agents get this path, and the script must not import from it.
    for number in signals.ENDING:  # Hosts that have no script yet are given back on the way out.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    print(submit(Launch(_arguments(program), os.getcwd()), options.hosts, send).job)


def _arguments(program: Program) -> list[str]:
    if program.kind == "module":
        return ["-m", program.target, *program.arguments]
    looks_like_option = program.target.startswith("-")
    return [os.path.join("." * looks_like_option, program.target), *program.arguments]


def _wait(options: argparse.Namespace) -> int:
    if (submission := submitted.find(options)) is None:
        raise LookupError(f"no job {options.job} was submitted from here; `mesh jobs` lists yours")
    outcome = submission.wait()
    if outcome.status:
        print(f"mesh: job {submission.job} {outcome.summary}", file=sys.stderr)
    return outcome.status
