"""`mesh run`: runs a torchrun script on a proc mesh, or a Monarch program unchanged."""

import argparse
import os
import sys
from typing import NoReturn

from mesh_client.cli import connect
from mesh_client.cli.launch import flags, hosts, settings, sources
from mesh_client.cli.launch.attempt import Attempt, Plan
from mesh_client.controller import script_report
from mesh_client.controller.controller import shutdown_context
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_server.model.failures import printable


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command(
        "run",
        _run,
        help="run a torchrun script or a Monarch program",
        usage="%(prog)s [OPTIONS] SCRIPT [ARGS]",
        epilog="torchrun's other flags and its PET_* variables are read too.",
        allow_abbrev=False,
    )
    hosts.add_option(parser)
    parser.add_argument("--monarch", action="store_true", help="the script is a Monarch program")
    flags.add_to(parser)
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="what to run"
    )


def _run(options: argparse.Namespace) -> int:
    words: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise ValueError("name a script to run, as in: mesh run --nproc-per-node 4 train.py")
    if options.monarch:
        _exec_monarch_program(options, words)
    given = flags.read(options, os.environ)
    chosen = settings.read(given, words, os.environ, has_hosts=options.hosts is not None)
    if options.hosts is None and chosen.program.kind == "script":
        _require_script(words[0])
    script_report.declared.program = printable(f"mesh run {chosen.program.target}")
    plan = _plan(options, chosen)
    for number in range(chosen.max_restarts + 1):
        outcome = Attempt(plan, number).run()
        if not outcome.may_restart or number == chosen.max_restarts:
            break
        count = f"{number + 1} of {chosen.max_restarts}"
        print(f"mesh: restarting the ranks ({count}): {outcome.report}", file=sys.stderr)
    script_report.declared.exit_status = outcome.status
    if outcome.report:
        shutdown_context().get()  # The ranks' last output comes first.
        print(f"mesh: {outcome.report}", file=sys.stderr)
    return outcome.status


def _plan(options: argparse.Namespace, chosen: settings.Settings) -> Plan:
    log_directory = chosen.output.make_directory(chosen.run_id)
    if not sys.flags.safe_path:
        del sys.path[0]  # Procs get this path, and the ranks must not import from our directory.
    used = _select(hosts.chosen(options), chosen, options.hosts)
    if isinstance(count := chosen.ranks_per_host, str):
        found = used.resources().get().values()
        cores, gpus = [each.cores for each in found], [each.gpus for each in found]
        count = settings.count_ranks(count, cores, gpus)
    directory, program = sources.Directory(os.getcwd()), chosen.program
    if options.hosts is not None:
        directory, program = sources.make_available(used, program)
    return Plan(chosen, used, options.hosts is None, count, directory, program, log_directory)


def _select(found: HostMesh, chosen: settings.Settings, name: str | None) -> HostMesh:
    if found.size() < chosen.fewest_hosts:
        raise ValueError(
            f"--nnodes asks for {chosen.fewest_hosts} hosts, and [hosts.{name}] of mesh.toml has "
            f"{found.size()}; change one of them, or leave out --nnodes"
        )
    return found.slice(hosts=slice(0, min(found.size(), chosen.most_hosts or found.size())))


def _require_script(path: str) -> None:
    if not os.path.exists(path):
        raise FileNotFoundError(f"there is no script {path!r} in {os.getcwd()}")


def _exec_monarch_program(options: argparse.Namespace, words: list[str]) -> NoReturn:
    """Replace this process by a fresh interpreter, so that the program ends as any script does."""
    extra = [each.spelling for name, each in flags.read(options, {}).items() if name != "module"]
    if extra := extra + ["--hosts"] * (options.hosts is not None):
        raise ValueError(f"a Monarch program starts its own procs: leave out {' '.join(extra)}")
    if not options.module:
        _require_script(words[0])
    program = ["-m", *words] if options.module else words
    os.execv(sys.executable, [sys.executable, "-P", "-m", "mesh_client.cli.aliased", *program])
