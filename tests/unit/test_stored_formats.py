"""What an earlier release pickled or saved still loads. `stored/generate.py` made the files."""

import asyncio
import json
import pickle
import shutil
from pathlib import Path

import pytest

import mesh_client
from mesh_api.v1.workspace_pb2 import ReserveRequest, SurveyRequest, TreeSource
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
from mesh_client.job import (
    KubernetesJob,
    LocalJob,
    ProcessJob,
    SlurmError,
    SlurmJob,
    SSHJob,
    job_load,
)
from mesh_client.job.base import DEFAULT
from mesh_client.job.kubernetes_api import Refused
from mesh_client.rdma import BufferLostError
from mesh_server.host.workspace.mirror import Mirror
from mesh_server.host.workspace.record import Record
from mesh_server.model.errors import NotFoundError, RefusedError, UnreachableError
from mesh_server.model.workspace import OWN_DIRECTORY
from mesh_server.transport.grpc.credentials import Credentials

STORED = Path(__file__).with_name("stored")
GRID = Extent(["hosts", "gpus"], [2, 3])


def load(kind, variant=""):
    value = pickle.loads((STORED / f"{kind.__name__}{variant}.pickle").read_bytes())
    assert type(value) is kind
    return value


def test_value_meshes_keep_their_values_and_can_be_sliced():
    whole, part = load(ValueMesh), load(ValueMesh, "-slice")
    assert (whole.extent, whole.values()) == (GRID, list("abcdef"))
    assert (part.sizes, part.values()) == ({"hosts": 2, "gpus": 2}, list("bcef"))
    assert part.slice(hosts=1).item(gpus=0) == whole.item(hosts=1, gpus=1) == "e"


def test_shapes_keep_their_labels_and_ranks():
    shape, point = load(Shape), load(Point)
    assert (shape.labels, shape.ranks()) == (["hosts"], [1, 4])
    assert list(load(Slice)) == [1, 2, 5, 6]
    assert load(Extent) == point.extent == GRID
    assert (point.rank, dict(point)) == (5, {"hosts": 1, "gpus": 2})


def test_a_failure_keeps_its_ranks_and_its_cause():
    error = load(SupervisionError)
    for failure in (load(MeshFailure), error.failure):
        assert (failure.mesh_name, failure.ranks) == ("owners", [1])
        assert (failure.cause.mesh_name, failure.cause.ranks) == ("pool", [4])
        assert "(gpus=4, host gpu1, pid 71) was killed by SIGKILL" in failure.report()
        assert failure.report() == str(error)
    assert str(load(StoppedError)) == "actor mesh 'pool' was stopped: done"


def test_an_actor_error_keeps_its_exception_and_ranks():
    error = load(ActorError)
    assert (str(error), repr(error.exception)) == ("step() raised", "KeyError('lr')")
    assert (error.rank, error.ranks) == (2, (2, 5))


@pytest.mark.parametrize(
    "kind",
    [UnpicklableError, BufferLostError, SlurmError, RefusedError, NotFoundError, UnreachableError],
)
def test_an_error_keeps_its_message(kind):
    assert str(load(kind)) == "the message"


def test_a_refusal_by_kubernetes_keeps_its_status():
    error = load(Refused)
    assert (str(error), error.status) == ("the message", 403)


def test_the_error_of_distributed_tensors_keeps_its_message():
    pytest.importorskip("torch")
    from mesh_client.tensor import DataDependentError

    assert str(load(DataDependentError)) == "the message"


def test_credentials_load_and_are_written_the_same_way():
    text = (STORED / "credentials.json").read_text()
    credentials = Credentials.load(STORED)
    assert credentials.token == json.loads(text)["token"]
    assert credentials.to_json() == text


@pytest.mark.parametrize("kind", [LocalJob, ProcessJob, SSHJob, SlurmJob, KubernetesJob])
def test_a_saved_job_of_format_1_loads_and_is_written_in_format_2(kind, tmp_path):
    (stored,) = STORED.glob(f"{kind.kind}*.json")
    job = job_load(shutil.copy(stored, tmp_path))  # Only a file of this user's own is loaded.
    assert type(job) is kind
    job.dump(tmp_path / "again.json")
    newer = {**json.loads(stored.read_text()), "version": 2, "spares": []}
    assert json.loads((tmp_path / "again.json").read_text()) == newer


