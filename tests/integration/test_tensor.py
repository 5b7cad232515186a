"""The tensor engine's collectives, moves, remote functions and failures, on real procs."""

import asyncio
import gc
import itertools
import logging
import os
import pickle
import signal
import sys
import threading
import time

import pytest
import torch

import mesh_client
from mesh_client import (
    Actor,
    ActorError,
    Channel,
    SupervisionError,
    as_endpoint,
    concurrent_endpoint,
    endpoint,
    per_rank,
    send,
    this_proc,
)
from mesh_client.tensor import (
    actor_calls,
    call_on_shard_and_fetch,
    fetch_shard,
    groups,
    inspect,
    reduce,
    reduce_,
    remote,
    show,
    slice_mesh,
    to_mesh,
)
from mesh_client.tensor.shards import shards_of
from mesh_server.model.limits import CREDIT_WINDOW
from support import WAIT, Runner, eventually, tensor_grid, values
from support.interrupts import Handler, interrupt
from support.loopback_agents import Agent
from support.tensor_grid import ranks, shards

grid = tensor_grid.grid


@remote(propagate=torch.empty_like)
def fail_where(tensor):
    if tensor.any():
        raise MemoryError("no room")
    return tensor


def test_functions_move_each_tensor_of_a_tree_once(grid):
    tied = ranks(grid).clone()
    tree = {"tied": [tied, tied], "step": 7}
    assert shards(reduce(tree, "col")["tied"][1]) == [1, 1, 5, 5]
    assert shards(to_mesh(slice_mesh(tree, row=1), grid)["tied"][0]) == [2, 3, 2, 3]
    assert reduce_(tree, "row")["step"] == 7
    assert shards(tied) == [2, 4, 2, 4]


def test_an_endpoint_that_pickles_a_distributed_tensor_raises_the_real_error(new_procs):
    class Pickling(Actor):
        @endpoint
        def run(self):
            pickle.dumps(this_proc().rank_tensor(()))

    with pytest.raises(ActorError) as caught:
        new_procs({"gpus": 1}).spawn("pickling", Pickling).run.call_one().get(WAIT)
    assert isinstance(caught.value.exception, TypeError)
    assert str(caught.value.exception).startswith("a distributed tensor can be sent only")
    assert str(pickle.loads(pickle.dumps(caught.value.exception))) == str(caught.value.exception)


def test_the_controller_does_not_wait_even_for_adam(grid, tmp_path):
    gate = tmp_path / "gate"
    with grid.activate():
        remote(lambda: eventually(gate.exists), propagate="inspect")()
        weight = torch.ones(1, requires_grad=True)
        weight.sum().backward()
        torch.optim.Adam([weight], lr=0.5).step()
        fetched = fetch_shard(weight)
        assert not fetched.done()
        gate.touch()
    assert fetched.get(WAIT).item() == pytest.approx(0.5)


def test_a_command_leaves_without_a_fetch(grid, tmp_path):
    with grid.slice(row=0, col=0).activate():
        remote((tmp_path / "sign").touch, propagate="inspect")()
        eventually((tmp_path / "sign").exists)


def test_procs_free_what_the_controller_drops(grid):
    name = ranks(grid).shard_ref.mesh.stream.name
    held = remote(lambda: len(shards_of(name).values))
    gc.collect()
    with grid.activate():
        before = values(held.call())
        kept = [torch.ones(2) + 1 for _ in range(300)]
        assert values(held.call()) == [count + 300 for count in before]
        view = kept[0][1:].data
        del kept
        assert values(held.call()) == [count + 1 for count in before]
    assert view.tolist() == [2.0]


def test_ways_to_look_at_a_mesh(grid, capsys):
    by_dim = grid.rank_tensors()
    assert inspect(by_dim, shard={"row": 1}) == {"row": 1, "col": 0}
    show(by_dim["col"], col=1)
    assert capsys.readouterr().out == "tensor(1)\n"
    pid = call_on_shard_and_fetch(lambda _: os.getpid(), by_dim["row"], shard={"row": 1}).get(WAIT)
    header, _, *rows = (line.split() for line in grid.to_table().splitlines())
    assert (header, len(rows)) == (["row", "col", "host", "pid"], 4)
    assert (rows[2][:2], rows[2][3]) == (["1", "0"], str(pid))
    with pytest.raises(IndexError, match="row=2"):
        fetch_shard(by_dim, row=2)
    with pytest.raises(TypeError, match="fetch_shard"):
        pickle.dumps(by_dim)


