"""Starts a submitted job on this machine or on the hosts of a table in mesh.toml."""

import contextlib
import dataclasses
import os
import re
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from mesh_api.v1.common_pb2 import Access
from mesh_api.v1.submission_pb2 import StartRequest, SubmittedScript
from mesh_api.v1.submission_pb2_grpc import SubmissionStub
from mesh_client.calls import features
from mesh_client.controller.controller import shutdown_context
from mesh_client.job import config, detached, saving
from mesh_client.job.local import LocalJob
from mesh_client.meshes.attach import attach_to_workers
from mesh_client.meshes.hosts_and_procs import HostMesh
from mesh_client.meshes.launch_options import WORKER_MODULE
from mesh_client.submit.sites import SITES, JobSite, KubernetesSite, LocalSite, SlurmSite
from mesh_client.submit.submission import Submission, directory_of
from mesh_server.host.processes.roots import boot_command, find_roots
from mesh_server.model.address import Address
from mesh_server.model.job_directory import runtime_parent
from mesh_server.model.limits import ATTACH_SECONDS, KEPT_SUBMISSIONS
from mesh_server.model.submission import make_private
from mesh_server.transport.grpc import tcp
from mesh_server.transport.grpc.credentials import access_to


class Launch(NamedTuple):
    """A script, as its hosts find it."""

    arguments: Sequence[str]
    """The interpreter's: a file, or "-m" and a module, and then the script's own."""
    directory: str
    is_mirrored: bool = False
    """Whether `directory` lies in the hosts' workspace."""


def submit(launch: Launch, hosts: str | None, send: Callable[[HostMesh], Launch]) -> Submission:
    """Start a script, and return once it no longer needs this process or this machine.

    Args:
        launch: The script, as this machine finds it.
        hosts: A table of mesh.toml, which gives the job hosts of its own. None for this machine.
        send: Makes the script available on hosts that may not see this machine's files.
    """
    job = os.urandom(4).hex()
    directory = directory_of(job)
    make_private(directory.parent)
    directory.mkdir(mode=0o700)
    with contextlib.ExitStack() as undo:
        undo.callback(shutil.rmtree, directory, ignore_errors=True)
        if hosts is None or (found := _site_of(hosts, directory)) is None:
            run_directory, place = _start_here(job, launch, undo)
        else:
            site, path = found
            undo.callback(site.kill)
            if isinstance(site, SlurmSite):
                run_directory = site.queue(_request(job, launch, _script(launch)), path)
            else:
                run_directory = _start_on_agents(job, site, path, send)
            site.credentials.save(directory)
            place = {"kind": site.kind, "path": str(path), "viewpoint": site.viewpoint()}
        arguments = list(launch.arguments)
        made = Submission(job, arguments, hosts or "", time.time(), str(run_directory), place)
        made.save()
        undo.pop_all()
    _forget_old_submissions()
    return made


def _site_of(name: str, directory: Path) -> tuple[JobSite, Path] | None:
    """Return a table's job and the file to save it in, or None if its host is this machine."""
    job, file = config.find_job(name)
    if isinstance(job, LocalJob):
        return None
    if job.kind not in SITES:
        raise ValueError(f"a script cannot be submitted to a job of the kind {job.kind!r}")
    path = directory / "hosts.json"
    site = SITES[job.kind].like(job)
    if isinstance(site, SlurmSite):  # Its nodes must see the directory beside the file.
        path = file.parent / saving.DIRECTORY / f"submitted-{directory.name}.json"
    return site, path


def _start_here(
    job: str, launch: Launch, undo: contextlib.ExitStack
) -> tuple[Path, dict[str, Any]]:
    address = f"ipc://{runtime_parent()}/mesh-submitted-{job}.sock"
    mesh = boot_command(sys.executable, find_roots(WORKER_MODULE), "mesh_client.cli")
    result = detached.run([*mesh, "host", "--listen", address, "--detach"])
    if not (process := re.search(r"detached as process (\d+), born at (\d+)", result.stdout)):
        raise detached.failure("cannot start a host agent for the script", result)
    site = LocalSite(socket.gethostname(), address, *map(int, process.groups()))
    undo.callback(site.cancel)
    script = _script(launch, run_directory=bytes(directory_of(job) / "run"))
    run_directory = _start(Access(address=address), _request(job, launch, script))
    return run_directory, dataclasses.asdict(site)


def _start_on_agents(
    job: str, site: JobSite, path: Path, send: Callable[[HostMesh], Launch]
) -> Path:
    """Wait for a job's host agents, send them the script, and give each its part."""
    site.apply(path)
    addresses = site.wait_for_agents()
    with _job_of_our_own():
        hosts = attach_to_workers(workers=addresses, ca=site.credentials).get()
        launch = send(hosts)
        synced_by = hosts.info.job if launch.is_mirrored else ""
        leader, *others = [access_to(Address.parse(each), site.credentials) for each in addresses]
        for other in others:
            _start(other, _request(job, launch, leader, synced_by))
        script = _script(launch, allocation=path.read_bytes())
        script.echo = isinstance(site, KubernetesSite)
        return _start(leader, _request(job, launch, script, synced_by))


@contextlib.contextmanager
def _job_of_our_own() -> Iterator[None]:
    """Let this process use meshes for the block, in a job that is no part of the user's history."""
    os.environ["MESH_HISTORY"] = "off"
    try:
        yield
    finally:
        shutdown_context()


def _script(launch: Launch, **fields: Any) -> SubmittedScript:
    arguments = map(os.fsencode, launch.arguments)
    return SubmittedScript(arguments=arguments, env=features.environment(), **fields)


def _request(
    job: str, launch: Launch, part: SubmittedScript | Access, synced_by: str = ""
) -> StartRequest:
    target = launch.arguments[0]
    return StartRequest(
        job=job,
        directory=os.fsencode(launch.directory),
        synced_by=synced_by,
        import_root=os.fsencode("." if target == "-m" else os.path.dirname(target) or "."),
        script=part if isinstance(part, SubmittedScript) else None,
        leader=part if isinstance(part, Access) else None,
    )


def _start(access: Access, request: StartRequest) -> Path:
    with tcp.blocking_channel(access) as channel:
        try:
            stub, metadata = SubmissionStub(channel), tcp.metadata(access)
            response = stub.Start(request, metadata=metadata, timeout=ATTACH_SECONDS)
        except grpc.RpcError as error:
            raise RuntimeError(f"{access.address} has refused the job: {error.details()}") from None
    return Path(os.fsdecode(response.run_directory))


def _forget_old_submissions() -> None:
    """Remove the oldest records of jobs that are known to have ended."""
    for old in Submission.all()[:-KEPT_SUBMISSIONS]:
        with contextlib.suppress(OSError, ValueError, LookupError):
            if old.outcome() or (not old.hosts and old.state().outcome):
                shutil.rmtree(old.directory)
