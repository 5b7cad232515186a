"""Finds a running job by its id or its address, and opens a channel to its coordinator."""

import errno
import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from mesh_api.v1.common_pb2 import Access
from mesh_api.v1.inspection_pb2 import GetJobRequest
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_api.v1.submission_pb2 import GetScriptRequest, GetScriptResponse
from mesh_api.v1.submission_pb2_grpc import SubmissionStub
from mesh_server.model.address import Address
from mesh_server.model.ids import CONTROLLER
from mesh_server.model.job_directory import JobDirectory, runtime_parent
from mesh_server.transport.grpc import rpc, tcp
from mesh_server.transport.grpc.credentials import Credentials, access_to

_ANSWER_SECONDS = 30.0
_POLL_SECONDS = 0.2


class NotRunningError(LookupError):
    """No job that is running fits what was asked for. One that has ended may."""


class Hints(NamedTuple):
    """What an error tells the user to do, in the terms of a command or of Python."""

    choose: str
    elsewhere: str


class RemoteJob(NamedTuple):
    """A job that is reached through a host agent. `job` is empty for the agent's only one."""

    access: Access
    job: str


def find_job(
    job: str | None, address: str | None, credentials: str | os.PathLike[str] | None, hints: Hints
) -> JobDirectory | RemoteJob:
    """Return the way to a job. Without an id or an address, that is this user's only job here.

    A submitted job is waited for until its script has started a mesh.
    """
    if address:
        secrets = Credentials.load(credentials) if credentials else None
        return RemoteJob(access_to(Address.parse(address), secrets), job or "")
    if credentials:
        raise ValueError("credentials need an address")
    running = local_job_directories()
    is_here = any(each.job == job and _has_coordinator(each) for each in running)
    if job and not is_here and (submitted := _wait_for_submitted(job)):
        running = [each for each in local_job_directories() if _has_coordinator(each)]
        return next((each for each in running if each.job == job), submitted)
    chosen = [job_dir for job_dir in running if job in (None, job_dir.job)]
    if len(chosen) == 1:
        return chosen[0]
    ids = ", ".join(job_dir.job for job_dir in running)
    if chosen:
        raise LookupError(f"several jobs are running; {hints.choose}: {ids}")
    if running:
        raise NotRunningError(f"no job {job} is running; {hints.choose}: {ids}")
    raise NotRunningError(f"no job is running on this machine; {hints.elsewhere}")


def open_channel(place: JobDirectory | RemoteJob) -> grpc.Channel:
    """Return a blocking channel on which the job's coordinator answers."""
    if isinstance(place, JobDirectory):
        return rpc.blocking_channel(place.grpc_socket())
    interceptor = _MetadataInterceptor(tcp.metadata(place.access, job=place.job))
    return grpc.intercept_channel(tcp.blocking_channel(place.access), interceptor)


def confirmed(place: RemoteJob) -> RemoteJob:
    """Return `place` with the id that the job gives itself, or raise why it cannot be reached.

    If the host agent runs a submitted script, this waits until that has started a mesh.
    """
    try:
        with open_channel(place) as channel:
            ask, request = SubmissionStub(channel).GetScript, GetScriptRequest()
            while _is_starting(ask(request, timeout=_ANSWER_SECONDS)):
                request.wait_seconds = _POLL_SECONDS
            answer = InspectionStub(channel).GetJob(GetJobRequest(), timeout=_ANSWER_SECONDS)
    except grpc.RpcError as error:
        details = f"cannot reach a job through {place.access.address}: {error.details()}"
        if "handshake failed" in details.lower():
            raise PermissionError(f"{details}; its credentials are not these") from None
        if error.code() is grpc.StatusCode.UNAVAILABLE and not place.access.token:
            details += "" if tcp.is_refusal(details) else "; it may need credentials"
        raise rpc.error_of(error.code(), details) from None
    return place._replace(job=answer.job)


def local_job_directories() -> list[JobDirectory]:
    """Return one job directory for each of this user's jobs that is running on this machine."""
    found: dict[str, JobDirectory] = {}
    for directory in sorted(runtime_parent().glob("actormesh-*-*")):
        job_dir = JobDirectory(directory.name.split("-")[1], directory, unix_links=False)
        # Prefer the coordinator's directory to a host agent's: it answers even if that is frozen.
        is_better = job_dir.job not in found or _has_coordinator(job_dir)
        if is_better and _is_ours(directory) and _is_listening(job_dir.grpc_socket()):
            found[job_dir.job] = job_dir
    return list(found.values())


def _is_starting(script: GetScriptResponse) -> bool:
    return bool(script.job) and not (script.has_coordinator or script.has_ended)


def _wait_for_submitted(job: str) -> RemoteJob | None:
    from mesh_client.submit.submission import Submission  # It loads every kind of job.

    if (submission := Submission.find(job)) is None:
        return None
    state = submission.wait_until(lambda state: state.has_coordinator or state.is_unreachable)
    if state.outcome:
        raise NotRunningError(f"job {job} is not running: it {state.summary}")
    if state.access is None:
        raise ConnectionError(f"job {job} {state.summary}")
    return RemoteJob(state.access, job)


def _has_coordinator(job_dir: JobDirectory) -> bool:
    return os.path.exists(job_dir.grpc_socket(CONTROLLER))


def _is_ours(directory: Path) -> bool:
    try:
        return directory.lstat().st_uid == os.getuid()
    except FileNotFoundError:
        return False


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)  # The backlog of a frozen server fills up.
        return probe.connect_ex(path) in (0, errno.EAGAIN)


class _MetadataInterceptor(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Adds the token and the job's id to the metadata of every call."""

    def __init__(self, metadata: tuple[tuple[str, str], ...]) -> None:
        self._metadata = metadata

    def _add_metadata(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        return continuation(client_call_details._replace(metadata=self._metadata), request)

    intercept_unary_unary = intercept_unary_stream = _add_metadata
    intercept_stream_stream = _add_metadata  # type: ignore[assignment]
