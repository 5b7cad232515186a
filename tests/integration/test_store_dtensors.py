"""A `StateStore` with DTensors and FSDP2, and its checkpoints, against torch's own."""

import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from mesh_client import ActorError, ProcMesh, Shape, this_host
from mesh_client.meshes.actor_mesh import actors_of
from mesh_client.meshes.placement import ProcMeshInfo
from mesh_client.spmd import device_mesh
from mesh_client.store import StateStore
from support import WAIT, Runner, ask, values
from support.sharded import keepers, publish, pull, whole

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STORED = Path(__file__).parents[1] / "unit/stored/store-checkpoint-1"

LAYOUTS = [
    (Shard(0), Shard(1)),
    (Shard(0), Shard(0)),
    (Replicate(), Shard(1)),
    (Replicate(), Replicate()),
    (_StridedShard(0, split_factor=2), Shard(0)),
    (_StridedShard(1, split_factor=2), Replicate()),
]
SHAPES = [(8, 8), (7, 5), (1, 3)]


class Rank(Runner):
    def __cleanup__(self, error):
        if dist.is_initialized():
            dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(job):
    preload = ["mesh_client.store.StateStore", "torch.distributed.checkpoint", "torch._dynamo"]
    return this_host().spawn_procs({"dp": 2, "tp": 2}, preload=preload).spawn("ranks", Rank)


@pytest.fixture(scope="module")
def store(job):
    return StateStore("state")


def spread(tensor, layout):
    return distribute_tensor(tensor, device_mesh(), layout, src_data_rank=None)


def reshard_in_every_way(store):
    state = {
        f"{shape}{source}": spread(whole(shape, 1), source)
        for shape in SHAPES
        for source in LAYOUTS
    }
    store.publish({**state, "scalar": spread(torch.tensor(3.0), LAYOUTS[3])}, 1).get(WAIT)
    for layout in LAYOUTS:
        into = {name: spread(torch.zeros(each.shape), layout) for name, each in state.items()}
        store.pull(into, version=1).get(WAIT)
        for name, each in into.items():
            expected = spread(whole(each.shape, 1).float(), layout)
            assert torch.equal(each.to_local(), expected.to_local()), (name, layout)
    with pytest.raises(ValueError, match="'sum' has a Partial placement"):
        store.publish({"sum": DTensor.from_local(torch.ones(1), device_mesh(), [Partial()] * 2)}, 2)


def test_any_placements_are_read_as_any_others(store, ranks):
    ranks.run.call(reshard_in_every_way, store).get(WAIT)
    store.pull(state := {}).get(WAIT)
    assert state.pop("scalar") == 3 and len(state) == len(SHAPES) * len(LAYOUTS)
    assert all(torch.equal(each, whole(each.shape, 1)) for each in state.values())


def build(seed, *, sharded):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))
    if sharded:
        mesh = device_mesh()
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
    return model, torch.optim.AdamW(model.parameters(), lr=0.1 + seed, foreach=False)


