"""`mesh stop`: stops a job, or one of its meshes."""

import argparse
import time

import grpc

from mesh_api.v1 import inspection_pb2 as api
from mesh_api.v1.common_pb2 import Patience
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_client.cli import connect
from mesh_server.model.limits import STOP_SECONDS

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
    with connect.open_channel(options) as channel:
        stub = InspectionStub(channel)
        job = stub.GetJob(api.GetJobRequest(), timeout=connect.ANSWER_SECONDS).job
        if options.mesh is None:
            _stop_job(stub, job, patience)
            print(f"stopped job {job}")
        else:
            ended = stub.StopMesh(api.StopMeshRequest(mesh=options.mesh, patience=patience))
            print(f"stopped {'procs' if ended.of_procs else 'actors'} {ended.name!r}")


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
