"""Replica pools on real procs. Files are the gates that hold requests and constructors back."""

import asyncio
import collections
import concurrent.futures
import gc
import os
import pickle
import signal
import time
import weakref

import pytest

from mesh_client import (
    Actor,
    ActorError,
    AllocSpec,
    Restart,
    SimAllocator,
    StoppedError,
    SupervisionError,
    concurrent_endpoint,
    context,
    current_rank,
    endpoint,
    per_rank,
    this_host,
)
from mesh_client.pool import Pool, balancer, membership
from mesh_server.agent import router
from mesh_server.model.limits import CREDIT_WINDOW
from support import WAIT, AsyncRunner, Runner, ask, die, eventually, failure_of, generation, values


def dp():
    return context().actor_instance.rank["dp"]


class Model(Actor):
    def __init__(self, replacement_gate=None, first=0):
        self.number, self.seen = first + dp(), []
        if replacement_gate and generation():
            eventually(replacement_gate.exists)

    @concurrent_endpoint
    async def who(self, gate=None):
        while gate and not gate.exists():
            await asyncio.sleep(0.005)
        return self.number

    @endpoint
    async def run(self, function, *args):
        return function(*args)

    @endpoint
    async def add(self, value):
        self.seen.append(value)

    @endpoint
    async def add_each(self, values):
        for value in values:
            self.seen.append(value)
            yield

    @concurrent_endpoint
    async def chew(self, data):
        for item in range(5):
            yield item

    @endpoint
    async def history(self):
        return self.seen

    @endpoint
    async def count(self, items, gate=None, die_once=None):
        for item in range(items):
            if die_once and die_once[0] == item:
                first_dies(die_once[1])
            yield self.number, item
            while gate and not gate.exists():
                await asyncio.sleep(0.005)


def first_dies(mark, value=None):
    """End the proc that is the first to get here with this file."""
    if current_rank().rank == 0 and not mark.exists():
        mark.touch()
        die()
    return value


@pytest.fixture
def spawn(new_procs):
    def spawn(replicas, *args, tp=None, **options):
        procs = new_procs({"dp": replicas, **({"tp": tp} if tp else {})}, **options)
        return procs, procs.spawn("models", Model, *args).get(WAIT)

    return spawn


@pytest.fixture(scope="module")
def models(job):
    """Three replicas that no test harms."""
    with this_host().spawn_procs({"dp": 3}) as procs:
        yield procs.spawn("models", Model).get(WAIT)


@pytest.fixture(scope="module")
def clients(job):
    with this_host().spawn_procs({"clients": 2}) as procs:
        mesh = procs.spawn("clients", Runner)
        yield [mesh.slice(clients=rank) for rank in range(2)]


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def answers(pool, count=6, **options):
    """The replicas that answer some requests, made one after another."""
    return {pool.who.options(**options).route().get(WAIT) for _ in range(count)}


def answers_to(pool, keys):
    return [pool.who.options(key=key).route().get(WAIT) for key in keys]


def kill(models, **point):
    failure_of(models.slice(**point).run.call_one(die))


def hold(pool, gate):
    """Leave a request running, and return once its replica has it."""
    pool.who.options(key="held").route(gate)
    return pool.who.options(key="held").route().get(WAIT)


def test_requests_go_to_the_replica_with_the_least_work(models, gate):
    pool = Pool(models, by="dp")
    assert answers(pool) == {0, 1, 2}
    slow = [pool.who.route(gate) for _ in range(2)]
    [free] = answers(pool)
    slow += [pool.who.route(gate) for _ in range(7)]
    gate.touch()
    numbers = [each.get(WAIT) for each in slow]
    assert {free, *numbers[:2]} == {0, 1, 2}
    assert collections.Counter(numbers) == {0: 3, 1: 3, 2: 3}


def test_the_work_of_other_holders_counts(models, clients, gate):
    pool = Pool(models)
    busy = ask(clients[0], hold, pool, gate)
    others = {0, 1, 2} - {busy}
    eventually(lambda: answers(pool) == others and ask(clients[1], answers, pool) == others)
    gate.touch()
    eventually(lambda: busy in ask(clients[1], answers, pool))


