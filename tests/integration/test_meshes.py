"""Spawning, reshaping, sending and stopping meshes, and what code knows of its place in them."""

import asyncio
import gc
import os
import pickle

import pytest

from mesh_client import (
    Actor,
    ActorError,
    ActorMesh,
    Channel,
    Extent,
    HostMesh,
    Point,
    ProcMesh,
    StoppedError,
    context,
    current_actor_name,
    current_rank,
    current_size,
    endpoint,
    get_or_spawn_controller,
    shutdown_context,
    this_host,
    this_proc,
)
from support import WAIT, Runner, eventually, is_alive, values

FLOORS = Extent(["floor", "room"], [2, 3])


class Counter(Actor):
    def __init__(self, count=0):
        self.count, self.born_at = count, current_rank()

    @endpoint
    def bump(self, by=1):
        self.count += by
        return self.count

    @endpoint
    def birthplace(self):
        return self.born_at


@pytest.fixture(scope="module")
def house(job):
    yield this_host().spawn_procs(FLOORS)
    assert job == []


@pytest.fixture(scope="module")
def runners(house):
    return house.spawn("runners", Runner)


@pytest.fixture(scope="module")
def pids(runners):
    return values(runners.run.call(os.getpid))


@pytest.fixture
def owner(house):
    return house.slice(floor=0, room=1).spawn("owner", Runner)


def pids_of(mesh):
    """The process ids behind a mesh of procs, of runners, or of those ids themselves."""
    if isinstance(mesh, ProcMesh):
        mesh = mesh.spawn("probes", Runner)
    return values(mesh.run.call(os.getpid)) if isinstance(mesh, ActorMesh) else mesh.values()


class TestReshaping:
    @pytest.fixture(params=["procs", "actors", "values"])
    def mesh(self, request, house, runners):
        answers = runners.run.call(os.getpid).get(WAIT)
        return {"procs": house, "actors": runners, "values": answers}[request.param]

    @pytest.fixture
    def view(self, pids):
        """The dimensions of a mesh, in order, and the ranks in the house that it reaches."""
        return lambda mesh: (str(mesh.extent), [pids.index(pid) for pid in pids_of(mesh)])

    def test_sizes(self, mesh):
        assert (mesh.extent, mesh.sizes) == (FLOORS, {"floor": 2, "room": 3})
        assert len(mesh) == mesh.size() == mesh.size(["room", "floor"]) == 6
        assert mesh.size("room") == 3
        with pytest.raises(KeyError, match="wing"):
            mesh.size("wing")

    def test_an_index_drops_its_dimension(self, mesh, view):
        assert view(mesh.slice(floor=1)) == ("{room: 3}", [3, 4, 5])
        assert view(mesh.slice(room=1)) == ("{floor: 2}", [1, 4])
        assert view(mesh.slice(room=2, floor=0)) == ("{}", [2])
        assert len(mesh.slice(room=2, floor=0)) == 1

    def test_a_range_keeps_its_dimension_and_is_clipped(self, mesh, view):
        assert view(mesh.slice(floor=slice(None, 1))) == ("{floor: 1, room: 3}", [0, 1, 2])
        assert view(mesh.slice(room=slice(2, None))) == ("{floor: 2, room: 1}", [2, 5])
        assert view(mesh.slice(room=slice(1, 50))) == ("{floor: 2, room: 2}", [1, 2, 4, 5])

    def test_slices_take_steps_and_nest(self, mesh, view):
        even = mesh.flatten("door").slice(door=slice(0, None, 2))
        assert view(even) == ("{door: 3}", [0, 2, 4])
        assert view(even.slice(door=slice(None, None, 2))) == ("{door: 2}", [0, 4])
        assert view(even.slice(door=slice(1, None)).slice(door=1)) == ("{}", [4])

    def test_bad_slices_are_named(self, mesh):
        with pytest.raises(TypeError, match="wing"):
            mesh.slice(wing=0)
        for index in (-1, 2):
            with pytest.raises(IndexError, match=f"floor={index}"):
                mesh.slice(floor=index)
        for empty in (slice(0, 0), slice(2, 0), slice(3, 9)):
            with pytest.raises(ValueError, match="room"):
                mesh.slice(room=empty)

    def test_flatten_takes_evenly_spaced_members(self, mesh, view):
        assert view(mesh.flatten("door").slice(door=slice(2, 4))) == ("{door: 2}", [2, 3])
        assert view(mesh.slice(floor=1).flatten("door")) == ("{door: 3}", [3, 4, 5])
        with pytest.raises(ValueError):
            mesh.slice(room=slice(1, 3)).flatten("door")

    def test_split_finds_the_size_that_is_left_out(self, mesh, view):
        doors = mesh.flatten("door")
        pairs = doors.split(door=("pair", "half"), half=2)
        assert view(pairs) == ("{pair: 3, half: 2}", [0, 1, 2, 3, 4, 5])
        assert view(pairs.slice(half=0)) == ("{pair: 3}", [0, 2, 4])
        for sizes in ({}, {"half": 5}, {"pair": 3, "half": 3}, {"half": 2, "other": 1}):
            with pytest.raises(ValueError):
                doors.split(door=("pair", "half"), **sizes)

    def test_rename_leaves_the_original_alone(self, mesh, view):
        renamed = mesh.rename(floor="level")
        assert str(renamed.extent) == "{level: 2, room: 3}"
        assert view(renamed.slice(level=0)) == ("{room: 3}", [0, 1, 2])
        assert mesh.extent == FLOORS
        with pytest.raises(ValueError, match="room"):
            mesh.rename(floor="room")

    def test_equal_views_are_equal_after_a_trip(self, mesh, owner):
        upstairs = owner.run.call_one(lambda: mesh.slice(floor=1)).get(WAIT)
        assert {upstairs} == {mesh.slice(floor=1)}
        assert upstairs != mesh.slice(floor=0)