@pytest.mark.parametrize(
    ("dims", "reduction", "expected"),
    [
        ("col", "sum", [3, 3, 7, 7]),
        ("row", "avg", [2, 3, 2, 3]),
        (("row", "col"), "product", [24] * 4),
        ("row", "min", [1, 2, 1, 2]),
        ("col", "max", [2, 2, 4, 4]),
        (("col", "row"), "stack", [[1, 3, 2, 4]] * 4),
    ],
)
def test_reduce(grid, dims, reduction, expected):
    source = ranks(grid) + 1.0
    assert shards(source.reduce(dims, reduction)) == expected
    assert shards(source) == [1, 2, 3, 4]


@pytest.mark.parametrize("reduction", ["min", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_on_any_proc_wins_an_extreme(grid, reduction, dtype):
    with grid.activate():
        source = torch.where(torch.arange(5) == ranks(grid), torch.nan, 1.0).to(dtype)
    assert source.reduce((), reduction).isnan().tolist() == [True] * 4 + [False]
    rows = source[[0, 1, 4, 3]].reduce((), reduction, scatter=True)
    assert shards(rows.isnan()) == [True, True, False, True]


def test_narrow_dtypes_are_reduced_without_overflow(grid):
    with grid.activate():
        large = torch.full((4,), 40000.0, dtype=torch.half)
        signed = large * (1 - 2 * grid.rank_tensor("row"))
        short = ranks(grid).short()
    assert large.reduce((), "avg").tolist() == [40000] * 4
    assert large.reduce((), "avg", scatter=True).item() == 40000
    assert signed.reduce(()).tolist() == [0] * 4
    assert inspect(short.reduce(())).dtype is torch.int16 and short.reduce(()).item() == 6


def test_reduce_scatters_and_works_in_place(grid):
    with grid.activate():
        rows = ranks(grid) * 10 + torch.arange(2)
    assert shards(rows.reduce("col", scatter=True)) == [10, 12, 50, 52]
    assert shards(rows.reduce("col", "stack", True)) == [[0, 10], [1, 11], [20, 30], [21, 31]]
    assert shards((rows > 10).reduce("col")) == [[False, True]] * 2 + [[True, True]] * 2
    assert shards(rows[:0].reduce("col", "stack")) == [[[], []]] * 4
    rows[1:].reduce_("row", "max")
    assert shards(rows) == [[0, 21], [10, 31], [20, 21], [30, 31]]


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda x: x.reduce("gpus"), KeyError, "no dimension 'gpus'"),
        (lambda x: x.reduce("row", "mean"), ValueError, "one of"),
        (lambda x: x.reduce("row", "avg"), TypeError, "floating-point"),
        (lambda x: x.reduce("row", scatter=True), ValueError, "first dimension must be 2"),
        (lambda x: x.reduce_("row", "stack"), ValueError, "changes the shape"),
        (lambda x: x.to_mesh(x.mesh.slice(row=0)), ValueError, "slice_mesh"),
        (lambda x: x + x.slice_mesh(row=0), RuntimeError, "different meshes.*to_mesh"),
    ],
)
def test_a_bad_collective_is_refused_at_once(grid, use, error, message):
    with pytest.raises(error, match=message):
        use(ranks(grid))


def test_reshaped_meshes_reduce_and_move(grid):
    split = grid.flatten("all").split(all=("dp", "tp"), tp=2)
    column = grid.slice(col=1).rename(row="stage")
    moved = ranks(grid).to_mesh(split)
    assert shards(moved.reduce("dp")) == [2, 4, 2, 4]
    assert shards(moved.slice_mesh(dp=1).to_mesh(column).reduce("stage", "stack")) == [[2, 3]] * 2
    assert shards(moved.slice_mesh(tp=1).to_mesh(split)) == [1, 1, 3, 3]
    assert shards(moved.slice_mesh(dp=1, tp=0).to_mesh(grid)) == [2] * 4


