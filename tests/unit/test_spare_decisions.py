"""Which spare is taken, when a host is faulty, what a spare lacks, and how ranks move."""

import asyncio
import socket

import pytest

from mesh_api.v1.allocation_pb2 import RestartPolicy
from mesh_api.v1.common_pb2 import Casualty
from mesh_api.v1.workspace_pb2 import ReserveRequest, TreeSource
from mesh_client.job.attaching import Group, groups_of
from mesh_server.coordinator import death_watch
from mesh_server.coordinator.state.spares import FAULTY_SECONDS, Candidate, DeathCounter, choose
from mesh_server.coordinator.state.synced_code import SyncedCode, merged
from mesh_server.model.address import Address
from mesh_server.transport.grpc.host_lease import HostLease
from support.fake_world import FakeClock, World


def test_the_first_spare_that_is_ready_and_has_the_gpus_is_taken():
    joining, faulty = Candidate(1, 0, is_joining=True), Candidate(2, 8, was_faulty=True)
    spares = [joining, faulty, Candidate(3, 4), Candidate(4, 8), Candidate(5, 8)]
    assert [choose(spares, gpus) for gpus in (0, 8, 9)] == [3, 4, 1]
    assert choose([joining, faulty], 8) == 2
    assert choose([joining, faulty], 8, for_faulty=True) is None


@pytest.mark.parametrize("seconds", [0.5, 30])
def test_a_silent_host_has_given_up_before_its_ranks_start_elsewhere(seconds):
    ours = HostLease(seconds, now=0)
    theirs = HostLease(seconds, now=2 * ours.beat_seconds)  # It heard us for a little longer.
    assert theirs.has_expired(ours.peer_expiry() - theirs.beat_seconds)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_close_proves_a_death_only_before_the_agent_would_hang_up_itself(is_early):
    async def watch(server):
        address, seconds = Address(*server.getsockname()), 3600 if is_early else 0.01
        closed = asyncio.create_task(death_watch._is_closed_within(address, seconds))
        with (await asyncio.get_running_loop().sock_accept(server))[0]:
            await asyncio.sleep(0.02)
        return await closed

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert asyncio.run(watch(server)) == is_early


def counter_after(*deaths):
    counter = DeathCounter(clock := FakeClock())
    for host, life in deaths:
        counter.on_death(host, life)
    return counter, clock


@pytest.mark.parametrize(
    ("deaths", "is_faulty"),
    [
        ([(1, 0), (1, 1)], False),
        ([(1, 0), (1, 1), (1, 2)], True),
        ([(1, 0)] * 8, False),
        ([(1, 0), (2, 0), (3, 0), (1, 1), (1, 2)], True),
        ([(1, 0), (2, 0), (1, 1), (2, 1), (1, 2)], False),
    ],
    ids=["twice", "thrice", "all its ranks at once", "once elsewhere", "everywhere"],
)
def test_a_host_is_faulty_if_ranks_keep_dying_there_alone(deaths, is_faulty):
    assert counter_after(*deaths)[0].is_faulty(1) is is_faulty


def test_old_deaths_do_not_count():
    counter, clock = counter_after((1, 0), (1, 1))
    clock.advance(FAULTY_SECONDS)
    counter.on_death(1, 2)
    assert not counter.is_faulty(1)


def test_deaths_that_follow_the_ranks_are_not_blamed_on_the_spare():
    counter, clock = counter_after((1, 0), (1, 1), (1, 2))
    counter.on_set_aside(1, 9)
    for life in range(3, 20):
        clock.advance(FAULTY_SECONDS / 4)
        counter.on_death(9, life)
        assert not counter.is_faulty(9)
    clock.advance(FAULTY_SECONDS)
    for life in range(20, 23):
        counter.on_death(9, life)
    assert counter.is_faulty(9)


def synced(*syncs):
    code = SyncedCode()
    for number, tree, source in syncs:
        code.on_reserved(ReserveRequest(trees=[TreeSource(tree=tree, source=source)]))
        code.on_published([tree], number)
    return code