def test_answers_are_found_by_their_coordinates(runners, pids):
    answers = runners.run.call(os.getpid).get(WAIT)
    assert answers.item(room=0, floor=1) == answers.flatten("door").item(door=3) == pids[3]
    assert answers.slice(room=slice(1, 3)).item(floor=1, room=0) == pids[4]
    assert answers.slice(floor=0, room=2).item() == pids[2]
    for coordinates in ({"room": 0}, {"floor": 0, "room": 0, "wing": 0}):
        with pytest.raises(KeyError):
            answers.item(**coordinates)


def test_answers_come_with_the_points_that_their_actors_saw(runners):
    answers = runners.run.call(current_rank).get(WAIT)
    points = [Point(rank, FLOORS) for rank in range(6)]
    assert list(answers) == list(answers.items()) == list(zip(points, points, strict=True))
    assert list(pickle.loads(pickle.dumps(answers))) == list(answers)
    assert dict(answers.values()[5]) == {"floor": 1, "room": 2}
    renumbered = [(point.rank, seen.rank) for point, seen in answers.slice(room=slice(0, 3, 2))]
    assert renumbered == [(0, 0), (1, 2), (2, 3), (3, 5)]


def test_the_script_has_a_host_and_a_proc_with_no_dimensions(job):
    host, proc = this_host(), this_proc()
    assert (type(host), host.sizes, host.initialized.get(WAIT)) == (HostMesh, {}, True)
    assert (type(proc), proc.sizes, proc.host_mesh) == (ProcMesh, {}, host)
    assert pids_of(proc) == [os.getpid()]
    assert (current_rank().rank, current_size()) == (0, {})


def test_a_reshaped_host_lends_its_dimensions_to_its_procs(job):
    hosts = this_host().flatten("all").split(all=("rack", "slot"), rack=1).rename(slot="hosts")
    with pytest.raises(ValueError, match="'hosts'"):
        hosts.spawn_procs({"hosts": 2})
    with hosts.slice(rack=0).spawn_procs({"gpus": 2}) as procs:
        assert str(procs.extent) == "{hosts: 1, gpus: 2}"
        assert procs.slice(gpus=1).host_mesh == hosts.slice(rack=0)
        inside = procs.spawn("runners", Runner).run.call(lambda: this_proc().host_mesh)
        assert values(inside) == [procs.host_mesh] * 2


