"""Made the files beside it, when run by release `eef9892`: `python generate.py EMPTY_DIRECTORY`.

It has that release's imports. Never regenerate a file with later code: add a new one.
The credentials were made for these files, and no host has ever been given them but the
loopback host agents that this script starts and kills.
"""

import asyncio
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

from mesh_server.transport.certificates import new_credentials

from mesh_api.v1 import workspace_pb2 as wire
from mesh_api.v1.common_pb2 import Casualty, Failure
from mesh_client import (
    ActorError,
    Extent,
    MeshFailure,
    Point,
    Shape,
    Slice,
    StoppedError,
    SupervisionError,
    UnpicklableError,
    ValueMesh,
)
from mesh_client.job import KubernetesJob, LocalJob, ProcessJob, SlurmError, SlurmJob, SSHJob
from mesh_client.job.base import DEFAULT
from mesh_client.job.kubernetes_api import Refused
from mesh_client.rdma import BufferLostError
from mesh_client.tensor import DataDependentError
from mesh_server.host.workspace.mirror import Mirror
from mesh_server.model.errors import NotFoundError, RefusedError, UnreachableError


def write_pickles(out):
    shape = Shape.from_sizes({"hosts": 2, "gpus": 3})
    values = ValueMesh(shape, list("abcdef"))
    died = Casualty(
        rank=4, coordinates="gpus=4", host="gpu1", pid=71, summary="was killed by SIGKILL"
    )
    cause = Failure(mesh_name="pool", of_procs=True, casualties=[died])
    owner = Casualty(rank=1, summary="did not handle it")
    failure = MeshFailure(Failure(mesh_name="owners", casualties=[owner], cause=cause))
    objects = {
        "ValueMesh": values,
        "ValueMesh-slice": values.slice(gpus=slice(1, 3)),
        "Shape": shape.select(gpus=1),
        "Slice": Slice(offset=1, sizes=[2, 2], strides=[4, 1]),
        "Extent": shape.extent,
        "Point": Point(5, Extent(["hosts", "gpus"], [2, 3])),
        "MeshFailure": failure,
        "ActorError": ActorError(KeyError("lr"), "step() raised", (2, 5)),
        "SupervisionError": SupervisionError(failure),
        "StoppedError": StoppedError(MeshFailure(Failure(mesh_name="pool", stop_reason="done"))),
        "Refused": Refused("the message", 403),
    }
    plain = UnpicklableError, BufferLostError, SlurmError, DataDependentError
    for kind in (*plain, RefusedError, NotFoundError, UnreachableError):
        objects[kind.__name__] = kind("the message")
    for name, value in objects.items():
        (out / f"{name}.pickle").write_bytes(pickle.dumps(value))


def write_settings(out):
    import mesh_client as m

    objects = [
        m.MeshEvent("ready", "crew", True, (1,), None, 2.0),
        m.Restart(5, 9.0, "mesh"),
        m.BootstrapCommand("python3", env={"A": "b"}),
        m.AllocSpec(m.AllocConstraints({"zone": "a"}), hosts=2, gpus=4),
        m.DebugSessionInfo("crew", 1, {"gpus": 1}, "node0", "step", 7),
    ]
    (out / "settings.pickle").write_bytes(pickle.dumps(objects))


def write_jobs(out):
    for job in (
        SSHJob({"farm": ["gpu1", "me@gpu2"]}, python="/opt/bin/python", env={"A": "1"}, port=7000),
        SlurmJob({"farm": 2}, partition="gpu", account="lab", time_limit="2:00:00"),
        KubernetesJob({"farm": 2}, image="train:1", namespace="lab", resources={"cpu": 4}),
    ):
        job.dump(out / job._resolve(DEFAULT).name)
    LocalJob(["front", "back"]).dump(out / "local.json")
    job = ProcessJob({"farm": 2}, lease=5)
    try:
        job.state()
        job.dump(out / "process.json")
    finally:
        job.kill()


def write_record(out):
    with tempfile.TemporaryDirectory() as os.environ["WORKSPACE_DIR"]:
        file = {"kind": wire.CHANGE_KIND_FILE, "mode": 0o644, "data": b"x = 1\n"}
        changes = [
            wire.Change(path=b"pkg", kind=wire.CHANGE_KIND_DIRECTORY, mode=0o755, digest="d0"),
            wire.Change(path=b"pkg/kept.py", stamp="s1", digest="d1", **file),
            wire.Change(path=b"gone.py", stamp="s2", digest="d2", **file),
            wire.Change(path=b"gone.py", kind=wire.CHANGE_KIND_DELETE),
        ]
        asyncio.run(Mirror().Update(wire.UpdateRequest(tree=b"project", changes=changes)))
        shutil.copy(*Path(os.environ["WORKSPACE_DIR"]).glob("*/*.jsonl"), out)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    write_pickles(out)
    write_settings(out)
    write_jobs(out)
    write_record(out)
    new_credentials().save(out)
