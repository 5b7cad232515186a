"""A `StateStore` on one host."""

import asyncio
import concurrent.futures
import pickle
import threading

import pytest
import torch

from mesh_client import Actor, Restart, StoppedError, context, current_rank, endpoint, this_host
from mesh_client.store import StateStore, TensorSlice, VersionGoneError, publishing, pulling
from support import WAIT, AsyncRunner, Runner, ask, die, eventually, failure_of, is_alive, values
from support.sharded import check, keepers, publish, pull, slab_bytes, state_of

MEGABYTE = {"w": (256, 512)}


@pytest.fixture(scope="module")
def procs(job):
    return this_host().spawn_procs({"gpus": 3}, name="shared")


@pytest.fixture(scope="module")
def trainers(procs):
    return procs.slice(gpus=slice(0, 2)).spawn("trainers", Runner)


@pytest.fixture(scope="module")
def readers(procs):
    return procs.spawn("readers", Runner)


@pytest.fixture
def store(job):
    made = StateStore("weights")
    yield made
    made.stop().get(WAIT)
    assert job == []


def on_all(mesh, function, *args):
    return values(mesh.run.call(function, *args))


def is_gone(store, version):
    """A reader's hold ends by a message of its own, so wait for this with `eventually`."""
    return isinstance(store.pull({"step": 0}, version=version).exception(WAIT), VersionGoneError)


def test_a_version_appears_when_every_rank_has_published_it(store, trainers, readers):
    waiting = readers.run.call(pull, store)
    ask(trainers.slice(gpus=0), publish, store, 1)
    assert store.latest().get(WAIT) is None
    ask(trainers.slice(gpus=1), publish, store, 1)
    assert store.latest().get(WAIT) == 1
    assert values(waiting) == [1, 1, 1]
    later = store.pull({"step": 0}, min_version=3)
    for version in (2, 4):
        on_all(trainers, publish, store, version)
    assert later.get(WAIT) == 4
    assert pull(store, {"version": 2}) == 2
    eventually(lambda: is_gone(store, 1))
    for gone in (1, 3):
        with pytest.raises(VersionGoneError, match=f"version {gone} of the store 'weights'.*2, 4"):
            pull(store, {"version": gone})


def test_a_reader_may_take_some_names_in_any_dtype_and_strides(store):
    weight = torch.arange(24.0).view(4, 6)
    published = store.publish({"a": {"w": weight.t()}, "b": torch.ones(3)}, version=0)
    assert store.latest().get(WAIT) == 0  # It comes after the caller's own publish.
    published.get(WAIT)
    expected = weight.t().to(torch.bfloat16)
    weight.zero_()
    room = torch.zeros(12, 4, dtype=torch.bfloat16)
    parameter = torch.nn.Parameter(torch.zeros(2, 4))
    store.pull({"a.w": room[::2]}).get(WAIT)
    store.pull({"a": {"w": TensorSlice(parameter, (3, 0), (6, 4))}}).get(WAIT)
    assert torch.equal(room[::2], expected) and not room[1::2].any()
    assert torch.equal(parameter, expected[3:5].float())


def test_a_model_and_a_fresh_optimizer_come_back(store):
    def build():
        model = torch.nn.Sequential(
            torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
        )
        model[2].weight = model[0].weight
        return model, torch.optim.Adam(model.parameters(), lr=0.5)

    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(12.0).view(4, 3)).square().sum().backward()
        optimizer.step()

    (model, optimizer), (new_model, new_optimizer) = build(), build()
    train(model, optimizer)
    optimizer.param_groups[0]["lr"] = 0.25
    extras = {"none": torch.empty(0, 2), "seen": [1, 2], "mixed": [None, torch.ones(1)], "no": {}}
    state = {"model": model.state_dict(), "optim": optimizer.state_dict(), "extras": extras}
    store.publish(state, version=1).get(WAIT)
    into = {"model": new_model.state_dict(), "optim": new_optimizer.state_dict(), "extras": None}
    assert store.restore(into).get(WAIT) == 1
    new_optimizer.load_state_dict(into["optim"])
    assert repr(into["extras"]) == repr(extras)
    train(model, optimizer)
    train(new_model, new_optimizer)
    torch.testing.assert_close(new_model.state_dict(), model.state_dict(), rtol=0, atol=0)
    store.pull(everything := {}).get(WAIT)
    assert everything.keys() == state.keys() and list(everything["optim"]["state"]) == [*range(5)]