def test_each_proc_is_one_process_whatever_is_spawned_on_it(house, pids):
    assert len({*pids, os.getpid()}) == 7
    assert pids_of(house) == pids


def test_spawn_procs_makes_one_proc_by_default(new_procs):
    procs = new_procs(name="single")
    assert (len(procs), procs.sizes, procs.host_mesh) == (1, {}, this_host())
    assert procs.initialized.get(WAIT) is True
    assert procs.spawn("counter", Counter).initialized.get(WAIT) is None


def test_a_handle_can_be_awaited_until_it_is_ready(house):
    async def main():
        counters = house.spawn("counters", Counter)
        assert await house is house and await counters is counters
        assert counters.initialized.exception(WAIT) is None

    asyncio.run(main())


@pytest.mark.parametrize(
    ("arguments", "error", "named"),
    [
        ({"per_host": {"gpus": 0}}, ValueError, "'gpus' must be at least 1"),
        ({"per_host": {"gpus": 1.5}}, TypeError, "1.5"),
        ({"per_host": {"gpus": 10**6}}, ValueError, "limit"),
        ({"bootstrap": "setup.sh"}, TypeError, "setup.sh"),
        ({"name": ""}, ValueError, "name"),
        ({"name": 7}, TypeError, "name"),
    ],
)
def test_spawn_procs_names_a_bad_argument(job, arguments, error, named):
    with pytest.raises(error, match=named):
        this_host().spawn_procs(**arguments)


def test_spawn_names_a_bad_class_or_argument(house):
    for no_actor in (list, Counter.bump):
        with pytest.raises(ValueError, match="not a subclass of Actor"):
            house.spawn("wrong", no_actor)
    with pytest.raises(TypeError, match=r"Counter\(\).*too many"):
        house.spawn("wrong", Counter, 1, 2)
    with pytest.raises(TypeError, match="colour"):
        house.spawn("wrong", Counter, colour="red")


def test_handles_work_and_travel_before_their_procs_are_ready(new_procs, owner, tmp_path):
    def use(procs, counters):
        counters.bump.broadcast(10)
        return procs.spawn("late", Counter, 7)

    procs = new_procs({"n": 2}, lambda: eventually((tmp_path / "go").exists))
    counters = procs.spawn("early", Counter)
    late = owner.run.call_one(use, procs, counters).get(WAIT)
    futures = [procs.initialized, counters.initialized, late.bump.call()]
    assert all(isinstance(future.exception(0.01), TimeoutError) for future in futures)
    (tmp_path / "go").touch()
    assert values(futures[-1]) == [8, 8]
    eventually(lambda: values(counters.bump.call(0)) == [10, 10])


def test_messages_wait_for_a_slow_constructor(house, tmp_path):
    class Slow(Counter):
        def __init__(self):
            super().__init__(eventually((tmp_path / "go").exists) * 100)

    slow = house.slice(floor=0, room=0).spawn("slow", Slow)
    bumps = [slow.bump.call_one() for _ in range(3)]
    assert isinstance(slow.initialized.exception(0.01), TimeoutError)
    (tmp_path / "go").touch()
    assert [bump.get(WAIT) for bump in bumps] == [101, 102, 103]


@pytest.mark.parametrize("style", ["sync", "async"])
def test_the_bootstrap_ends_in_each_proc_before_an_actor_starts(new_procs, tmp_path, style):
    def prepare():
        port.send("begun")
        eventually((tmp_path / "go").exists)
        os.environ["BOOTSTRAPPED"] = f"rank {current_rank().rank}"

    async def prepare_async():
        await asyncio.sleep(0)
        prepare()

    port, receiver = Channel.open()
    procs = new_procs({"n": 2}, bootstrap=prepare if style == "sync" else prepare_async)
    seen = procs.spawn("runners", Runner).run.call(os.getenv, "BOOTSTRAPPED")
    assert [receiver.recv().get(WAIT) for _ in range(2)] == ["begun"] * 2
    (tmp_path / "go").touch()
    assert values(seen) == ["rank 0", "rank 1"]
    assert "BOOTSTRAPPED" not in os.environ


