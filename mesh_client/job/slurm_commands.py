"""Slurm's commands, read through the text formats that all its versions share."""

import contextlib
import functools
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mesh_client.job.slurm_sizing import NodeType

_ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL"}
    | {"OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "SPECIAL_EXIT", "STAGE_OUT", "TIMEOUT", "GONE"}
)
_HOLDING_NODES = ("RUNNING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED", "SUSPENDED")
_NODE_TYPE = "--format=%P|%c|%m|%G"
_STEPS = ("--steps", "--format=%i|RUNNING|None|%j")
_JOBS = ("--states=all", "--format=%i|%T|%r|%j")
_FILTERS = ("SQUEUE_", "SCANCEL_", "SINFO_")
"""A user's defaults for these commands could hide the job, or make them ask questions."""


class SlurmError(RuntimeError):
    """Slurm refused a request, or a job failed. The message quotes Slurm's output."""


class Status(NamedTuple):
    """What `squeue` says of a job or step. The state is GONE if it says nothing."""

    id: str = ""
    state: str = "GONE"
    reason: str = "None"

    @property
    def ended(self) -> bool:
        """Whether it will never run again."""
        return self.state in _ENDED

    @property
    def says_why(self) -> bool:
        """Whether it has ended, and its state or its reason gives the cause."""
        return self.ended and (self.state, self.reason) != ("COMPLETING", "None")

    def __str__(self) -> str:
        state = "no longer in the queue" if self.state == "GONE" else self.state
        return state if self.reason == "None" else f"{state} ({self.reason})"


class Submission(NamedTuple):
    """A batch job, or a step of job `job`. Its name is unique, whereas Slurm reuses numbers.

    A host agent that replaces a lost one is a further step, whose name is `name+SUFFIX`.
    """

    job: str
    name: str
    is_step: bool = False
    cluster: str = ""

    def __str__(self) -> str:
        return f"the step in Slurm job {self.job}" if self.is_step else f"Slurm job {self.job}"

    def status(self) -> Status:
        """Ask `squeue`. Raises `SlurmError` if it cannot tell."""
        options = _STEPS if self.is_step else _JOBS
        status = self._best_row(options)
        if status.state == "REVOKED":  # Another cluster of the federation has taken the job.
            return self._best_row(["--federation", *options])
        return status

    def was_preempted(self) -> bool:
        """Whether Slurm has chosen the job to make way for another. Its state shows that later."""
        times = self._squeue("--states=all", "--Format=PreemptTime")
        return any(time.strip() not in ("N/A", "None", "") for time in times)

    def is_own_allocation(self) -> bool:
        """Whether `job` is this user's, and holds nodes in which a step could start."""
        rows = self._squeue("--format=%A|%U|%T") if self.job.isdecimal() else []
        return any(f"{self.job}|{os.getuid()}|{state}" in rows for state in _HOLDING_NODES)

    def job_status(self) -> Status:
        """Return the status of the batch job, or of the job that the step is in."""
        if not self.is_step:
            return self.status()
        rows = [row.split("|", 2) for row in self._squeue("--states=all", "--format=%A|%T|%r")]
        return next((Status(*row) for row in rows if row[0] == self.job), Status())

    def cancel(self, *options: str) -> None:
        """Run `scancel` on it, unless it has ended. A step's job is left alone."""
        for status in self._rows(_STEPS) if self.is_step else [self.status()]:
            if not status.ended:
                self._run_if_known("scancel", "--quiet", *options, status.id)

    def nodes(self) -> list[str]:
        """Return the nodes that the job holds now. Slurm takes a failed one away."""
        compact = [row for row in self._squeue("--format=%N") if row]
        return (
            run(["scontrol", "show", "hostnames", compact[0]], _unfiltered()).split()
            if compact
            else []
        )

    def node_addresses(self, nodes: Sequence[str]) -> dict[str, str]:
        """Map names to their NodeAddr: a node's name need not be known to any resolver.

        A site may deny `sinfo` to its users, and then there are none.
        """
        options = ["--all", "--noheader", "--Node", f"--nodes={','.join(nodes)}", "--format=%N|%o"]
        with contextlib.suppress(SlurmError):
            return dict(row.split("|") for row in self._run("sinfo", *options) if "|" in row)
        return {}

    def _best_row(self, options: Sequence[str]) -> Status:
        """In a federation each cluster has a row, and all but one are revoked sooner or later."""
        found = self._rows(options)
        return min(found, key=lambda each: (each.ended, each.state == "REVOKED"), default=Status())

    def _rows(self, options: Sequence[str]) -> list[Status]:
        ours = re.compile(rf"(.*)\|{re.escape(self.name)}(\+\w+)?")
        matches = filter(None, map(ours.fullmatch, self._squeue(*options)))
        return [Status(*match[1].split("|", 2)) for match in matches]

    def _squeue(self, *options: str) -> list[str]:
        return self._run_if_known("squeue", "--all", "--noheader", f"--jobs={self.job}", *options)

    def _run_if_known(self, *command: str) -> list[str]:
        """Run a command, and return no lines if Slurm no longer knows the job.

        Slurm forgets a job some minutes after its end, and a step while it is being signalled.
        """
        try:
            return self._run(*command)
        except SlurmError as error:
            if "Invalid job id" not in str(error):
                raise
            return []

    def _run(self, *command: str) -> list[str]:
        is_local = self.cluster and "--federation" not in command
        where = [f"--clusters={self.cluster}"] if is_local else []
        return run([command[0], *where, *command[1:]], _unfiltered()).splitlines()


def node_types() -> list[NodeType]:
    """Return the sizes of each partition's nodes, or none if `sinfo` will not tell."""
    with contextlib.suppress(SlurmError):
        table = run(["sinfo", "--all", "--noheader", "--exact", _NODE_TYPE], _unfiltered())
        rows = re.findall(r"^(.+)\|(\d+)\|(\d+)\|(.*)$", table, re.MULTILINE)
        return [NodeType(name, int(cpus), int(memory), gres) for name, cpus, memory, gres in rows]
    return []


@functools.cache
def cluster_name() -> str:
    """Return the name of the cluster that this machine's commands ask."""
    config = run(["scontrol", "show", "config"], _unfiltered())
    match = re.search(r"^ClusterName\s*=\s*(\S+)", config, re.MULTILINE)
    return match[1] if match else ""


def _unfiltered() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}


def run(command: Sequence[str], env: Mapping[str, str], script: str = "") -> str:
    """Return the output of a Slurm command, or raise `SlurmError` with its error output."""
    try:
        done = subprocess.run(
            command, input=os.fsencode(script), env=env, capture_output=True, start_new_session=True
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on the PATH: is this a Slurm cluster?") from None
    except PermissionError:
        raise SlurmError(f"this user may not run {command[0]}") from None
    if done.returncode:
        output = os.fsdecode(done.stderr).strip()
        raise SlurmError(output or f"{command[0]} exited with code {done.returncode}")
    return os.fsdecode(done.stdout)


def literal_pattern(path: str) -> str:
    """Escape a path for `--output`, where a backslash anywhere turns the `%` symbols off."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
