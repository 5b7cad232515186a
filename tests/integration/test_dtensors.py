"""A `DTensor` in a message is right where it arrives, or is refused."""

import io

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import mesh_client
from mesh_client import Actor, ActorError, endpoint, per_rank
from mesh_client.spmd import setup_torch_elastic_env
from support import WAIT, values


class Member(Actor):
    def __init__(self, early=None):
        self.early = early

    @endpoint
    def join(self):
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.weight = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
        return self.weight

    @endpoint
    def add(self, other=None):
        return (self.weight + (self.early if other is None else other)).to_local().tolist()

    def __cleanup__(self, error):
        if dist.is_initialized():
            dist.destroy_process_group()


def members(procs, *args):
    setup_torch_elastic_env(procs)
    crew = procs.spawn("members", Member, *args)
    return crew, values(crew.join.call())


@pytest.fixture(scope="module")
def trainers(job):
    with mesh_client.this_host().spawn_procs({"gpus": 2}) as procs:
        yield members(procs)


def test_each_rank_takes_its_own_shard_and_no_other(trainers):
    crew, shards = trainers
    assert values(crew.add.call(per_rank(shards))) == [[0, 2], [4, 6]]
    for stray in (shards[0], shards[0].detach(), torch.nn.Parameter(shards[0])):
        with pytest.raises(ActorError, match=r"DTensor.* rank 0 has reached rank 1.*full_tensor"):
            crew.slice(gpus=1).add.call_one(stray).get(WAIT)


def test_the_script_can_read_and_save_a_shard(trainers):
    shard, file = trainers[1][1], io.BytesIO()
    assert shard.to_local().tolist() == [2, 3]
    torch.save(shard, file)
    assert b"mesh_server" not in file.getvalue()
    file.seek(0)
    assert torch.load(file).to_local().tolist() == [2, 3]


def test_a_shard_that_comes_before_the_process_group_is_checked_when_it_is_used(
    trainers, new_procs
):
    crew, _ = members(new_procs({"gpus": 2}), trainers[1][0])
    assert crew.slice(gpus=0).add.call_one().get(WAIT) == [0, 2]
    with pytest.raises(ActorError, match="rank 0 has reached rank 1"):
        crew.slice(gpus=1).add.call_one().get(WAIT)


def test_a_group_of_another_size_refuses_a_shard(trainers, new_procs):
    crew, _ = members(new_procs({"gpus": 1}))
    with pytest.raises(
        ActorError, match=r"ranks \[\[0, 1\]\] has reached a process with \[\[0\]\]"
    ):
        crew.add.call_one(trainers[1][0]).get(WAIT)