def test_initialized_raises_what_the_bootstrap_raised(new_procs, faults):
    async def mount():
        raise FileNotFoundError("the data set is not mounted")

    with pytest.raises(ActorError, match="not mounted") as caught:
        new_procs(bootstrap=mount).initialized.get(WAIT)
    assert isinstance(caught.value.exception, FileNotFoundError)
    eventually(lambda: faults)


def test_dropping_every_handle_stops_nothing(job):
    procs = this_host().spawn_procs()
    counter = procs.spawn("counter", Counter, 41).get(WAIT)
    pickled = pickle.dumps((procs, counter))
    del procs, counter
    gc.collect()
    procs, counter = pickle.loads(pickled)
    with procs:
        assert counter.bump.call_one().get(WAIT) == 42


def test_actors_on_a_slice_are_ranked_within_it(house, pids):
    def place():
        me = context().actor_instance
        return dict(me.rank), dict(context().message_rank), me.proc_mesh, pids_of(me.proc)

    corner = house.slice(room=2)
    assert values(corner.spawn("runners", Runner).run.call(place)) == [
        ({"floor": floor}, {"floor": floor}, corner, [pids[3 * floor + 2]]) for floor in (0, 1)
    ]
    births = values(corner.spawn("counters", Counter).birthplace.call())
    assert [(point.rank, point.size("floor")) for point in births] == [(0, 2), (1, 2)]


def test_only_the_message_rank_follows_the_called_slice(runners):
    def ranks():
        assert current_rank() == context().message_rank
        return context().actor_instance.rank.rank, dict(current_rank()), current_size()

    assert values(runners.slice(room=1).run.call(ranks)) == [
        (1, {"floor": 0}, {"floor": 2}),
        (4, {"floor": 1}, {"floor": 2}),
    ]
    assert runners.slice(floor=1, room=2).run.call_one(ranks).get(WAIT) == (5, {}, {})
    last = runners.flatten("door").slice(door=slice(4, 6))
    assert values(last.run.call(ranks))[1] == (5, {"door": 1}, {"door": 2})


def test_every_actor_has_a_name_of_its_own(house):
    def names():
        return current_actor_name(), context().actor_instance.actor_id

    twins = [house.spawn("twins", Runner) for _ in range(2)]
    seen = [pair for mesh in twins for pair in values(mesh.run.call(names))]
    assert all(name == actor_id and "twins" in name for name, actor_id in seen)
    assert len(set(seen)) == 12


def test_actors_slice_call_and_return_the_handles_that_they_are_sent(house, runners):
    def bump_next_door(counters):
        me = current_rank()
        neighbour = counters.slice(floor=me["floor"], room=(me["room"] + 1) % 3)
        neighbour.bump.call_one(me.rank).get(WAIT)
        return neighbour

    counters = house.spawn("counters", Counter, count=100)
    neighbours = values(runners.run.call(bump_next_door, counters))
    assert values(counters.bump.call(0)) == [102, 100, 101, 105, 103, 104]
    assert neighbours[5].bump.call_one(0).get(WAIT) == 105


def test_an_actor_spawns_beside_itself_and_on_procs_that_it_is_sent(house, owner, pids):
    def spawn_both(procs):
        return this_proc().spawn("near", Runner), procs.spawn("far", Runner)

    near, far = owner.run.call_one(spawn_both, house.slice(floor=1)).get(WAIT)
    assert (pids_of(near), pids_of(far)) == ([pids[1]], pids[3:])


@pytest.mark.parametrize("sent", [False, True], ids=["own host", "sent host"])
def test_procs_that_an_actor_spawns_end_with_it(owner, pids, sent):
    def spawn_procs(host):
        return (host or this_host()).spawn_procs({"inner": 2})

    inner = pids_of(owner.run.call_one(spawn_procs, this_host() if sent else None).get(WAIT))
    assert len(set(inner) - set(pids)) == 2 and all(map(is_alive, inner))
    owner.stop().get(WAIT)
    assert not any(map(is_alive, inner))