def test_a_request_that_has_ended_in_any_way_holds_up_no_removal(models, gate):
    pool = Pool(models.slice(dp=0))
    assert isinstance(pool.run.route(int, "one").exception(WAIT), ActorError)
    late = pool.who.options(timeout=0.01).route(gate)
    assert "to models.who from rank 0" in str(late.exception(WAIT))
    cancelled = pool.who.options(retries=1).route(gate)
    assert cancelled.cancel()
    assert isinstance(cancelled.exception(), concurrent.futures.CancelledError)
    with pytest.raises(TypeError, match="too many"):
        pool.who.route(1, 2)
    for _ in pool.count.iter(2, gate):
        break
    pool.remove(models.slice(dp=0)).get(WAIT)


def test_a_request_that_is_given_up_is_work_while_it_runs(clients, gate, tmp_path):
    def stall():
        (tmp_path / "began").touch()
        eventually(gate.exists)

    def pids():
        return {pool.run.route(os.getpid).get(WAIT) for _ in range(4)}

    pool = Pool(clients[0])
    stalled = pool.run.route(stall)
    eventually((tmp_path / "began").exists)
    assert stalled.cancel()
    pool.add(clients[1]).get(WAIT)
    assert pids() == {ask(clients[1], os.getpid)}
    gate.touch()
    eventually(lambda: len(pids()) == 2)

    pool = Pool(clients[0])
    stalled = pool.run.options(timeout=0.01).route(eventually, (tmp_path / "removed").exists)
    pool.remove(clients[0]).get(WAIT)
    (tmp_path / "removed").touch()
    assert isinstance(stalled.exception(WAIT), TimeoutError)


def test_all_holders_keep_a_key_on_one_replica_when_others_come(models, clients):
    pool, keys = Pool(models.slice(dp=slice(2))), ["a", b"a", 1, ("a", 1), *range(2, 14)]
    places = ask(clients[0], answers_to, pool, keys)
    assert set(places) == {0, 1}
    pool.add(models.slice(dp=2)).get(WAIT)
    for client in clients:
        assert ask(client, answers_to, pool, keys[::-1]) == places[::-1]
        eventually(lambda client=client: 2 in ask(client, answers, pool))
    assert answers_to(pool, keys) == places
    pool.remove(models.slice(dp=0)).get(WAIT)
    moved = answers_to(pool, keys)
    assert 0 not in moved and ask(clients[0], answers_to, pool, keys) == moved
    assert all(now == before for now, before in zip(moved, places, strict=True) if before)


def test_a_removal_drains_the_requests_and_streams_of_every_holder(models, clients, gate, tmp_path):
    pool, stream_gate = Pool(models), tmp_path / "stream"
    busy = ask(clients[0], hold, pool, gate)
    stream = pool.count.options(key="held").iter(2, stream_gate)
    assert next(stream) == (busy, 0)
    removed = pool.remove(models.slice(dp=busy))
    assert len(pool.replicas().get(WAIT)) == 2 and busy not in answers(pool)
    stream_gate.touch()
    assert list(stream) == [(busy, 1)]
    assert isinstance(removed.exception(0.1), TimeoutError)
    gate.touch()
    removed.get(WAIT)
    assert all(busy not in ask(client, answers, pool) for client in clients)


def test_another_holder_can_empty_a_pool_and_fill_it(models, clients):
    def refill(pool, models):
        pool.remove(models).get(WAIT)
        error = pool.who.route().exception(WAIT)
        pool.add(models.slice(dp=1))
        return error, answers(pool)

    pool = Pool(models)
    error, numbers = ask(clients[0], refill, pool, models)
    assert isinstance(error, StoppedError) and "every replica has been removed" in str(error)
    assert numbers == answers(pool) == {1}
    assert pool.replicas().get(WAIT) == [models.slice(dp=1)]


def test_an_async_actor_routes_and_streams(models, new_procs):
    async def use(pool):
        numbers = await asyncio.gather(*(pool.who.options(retries=1).route() for _ in range(9)))
        items = [item async for _, item in pool.count.options(retries=1).iter(3)]
        return set(numbers), items

    client = new_procs().spawn("client", AsyncRunner)
    assert ask(client, use, Pool(models)) == ({0, 1, 2}, [0, 1, 2])


def test_an_endpoint_may_have_the_name_of_a_method(models):
    pool = Pool(models.slice(dp=0))
    assert pool.add.route("value").get(WAIT) is None
    pool.add(models.slice(dp=1)).get(WAIT)
    assert answers(pool) == {0, 1}


