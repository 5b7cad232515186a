"""The job whose hosts are nodes of a Slurm cluster."""

import contextlib
import functools
import os
import re
import secrets
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mesh_client.job import repair
from mesh_client.job.base import JobTrait
from mesh_client.job.checks import checked_strings, unless_zero
from mesh_client.job.host_agent_process import agent_environment
from mesh_client.job.polling import Poller, await_verdict, notify
from mesh_client.job.slurm_commands import (
    SlurmError,
    Status,
    Submission,
    literal_pattern,
    node_types,
    run,
)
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

_BATCH_SCRIPT = """\
#!/bin/sh
trap : TERM
{srun}
status=$?
while squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format=%j | grep -qF -e {prefix}; do
    sleep 5
done
exit $status
"""
"""The job lasts as long as any host agent does, the steps that replace lost ones included."""

_ENDING = re.compile(
    r"^srun: error: (Node failure on (?P<failed>\S+)|(?P<node>\S+): tasks? [\d,-]+: .+)$",
    re.MULTILINE,
)
_replacing = threading.Lock()
"""Keeps two replacements from choosing the same node."""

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
        spares: How many more nodes to keep ready, to take the place of any that is lost.

    Example:
        hosts = SlurmJob({"trainers": 2}, gpus_per_node=8, time_limit="2:00:00").state().trainers
    """

    kind = "slurm"
    _has_scheduler = True
    _has_fixed_machines = True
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
        spares: int = 0,
    ) -> None:
        super().__init__(meshes, lease=lease, spares=spares)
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
        spec = {"meshes": self._sizes, **self._options, "lease": self._lease}
        return spec | unless_zero(spares=self._spares)

    def _create(self) -> dict[str, Any]:
        name = f"{self._options['job_name']}-{secrets.token_hex(4)}"
        self._log.touch()
        if allocation := self._allocation():
            step = Submission(allocation, name, is_step=True)
            self._start_step(step, self._log, lambda: not step.status().ended)
            return step._asdict()
        if self._options["use_allocation"] and (stale := os.environ.get("SLURM_JOB_ID")):
            notify(f"SLURM_JOB_ID={stale} names no running job of yours; submitting a new one")
        return self._submit(name)._asdict()

    def _is_running(self) -> bool:
        return not self._submission.status().ended

    def _addresses(self) -> list[str]:
        files, poller = self._port_files(), _new_poller()

        def all_listen() -> bool:
            return set(files) <= set(self._directory.iterdir())

        while not all_listen():
            poller.wait(self._describe_progress(), until=all_listen)
        return self._addresses_in(files)

    def _addresses_in(self, files: Sequence[Path]) -> list[str]:
        announced = [path.read_text().split() for path in files]
        address_of = self._submission.node_addresses([node for node, *_ in announced])
        return [
            str(Address(address_of.get(node) or _reachable_name(node, *own), int(port)))
            for node, port, *own in announced
        ]

    def _port_files(self) -> list[Path]:
        return [self._directory / f"host-{at}.port" for at in range(self._count)]

    def _nodes(self) -> list[str]:
        """Return the node of each host."""
        return [path.read_text().split()[0] for path in self._port_files()]

    def _lost_positions(self) -> list[int]:
        return repair.silent_positions(self._addresses(), self._credentials)

    def _replace_host(self, position: int) -> str:
        """Start a step on the host's node or, if that is lost too, on a node that is unused."""
        job, token = self._submission, secrets.token_hex(4)
        step = job._replace(name=f"{job.name}+{token}", is_step=True)
        port_file = self._port_files()[position]
        announced, log = self._directory / f"new-{token}.port", port_file.with_suffix(".log")

        def is_up() -> bool:
            if time.monotonic() > deadline:
                raise _failure(f"no host agent has started on {node}", log)
            return announced in self._directory.iterdir()

        with _replacing:
            node, deadline = self._node_for(position), time.monotonic() + repair.REPLACE_SECONDS
            log.unlink(missing_ok=True)
            options = "--nodes=1", "--ntasks=1", f"--nodelist={node}"
            self._start_step(step, log, is_up, *options, stem=announced.stem)
            announced.replace(port_file)
        return self._addresses()[position]

    def _node_for(self, position: int) -> str:
        used, held = self._nodes(), self._submission.nodes()
        with contextlib.suppress(ConnectionError):  # The node is silent.
            address = self._addresses()[position]
            if used[position] in held and not repair.is_listening(address, self._credentials):
                return used[position]
        if unused := [node for node in held if node not in used]:
            return unused[0]
        raise SlurmError(f"Slurm job {self._submission.job} has no working node for it")

    def _own_ending(self, position: int) -> str:
        """Return what `srun` has said of the end of a host agent, or ""."""
        own_log, node = self._port_files()[position].with_suffix(".log"), self._nodes()[position]
        text = (own_log if own_log.exists() else self._log).read_text(errors="replace")
        matches = _ENDING.finditer(text)
        return next((each[1] for each in matches if node in (each["failed"], each["node"])), "")

    def _explain(self, positions: Sequence[int]) -> list[str]:
        submission = self._submission

        def is_final(status: Status) -> bool:
            return status.says_why or (not status.ended and all(map(self._own_ending, positions)))

        status = await_verdict(submission.job_status, is_final)
        if submission.was_preempted():
            cause = f"Slurm job {submission.job} was preempted"
        elif status.ended:
            cause = f"Slurm job {submission.job} is {status}"
        elif submission.status().ended:
            cause = f"{submission} has ended"
        else:
            endings = map(self._own_ending, positions)
            return [each and f"Slurm job {submission.job} reports {each!r}" for each in endings]
        if lines := self._log.read_text(errors="replace").splitlines():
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
        hosts = self._count
        return [f"--nodes={hosts}", f"--ntasks={hosts}", "--ntasks-per-node=1"]

    def _srun(self, *options: str, stem: str = "") -> list[str]:
        python = self._options["python_exe"] or sys.executable
        agent = boot_command(python, find_roots(WORKER_MODULE), _AGENT_MODULE)
        fixed = ["--overlap", "--cpu-bind=none", "--mpi=none"]
        outlive_others = ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        streams = ["--export=ALL", "--input=none", "--label"]
        srun = ["srun", *self._node_options(), *fixed, *outlive_others, *streams, *options]
        return [*srun, *agent, str(self._directory), stem]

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
            *("--parsable", "--no-requeue", "--no-kill", f"--job-name={name}"),
            f"--output={literal_pattern(str(self._log))}",
        ]
        try:
            answer = run(command, env, self._batch_script(name))
        except KeyboardInterrupt:  # Slurm may have taken the job, and not told us its number.
            with contextlib.suppress(SlurmError):
                run(["scancel", f"--name={name}"], env)
            raise
        job, _, cluster = answer.strip().rpartition("\n")[2].partition(";")
        if not job.isdecimal():
            raise SlurmError(f"sbatch gave no job number for {shlex.join(command)}: {answer!r}")
        return Submission(job, name, cluster=cluster)

    def _batch_script(self, name: str) -> str:
        return _BATCH_SCRIPT.format(srun=shlex.join(self._srun()), prefix=shlex.quote(f"{name}+"))

    def _default_options(self, given: Sequence[str], env: Mapping[str, str]) -> list[str]:
        nodes, may_take = self._count, self._options.get("exclusive", True)
        if added := default_options(given, env, nodes, node_types, may_take_whole_nodes=may_take):
            notify(
                f"asking Slurm for {' '.join(added)} on each node; "
                "give cpus_per_task and mem to choose otherwise"
            )
        return added

    def _start_step(
        self, step: Submission, log: Path, is_up: Callable[[], bool], *options: str, stem: str = ""
    ) -> None:
        """Return once `is_up()`. The step's `srun` outlives this script, for the next run."""
        where = [f"--jobid={step.job}", *([f"--clusters={step.cluster}"] if step.cluster else [])]
        with log.open("ab") as output:
            srun = subprocess.Popen(
                self._srun(*where, f"--job-name={step.name}", *options, stem=stem),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=_environment(),
                start_new_session=True,
            )
        threading.Thread(target=srun.wait, name="mesh-srun-reaper", daemon=True).start()
        try:
            poller = _new_poller()
            while not is_up():
                if srun.returncode is not None:
                    raise _failure(f"srun exited with code {srun.returncode}", log)
                poller.wait(log.read_text(errors="replace").strip().rpartition("\n")[2])
        except BaseException:
            srun.terminate()
            raise

    def _describe_progress(self) -> str:
        """Describe the job's state, or raise if it has ended.

        An outage of Slurm is only described, since an error would cancel the queued job.
        """
        try:
            status = self._submission.status()
        except SlurmError as error:
            return f"still waiting for {self._submission}: {error}"
        if status.ended:
            raise _failure(
                f"{self._submission} is {status}, and its hosts did not start", self._log
            )
        if _ENDING.search(self._log.read_text(errors="replace")):
            await_verdict(self._submission.status, lambda now: now.ended)  # The rest of the log.
            raise _failure(f"a host of {self._submission} did not start", self._log)
        return f"{self._submission} is {status}"


def _failure(summary: str, log: Path) -> SlurmError:
    lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
    silence = f"It wrote nothing to {log}, which the nodes must be able to reach."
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
