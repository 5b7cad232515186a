"""Slurm's commands, read through the text formats that all its versions share."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL"}
    | {"OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "SPECIAL_EXIT", "STAGE_OUT", "TIMEOUT", "GONE"}
)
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

    def __str__(self) -> str:
        state = "no longer in the queue" if self.state == "GONE" else self.state
        return state if self.reason == "None" else f"{state} ({self.reason})"


class Submission(NamedTuple):
    """A batch job, or a step of job `job`. Its name is unique, whereas Slurm reuses numbers."""

    job: str
    name: str
    is_step: bool = False
    cluster: str = ""

    def __str__(self) -> str:
        return f"the step in Slurm job {self.job}" if self.is_step else f"Slurm job {self.job}"

    def status(self) -> Status:
        """Ask `squeue`. Raises `SlurmError` if it cannot tell."""
        if self.is_step:
            options = ["--steps", "--format=%i|RUNNING|None|%j"]
        else:
            options = ["--states=all", "--format=%i|%T|%r|%j"]
        rows = self._run_if_known("squeue", "--all", "--noheader", f"--jobs={self.job}", *options)
        ours = [row for row in rows if row.endswith(f"|{self.name}")]
        return Status(*ours[0].removesuffix(f"|{self.name}").split("|", 2)) if ours else Status()

    def cancel(self, *options: str) -> None:
        """Run `scancel` on it, unless it has ended. A step's job is left alone."""
        if not (status := self.status()).ended:
            self._run_if_known("scancel", "--quiet", *options, status.id)

    def node_addresses(self, nodes: Sequence[str]) -> dict[str, str]:
        """Map names to their NodeAddr: a node's name need not be known to any resolver."""
        options = ["--all", "--noheader", "--Node", f"--nodes={','.join(nodes)}", "--format=%N|%o"]
        return dict(row.split("|") for row in self._run("sinfo", *options) if "|" in row)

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
        env = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
        where = [f"--clusters={self.cluster}"] if self.cluster else []
        return run([command[0], *where, *command[1:]], env).splitlines()


def run(command: Sequence[str], env: Mapping[str, str], script: str = "") -> str:
    """Return the output of a Slurm command, or raise `SlurmError` with its error output."""
    try:
        done = subprocess.run(
            command, input=os.fsencode(script), env=env, capture_output=True, start_new_session=True
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} is not on the PATH: is this a Slurm cluster?") from None
    if done.returncode:
        output = os.fsdecode(done.stderr).strip()
        raise SlurmError(output or f"{command[0]} exited with code {done.returncode}")
    return os.fsdecode(done.stdout)


def literal_pattern(path: str) -> str:
    """Escape a path for `--output`, where a backslash anywhere turns the `%` symbols off."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