def test_gradients_cross_moves_and_reductions(grid):
    with grid.activate():
        weight = torch.ones(2, requires_grad=True)
        spread = weight.slice_mesh(row=1).to_mesh(grid)
        (spread * ranks(grid)).reduce("col", "stack")[:, 0].sum().backward()
    assert shards(weight.grad) == [[0, 0], [0, 0], [4, 0], [8, 0]]


def test_autograd_notices_a_change_through_a_slice_of_the_mesh(grid):
    with grid.activate():
        saved = torch.zeros(1, requires_grad=True).exp()
        saved.detach().slice_mesh(row=0).mul_(5)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            saved.sum().backward()


def test_one_element_with_any_stride_can_be_stacked(grid):
    assert shards(ranks(grid).expand(1).reduce("col", "stack"))[3] == [[2], [3]]


def test_a_failed_remote_function_spoils_what_it_would_have_changed(grid):
    target, other = ranks(grid), ranks(grid)
    add = remote(lambda into, x, y: into.add_(x + y), propagate="mocked")
    add(target, other, fail_where(ranks(grid) == 0))
    with pytest.raises(ActorError, match="no room"):
        inspect(target)
    assert (inspect(target, row=1), shards(other)) == (4, [0, 1, 2, 3])


def test_only_shapes_are_cached(grid):
    look = remote(lambda x: (x, x.item()), propagate="cached")
    assert [look(ranks(grid) + offset)[1] for offset in (1, 2)] == [1, 2]


def test_running_out_of_memory_names_the_line_and_spoils_only_dependents(grid):
    with grid.activate():
        base, other = torch.zeros(4), torch.ones(1)
        view = base[:2]
        huge, line = torch.ones(1 << 58), sys._getframe().f_lineno
        base[2:].add_(huge.sum())
    for spoiled in (huge[:1], base, view + 1):
        with pytest.raises(ActorError, match=rf'(?s)test_tensor.py", line {line}\n.*allocate'):
            inspect(spoiled)
    assert shards(other + 1) == [[2]] * 4


def test_a_failed_check_spoils_the_result_that_it_guards(grid):
    with grid.activate():
        inverse = torch.linalg.inv(torch.eye(2) * grid.rank_tensor("row"))
    with pytest.raises(ActorError, match="singular"):
        inspect(inverse)
    assert inspect(inverse, row=1).tolist() == [[1, 0], [0, 1]]


def test_a_failure_on_one_proc_spoils_its_group_and_hangs_none(grid):
    partly = fail_where(ranks(grid) == 3).float()
    total, moved = partly.reduce("col"), partly.slice_mesh(row=1).to_mesh(grid)
    for spoiled, where in [(total, {"row": 1}), (moved, {"col": 1})]:
        with pytest.raises(ActorError, match="fail_where failed on rank 3") as caught:
            fetch_shard(spoiled, where).get(WAIT)
        assert type(caught.value.exception) is MemoryError
        assert inspect(spoiled) == 0
    assert shards(ranks(grid).reduce("col")) == [1, 1, 5, 5]


@pytest.mark.parametrize("propagate", [None, "cached", "mocked"])
def test_a_remote_function_finds_its_shapes(grid, propagate):
    offset = ranks(grid)

    @remote(propagate=propagate)
    def tile(x, *, times):
        return {"tiled": x.repeat(times), "times": times}

    for times in (1, 2, 2):
        result = tile(offset, times=times)
        assert (result["times"], shards(result["tiled"])[3]) == (times, [3] * times)


def test_a_remote_function_by_name_by_closure_and_with_a_wrong_promise(grid):
    rank = ranks(grid)
    assert shards(remote("torch.unique")(rank)) == [[0], [1], [2], [3]]
    assert values(remote(lambda: rank.item()).call()) == [0, 1, 2, 3]
    wrong = remote(lambda x: x, propagate=lambda x: x.new_empty(2))(rank)
    with pytest.raises(ActorError, match=r"shape=\(\).*but.*shape=\(2,\)"):
        inspect(wrong)
    with pytest.raises(RuntimeError, match="no mesh is active"):
        remote(os.getpid)()
    with pytest.raises(ValueError, match="propagate must be"):
        remote(os.getpid, propagate="guess")