def test_a_spare_needs_the_same_directory_in_the_same_state_or_a_later_one():
    host = synced((1, b"lib", b"/lib"), (2, b"src", b"/src"))
    assert list(SyncedCode().lacks(host)) == [b"lib", b"src"]
    assert list(synced((1, b"lib", b"/lib"), (1, b"src", b"/src")).lacks(host)) == [b"src"]
    assert list(synced((3, b"lib", b"/other"), (3, b"src", b"/src")).lacks(host)) == [b"lib"]


def test_a_spare_for_several_hosts_gets_the_newest_of_each_tree():
    one = synced((1, b"src", b"/src"), (3, b"lib", b"/lib"))
    other = synced((2, b"src", b"/src"))
    whole = merged([one, other])
    assert {name: tree.sync for name, tree in whole.trees.items()} == {b"src": 2, b"lib": 3}
    assert whole.paths == [b"lib", b"src"]


def test_a_job_numbers_its_spares_after_its_hosts_and_uses_them_for_gaps():
    first, second = groups_of({"a": 2, "b": 1, "c": 1}, [["a", "c"], ["b"]], 2)
    assert first == Group({"a": [0, 1], "c": [3]}, [4, 5])
    assert second == Group({"b": [2]}, [6, 7])
    assert first.without({1, 3, 4}) == Group({"a": [0, 5], "c": [3]}, [])
    assert first.uncovered({1, 3, 4}) == {3: "host 0 of 'c'"}


def started(max_restarts=1, **policy):
    """Four ranks on the hosts 1 and 2."""
    world = World()
    restart = RestartPolicy(max_restarts=max_restarts, within_seconds=60, **policy)
    mesh = world.allocate(world.root, 4, hosts=(1, 2), restart=restart)
    world.settle()
    for proc in mesh.members.values():
        proc.pid = 1
    return world, mesh


def lose(world, host, spare=None):
    if spare:
        world.successors[host] = spare
    lost = [proc for proc in world.processes if proc.host == host]
    for proc in lost:
        del world.processes[proc]
    world.ownership.deaths.on_procs_lost(lost, Casualty(summary="lost"), has_spare=bool(spare))


def places(mesh):
    return [(proc.host, proc.restarts) for proc in mesh.members.values()]


def test_a_lost_host_costs_one_restart_and_its_ranks_go_to_the_spare():
    world, mesh = started()
    lose(world, 2, spare=3)
    world.settle()
    assert places(mesh) == [(1, 0), (1, 0), (3, 1), (3, 1)]
    assert world.moves == [(mesh, [2, 3], "from host2 to host3")]
    assert not world.reports
    lose(world, 1, spare=4)
    assert [owner for owner, _ in world.reports] == [world.root]


def test_a_spare_that_is_lost_before_the_ranks_run_costs_no_more():
    world, mesh = started(whole_mesh=True)
    lose(world, 2, spare=3)
    lose(world, 3, spare=4)
    world.settle()
    assert [host for host, _ in places(mesh)] == [1, 1, 4, 4]
    assert not (world.reports or mesh.starting)


def test_without_a_spare_or_a_policy_the_owner_is_told():
    for max_restarts, spare in (1, None), (0, 3):
        world, mesh = started(max_restarts)
        lose(world, 2, spare)
        assert (len(world.reports), mesh.generation) == (1, 0)


def test_the_ranks_of_a_live_host_leave_it_together():
    world, mesh = started()
    world.successors[2] = 3
    world.end_process(mesh.members[2])
    world.settle()
    assert places(mesh) == [(1, 0), (1, 0), (3, 1), (3, 1)]
    assert mesh.last_failures[3].casualties[0].summary == "was moved to a spare host"


def test_respawn_moves_live_procs_only_from_a_host_that_has_been_replaced():
    world, mesh = started(0)
    world.successors[1] = 3
    world.ownership.deaths.respawn(mesh, list(mesh.members.values()), everything=False)
    world.settle()
    assert places(mesh) == [(3, 1), (3, 1), (2, 0), (2, 0)]