def test_bad_input_is_named_and_changes_nothing(models, clients):
    pool = Pool(models.slice(dp=slice(2)), by="dp")
    for mistake, error, text in [
        (lambda: Pool([models]), TypeError, "a mesh of actors"),
        (lambda: Pool(models, by="tp"), ValueError, "by='tp', but the ranks are {dp: 3}"),
        (lambda: pool.add(clients[0]), ValueError, "'clients' lacks the pool's endpoint 'add'"),
        (lambda: pool.add(models.rename(dp="tp")), ValueError, "1 ranks each, .* would have 3"),
        (lambda: pool.add(models).get(WAIT), ValueError, "already has rank 0 of 'models'"),
        (lambda: pool.remove(models).get(WAIT), ValueError, "only whole replicas of the pool"),
        (lambda: pool.when, AttributeError, "Model has no endpoint 'when'"),
        (lambda: pool.who(), RuntimeError, "use route or iter"),
        (lambda: pool.count.route(1), TypeError, "yields"),
        (lambda: pool.who.options(key=object()), TypeError, "a key must be"),
        (lambda: pool.who.options(retries=-1), ValueError, "retries must be"),
        (lambda: pool.who.options(timeout=-1), ValueError, "timeout must be"),
    ]:
        with pytest.raises(error, match=text):
            mistake()
    assert answers(pool) == {0, 1}


def test_a_pool_that_was_never_sent_ends_with_its_handle(models):
    pool = Pool(models)
    answers(pool, key="key")
    state = weakref.ref(pool._membership.balancer)
    del pool
    eventually(lambda: gc.collect() is not None and state() is None)


def test_procs_let_go_of_an_unused_pool_and_a_late_handle_finds_it_as_it_was(
    models, new_procs, monkeypatch, gate
):
    def use(pickled, function, *args):
        membership._IDLE_SECONDS = 0.01
        pool = pickle.loads(pickled)
        result = function(pool, *args)
        os.state = weakref.ref(pool._membership.balancer)
        return result

    def has_let_go():
        return gc.collect() is not None and os.state() is None

    def is_dormant():
        return gc.collect() is not None and key in membership._dormant

    monkeypatch.setattr(membership, "_IDLE_SECONDS", 0.01)
    client, pool = new_procs().spawn("client", Runner), Pool(models.slice(dp=0))
    key, state = (pool._membership.ctx, pool._info.directory), weakref.ref(pool._membership)
    pickled = pickle.dumps(pool)
    del pool
    ask(client, use, pickled, lambda pool: pool.add(models.slice(dp=1)).get(WAIT))
    eventually(lambda: ask(client, has_let_go) and is_dormant() and state() is None)
    assert answers(pickle.loads(pickled)) == {0, 1}
    eventually(is_dormant)

    # A request keeps its holder in the pool, and a session keeps the directory.
    busy = ask(client, use, pickled, hold, gate)
    assert not ask(client, has_let_go)
    gate.touch()
    eventually(lambda: ask(client, has_let_go) and not membership._shared[key]._holders)
    assert ask(client, use, pickled, answers_to, ["held"] * 2) == [busy] * 2
    pickle.loads(pickled).remove(models.slice(dp=busy)).get(WAIT)
    eventually(lambda: ask(client, has_let_go) and is_dormant())
    assert ask(client, use, pickled, answers) == {1 - busy}


def test_a_request_that_waits_for_room_holds_up_no_stream_of_its_replica(spawn, monkeypatch):
    monkeypatch.setattr(router, "PROBE_SECONDS", 2 * WAIT)  # A probe would widen the window.
    _, models = spawn(1, tp=2)
    pool = Pool(models, by="dp")
    stream = pool.chew.iter(bytearray(CREDIT_WINDOW))  # It fills the mailboxes until it ends.
    assert isinstance(pool.who.options(timeout=0.01).route().exception(WAIT), TimeoutError)
    [replica] = pool._membership.balancer._members.values()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(pool.who.options(timeout=WAIT).route)
        eventually(lambda: len(replica.requests) == 2)
        assert len(list(stream)) == 5
        assert values(waiting.result()) == [0, 0]


