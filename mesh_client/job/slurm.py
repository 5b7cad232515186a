"""The job whose hosts are nodes of a Slurm cluster."""

import contextlib
import functools
import os
import secrets
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mesh_client.job.base import JobTrait
from mesh_client.job.checks import checked_strings
from mesh_client.job.host_agent_process import agent_environment
from mesh_client.job.polling import Poller, await_verdict, notify
from mesh_client.job.slurm_commands import SlurmError, Submission, literal_pattern, node_types, run
from mesh_client.job.slurm_sizing import default_options
from mesh_client.meshes.launch_options import WORKER_MODULE
from mesh_server.host.processes.roots import boot_command, find_roots
from mesh_server.host.processes.signals import GONE_SECONDS
from mesh_server.model.address import Address
from mesh_server.model.limits import LEASE_SECONDS

_AGENT_MODULE = "mesh_client.job.slurm_agent"
_LOG_LINES = 20
_new_poller = functools.partial(Poller, growth=1.1, longest=10.0)
"""A whole cluster shares Slurm's controller, so a delay is a tenth of the time waited so far."""

_CLIENT_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class SlurmJob(JobTrait):
    """A job that runs a host agent on a Slurm node for each host.

    It submits a batch job. Inside an allocation it starts a step there instead, and ignores the
    options for `sbatch`. The nodes must see the saved job's directory and `python_exe`.

    Args:
        meshes: The number of hosts in each host mesh, by the mesh's name.
        partition, gpus_per_node, cpus_per_task, mem, account, qos, exclusive: The options of
            `sbatch` with these names. Without `cpus_per_task` and `mem`, a job gets the share of a
            node that goes with its GPUs, or else whole nodes, unless `exclusive` is False.
        time_limit: The `--time` of `sbatch`.
        slurm_args: More arguments for `sbatch`, which follow those above.
        job_name: The start of the job's name in Slurm. A random suffix is added.
        python_exe: The interpreter on the nodes. The default is this one.
        use_allocation: False submits a batch job even from inside an allocation.
        lease: Seconds that a host may be silent before it counts as lost.

    Example:
        hosts = SlurmJob({"trainers": 2}, gpus_per_node=8, time_limit="2:00:00").state().trainers
    """

    kind = "slurm"
    _has_scheduler = True
    _not_in_identity = ("exclusive",)  # A running job serves, whichever defaults it was given.

    def __init__(
        self,
        meshes: Mapping[str, int],
        *,
        partition: str | None = None,
        time_limit: str | int | None = None,
        gpus_per_node: str | int | None = None,
        cpus_per_task: int | None = None,
        mem: str | int | None = None,
        account: str | None = None,
        qos: str | None = None,
        exclusive: bool | None = None,
        slurm_args: Sequence[str] = (),
        job_name: str = "actormesh",
        python_exe: str | None = None,
        use_allocation: bool = True,
        lease: float = LEASE_SECONDS,
    ) -> None:
        super().__init__(meshes, lease=lease)
        self._options: dict[str, Any] = {
            "partition": _checked("partition", partition, str, None),
            "time_limit": _checked("time_limit", time_limit, str, int, None),
            "gpus_per_node": _checked("gpus_per_node", gpus_per_node, str, int, None),
            "cpus_per_task": _checked("cpus_per_task", cpus_per_task, int, None),
            "mem": _checked("mem", mem, str, int, None),
            "slurm_args": [
                *_shorthand_args(account, qos, exclusive),
                *checked_strings("slurm_args", slurm_args),
            ],
            "job_name": _checked("job_name", job_name, str),
            "python_exe": _checked("python_exe", python_exe, str, None),
            "use_allocation": _checked("use_allocation", use_allocation, bool),
        }
        if exclusive is False:  # True is among the `slurm_args`.
            self._options["exclusive"] = False

    @property
    def _submission(self) -> Submission:
        return Submission(**self._record)

    @property
    def _log(self) -> Path:
        return self._directory / "slurm.log"

    def _spec(self) -> dict[str, Any]:
        return {"meshes": self._sizes, **self._options, "lease": self._lease}

    def _create(self) -> dict[str, Any]:
        name = f"{self._options['job_name']}-{secrets.token_hex(4)}"
        self._log.touch()
        if allocation := self._allocation():
            return self._start_step(Submission(allocation, name, is_step=True))._asdict()
        if self._options["use_allocation"] and (stale := os.environ.get("SLURM_JOB_ID")):
            notify(f"SLURM_JOB_ID={stale} names no running job of yours; submitting a new one")
        return self._submit(name)._asdict()

    def _is_running(self) -> bool:
        return not self._submission.status().ended

    def _addresses(self) -> list[str]:
        ranks, poller = range(sum(self._sizes.values())), _new_poller()
        files = [self._directory / f"host-{rank}.port" for rank in ranks]

        def all_listen() -> bool:
            return set(files) <= set(self._directory.iterdir())

        while not poller.wait(self._describe_progress(), until=all_listen):
            pass
        announced = [path.read_text().split() for path in files]
        address_of = self._submission.node_addresses([node for node, *_ in announced])
        return [
            str(Address(address_of.get(node) or _reachable_name(node, *own), int(port)))
            for node, port, *own in announced
        ]

    def _explain(self, positions: Sequence[int]) -> list[str]:
        submission = self._submission
        status = await_verdict(submission.job_status, lambda status: status.says_why)
        if submission.was_preempted():
            cause = f"Slurm job {submission.job} was preempted"
        elif status.ended:
            cause = f"Slurm job {submission.job} is {status}"
        else:
            cause = f"{submission} has ended" if submission.status().ended else ""
        if cause and (lines := self._log.read_text(errors="replace").splitlines()):
            cause += f", and its log ends with {lines[-1]!r}"
        return [cause] * len(positions)

    def _allocation(self) -> str:
        """Return the job that the script runs in, or "". An old shell may name one that is gone."""
        job = os.environ.get("SLURM_JOB_ID", "") if self._options["use_allocation"] else ""
        return job if job and Submission(job, "").is_own_allocation() else ""

    def _file_suffix(self) -> str:
        return f"-in-{allocation}" if (allocation := self._allocation()) else ""

    def _kill(self) -> None:
        submission = self._submission
        if submission.is_step:  # scancel gives a job time to clean up, but not a step.
            submission.cancel("--signal=TERM")
            poller, deadline = _new_poller(), time.monotonic() + GONE_SECONDS
            while not submission.status().ended and time.monotonic() < deadline:
                poller.wait()
        submission.cancel()

    def _node_options(self) -> list[str]:
        hosts = sum(self._sizes.values())
        return [f"--nodes={hosts}", f"--ntasks={hosts}", "--ntasks-per-node=1"]

    def _srun(self, *options: str) -> list[str]:
        python = self._options["python_exe"] or sys.executable
        agent = boot_command(python, find_roots(WORKER_MODULE), _AGENT_MODULE)
        fixed = ["--overlap", "--kill-on-bad-exit=1", "--wait=0", "--cpu-bind=none", "--mpi=none"]
        streams = ["--export=ALL", "--input=none", "--label"]
        srun = ["srun", *self._node_options(), *fixed, *streams, *options]
        return [*srun, *agent, str(self._directory)]

    def _submit(self, name: str) -> Submission:
        flags = {
            "--partition": self._options["partition"],
            "--time": self._options["time_limit"],
            "--gpus-per-node": self._options["gpus_per_node"],
            "--cpus-per-task": self._options["cpus_per_task"],
            "--mem": self._options["mem"],
        }
        given = [f"{flag}={value}" for flag, value in flags.items() if value is not None]
        given += self._options["slurm_args"]
        env = _environment()
        command = [
            *("sbatch", "--export=ALL"),
            *self._default_options(given, env),
            *given,
            *self._node_options(),
            # A requeued job would listen at other addresses than those that were saved.
            *("--parsable", "--no-requeue", f"--job-name={name}"),
            f"--output={literal_pattern(str(self._log))}",
        ]
        try:
            answer = run(command, env, f"#!/bin/sh\nexec {shlex.join(self._srun())}\n")
        except KeyboardInterrupt:  # Slurm may have taken the job, and not told us its number.
            with contextlib.suppress(SlurmError):
                run(["scancel", f"--name={name}"], env)
            raise
        job, _, cluster = answer.strip().rpartition("\n")[2].partition(";")
        if not job.isdecimal():
            raise SlurmError(f"sbatch gave no job number for {shlex.join(command)}: {answer!r}")
        return Submission(job, name, cluster=cluster)

    def _default_options(self, given: Sequence[str], env: Mapping[str, str]) -> list[str]:
        nodes, may_take = sum(self._sizes.values()), self._options.get("exclusive", True)
        if added := default_options(given, env, nodes, node_types, may_take_whole_nodes=may_take):
            notify(
                f"asking Slurm for {' '.join(added)} on each node; "
                "give cpus_per_task and mem to choose otherwise"
            )
        return added

    def _start_step(self, step: Submission) -> Submission:
        """Return once Slurm lists the step. Its `srun` outlives this script, for the next run."""
        with self._log.open("ab") as log:
            srun = subprocess.Popen(
                self._srun(f"--jobid={step.job}", f"--job-name={step.name}"),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_environment(),
                start_new_session=True,
            )
        threading.Thread(target=srun.wait, name="mesh-srun-reaper", daemon=True).start()
        try:
            poller = _new_poller()
            while step.status().ended:
                if srun.returncode is not None:
                    raise self._failure(f"srun exited with code {srun.returncode}")
                poller.wait(self._log.read_text(errors="replace").strip().rpartition("\n")[2])
        except BaseException:
            srun.terminate()
            raise
        return step

    def _describe_progress(self) -> str:
        """Describe the job's state, or raise if it has ended.

        An outage of Slurm is only described, since an error would cancel the queued job.
        """
        try:
            status = self._submission.status()
        except SlurmError as error:
            return f"still waiting for {self._submission}: {error}"
        if status.ended:
            raise self._failure(f"{self._submission} is {status}, and its hosts did not start")
        return f"{self._submission} is {status}"

    def _failure(self, summary: str) -> SlurmError:
        lines = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
        silence = f"It wrote nothing to {self._log}, which the nodes must be able to reach."
        return SlurmError("\n".join([f"{summary}.", *(lines or [silence])]))