def test_a_wrong_name_or_shape_raises_before_anything_is_written(store):
    half = TensorSlice(torch.ones(2), (0,), (4,))
    state = {"good": torch.ones(2), "weight": torch.ones(2, 3), "half": half, "step": 1}
    store.publish(state, version=1).get(WAIT)
    for wrong, message in [
        ({"wieght": torch.zeros(2, 3)}, "'wieght' is not in it, but 'weight' is"),
        ({"weight": torch.zeros(3, 2)}, r"'weight' has the shape \(2, 3\), but \(3, 2\) here"),
        ({"half": torch.zeros(4)}, r"no rank published the \(2,\) elements of 'half' at \(2,\)"),
        ({"step": torch.zeros(())}, "'step' is a plain value there"),
        ({"epoch": 0}, "'epoch' is not in it"),
        ({"model": {}}, "'model' is not in it"),
    ]:
        into = {"good": torch.zeros(2), "step": 0, **wrong}
        with pytest.raises(ValueError, match=f"version 1 of the store 'weights': {message}"):
            store.pull(into).get(WAIT)
        assert not into["good"].any() and into["step"] == 0


def test_bad_arguments_are_refused_at_the_call(store):
    for error, message, call in [
        (TypeError, "a state is a dict", lambda: store.publish(torch.nn.Linear(1, 1), 1)),
        (TypeError, "version must be an integer", lambda: store.publish({}, 1.5)),
        (TypeError, "'x'", lambda: store.publish({"x": (each for each in "")}, 1)),
        (ValueError, "both be named", lambda: store.publish({"a": {"b": 1}, "a.b": 2}, 1)),
        (ValueError, "sparse", lambda: store.publish({"x": torch.eye(2).to_sparse()}, 1)),
        (ValueError, "meta device", lambda: store.pull({"x": torch.ones(2, device="meta")})),
        (ValueError, "share memory", lambda: store.pull({"x": torch.ones(1).expand(2)})),
        (ValueError, "not both", lambda: store.pull({}, min_version=1, version=1)),
        (ValueError, "does not lie within", lambda: TensorSlice(torch.ones(2), (3,), (4,))),
        (ValueError, "keep must be at least 1", lambda: StateStore("none", keep=0)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert store.latest().get(WAIT) is None and store.restore({}).get(WAIT) is None


def test_a_cancelled_pull_writes_nothing_and_holds_nothing(store):
    into = {"w": torch.zeros(2)}
    waiting, pinning = store.pull(into), store.pin()
    with pytest.raises(TimeoutError, match="the store 'weights' did not give a version"):
        waiting.get(0.01)
    assert waiting.cancel() and pinning.cancel()
    for version in range(3):
        store.publish({"w": torch.ones(2)}, version).get(WAIT)
    assert isinstance(waiting.exception(WAIT), concurrent.futures.CancelledError)
    assert not into["w"].any()
    assert isinstance(store.pull(into, version=0).exception(WAIT), VersionGoneError)


def test_two_pulls_into_one_state_do_not_mix(store, monkeypatch):
    pairs, is_halfway, may_go_on = pulling._pairs, threading.Event(), threading.Event()

    def with_a_pause(*args):
        monkeypatch.undo()
        first, second = pairs(*args)
        yield first
        is_halfway.set()
        may_go_on.wait(WAIT)
        yield second

    for version in (1, 2):
        store.publish(dict.fromkeys("ab", torch.tensor(version)), version).get(WAIT)
    monkeypatch.setattr(pulling, "_pairs", with_a_pause)
    earlier = store.pull(into := {name: torch.tensor(0) for name in "ab"}, version=1)
    assert is_halfway.wait(WAIT)
    later = store.pull(into, version=2)
    later.exception(0.2)  # Its chance to overtake.
    may_go_on.set()
    assert (earlier.get(WAIT), later.get(WAIT)) == (1, 2) and into == {"a": 2, "b": 2}


def test_a_stop_ends_the_waits_for_a_version_that_has_not_come(job, trainers, tmp_path, caplog):
    store = StateStore("unfinished")
    ask(trainers.slice(gpus=0), publish, store, 1)
    waits = [store.save(tmp_path, version=1), store.save(tmp_path, version=2), store.pull({})]
    store.stop().get(WAIT)
    assert all(isinstance(each.exception(WAIT), StoppedError) for each in waits)
    assert "release" not in caplog.text and not list(tmp_path.iterdir())


def own_values(store):
    rank = current_rank().rank
    store.publish({"rng": torch.full((1 + rank,), rank), "rank": rank, f"only{rank}": 1}, 0).get()
    store.pull(state := {}).get(WAIT)
    return state["rng"].tolist(), state["rank"], sorted(state)


def test_a_rank_gets_its_own_values_back_and_others_get_the_first_rank_s(store, trainers):
    names = ["only0", "only1", "rank", "rng"]
    assert on_all(trainers, own_values, store) == [([0], 0, names), ([1, 1], 1, names)]
    store.pull(state := {"rank": None}).get(WAIT)
    assert state == {"rank": 0}
    with pytest.raises(ValueError, match=r"'rng' was published as torch\.int64\[1\] by rank 0"):
        store.pull({"rng": None}).get(WAIT)


async def sync_asynchronously(store):
    await asyncio.gather(*(store.publish(state_of(number, 0), number) for number in range(6)))
    async with await store.pin(min_version=5) as pin:
        return check(state := state_of(-1, 1), await store.pull(state, version=pin), 1)


def test_async_actors_publish_without_waiting_and_pull(store, procs):
    assert on_all(procs.spawn("async", AsyncRunner), sync_asynchronously, store) == [5, 5, 5]


def test_a_pin_holds_its_version_through_evictions_and_rollbacks(store, trainers, readers):
    on_all(trainers, publish, store, 5)
    with store.pin().get(WAIT) as pin:
        for version in (6, 7, 8):
            on_all(trainers, publish, store, version)
        assert on_all(readers, pull, store, {"version": 5}) == [5, 5, 5]
        store.publish({"step": "again"}, version=5).get(WAIT)
        assert store.latest().get(WAIT) == 5 == pickle.loads(pickle.dumps(pin)).version
        assert on_all(readers, pull, store, {"version": pin}) == [5, 5, 5]
        store.pull(state := {}, version=5).get(WAIT)
        assert state == {"step": "again"}
    eventually(lambda: is_gone(store, pin))


def test_memory_is_bounded_and_ended_readers_let_go(store, procs, new_procs, trainers):
    mortal = new_procs(on_failure=lambda failure: True).spawn("mortal", Runner)
    stopped = procs.slice(gpus=0).spawn("stopped", Runner)
    for version, reader in enumerate([mortal, stopped]):
        on_all(trainers, publish, store, version, MEGABYTE)
        assert ask(reader, lambda: int(store.pin().get(WAIT))) == version
    for version in range(2, 12):
        on_all(trainers, publish, store, version, MEGABYTE)
    [keeper] = keepers(store).values()
    assert not any("libtorch" in each.path for each in keeper.memory_maps())
    assert 4 << 20 <= slab_bytes(keeper) < 6 << 20  # Two are pinned and two kept. One is spare.
    assert not is_gone(store, 0) and not is_gone(store, 1)
    failure_of(mortal.run.call_one(die))
    stopped.stop().get(WAIT)
    eventually(lambda: is_gone(store, 0) and is_gone(store, 1))
    for version in range(12, 24):  # The other rank never comes.
        ask(trainers.slice(gpus=0), publish, store, version, MEGABYTE)
    assert slab_bytes(keeper) < 5 << 20
    assert pull(store, None, MEGABYTE) == 11


def publish_or_die(store, number, contents, victim):
    if current_rank().rank == victim:
        publishing.OutgoingPart.write = lambda *_: die()
    store.publish(state_of(contents, 0), version=number).get(WAIT)


class Recovering(Runner):
    def __init__(self, store):
        state = state_of(-1, 0)
        self.restored = store.restore(state).get(WAIT)
        if self.restored is not None:
            check(state, self.restored, 0)

    @endpoint
    def start(self):
        return self.restored, context().actor_instance.generation


@pytest.mark.parametrize("scope", ["rank", "mesh"])
def test_parts_from_before_and_after_a_death_never_mix(store, new_procs, scope):
    ranks = new_procs({"gpus": 2}, restart=Restart(scope=scope)).spawn("ranks", Recovering, store)
    on_all(ranks, publish, store, 1)
    ask(ranks.slice(gpus=0), publish_or_die, store, 2, 99, None)
    failure_of(ranks.slice(gpus=1).run.call_one(publish_or_die, store, 2, 99, 0))
    assert values(ranks.start.call()) == [(1, 1) if scope == "mesh" else (None, 0), (1, 1)]
    ask(ranks.slice(gpus=1), publish, store, 2)
    assert store.latest().get(WAIT) == 1
    ask(ranks.slice(gpus=0), publish, store, 2)
    ranks.stop().get(WAIT)
    assert pull(store) == 2


def test_a_version_that_a_rank_died_in_raises(store, new_procs):
    ranks = new_procs({"gpus": 2}, on_failure=lambda failure: True).spawn("ranks", Runner)
    waiting = store.pull({}, version=1)
    failure_of(ranks.run.call(publish_or_die, store, 1, 1, 1))
    with pytest.raises(VersionGoneError, match="rank 1 ended while publishing"):
        waiting.get(WAIT)


def restore(store):
    return check(state := state_of(-1, 0), store.restore(state).get(WAIT), 0)


def test_all_the_ranks_of_a_mesh_restore_one_version(store, trainers, readers):
    on_all(trainers, publish, store, 1)
    assert ask(readers.slice(gpus=1), restore, store) == 1
    for version in (2, 3, 4):
        on_all(trainers, publish, store, version)
    assert [ask(readers.slice(gpus=rank), restore, store) for rank in (0, 2)] == [1, 1]
    assert on_all(readers, restore, store) == [4, 4, 4]
    eventually(lambda: is_gone(store, 1))


def test_a_killed_keeper_loses_its_versions_and_not_the_job(store, trainers):
    on_all(trainers, publish, store, 1)
    [keeper] = keepers(store).values()
    keeper.kill()
    eventually(lambda: store.latest().get(WAIT) is None)
    for lost in (store.pull({}), store.restore({}), store.pin(version=1)):
        with pytest.raises(VersionGoneError, match=r"version 1 .* was lost: .*SIGKILL"):
            lost.get(WAIT)
    on_all(trainers, publish, store, 2)
    assert pull(store) == 2


def test_a_publish_starts_again_if_the_keeper_dies_in_it(store, monkeypatch):
    write = publishing.OutgoingPart.write

    def write_once_in_vain(*args):
        monkeypatch.undo()
        [keeper] = keepers(store).values()
        keeper.kill()
        eventually(lambda: not is_alive(keeper.pid))
        write(*args)

    monkeypatch.setattr(publishing.OutgoingPart, "write", write_once_in_vain)
    publish(store, 1)
    assert pull(store) == 1


class Owner(Actor):
    @endpoint
    def make(self):
        publish(store := StateStore("owned"), 1)
        return store


def test_a_store_ends_with_its_owner(procs):
    owner = procs.slice(gpus=0).spawn("owner", Owner)
    store = owner.make.call_one().get(WAIT)
    [keeper] = keepers(store).values()
    assert pull(store) == 1
    waiting = store.pull({}, min_version=2)
    owner.stop().get(WAIT)
    assert not is_alive(keeper.pid)
    for future in (waiting, store.latest(), store.publish({}, 2)):
        assert isinstance(future.exception(WAIT), StoppedError)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_tensors_are_copied_in_order_with_their_stream(store):
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(100_000_000)
        store.publish({"w": weight.add_(1)}, version=0).get(WAIT)
        store.pull(into := {"w": torch.zeros_like(weight, dtype=torch.float16)}).get(WAIT)
        assert into["w"].eq(1).all()