def test_a_saved_job_with_spares_loads_and_is_written_the_same_way(tmp_path):
    stored = STORED / "version-2-process.json"
    job_load(shutil.copy(stored, tmp_path)).dump(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == stored.read_text()


def test_the_record_of_a_job_whose_host_agents_have_ended_is_understood(tmp_path):
    assert len(json.loads((STORED / "process.json").read_text())["record"]["agents"]) == 2
    assert not job_load(shutil.copy(STORED / "process.json", tmp_path)).active


@pytest.mark.parametrize("kind", [SSHJob, SlurmJob, KubernetesJob])
def test_a_job_looks_for_itself_under_the_same_default_name(kind, monkeypatch):
    """Under another name, the job that an earlier release started would be left running."""
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    (stored,) = STORED.glob(f"{kind.kind}-*.json")
    job = kind(**json.loads(stored.read_text())["spec"])
    assert job._resolve(DEFAULT) == Path(".mesh", stored.name).absolute()


def test_a_slurm_job_that_declines_whole_nodes_finds_its_saved_job(monkeypatch, tmp_path):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    (stored,) = STORED.glob("slurm-*.json")
    job = SlurmJob(**json.loads(stored.read_text())["spec"], exclusive=False)
    assert job._resolve(DEFAULT).name == stored.name
    job.dump(tmp_path / "job.json")
    assert job_load(tmp_path / "job.json")._spec()["exclusive"] is False


def test_a_workspace_record_is_found_and_keeps_its_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKSPACE_DIR", str(tmp_path))
    (tmp_path / OWN_DIRECTORY).mkdir()
    (tmp_path / "project" / "pkg").mkdir(parents=True)
    record = Record(Path(shutil.copy(*STORED.glob("*.jsonl"), tmp_path / OWN_DIRECTORY)))
    record.refresh()
    kept = record.entries["pkg/kept.py"]
    assert (kept.stamp, kept.digest) == ("s1", "d1")
    survey = asyncio.run(Mirror().Survey(SurveyRequest(tree=b"project")))
    # The file is missing from this workspace, so only the directory is as it was mirrored.
    assert (list(survey.paths), list(survey.digests)) == ([b"pkg", b"pkg/kept.py"], ["d0", ""])


def test_pickled_events_and_settings_load():
    event, restart, command, spec, session = pickle.loads((STORED / "settings.pickle").read_bytes())
    assert event == mesh_client.MeshEvent("ready", "crew", True, (1,), None, 2.0)
    assert restart == mesh_client.Restart(5, 9.0, "mesh")
    assert command == mesh_client.BootstrapCommand("python3", env={"A": "b"})
    assert (spec.hosts, spec.constraints.match_labels) == (2, {"zone": "a"})
    assert (session.actor_name, session.rank) == ("crew", 1)


def test_a_workspace_record_of_version_1_goes_to_the_first_project_to_sync(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKSPACE_DIR", str(tmp_path))
    (tmp_path / OWN_DIRECTORY).mkdir()
    file = Path(shutil.copy(*STORED.glob("*.jsonl"), tmp_path / OWN_DIRECTORY))
    kept = [b"pkg", b"pkg/kept.py"]
    for source, paths in (b"/first", kept), (b"/second", []), (b"/first", kept):
        mirror, trees = Mirror(), [TreeSource(tree=b"project", source=source)]
        asyncio.run(mirror.Reserve(ReserveRequest(machine="laptop", trees=trees)))
        assert list(asyncio.run(mirror.Survey(SurveyRequest(tree=b"project"))).paths) == paths
        mirror.close()
    claim = {"tree": "project", "machine": "laptop", "source": "/first"}
    assert json.loads(file.read_text().splitlines()[0]) == {"version": 2, "claim": claim}