def test_send_takes_a_remote_function(grid, tmp_path):
    port, receiver = Channel.open()
    send(remote(lambda x, by: x.item() * by), (ranks(grid),), {"by": 2}, port)
    assert sorted(receiver.recv().get(WAIT) for _ in range(4)) == [0, 2, 4, 6]
    send(fail_where, (fail_where(ranks(grid) >= 0),), {}, port, "choose")
    with pytest.raises(ActorError, match="no room"):
        receiver.recv().get(WAIT)
    touch = remote(lambda x, name: (tmp_path / f"{name}{x.item()}").touch())
    send(touch, (ranks(grid), "all"), {})
    send(touch, (ranks(grid), "one"), {}, selection="choose")
    shards(ranks(grid))
    assert sorted(each.name[:3] for each in tmp_path.iterdir()) == ["all"] * 4 + ["one"]
    with pytest.raises(TypeError, match="an endpoint or a @remote function"):
        send(print, (), {})


def test_the_last_remote_call_runs_and_one_that_a_failure_prevents_fails_the_script(run):
    script = run("""
        import torch
        from mesh_client import this_host
        from mesh_client.tensor import remote
        with this_host().spawn_procs().activate():
            good, bad = torch.ones(1), torch.ones(2)[torch.tensor([5])]
        remote(lambda x: print("saved bad"), propagate=lambda x: None)(bad)
        remote(lambda x: print("saved good"), propagate="inspect")(good)
    """)
    assert script.process.wait(2 * WAIT) == 1
    assert "saved good" in script.stdout and "saved bad" not in script.stdout
    assert "did not finish, because" in script.stderr and "out of bounds" in script.stderr


def test_a_failed_remote_call_fails_the_script_unless_a_fetch_has_raised_it(run):
    script = run("""
        import torch
        from mesh_client import ActorError, this_host
        from mesh_client.tensor import inspect, remote

        @remote(propagate=lambda x, why: x.clone())
        def save(x, why):
            raise OSError("disk " + why)

        with this_host().spawn_procs({"gpus": 2}).activate():
            try:
                inspect(save(torch.ones(1), "busy") + 1)
            except ActorError:
                save(torch.ones(1), "full")
    """)
    assert script.process.wait(2 * WAIT) == 1
    assert "OSError: disk full" in script.stderr and "OSError: disk busy" not in script.stderr


class Holder(Actor):
    def __init__(self, weights):
        self.seen = weights["x"].add_(1).item()

    @endpoint
    def get(self):
        return self.seen


def test_a_constructor_has_its_shard_in_order_with_the_operators(grid):
    x = ranks(grid) * 10
    holders = grid.slice(row=1).spawn("holders", Holder, {"x": x})
    assert shards(x.neg_()) == [0, -10, -21, -31]
    assert values(holders.get.call()) == [21, 31]
    with pytest.raises(TypeError, match="to_mesh"):
        grid.spawn("strays", Holder, {"x": x.slice_mesh(row=0)})


def test_a_constructor_that_is_run_again_says_that_its_shard_is_lost(new_procs, faults):
    procs = new_procs({"gpus": 1})
    holder = procs.spawn("holder", Holder, {"x": ranks(procs)})
    assert holder.get.call_one().get(WAIT) == 1
    remote(lambda x: os.kill(os.getpid(), signal.SIGKILL), propagate="inspect")(ranks(procs))
    eventually(lambda: faults)
    with pytest.raises(SupervisionError, match="lost when its proc was replaced"):
        procs.respawn().get(WAIT)
        holder.get.call_one().get(WAIT)


class Scale(Actor):
    @endpoint(propagate=lambda x, by: torch.empty_like(x))
    def times(self, x, by):
        return x * by

    @endpoint
    def bump(self, x, gate):
        eventually(gate.exists)
        return x.add_(1).item()

    def halve(self, x):
        return x / 2


class AsyncScale(Actor):
    @concurrent_endpoint(propagate=torch.empty_like)
    async def double(self, x):
        await asyncio.sleep(0)
        return x * 2


