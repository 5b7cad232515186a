"""Where a submitted script runs: how its host agent is reached, and what that leaves behind.

A site that is a job subclasses that kind, and is saved and loaded as that kind.
"""

import contextlib
import dataclasses
import os
import shlex
import shutil
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from google.protobuf import json_format

from mesh_api.v1.common_pb2 import Access
from mesh_api.v1.submission_pb2 import StartRequest
from mesh_client.job import detached, kubernetes_pods, repair, saving, slurm_commands
from mesh_client.job.base import JobTrait
from mesh_client.job.kubernetes import KubernetesJob
from mesh_client.job.kubernetes_api import Refused
from mesh_client.job.process import ProcessJob
from mesh_client.job.slurm import SlurmJob
from mesh_client.job.ssh import SSHJob
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_client.meshes.launch_options import WORKER_MODULE
from mesh_client.submit import batch
from mesh_server.host.processes.exit_messages import describe_exit
from mesh_server.host.processes.linux import start_time_of
from mesh_server.host.processes.roots import boot_command, find_roots
from mesh_server.model.address import Address
from mesh_server.model.submission import (
    ALLOCATION_VARIABLE,
    OUTPUT_FILE,
    RESULT_FILE,
    parse_record,
    shell_status,
    write_record,
)
from mesh_server.transport.grpc.credentials import Credentials, access_to

_ORDINARY_ENDS = ("COMPLETED", "COMPLETING", "FAILED", "GONE")
_STILL_RUNS = 75  # The status of a login that has found the script's host agent alive.


class Outcome(NamedTuple):
    """How a script has ended."""

    status: int
    """What a shell would give. It is 1 if the script's own is not known."""
    summary: str
    """Worded to follow the job's name, as in "exited with code 3"."""

    @classmethod
    def of(cls, result: bytes, source: object, cause: str = "") -> Self:
        """Read a result file, which is empty if there is none. `cause` is a scheduler's account."""
        if not result:
            return cls(
                1, f"was lost: {cause or 'its host agent was killed, or its machine went down'}"
            )
        code = parse_record(result, source, {"code": int})["code"]
        return cls(shell_status(code), describe_exit(code) + (f"; {cause}" if cause else ""))


class Site(ABC):
    """The place of one submitted script. Its methods may ask a scheduler or log in to a host."""

    @abstractmethod
    def access(self) -> Access | None:
        """Return how to dial the script's host agent, or None if it is known not to listen."""

    @abstractmethod
    def collect(self, run_directory: Path, output: Path) -> Outcome | str:
        """If the agent has exited, copy the script's output to `output` and return its outcome.

        Otherwise, return what is known of it, worded to follow the job's name, or "".
        """

    def viewpoint(self) -> str:
        """Name this machine or cluster, if a job that runs on another looks lost from it."""
        return ""

    @abstractmethod
    def release(self, run_directory: Path) -> None:
        """Give back what is still held, and remove what the script's host has kept."""

    @abstractmethod
    def cancel(self) -> None:
        """End the job without asking its host agent, and leave what `collect` needs."""


@dataclasses.dataclass(frozen=True)
class LocalSite(Site):
    """A detached host agent on a Unix socket of the submitting machine."""

    machine: str
    address: str
    pid: int
    birth: int

    def access(self) -> Access | None:
        if self.machine != socket.gethostname():  # The two share a home directory.
            return None
        return Access(address=self.address) if start_time_of(self.pid) == self.birth else None

    def collect(self, run_directory: Path, output: Path) -> Outcome | str:
        if self.machine != socket.gethostname() and not (run_directory / RESULT_FILE).exists():
            raise LookupError(f"the job runs on {self.machine}, and can only be reached there")
        return "" if self.access() else _collect_files(run_directory, output)

    def cancel(self) -> None:
        agent = detached.HostAgent(address=self.address, pid=self.pid, birth=self.birth)
        detached.end(agent, "the script's host agent")

    def release(self, run_directory: Path) -> None:
        Path(Address.parse(self.address).path).unlink(missing_ok=True)
        shutil.rmtree(run_directory, ignore_errors=True)