def test_dead_replicas_are_avoided_until_they_are_replaced(spawn, clients, faults, tmp_path):
    procs, models = spawn(2)
    pool = Pool(models)
    [home] = answers(pool, key="key")
    death = failure_of(pool.run.options(key="key").route(first_dies, tmp_path / "mark"))
    assert death.ranks == [home] and eventually(lambda: faults) == [death]
    assert answers(pool) == answers(pool, key="key") == {1 - home}
    assert ask(clients[0], answers, pool) == {1 - home}
    kill(models, dp=1 - home)
    assert failure_of(pool.who.options(retries=3).route()).ranks == [1 - home]
    with pytest.raises(SupervisionError):
        pool.count.iter(1)
    procs.slice(dp=1 - home).respawn().get(WAIT)
    assert answers(pool, key="key") == {1 - home}
    procs.respawn().get(WAIT)
    eventually(lambda: answers(pool) == ask(clients[0], answers, pool) == {0, 1})
    assert answers(pool, key="key") == {1 - home}


def test_a_failed_actor_is_avoided_by_a_pool_that_never_called_it(spawn, faults, monkeypatch):
    monkeypatch.setattr(balancer, "_START_SECONDS", WAIT)
    _, models = spawn(2)
    models.slice(dp=0).run.broadcast(int, "one")
    eventually(lambda: faults)
    assert answers(Pool(models)) == {1}


def test_a_replacement_gets_work_while_it_starts_only_if_no_other_can(spawn, gate):
    _, models = spawn(2, gate, restart=Restart())
    pool = Pool(models)
    kill(models, dp=0)
    assert answers(pool) == {1}
    kill(models, dp=1)
    waiting = pool.who.route()
    assert isinstance(waiting.exception(0.1), TimeoutError)
    gate.touch()
    assert waiting.get(WAIT) in (0, 1)
    eventually(lambda: answers(pool) == {0, 1})


def test_retries_send_the_first_arguments_again_after_deaths_only(spawn, tmp_path):
    def note_and_raise(file):
        file.write_text(file.read_text() + "x" if file.exists() else "x")
        raise KeyError

    _, models = spawn(1, restart=Restart(max_restarts=9))
    pool, large = Pool(models), bytearray(8 << 20)
    run = pool.run.options(retries=1)
    future = run.route(first_dies, tmp_path / "a", large)
    large[0] = 1
    assert future.get(WAIT) == bytes(8 << 20)
    failure_of(run.route(die))
    assert run.route(generation).get(WAIT) == 3
    assert isinstance(run.route(note_and_raise, tmp_path / "b").exception(WAIT), ActorError)
    assert (tmp_path / "b").read_text() == "x"

    count = pool.count.options(retries=2)
    assert list(count.iter(2, die_once=(0, tmp_path / "c"))) == [(0, 0), (0, 1)]
    pid, stream = run.route(os.getpid).get(WAIT), count.iter(2, tmp_path / "never")
    assert next(stream) == (0, 0)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(SupervisionError):
        next(stream)


def test_the_ranks_of_a_replica_are_called_together(spawn, gate, tmp_path):
    _, models = spawn(2, tp=2, restart=Restart())
    pool = Pool(models, by="dp")
    result = pool.run.route(lambda: (dp(), current_rank().rank)).get(WAIT)
    number = result.item(tp=0)[0]
    assert result.sizes == {"tp": 2} and result.values() == [(number, 0), (number, 1)]
    steps = [[item for _, item in step.values()] for step in pool.count.iter(2)]
    assert steps == [[0, 0], [1, 1]]
    retried = pool.run.options(retries=1).route(first_dies, tmp_path / "mark", per_rank([3, 4]))
    assert values(retried) == [3, 4]

    # One rank is behind at the deadline, and still runs what the other has run.
    replica, pool = models.slice(dp=0), Pool(models.slice(dp=0), by=())
    pool.who.route().get(WAIT)
    replica.slice(tp=1).run.call_one(lambda: eventually(gate.exists))
    assert pool.add.route("given up").cancel()
    assert isinstance(pool.add.options(timeout=0.01).route("late").exception(WAIT), TimeoutError)
    gate.touch()
    assert values(replica.history.call()) == [["given up", "late"]] * 2
    pool.remove(replica).get(WAIT)


