"""Runs a trial in namespaces of its own: no network but loopback, and no process outlives it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from benchmarks.systems import SYSTEMS, System

Outcome: TypeAlias = float | Literal["failed", "hung", "not run"]
"""A figure, or why there is none. "not run" follows a failure earlier in the same trial."""

_ROOT = Path(__file__).resolve().parent.parent
_LOG_LINES = 25


def isolated(command: Sequence[str]) -> list[str]:
    """Return a command that runs `command` and ends only after all that it started has ended."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user, "--net", "--pid", "--kill-child", "--mount-proc"]
    # The last `exit` keeps the shell as process 1, where it reaps orphans.
    return [*unshare, "sh", "-c", 'ip link set lo up && "$@"; exit', "sh", *command]


def run_trial(name: str, python: str, cases: Sequence[str], limit: float) -> list[Outcome]:
    """Return an outcome for each case, within `limit` seconds. Prints a failed trial's output."""
    system = SYSTEMS[name]
    with tempfile.TemporaryDirectory(prefix="bench") as scratch:
        figures, log = Path(scratch, "figures"), Path(scratch, "log")
        figures.touch()
        trial = [python, "-m", "benchmarks.trial", name, str(figures), *cases]
        deadline = time.monotonic() + limit
        with log.open("w") as output:
            subprocess.run(
                isolated(["timeout", "--signal=KILL", str(limit), *trial]),
                cwd=_ROOT,
                env=_environment(system, scratch),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                check=False,
            )
        outcomes: list[Outcome] = [float(line) for line in figures.read_text().split()]
        if len(outcomes) < len(cases):
            outcomes.append("hung" if time.monotonic() >= deadline else "failed")
            _report(f"{cases[len(outcomes) - 1]} {outcomes[-1]} on {system.title}", log)
    return outcomes + ["not run"] * (len(cases) - len(outcomes))


def _environment(system: System, scratch: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name != "MESH_TRANSPORT"}
    path = os.pathsep.join(map(str, [_ROOT, _ROOT / "protos"]))
    own = {"PYTHONPATH": path, "TMPDIR": scratch, "XDG_STATE_HOME": scratch}
    return {**inherited, **own, **system.env}


def _report(headline: str, log: Path) -> None:
    tail = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
    print(headline, *tail, sep="\n    ", file=sys.stderr)