def test_an_actor_has_its_shard_in_order_with_the_operators(grid, tmp_path):
    scales, x, gate = grid.spawn("ordered", Scale), ranks(grid) * 10, tmp_path / "gate"
    seen = scales.bump.call(x, gate)
    dropped = scales.bump.call(ranks(grid), gate)
    scales.slice(row=1).bump.broadcast(x, gate)
    after = fetch_shard(x.neg_(), row=1)
    assert dropped.cancel() and not after.done()
    gate.touch()
    assert (values(seen), shards(x)) == ([1, 11, 21, 31], [-1, -11, -22, -32])
    assert values(scales.times.call(x, per_rank([0, 0, 0, -1]))) == [0, 0, 0, 32]
    scales.stop().get(WAIT)
    with pytest.raises(SupervisionError):
        scales.times.call(x, 1).get(WAIT)
    assert shards(x + 1) == [0, -10, -21, -31]


def test_the_engine_names_an_actor_that_holds_up_later_operations(new_procs, tmp_path):
    def log_to_a_file():
        actor_calls._EXPLAIN_SECONDS = 0.0
        logging.getLogger("actormesh").addHandler(logging.FileHandler(log))

    log, gate = tmp_path / "log", tmp_path / "gate"
    log.touch()
    procs = new_procs({"gpus": 1}, log_to_a_file)
    x = ranks(procs)
    bumped = procs.spawn("slow", Scale).bump.call_one(x, gate)
    later = fetch_shard(x * 2)
    eventually(lambda: "for 'slow', which takes or returns" in log.read_text())
    gate.touch()
    assert (bumped.get(WAIT), later.get(WAIT).item()) == (1, 2)


def test_a_concurrent_endpoint_can_wait_for_a_later_operation(grid):
    class Waiter(Actor):
        @concurrent_endpoint
        async def add(self, x, reply_to):
            port, receiver = Channel.open()
            reply_to.send(port)
            return x.item() + await receiver.recv()

    x, (port, receiver) = ranks(grid), Channel.open()
    total = grid.slice(row=1, col=1).spawn("waiter", Waiter).add.call_one(x, port)
    receiver.recv().get(WAIT).send(fetch_shard(x + 10).get(WAIT).item())
    assert total.get(WAIT) == 13


def test_rref_keeps_results_and_failures_on_the_procs(grid):
    scales, waiting, x = grid.spawn("sync", Scale), grid.spawn("async", AsyncScale), ranks(grid)
    assert shards(waiting.double.rref(scales.times.rref(x, 3))) == [0, 6, 12, 18]
    assert values(waiting.double.call(x)) == [0, 2, 4, 6]
    halve = as_endpoint(scales.slice(row=1).halve, propagate=lambda x: x / 2)
    assert shards(halve.rref(x)) == [1.0, 1.5]
    with pytest.raises(ActorError, match=r"(?s)Scale.times failed.*NoneType"):
        inspect(scales.times.rref(x, None))
    with pytest.raises(ActorError, match="no room"):
        scales.times.call(fail_where(x), 1).get(WAIT)
    with pytest.raises(TypeError, match="to_mesh"):
        scales.times.call(x.slice_mesh(row=0), 1)


def test_an_actor_can_be_the_controller(grid):
    def total(procs):
        with procs.activate():
            return (ranks(procs) + torch.ones(())).reduce(()).item()

    runner = mesh_client.this_proc().spawn("driver", Runner)
    assert runner.run.call_one(total, grid).get(WAIT) == 10
    runner.stop().get(WAIT)