def _environment() -> dict[str, str]:
    """Return the environment for `sbatch` and `srun`.

    The variables of a surrounding allocation are left out, as `srun` would take them for options.
    """
    env = agent_environment({})
    if "SLURM_JOB_ID" not in env:
        return env
    return {
        name: value
        for name, value in env.items()
        if name in _CLIENT_SETTINGS or not name.startswith("SLURM_")
    }


def _reachable_name(node: str, own_address: str = "") -> str:
    """Return a node's name if that leads beyond this machine, or else the address that it gave."""
    with contextlib.suppress(OSError):
        if not Address(node, 0).is_loopback():
            return node
    return own_address or node


def _checked(name: str, value: object, *kinds: type | None) -> object:
    if (None if value is None else type(value)) not in kinds:
        wanted = " or ".join(kind.__name__ for kind in kinds if kind)
        raise TypeError(f"{name} must be {wanted}, not {value!r}")
    if isinstance(value, str) and not value.isprintable():
        raise ValueError(f"{name} must be one line of printable text, not {value!r}")
    return value


def _shorthand_args(account: str | None, qos: str | None, exclusive: bool | None) -> Iterator[str]:
    """Turn these options into `slurm_args`, so that both spellings find the same saved job."""
    for name, value in {"account": account, "qos": qos}.items():
        if _checked(name, value, str, None) is not None:
            yield f"--{name}={value}"
    if _checked("exclusive", exclusive, bool, None):
        yield "--exclusive"