class JobSite(Site, JobTrait):
    """A job whose first host agent runs the script."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Return the job that is saved in `path`."""
        return cls._restore(saving.read(path), path)

    @classmethod
    def like(cls, job: JobTrait) -> Self:
        """Return a new job with the same arguments."""
        return cls(**job._spec())  # noqa: SLF001 (its own base class)

    @property
    def credentials(self) -> Credentials:
        """The secrets of the job's host agents."""
        return self._credentials

    def wait_for_agents(self) -> list[str]:
        """Wait for its host agents, save the job, and return their addresses, with the spares'."""
        self.state()
        return self._known_addresses

    def _attach(self) -> Mapping[str, HostMesh]:
        return {}  # They are for the script to attach.

    def access(self) -> Access | None:
        return access_to(Address.parse(self._known_addresses[0]), self._credentials)

    def cancel(self) -> None:
        self._kill()

    def release(self, run_directory: Path) -> None:
        self.kill()


class ProcessSite(JobSite, ProcessJob):
    """Host agents on the submitting machine."""

    def viewpoint(self) -> str:
        return socket.gethostname()

    def collect(self, run_directory: Path, output: Path) -> Outcome | str:
        return _collect_files(run_directory, output) if 0 in self._lost_positions() else ""

    def release(self, run_directory: Path) -> None:
        shutil.rmtree(run_directory, ignore_errors=True)
        self.kill()


class SSHSite(JobSite, SSHJob):
    """The first host keeps the output and the result, until they are fetched by logging in."""

    def collect(self, run_directory: Path, output: Path) -> Outcome | str:
        if repair.is_listening(self._addresses()[0], self._credentials):
            return ""
        host, shell = self._record["hosts"][0], self._shell(self._record["hosts"][0])
        # A login script may print, so what is wanted follows a mark.
        mark = os.urandom(8).hex()
        script = detached.alive_function(agent := self._record["agents"][0])
        # A firewall between the two machines may refuse the port of an agent that runs.
        script += f"alive && [ ! -e {shlex.quote(str(run_directory / RESULT_FILE))} ]"
        script += f" && exit {_STILL_RUNS}\n"
        script += f"echo {mark}; cd {shlex.quote(str(run_directory))} || exit 0\n"
        script += f"cat {RESULT_FILE} 2>/dev/null; echo {mark}; cat {OUTPUT_FILE}\n"
        with output.with_suffix(".fetched").open("w+b") as fetched:
            os.unlink(fetched.name)
            done = subprocess.run(
                shell, input=os.fsencode(script), stdout=fetched, stderr=subprocess.PIPE
            )
            if done.returncode == _STILL_RUNS:
                raise ConnectionError(
                    f"its agent runs on {host}, but {agent['address']} refuses this machine"
                )
            if done.returncode:
                problem = done.stderr.decode(errors="replace").strip()
                raise RuntimeError(f"cannot fetch the script's result from {host}: {problem}")
            fetched.seek(0)
            _, result = (_read_through(fetched, mark) for _ in range(2))
            with output.open("wb") as file:
                shutil.copyfileobj(fetched, file)
        return Outcome.of(result, f"{run_directory / RESULT_FILE} on {host}")

    def release(self, run_directory: Path) -> None:
        script = f"rm -rf -- {shlex.quote(str(run_directory))}\n"
        detached.run(self._shell(self._record["hosts"][0]), script)
        self.kill()


class KubernetesSite(JobSite, KubernetesJob):
    """The first pod's container exits as the script did, and its log holds the output.

    Pods that have ended hold no resources, and are deleted once they have been read.
    """

    def collect(self, run_directory: Path, output: Path) -> Outcome | str:
        with self._namespace() as namespace:
            name, pod = next(iter(self._pods(namespace).items()))
            if pod is None:
                return Outcome(1, f"was lost: its pod {name} was deleted")
            exits = [
                each["state"]["terminated"]
                for each in pod["status"].get("containerStatuses", ())
                if each["name"] == "host" and "terminated" in each.get("state", {})
            ]
            if not exits:
                is_over = pod["status"].get("phase") in ("Succeeded", "Failed")
                return Outcome(1, f"was lost: {kubernetes_pods.failure(pod)}") if is_over else ""
            try:
                log = namespace.read(f"pods/{name}/log", container="host")
            except Refused as error:
                log = f"actormesh: the script's output cannot be read: {error}\n"
        is_announcement = log.startswith("listening on ")
        output.write_text(log.partition("\n")[2] if is_announcement else log, encoding="utf-8")
        code, reason = exits[0]["exitCode"], exits[0].get("reason", "Error")
        cause = "" if reason in ("Completed", "Error") else f"; its pod {name} says {reason}"
        return Outcome(code, describe_exit(code) + cause)