def test_the_ranks_of_a_replica_see_all_holders_and_threads_in_one_order(spawn, clients, tmp_path):
    def flood(pool, name):
        def send(thread):
            (tmp_path / f"{name}.{thread}").touch()
            eventually(lambda: len(list(tmp_path.iterdir())) == 6)
            steps = pool.add_each.iter([(name, thread, batch) for batch in range(30)])
            for batch, _ in enumerate(steps):
                for future in [pool.add.route((name, thread, batch, at)) for at in range(5)]:
                    future.get(WAIT)

        pool.who.route().get(WAIT)
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            list(threads.map(send, range(2)))

    _, models = spawn(1, tp=3)
    pool = Pool(models, by="dp")
    floods = [client.run.call_one(flood, pool, name) for name, client in enumerate(clients)]
    flood(pool, "script")
    for each in floods:
        each.get(WAIT)
    first, *others = values(models.history.call())
    assert len(set(first)) == 1080 and others == [first, first]


def test_the_streams_of_several_holders_run_on_while_their_replica_is_drained(spawn, clients, gate):
    def read(pool, began):
        stream = pool.count.iter(20)
        first = next(stream)
        began.touch()
        eventually(gate.exists)
        return len([first, *stream])

    _, models = spawn(1, tp=2)
    pool, marks = Pool(models, by="dp"), [gate.with_name(name) for name in "ab"]
    reads = [each.run.call_one(read, pool, mark) for each, mark in zip(clients, marks, strict=True)]
    eventually(lambda: all(mark.exists() for mark in marks))
    removed = pool.remove(models)
    assert isinstance(removed.exception(0.1), TimeoutError)
    gate.touch()
    assert [each.get(WAIT) for each in reads] == [20, 20]
    removed.get(WAIT)


def test_a_dead_holder_holds_up_no_turn_and_no_removal(spawn, new_procs, faults, gate):
    _, models = spawn(1, tp=2)
    pool, client = Pool(models, by="dp"), new_procs().spawn("client", Runner)
    ask(client, hold, pool, gate)
    failure_of(client.run.call_one(die))
    assert values(pool.who.route()) == [0, 0]
    pool.remove(models).get(WAIT)
    eventually(lambda: faults)


def test_a_replica_rejoins_from_a_spare_host(job, gate):
    def ids(count):
        calls = [pool.run.route(lambda: (dp(), generation())) for _ in range(count)]
        return {each.get(WAIT) for each in calls}

    simulation = SimAllocator(spares=1)
    procs = simulation.allocate(AllocSpec(hosts=2, gpus=1)).spawn_procs(restart=Restart())
    pool = Pool(procs.rename(hosts="dp").spawn("models", Model).get(WAIT))
    requests = [pool.who.options(retries=1).route(gate) for _ in range(2)]
    simulation.lose_host(0)
    eventually(lambda: values(pool.replicas().get(WAIT)[0].run.call_settled(generation)) == [1])
    gate.touch()
    assert all(each.get(WAIT) in (0, 1) for each in requests)
    eventually(lambda: ids(4) == {(0, 1), (1, 0)})
    simulation.shutdown().get(WAIT)


def test_a_pool_ends_with_the_proc_that_made_it(models, new_procs, faults):
    maker = new_procs().spawn("maker", Runner)
    pool = ask(maker, Pool, models)
    assert answers(pool) == {0, 1, 2}
    death = failure_of(maker.run.call_one(die))
    assert failure_of(pool.who.route()) is failure_of(pool.remove(models)) is death
    eventually(lambda: faults)


def test_a_deadlock_through_a_pool_raises(new_procs):
    runner = new_procs().spawn("runner", Runner)
    error = runner.run.call_one(lambda pool: pool.run.route(time.time).get(), Pool(runner))
    assert "deadlock" in str(error.exception(WAIT))


def test_each_attempt_is_a_span_of_the_callers_trace(run, tmp_path):
    source = """
        import pathlib
        from opentelemetry import trace
        from mesh_client.pool import Pool

        def trace_id(mark):
            if not mark.exists():
                mark.touch()
                die()
            return trace.get_current_span().get_span_context().trace_id

        procs = this_host().spawn_procs(restart=mesh_client.Restart())
        pool = Pool(procs.spawn("runners", Runner))
        with mesh_client.span("request") as span:
            future = pool.run.options(retries=1).route(trace_id, pathlib.Path("mark"))
        say(future.get() == span.get_span_context().trace_id != 0)
    """
    script = run(source, env={"MESH_TRACE": str(tmp_path / "trace.json")})
    assert (script.wait(), script.stdout) == (0, "True\n")
    assert (tmp_path / "trace.json").read_text().count('"call runners.run"') == 2
