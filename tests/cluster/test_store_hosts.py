"""A `StateStore` on several hosts, which may be lost."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chaos import syncs
from mesh_client import Restart, attach_to_workers, endpoint, per_rank
from mesh_client.store import StateStore, TensorSlice, VersionGoneError
from support import WAIT, Runner, ask, eventually, values
from support.fuzzing import fuzz
from support.loopback_agents import Agent
from support.sharded import (
    PRELOAD,
    block_of,
    check,
    copies_of,
    grids,
    keepers,
    publish,
    pull,
    shapes,
    slab_bytes,
    state_of,
    whole,
)

MEGABYTES = {"w": (512, 1024)}


@pytest.fixture(scope="module")
def agents(job):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Agent(name)) for name in ("a", "b", "spare")]


@pytest.fixture(scope="module")
def hosts(agents):
    *workers, spare = (agent.address for agent in agents)
    attached = attach_to_workers(workers=workers, spares=[spare], ca="trust_all_connections")
    yield attached
    attached.stop().get(WAIT)


@pytest.fixture(scope="module")
def procs(hosts):
    return hosts.spawn_procs({"gpus": 2}, preload=PRELOAD)


@pytest.fixture(scope="module")
def trainers(procs):
    return procs.slice(hosts=0).spawn("trainers", Runner)


@pytest.fixture(scope="module")
def readers(procs):
    return procs.slice(hosts=1).spawn("readers", Runner)


def publish_blocks(store, version, shape, blocks):
    state = {
        name: TensorSlice(block_of(whole(shape, version), at, size), at, shape)
        for name, (at, size) in blocks.items()
    }
    store.publish(state, version).get(WAIT)


def pull_blocks(store, shape, blocks):
    for at, size in blocks:
        shard = torch.zeros(size[::-1]).permute(list(range(len(size)))[::-1])
        version = store.pull({"w": TensorSlice(shard, at, shape)}).get(WAIT)
        assert torch.equal(shard, block_of(whole(shape, version), at, size).float())


def test_any_sharding_crosses_hosts_as_any_other(procs, readers):
    store, ranks = StateStore("random"), procs.spawn("ranks", Runner)

    @fuzz(25)
    @given(st.data(), shapes, st.integers(0, 9))
    def sync(data, shape, version):
        grid = data.draw(grids(shape, most=4))
        shards = data.draw(st.permutations([{"w": each} for each in grid] + [{}] * (4 - len(grid))))
        ranks.run.call(publish_blocks, store, version, shape, per_rank(shards)).get(WAIT)
        wanted = [data.draw(grids(shape, most=3)) for _ in range(2)]
        readers.run.call(pull_blocks, store, shape, per_rank(wanted)).get(WAIT)

    sync()
    store.stop().get(WAIT)


def test_a_host_fetches_only_what_its_readers_need_and_only_once(hosts, trainers, readers):
    store = StateStore("once")
    trainers.run.call(publish, store, 1, MEGABYTES).get(WAIT)
    quarter = [((0, 256), (512, 256))]
    readers.run.call(pull_blocks, store, MEGABYTES["w"], quarter).get(WAIT)
    source, cache = (keepers(store)[host] for host in hosts.info.ids)
    assert len(keepers(store)) == 2 and 1 << 20 <= slab_bytes(cache) < 1.1 * (1 << 20)
    source.suspend()  # Another fetch would wait for it.
    try:
        readers.run.call(pull_blocks, store, MEGABYTES["w"], quarter).get(WAIT)
    finally:
        source.resume()
    cache.kill()
    for version in range(2, 8):  # The later ones come in whole parts, into slabs that are reused.
        assert values(readers.run.call(pull, store, None, MEGABYTES)) == [version - 1] * 2
        trainers.run.call(publish, store, version, MEGABYTES).get(WAIT)
    store.stop().get(WAIT)


def test_a_pull_that_cannot_get_all_its_bytes_writes_none(hosts, procs):
    store = StateStore("halves")
    procs.spawn("ranks", Runner).run.call(publish, store, 1).get(WAIT)
    (victim := keepers(store)[hosts.info.ids[1]]).suspend()
    pulling = store.pull(state := state_of(-1, 1))
    eventually(lambda: len(keepers(store, as_actors=True)) == 3)
    victim.kill()
    with pytest.raises(VersionGoneError, match="was lost"):
        pulling.get(WAIT)
    check(state, -1, 1)
    store.stop().get(WAIT)


def test_hosts_share_a_save_and_a_load(hosts, procs, tmp_path):
    store = StateStore("files")
    store.load(Path(__file__).parents[1] / "unit/stored/store-checkpoint-1").get(WAIT)
    assert sorted(keepers(store)) == hosts.info.ids
    procs.spawn("ranks", Runner).run.call(publish, store, 5).get(WAIT)
    assert store.save(tmp_path).get(WAIT) == 5 and len(os.listdir(tmp_path)) == 3
    assert store.load(tmp_path, version=6).get(WAIT) == 6
    store.pull(state := state_of(-1, 1), version=6).get(WAIT)
    check(state, 5, 1)
    store.stop().get(WAIT)


def test_syncs_under_kills_give_no_torn_version(hosts):
    counts, violations = syncs.run(hosts, seed=0, syncs=18, kill_every=3)
    assert violations == [] and counts["pulls"] > 18
    assert all(counts[f"{kind} kills"] for kind in syncs.VICTIMS)


def test_a_torn_version_would_be_caught(hosts):
    assert "torn" in syncs.run(hosts, seed=0, syncs=1, plant=True)[1][0]


class Trainer(Runner):
    def __init__(self, store):
        state = state_of(-1, 0)
        self.version = store.restore(state).get(WAIT)
        check(state, -1 if self.version is None else self.version, 0)

    @endpoint
    def restored(self):
        return self.version, os.environ["AGENT"]


def kill_host(agent):
    process = psutil.Process(agent.process.pid)
    for each in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


def test_two_copies_outlive_a_host_and_are_made_again_on_its_spare(agents, hosts, procs, faults):
    """It uses up a host, so it comes last."""
    procs.stop().get(WAIT)
    store = StateStore("state", copies=2)
    ranks = hosts.spawn_procs(preload=PRELOAD, restart=Restart(scope="mesh"))
    trainers = ranks.spawn("trainers", Trainer, store)
    assert values(trainers.restored.call()) == [(None, "a"), (None, "b")]
    for version in (1, 2, 3):
        trainers.run.call(publish, store, version).get(WAIT)
    assert store.latest().get(WAIT) == 3
    events = ranks.monitor().get(WAIT)
    kill_host(agents[1])
    next(event for event in events if event.kind == "ready" and not event.of_procs)
    eventually(lambda: trainers.restored.call().exception(WAIT) is None)  # Routes may come later.
    assert values(trainers.restored.call()) == [(3, "a"), (3, "spare")]
    eventually(lambda: copies_of(store, 3) == [2, 2])
    keepers(store)[hosts.info.ids[0]].kill()
    assert ask(trainers.slice(hosts=0), pull, store) == 3
    eventually(lambda: copies_of(store, 3) == [2, 2])
    assert faults == []
