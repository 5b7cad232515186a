"""`mesh run`: runs a torchrun script on a proc mesh, or a Monarch program unchanged."""

import argparse
import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, TypeVar

from mesh_client.actors.actor import Actor, endpoint
from mesh_client.cli import connect
from mesh_client.errors import ActorError, SupervisionError
from mesh_client.meshes.context import this_host
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_client.spmd import setup_torch_elastic_env
from mesh_server.host.processes import signals
from mesh_server.host.processes.run_main import run_as_main

A = TypeVar("A", bound=Actor)


class ScriptRank(Actor):
    """One rank of a torchrun script."""

    @endpoint
    def run(self, directory: Path, program: list[str]) -> None:
        """Run the program, in `directory` if this host has it. An exit with a status raises."""
        if directory.is_dir():
            os.chdir(directory)
        run_as_main(program)

    @endpoint
    def join(self) -> None:
        """Return once the program has ended."""


class Signaller(Actor):
    """Passes the launcher's signals to its proc."""

    @endpoint
    def send(self, number: int) -> None:
        """Signal this process."""
        os.kill(os.getpid(), number)


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command(
        "run", _run, help="run a torchrun script or a Monarch program", allow_abbrev=False
    )
    parser.add_argument(
        "--nproc-per-node", "--nproc_per_node", type=int, metavar="N", help="ranks on each host"
    )
    parser.add_argument("--hosts", metavar="NAME", help="hosts of mesh.toml (default: this one)")
    parser.add_argument("--monarch", action="store_true", help="the script is a Monarch program")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT names a module")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="what to run"
    )


def _run(options: argparse.Namespace) -> int:
    program = _program(options)
    if options.monarch:
        if options.hosts is not None or options.nproc_per_node is not None:
            raise ValueError(
                "a Monarch program starts its own procs: leave out --hosts and --nproc-per-node"
            )
        _exec_monarch_program(program)
    count = 1 if options.nproc_per_node is None else options.nproc_per_node
    if count < 1:
        raise ValueError(f"--nproc-per-node must be at least 1, not {count}")
    if options.hosts is None:
        hosts = this_host()
    else:
        from mesh_client.job import hosts_from_config  # Late, so that other commands start faster.

        hosts = hosts_from_config(options.hosts)
    try:
        _run_ranks(hosts, count, program)
    except (ActorError, SupervisionError) as error:
        return _report(error)
    return 0


def _program(options: argparse.Namespace) -> list[str]:
    program: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise ValueError("name a script to run, as in: mesh run --nproc-per-node 4 train.py")
    if options.module:
        return ["-m", *program]
    if options.hosts is None and not os.path.exists(program[0]):
        raise FileNotFoundError(f"there is no script {program[0]!r} in {os.getcwd()}")
    return program


def _exec_monarch_program(program: list[str]) -> NoReturn:
    """Replace this process by a fresh interpreter, so that the program ends as any script does."""
    os.execv(sys.executable, [sys.executable, "-P", "-m", "mesh_client.cli.aliased", *program])


def _run_ranks(hosts: HostMesh, count: int, program: list[str]) -> None:
    # The call reports a failure, so the callback only keeps it from being reported twice.
    with hosts.spawn_procs({"gpus": count}, name="ranks", on_failure=lambda _: True) as procs:
        ranks = procs.spawn("script", ScriptRank)  # The first actor gets the main thread.
        setup_torch_elastic_env(procs)
        signallers = procs.spawn("_signals", Signaller)
        with _forwarding_signals(ranks, signallers):
            ranks.run.call(Path.cwd(), program).get()


@contextlib.contextmanager
def _forwarding_signals(ranks: ScriptRank, signallers: Signaller) -> Iterator[None]:
    """Pass signals to the ranks, as torchrun does. After one that ends them, wait, and exit."""
    ending: list[int] = []

    def forward(number: int, frame: object) -> None:
        for signaller in _each_rank(signallers):
            with contextlib.suppress(SupervisionError):
                signaller.send.broadcast(number)
        if number not in signals.WARNING and (not ending or number == signal.SIGINT):
            ending.append(number)
            raise SystemExit(128 + number)

    numbers = *signals.ENDING, *signals.WARNING, signal.SIGINT
    taken = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in taken}
    try:
        yield
    finally:
        deadline = time.monotonic() + signals.GONE_SECONDS
        for rank in _each_rank(ranks) if ending else ():
            with contextlib.suppress(SupervisionError, TimeoutError):
                rank.join.call_one().get(max(0, deadline - time.monotonic()))
        for number, handler in previous.items():
            signal.signal(number, handler)


def _each_rank(actors: A) -> list[A]:
    flat = actors.flatten("rank")
    return [flat.slice(rank=rank) for rank in range(flat.size())]


def _report(error: ActorError | SupervisionError) -> int:
    """Say why the program failed, and return the status that `python` would have."""
    if isinstance(error, ActorError) and isinstance(error.exception, SystemExit):
        code = error.exception.code
        status, detail = (code, "") if isinstance(code, int) else (1, f": {code}")
        print(f"mesh: rank {error.rank} exited with status {status}{detail}", file=sys.stderr)
        return status
    print(f"mesh: {error}", file=sys.stderr)
    return 1