def test_a_dead_proc_fails_fetches_and_collectives_until_it_is_replaced(grid, new_procs, faults):
    procs = new_procs({"gpus": 2})
    rank = ranks(procs)
    assert shards(rank.reduce("gpus").to_mesh(grid.slice(row=0))) == [1, 1]
    remote(lambda x: x and os.kill(os.getpid(), signal.SIGKILL), propagate="inspect")(rank)
    total, moved = rank.reduce("gpus"), rank.to_mesh(grid.slice(row=0))
    with pytest.raises(SupervisionError):
        fetch_shard(rank, gpus=1).get(WAIT)
    for spoiled in (fetch_shard(total), fetch_shard(moved, col=1)):
        with pytest.raises(ActorError, match="SIGKILL"):
            spoiled.get(WAIT)
    assert inspect(rank + 5) == 5
    eventually(lambda: faults)
    procs.respawn().get(WAIT)
    with pytest.raises(ActorError, match="lost when its proc was replaced"):
        fetch_shard(rank, gpus=1).get(WAIT)
    assert shards(ranks(procs).reduce("gpus")) == [1, 1]


def test_process_groups_are_shut_down_with_their_engine(new_procs, tmp_path):
    class Watched:
        def __init__(self, backend):
            self.backend, self.allreduce = backend, backend.allreduce

        def shutdown(self):
            self.backend.shutdown()
            (tmp_path / str(os.getpid())).touch()

    def watch_new_groups():
        connect = groups._connect
        groups._connect = lambda *args: Watched(connect(*args))

    procs = new_procs({"gpus": 2}, watch_new_groups)
    assert shards(ranks(procs).reduce("gpus")) == [1, 1]
    assert list(tmp_path.iterdir()) == []
    procs.stop().get(WAIT)
    assert len(list(tmp_path.iterdir())) == 2


def test_collectives_and_moves_cross_hosts(grid):
    with Agent() as first, Agent() as second:
        hosts = mesh_client.attach_to_workers(workers=[first.address, second.address])
        with hosts.spawn_procs() as procs:
            total = (ranks(procs) + 1).reduce("hosts")
            assert shards(total.to_mesh(grid.slice(col=0))) == [3, 3]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_tensors_need_no_gpu_on_the_controller(grid):
    with grid.activate():
        layer, head = torch.nn.Linear(2, 2).cuda(), torch.nn.Linear(2, 1, device="cuda")
        loss = head(layer(torch.tensor([[1.0, 2.0]], device="cuda")))[0].sum()
        loss.backward()
        torch.optim.SGD(layer.parameters(), lr=0.1).step()
    assert layer.weight.grad.is_cuda
    with pytest.raises(ActorError, match="'cuda' was asked for"):
        inspect(loss)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_each_proc_trains_and_reduces_on_its_own_gpu(new_procs):
    count = min(torch.cuda.device_count(), 2)
    procs = new_procs({"gpus": count})
    with procs.activate():
        weight = torch.ones(2, device="cuda", requires_grad=True)
        (weight * torch.tensor([1.0, 2.0], device="cuda")).sum().backward()
        total = weight.grad.reduce("gpus").to_mesh(procs)
    assert values(remote(lambda x: x.device.index).call(total)) == list(range(count))
    assert shards(total) == [[count, 2 * count]] * count


@pytest.mark.parametrize("raises", [False, True])
def test_a_handler_that_cuts_into_a_flush_sees_every_command_run_once(grid, raises):
    def fetch():
        seen.append(fetch_shard(count).get(WAIT).item())

    with grid.activate():
        count, seen = torch.zeros(2).sum(), []
    for step in itertools.count(1):
        count.add_(1)
        with Handler(step, interrupt if raises else fetch) as handler:
            count.shard_ref.mesh.stream.flush()
        fetch()
        assert set(seen) == {step}
        seen.clear()
        if handler.place is None and step > 30:
            break


def test_commands_behind_a_full_mailbox_pile_up_no_threads_or_copies(new_procs, tmp_path):
    def wait_for(path):
        eventually(path.exists)

    local, procs = torch.ones(CREDIT_WINDOW // 4), new_procs()
    with procs.activate():
        large, count = torch.zeros(len(local)), torch.zeros(1)
        remote(wait_for, propagate="inspect")(tmp_path / "go")
    stream = count.shard_ref.mesh.stream
    stream.flush()
    large.add_(local)
    stream.flush()
    for _ in range(20):
        count.add_(1)
        time.sleep(0.01)
    flushing = [each for each in threading.enumerate() if each.name == "mesh-tensors"]
    (tmp_path / "go").touch()
    assert len(flushing) == 1 and fetch_shard(count).get(WAIT).item() == 20
