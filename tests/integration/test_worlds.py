"""A `torch.distributed` world over time: its port, its replacements, its aborts, its DeviceMesh."""

import errno
import os
import socket
import sys
import threading
import types

import pytest
import torch
import torch.distributed as dist

from mesh_client import (
    Actor,
    ActorError,
    Restart,
    SupervisionError,
    context,
    endpoint,
    per_rank,
)
from mesh_client.spmd import device_mesh, setup_torch_elastic_env
from support import WAIT, AsyncRunner, Runner, ask, die, eventually, failure_of, values

pytestmark = pytest.mark.procs


class Witness(Runner):
    def __init__(self):
        self.at_birth = dict(os.environ)

    @endpoint
    def born_with(self, name):
        return self.at_birth.get(name)


def born_with(witnesses, name):
    return values(witnesses.born_with.call(name))


def is_held(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", int(port)))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def test_replacements_are_born_with_the_variables(new_procs, faults):
    procs = new_procs({"n": 3}, bootstrap=lambda: os.environ.update(RANK="mine"))
    setup_torch_elastic_env(procs.slice(n=slice(1, 3)))
    witnesses = procs.spawn("witnesses", Witness)
    _, port, _ = born_with(witnesses, "MASTER_PORT")
    assert is_held(port)

    failure_of(witnesses.slice(n=1).run.call(die))
    procs.respawn().get(WAIT)
    assert born_with(witnesses, "MASTER_PORT") == [None, port, port]
    assert born_with(witnesses, "TORCHELASTIC_RESTART_COUNT") == [None, "1", "0"]

    for count in "23":
        procs.respawn(all=True).get(WAIT)
        old, (_, port, same) = port, born_with(witnesses, "MASTER_PORT")
        assert old != port == same and is_held(port)
        assert born_with(witnesses, "TORCHELASTIC_RESTART_COUNT") == [None, count, count]
        assert born_with(witnesses, "RANK") == ["mine", "0", "1"]


def test_the_users_port_is_kept(new_procs):
    procs = new_procs({"n": 2}, restart=Restart(max_restarts=5, scope="mesh"))
    setup_torch_elastic_env(procs, master_port=1234)
    witnesses = procs.spawn("witnesses", Witness)
    failure_of(witnesses.run.call(die))
    assert born_with(witnesses, "MASTER_PORT") == ["1234"] * 2
    assert born_with(witnesses, "TORCHELASTIC_MAX_RESTARTS") == ["5"] * 2


def test_a_dead_or_stopped_rank_fails_the_setup(new_procs, faults):
    procs = new_procs({"n": 2})
    setup_torch_elastic_env(procs)
    failure = failure_of(procs.spawn("trainers", Runner).slice(n=1).run.call(die))
    assert failure.mesh_name == "trainers"
    with pytest.raises(SupervisionError, match="SIGKILL"):
        setup_torch_elastic_env(procs)
    procs.stop().get(WAIT)
    with pytest.raises(SupervisionError, match="stop"):
        setup_torch_elastic_env(procs)


def test_a_bootstrap_can_set_up_its_own_proc(new_procs):
    procs = new_procs(bootstrap=lambda: setup_torch_elastic_env(context().actor_instance.proc))
    assert born_with(procs.spawn("witness", Witness), "WORLD_SIZE") == ["1"]


@pytest.mark.parametrize("kind", [Runner, AsyncRunner])
def test_a_death_aborts_the_nccl_work_of_its_own_world(new_procs, faults, tmp_path, kind):
    def imitate_nccl():
        aborted = threading.Event()
        sys.modules["torch.distributed.distributed_c10d"] = types.SimpleNamespace(
            is_initialized=lambda: True,
            get_backend_config=lambda: "cpu:gloo,cuda:nccl",
            _abort_process_group=aborted.set,
            aborted=aborted,
        )

    def was_aborted(seconds):
        return sys.modules["torch.distributed.distributed_c10d"].aborted.wait(seconds)

    async def train():
        (tmp_path / "started").touch()
        was_aborted(None)
        (tmp_path / "saved").touch()

    procs = new_procs({"n": 3})
    setup_torch_elastic_env(procs.slice(n=slice(0, 2)))
    setup_torch_elastic_env(procs.slice(n=2))
    runners = procs.spawn("runners", Runner)
    values(runners.run.call(imitate_nccl))
    survivor = procs.spawn("trainers", kind).slice(n=0).run.call_one(train)
    eventually((tmp_path / "started").exists)
    failure_of(runners.slice(n=1).run.call(die))
    assert "CancelledError" in str(survivor.exception(WAIT))
    assert ask(runners.slice(n=0), was_aborted, None) is True
    assert ask(runners.slice(n=2), was_aborted, 0) is False
    assert not (tmp_path / "saved").exists()


class Summer(Actor):
    def __init__(self, value):
        self.mesh, self.value = device_mesh("cpu"), value

    @endpoint
    def total(self, dim):
        mesh, total = device_mesh("cpu"), torch.tensor(self.value)
        dist.all_reduce(total, group=mesh.get_group(dim))
        return total.item(), mesh is self.mesh

    @endpoint
    def die(self):
        die()


def test_device_mesh_has_the_meshs_dimensions_in_every_life(new_procs):
    procs = new_procs({"gpus": 4}, restart=Restart(scope="mesh"))
    grid = procs.split(gpus=("dp", "tp"), tp=2)
    summers = grid.spawn("summers", Summer, per_rank([1, 10], dim="dp"))
    for life in range(2):
        assert values(summers.total.call("tp")) == [(2, True)] * 2 + [(20, True)] * 2
        assert values(summers.total.call("dp")) == [(11, True)] * 4
        assert values(summers.flatten("all").total.call("all")) == [(22, False)] * 4
        if life == 0:
            failure_of(summers.slice(dp=1, tp=0).die.call())


def test_device_mesh_refuses_cuda_without_a_gpu(new_procs):
    procs = new_procs(bootstrap=lambda: os.environ.update(CUDA_VISIBLE_DEVICES=""))
    with pytest.raises(ActorError, match="needs a GPU, but this proc has none"):
        ask(procs.spawn("runner", Runner), device_mesh, "cuda")


def test_device_mesh_refuses_a_process_group_of_other_ranks(new_procs):
    procs = new_procs({"n": 2})
    setup_torch_elastic_env(procs)
    values(procs.spawn("all", Runner).run.call(lambda: dist.init_process_group("gloo")))
    with pytest.raises(ActorError, match=r"rank 0 of 1 in 'one', but its proc is rank 1 of 2"):
        ask(procs.slice(n=1).spawn("one", Runner), device_mesh)
    with pytest.raises(RuntimeError, match="must be called by an actor"):
        device_mesh()
