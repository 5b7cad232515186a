"""`mesh stop`: stops a job, or one of its meshes."""

import argparse
import contextlib
import time
from typing import TYPE_CHECKING

import grpc

from mesh_api.v1 import inspection_pb2 as api
from mesh_api.v1.common_pb2 import Patience
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_client.cli import connect, submitted
from mesh_client.guest import lookup
from mesh_server.model.limits import STOP_SECONDS

if TYPE_CHECKING:
    from mesh_client.submit.submission import Submission

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1.0


def add_commands(add_command: connect.AddCommand) -> None:
    parser = add_command("stop", _stop, help="end a job, or one of its meshes")
    parser.add_argument("mesh", nargs="?", help="a name or id; by default, the whole job")
    parser.add_argument(
        "--timeout",
        type=connect.seconds,
        metavar="SECONDS",
        help="for actors to finish their calls (default: 1)",
    )
    connect.add_job_options(parser)


def _stop(options: argparse.Namespace) -> None:
    patience = None
    if options.timeout:
        patience = Patience(drain_seconds=options.timeout, cleanup_seconds=STOP_SECONDS)
    if options.mesh is None and (submission := submitted.find(options)):
        _stop_submitted(submission, patience)
        return
    with connect.open_channel(options) as channel:
        stub = InspectionStub(channel)
        job = stub.GetJob(api.GetJobRequest(), timeout=connect.ANSWER_SECONDS).job
        if options.mesh is None:
            _stop_job(stub, job, patience)
            print(f"stopped job {job}")
        else:
            ended = stub.StopMesh(api.StopMeshRequest(mesh=options.mesh, patience=patience))
            print(f"stopped {'procs' if ended.of_procs else 'actors'} {ended.name!r}")


def _stop_submitted(submission: "Submission", patience: Patience | None) -> None:
    """Stop its meshes as for any job. Then signal a script that has none, or lives on."""
    state = submission.settled_state()
    if state.outcome:
        print(f"job {submission.job} had ended already: it {state.summary}")
        return
    if state.access and state.has_coordinator:
        place = lookup.RemoteJob(state.access, submission.job)
        with contextlib.suppress(grpc.RpcError), lookup.open_channel(place) as channel:
            request = api.StopJobRequest(patience=patience)
            InspectionStub(channel).StopJob(request, timeout=connect.ANSWER_SECONDS)
    grace = (
        STOP_SECONDS + (patience.drain_seconds if patience else 1) if state.has_coordinator else 0
    )
    submission.stop(grace)
    print(f"stopped job {submission.job}")


def _stop_job(stub: InspectionStub, job: str, patience: Patience | None) -> None:
    try:
        stub.StopJob(api.StopJobRequest(patience=patience), timeout=connect.ANSWER_SECONDS)
    except grpc.RpcError as error:
        if error.code() not in connect.JOB_IS_GONE:  # It may end before its answer has left.
            raise
    while _is_running(stub, job):
        time.sleep(_POLL_SECONDS)


def _is_running(stub: InspectionStub, job: str) -> bool:
    """Whether `job` still runs. The id is compared, as a host agent may go on to serve another."""
    try:
        return stub.GetJob(api.GetJobRequest(), timeout=_RETRY_SECONDS).job == job
    except grpc.RpcError as error:
        return error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