def train(model, optimizer):
    loss = model(whole((4, 5), 0).float().sin()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def state_of(model, optimizer):
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def train_and_publish(store, path):
    trainer = build(0, sharded=True)
    train(*trainer)
    store.publish(state_of(*trainer), version=7).get(WAIT)
    dcp.save(state_of(*trainer), checkpoint_id=path)
    return [train(*trainer) for _ in range(3)]


def resume(read, sharded):
    trainer = build(1, sharded=sharded)
    read(state := state_of(*trainer))
    set_state_dict(*trainer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    return [train(*trainer) for _ in range(3)]


def test_fsdp_resumes_from_memory_and_from_either_kind_of_checkpoint(store, ranks, tmp_path):
    losses = values(ranks.run.call(train_and_publish, store, tmp_path / "theirs"))[0]

    def from_store(state):
        store.restore(state).get(WAIT)

    def from_ours(state):
        dcp.load(state, checkpoint_id=tmp_path / "ours")

    assert values(ranks.run.call(resume, from_store, True)) == [losses] * 4
    with pytest.raises(ActorError, match=r"sharded over this mesh.*get_state_dict"):
        ranks.run.call(from_store, {"optim": {"state": {}}}).get(WAIT)
    assert store.save(tmp_path / "ours").get(WAIT) == 7
    assert values(ranks.run.call(resume, from_ours, True)) == [losses] * 4
    assert resume(from_ours, False) == pytest.approx(losses, rel=1e-4)
    for path, version in [("theirs", 0), ("ours", 7)]:
        assert store.load(tmp_path / path).get(WAIT) == version == store.latest().get(WAIT)
        assert store.pull({"scaler": {}}).get(WAIT) == version  # torch saves no empty dict.
        assert values(ranks.run.call(resume, from_store, True)) == [losses] * 4
        assert resume(from_store, False) == pytest.approx(losses, rel=1e-4)


ODD_STATE = {
    "optim": {"state": {0: {"step": torch.tensor(2.0)}}, "groups": [{"betas": (0.9, 0.99)}]},
    "empty": torch.zeros(0, 3),
    "half": torch.ones(2, dtype=torch.bfloat16),
    "note": "text",
}


def test_torch_alone_opens_a_checkpoint_and_the_store_gets_its_keys_back(store, tmp_path):
    published = store.publish(ODD_STATE, version=3)
    assert store.save(tmp_path / "a/b").get(WAIT) == 3
    published.get(WAIT)
    assert b"mesh_" not in b"".join(file.read_bytes() for file in (tmp_path / "a/b").iterdir())
    dcp_to_torch_save(tmp_path / "a/b", tmp_path / "one.pt")
    theirs = torch.load(tmp_path / "one.pt")
    assert repr(theirs) == repr(ODD_STATE).replace("{0:", "{'0':")
    for path in (tmp_path / "a/b", STORED):
        assert store.load(path, version=9).get(WAIT) == 9
        store.pull(state := {}).get(WAIT)
        assert repr(state) == repr(ODD_STATE)


def fail_to_replace_metadata():
    replace = os.replace

    def failing(source, target):
        if Path(target).name == ".metadata":
            os.replace = replace
            raise OSError("the disk is full")
        replace(source, target)

    os.replace = failing


def test_a_save_replaces_a_checkpoint_whole_or_not_at_all(store, ranks, tmp_path):
    path = tmp_path / "latest"
    ranks.run.call(publish, store, 1).get(WAIT)
    assert values(ranks.run.call(lambda: store.save(path).get(WAIT))) == [1] * 4
    ranks.run.call(publish, store, 2).get(WAIT)
    [keeper] = keepers(store, as_actors=True).values()
    procs = ProcMesh(ProcMeshInfo(*actors_of(keeper).info[:2], 1, None), Shape.unity())
    ask(procs.spawn("saboteur", Runner), fail_to_replace_metadata)
    with pytest.raises(OSError, match="the disk is full"):
        store.save(path).get(WAIT)
    assert store.load(path).get(WAIT) == 1 == pull(store)
    saving = store.save(path, version=3)
    ranks.run.call(publish, store, 3).get(WAIT)
    assert saving.get(WAIT) == 3 == store.load(path).get(WAIT) == pull(store)
    assert os.listdir(tmp_path) == ["latest"] and len(os.listdir(path)) == 2


def publish_and_begin_to_save(store, path):
    publish(store, 8)
    Rank.saving = store.save(path)
    store.latest().get(WAIT)  # The save has arrived.


def test_a_rank_that_is_ahead_saves_what_it_has_published(store, ranks, tmp_path):
    first = ranks.slice(dp=0, tp=0)
    ask(first, publish_and_begin_to_save, store, tmp_path)
    for others in (ranks.slice(dp=0, tp=1), ranks.slice(dp=1)):
        others.run.call(publish, store, 8).get(WAIT)
    assert ask(first, lambda: Rank.saving.get(WAIT)) == 8


def test_a_bad_path_is_named_and_nothing_is_lost(store, tmp_path):
    with pytest.raises(LookupError, match="'unused' has no version to save"):
        StateStore("unused").save(tmp_path / "none").get(WAIT)
    publish(store, 4)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="neither empty nor a checkpoint"):
        store.save(tmp_path).get(WAIT)
    with pytest.raises(FileNotFoundError, match="is no checkpoint"):
        store.load(tmp_path).get(WAIT)
    store.save(path := tmp_path / "saved").get(WAIT)
    [data] = path.glob("*.distcp")
    os.truncate(data, 100)
    with pytest.raises(ValueError, match="is damaged"):
        store.load(path, version=5).get(WAIT)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    metadata.actormesh["format"] += 1
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(ValueError, match="saved by a later release"):
        store.load(path).get(WAIT)
    assert pull(store) == 4 and (tmp_path / "notes.txt").read_text() == "mine"