def test_a_named_controller_is_built_once_however_many_ask_at_once(runners):
    def draw_ticket():
        tickets = get_or_spawn_controller("tickets", Counter, count=100).get(WAIT)
        return tickets.bump.call_one().get(WAIT)

    assert sorted(values(runners.run.call(draw_ticket))) == list(range(101, 107))
    tickets = get_or_spawn_controller("tickets", Counter, -1).get(WAIT)
    assert tickets.bump.call_one().get(WAIT) == 107
    assert get_or_spawn_controller("other", Counter).get(WAIT).bump.call_one().get(WAIT) == 1


def test_a_named_controller_lives_in_the_script_and_outlives_its_first_asker(owner):
    shared = owner.run.call_one(lambda: get_or_spawn_controller("shared", Runner).get(WAIT))
    shared.get(WAIT)
    owner.stop().get(WAIT)
    assert pids_of(shared.get()) == [os.getpid()]


def test_stopping_actors_lets_them_finish_and_spares_their_procs(house, runners, pids):
    counters = house.spawn("counters", Counter)
    bumps = [counters.bump.call() for _ in range(50)]
    assert counters.stop("closing time").get(WAIT) is None
    assert values(bumps[-1]) == [50] * 6
    assert counters.stop().get(WAIT) is None
    with pytest.raises(StoppedError, match="'counters' was stopped"):
        counters.bump.call().get(WAIT)
    assert pids_of(runners) == pids


def test_callers_in_any_proc_learn_the_reason_for_a_stop(house, owner):
    counters = house.spawn("counters", Counter)
    counters.stop("closing time").get(WAIT)
    assert "closing time" in str(counters.bump.call().exception(WAIT))
    error = owner.run.call_one(lambda: counters.bump.call().exception(WAIT)).get(WAIT)
    assert isinstance(error, RuntimeError) and "closing time" in str(error)


def test_only_a_whole_mesh_of_workers_can_be_stopped(house, runners, pids):
    for part in (house.slice(floor=0), runners.slice(floor=0)):
        with pytest.raises(RuntimeError, match="slice"):
            part.stop()
    with pytest.raises(RuntimeError, match="shutdown_context"):
        this_proc().stop()
    assert pids_of(runners) == pids


def test_stopping_procs_ends_their_processes(new_procs):
    procs = new_procs({"n": 2})
    runners = procs.spawn("runners", Runner)
    doomed = pids_of(runners)
    assert procs.stop("done here").get(WAIT) is None
    assert not any(map(is_alive, doomed))
    with pytest.raises(StoppedError, match="done here"):
        pids_of(runners)
    with pytest.raises(RuntimeError, match="done here"):
        procs.slice(n=0).spawn("late", Runner)


def test_procs_can_be_stopped_before_they_are_ready(new_procs):
    procs = new_procs({"n": 2})
    procs.stop("never mind").get(WAIT)
    with pytest.raises(StoppedError, match="never mind"):
        procs.initialized.get(WAIT)


def test_with_stops_the_procs_even_after_an_error(new_procs):
    with pytest.raises(KeyError), new_procs() as procs:
        (pid,) = pids_of(procs)
        raise KeyError
    assert not is_alive(pid)
    with pytest.raises(RuntimeError, match="stopped"), procs:
        pass


def test_async_with_stops_the_procs(new_procs):
    async def main():
        async with new_procs() as procs:
            pid = await procs.spawn("runner", Runner).run.call_one(os.getpid)
        assert not is_alive(pid)
        with pytest.raises(RuntimeError, match="stopped"):
            await procs.__aenter__()

    asyncio.run(main())


def test_only_the_script_can_end_the_job(owner):
    error = owner.run.call_one(shutdown_context).exception(WAIT).exception
    assert isinstance(error, RuntimeError) and "controller" in str(error)
