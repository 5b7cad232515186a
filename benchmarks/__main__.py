"""Measures actormesh beside Monarch and Ray, and prints a Markdown table of medians.

The exit status is 1 if a trial of actormesh failed or hung. A missed target is only reported.
"""

import argparse
import compileall
import importlib.util
import itertools
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases import CASES, TRIALS
from benchmarks.report import figure, table
from benchmarks.sandbox import Outcome, isolated, run_trial
from benchmarks.systems import SYSTEMS

Outcomes = dict[str, dict[str, list[Outcome]]]
"""By case and then by system, an outcome for each round."""


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not an executable")
    return os.path.abspath(path)  # Resolving the link would leave the virtual environment.


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--peers-python", type=_program, metavar="PATH", help="has requirements.txt installed")
    add("--only", nargs="+", choices=CASES, default=CASES, metavar="CASE", help="of %(choices)s")
    add("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help="default: all")
    add("--rounds", type=_positive, default=3, metavar="N", help="default: %(default)s")
    add("--limit", type=_positive, default=180, metavar="SECONDS", help="when a trial has hung")
    add("--json", type=Path, metavar="FILE", help="also write every round's figures there")
    add("--chart", type=Path, metavar="FILE", help="draw them as SVG; needs --json and the peers")
    options = parser.parse_args()
    if not options.peers_python and any(SYSTEMS[name].is_peer for name in options.systems):
        parser.error("give --peers-python, or leave the peers out with --systems actormesh")
    if options.chart and not (options.json and options.peers_python):
        parser.error("--chart needs --json and --peers-python")
    for path in filter(None, [options.json, options.chart]):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: {path.parent} is not a directory")
    return options


def _require_isolation() -> None:
    try:
        subprocess.run(isolated(["timeout", "10", "true"]), check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"trials need unshare, ip and timeout, and root or user namespaces: {error}")


def _schedule(options: argparse.Namespace) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each trial's round, system and cases. Systems alternate, and take turns to lead."""
    systems = list(dict.fromkeys(options.systems))
    for number, cases in itertools.product(range(options.rounds), TRIALS.values()):
        lead = number % len(systems)
        for system in systems[lead:] + systems[:lead]:
            names = [each.name for each in cases if each.runs_on(system)]
            if wanted := [name for name in names if name in options.only]:
                yield number + 1, system, wanted


def _measure(options: argparse.Namespace) -> Outcomes:
    outcomes: Outcomes = {name: {} for name in CASES if name in options.only}
    for number, name, cases in _schedule(options):
        start = time.monotonic()
        python = options.peers_python if SYSTEMS[name].is_peer else sys.executable
        trial = run_trial(name, python, cases, options.limit)
        print(f"round {number}, {name}, {time.monotonic() - start:.0f} s:", file=sys.stderr)
        for case, each in zip(cases, trial, strict=True):
            outcomes[case].setdefault(name, []).append(each)
            print(f"  {case}: {figure(case, each)}", file=sys.stderr)
    return outcomes


def _ours_all_ran(outcomes: Outcomes) -> bool:
    return not any(
        isinstance(outcome, str)
        for name, by_system in outcomes.items()
        for system in CASES[name].targets
        for outcome in by_system.get(system, [])
    )


def _compile_ours() -> None:
    """pip compiled the peers as it installed them, and does not do that for a checkout."""
    for name in ("mesh_client", "mesh_server", "mesh_api"):
        spec = importlib.util.find_spec(name)
        for directory in spec.submodule_search_locations or () if spec else ():
            compileall.compile_dir(directory, quiet=1)


def main() -> int:
    """Run the benchmarks that the command line asks for, and return the exit status."""
    options = _parse_options()
    _require_isolation()
    _compile_ours()
    outcomes = _measure(options)
    machine = f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}"
    print(f"{table(outcomes)}\n\nRounds: {options.rounds}. Machine: {machine}.")
    if options.json:
        units = {name: CASES[name].unit for name in outcomes}
        document = {"machine": machine, "units": units, "outcomes": outcomes}
        options.json.write_text(json.dumps(document, indent=2) + "\n")
    if options.chart:
        draw = [options.peers_python, "-m", "benchmarks.chart", options.json, options.chart]
        subprocess.run(draw, check=True)
    return 0 if _ours_all_ran(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