class SlurmSite(JobSite, SlurmJob):
    """A batch job that is the script's host agent. The script starts the other agents as a step.

    The job's directory is the run directory, and the allocation ends with the script.
    """

    def queue(self, request: StartRequest, path: Path) -> Path:
        """Submit the batch job, save it in `path`, and return the run directory."""
        self._request = request
        self.apply(path)
        return self._directory

    def access(self) -> Access | None:
        if (announced := self._directory / batch.PORT_FILE) not in _listing(self._directory):
            return None
        return access_to(Address.parse(*self._addresses_in([announced])), self._credentials)

    def collect(self, run_directory: Path, output: Path) -> Outcome | str:
        status = self._submission.status()
        cause = f"{self._submission} is {status}"
        if not status.ended:
            word = "queued" if status.state == "PENDING" else "starting"
            return "" if self.access() else f"is {word}: {cause}"
        has_result = run_directory / RESULT_FILE in _listing(run_directory)
        is_ordinary = has_result and status.state in _ORDINARY_ENDS
        outcome = _collect_files(run_directory, output, "" if is_ordinary else cause)
        if not has_result:
            with contextlib.suppress(FileNotFoundError), output.open("ab") as file:
                file.write(self._log.read_bytes())
        return outcome

    def viewpoint(self) -> str:
        if self._submission.cluster:  # Every command names it.
            return ""
        with contextlib.suppress(slurm_commands.SlurmError):
            return f"the Slurm cluster {slurm_commands.cluster_name()}"
        return ""

    def _allocation(self) -> str:
        return ""  # That of the terminal would end with the terminal.

    def _create(self) -> dict[str, Any]:
        step = self._directory / "hosts.json"
        saving.write(step, saving.SavedJob(self.kind, self._spec() | {"use_allocation": True}))
        self._request.script.env[ALLOCATION_VARIABLE] = str(step)
        self._request.script.run_directory = bytes(self._directory)
        self._request.script.shares_sigterm = True
        start = json_format.MessageToDict(self._request)
        write_record(self._directory / batch.REQUEST_FILE, {"start": start})
        self._log.touch()
        return self._submit(f"{self._options['job_name']}-{self._request.job}")._asdict()

    def _batch_script(self, name: str) -> str:
        python = self._options["python_exe"] or sys.executable
        agent = boot_command(python, find_roots(WORKER_MODULE), batch.__name__)
        return f"#!/bin/sh\nexec {shlex.join([*agent, str(self._directory)])}\n"


SITES: dict[str, type[JobSite]] = {
    site.kind: site for site in (ProcessSite, SSHSite, KubernetesSite, SlurmSite)
}
"""By the kind of job."""


def _collect_files(run_directory: Path, output: Path, cause: str = "") -> Outcome:
    result = b""
    with contextlib.suppress(FileNotFoundError):
        shutil.move(run_directory / OUTPUT_FILE, output)
    with contextlib.suppress(FileNotFoundError):
        result = (run_directory / RESULT_FILE).read_bytes()
    return Outcome.of(result, run_directory / RESULT_FILE, cause)


def _listing(directory: Path) -> list[Path]:
    """List a directory. On NFS, only that is sure to show a file which a node has just made."""
    with contextlib.suppress(FileNotFoundError):
        return list(directory.iterdir())
    return []


def _read_through(file: Any, mark: str) -> bytes:
    """Read up to and including the line that ends with `mark`, and return the lines before it."""
    lines = []
    while (line := file.readline()) and not line.endswith(f"{mark}\n".encode()):
        lines.append(line)
    return b"".join(lines)
