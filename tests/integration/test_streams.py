"""Endpoints that yield, and the ways to read them."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import os
import pickle
import signal
import threading
import time

import pytest

from mesh_api.v1.inspection_pb2 import GetStatusRequest
from mesh_api.v1.inspection_pb2_grpc import InspectionStub
from mesh_client import (
    Actor,
    ActorError,
    Channel,
    StoppedError,
    SupervisionError,
    attach_to_workers,
    concurrent_endpoint,
    current_rank,
    endpoint,
    per_rank,
    sim_proc_mesh,
    this_host,
)
from mesh_client.actors.runner import ABANDON_SECONDS
from mesh_client.actors.stream_writer import BATCH_BYTES, BATCH_ITEMS
from mesh_client.calls.scope import here
from mesh_server.transport import waiting
from mesh_server.transport.grpc import rpc
from support import WAIT, AsyncRunner, Runner, ask, die, eventually, values
from support.loopback_agents import Agent


class Source(Actor):
    """Yields the items of `make(*args)`, and notes what becomes of its generators."""

    def __init__(self):
        self.made = 0
        self.log = []

    @endpoint
    def items(self, make, *args):
        try:
            for item in make(*args):
                self.made += 1
                yield item
        finally:
            self.log.append("closed")

    @endpoint
    def logged(self, name):
        while True:
            self.log.append(name)
            yield

    @endpoint
    def state(self):
        return self.made, self.log

    @endpoint
    def until_stopped(self, port):
        try:
            while True:
                yield
        finally:
            port.send("closed")
            self.log.append(port)

    def __cleanup__(self, error):
        for port in [each for each in self.log if hasattr(each, "send")]:
            port.send("cleaned up")


class AsyncSource(Source):
    @endpoint
    async def items(self, make, *args):
        try:
            for item in make(*args):
                self.made += 1
                yield item
        finally:
            await asyncio.sleep(0)
            self.log.append("closed")

    @endpoint
    async def logged(self, name):
        while True:
            self.log.append(name)
            yield

    @endpoint
    async def state(self):
        return self.made, self.log

    @endpoint
    async def until_stopped(self, port):
        with contextlib.closing(Source.until_stopped(self, port)) as items:
            for item in items:
                yield item


class Feed(Actor):
    """Its generators wait for what other calls bring."""

    def __init__(self):
        self.queue = asyncio.Queue()
        self.lock = asyncio.Lock()
        self.closed = 0

    @concurrent_endpoint
    async def follow(self):
        try:
            while True:
                yield await self.queue.get()
        finally:
            self.closed += 1

    @concurrent_endpoint
    async def locked(self, count):
        async with self.lock:
            for item in range(count):
                yield item

    @endpoint
    async def put(self, item):
        async with self.lock:
            self.queue.put_nowait(item)

    @endpoint
    async def stuck(self):
        yield "first"
        await asyncio.Event().wait()

    @endpoint
    async def count_closed(self):
        return self.closed


@pytest.fixture(scope="module")
def pair(job):
    return this_host().spawn_procs({"n": 2})


@pytest.fixture(params=[Source, AsyncSource])
def kind(request):
    return request.param


@pytest.fixture
def spawn(pair):
    """Spawns actors on the first proc, or on `procs`, and stops them when the test ends."""
    made = []

    def spawn(cls, procs=None):
        made.append((procs or pair.slice(n=0)).spawn(cls.__name__.lower(), cls))
        return made[-1]

    yield spawn
    for actors in made:
        actors.stop().get(WAIT)


@pytest.fixture
def source(spawn, kind):
    return spawn(kind)


def state(source):
    return source.state.call_one().get(WAIT)


def collect(stream, into):
    for item in stream:
        into.append(item)


async def collect_async(source, *args):
    return [item async for item in source.items.iter(*args)]


def then(function, count=3):
    yield from range(count)
    function()


def test_items_come_in_order_to_scripts_and_actors_sync_and_async(source, spawn, pair):
    count, other = 5 * BATCH_ITEMS + 1, pair.slice(n=1)
    expected = list(range(count))
    assert list(source.items.iter(range, count)) == expected
    assert asyncio.run(collect_async(source, range, count)) == expected
    assert ask(spawn(Runner, other), lambda: list(source.items.iter(range, count))) == expected
    assert ask(spawn(AsyncRunner, other), collect_async, source, range, count) == expected
    assert list(source.items.iter(range, 0)) == []
    assert here().ctx.router.calls.pending == {}


def test_an_item_comes_before_the_next_is_made(source, tmp_path):
    gate = tmp_path / "gate"
    stream = source.items.iter(then, functools.partial(eventually, gate.exists), 1)
    assert next(stream) == 0
    assert not stream.ended.done()
    gate.touch()
    assert list(stream) == []
    assert stream.ended.get(0) is None


def refilled(size):
    buffer = bytearray(size)
    for byte in range(4):
        buffer[:] = bytes([byte]) * size
        yield pickle.PickleBuffer(buffer)


@pytest.mark.parametrize("size", [8, 3 << 20])
def test_an_item_is_a_copy_from_the_time_of_its_yield(source, size):
    items = list(source.items.iter(refilled, size))
    assert [bytes(each) == bytes([byte]) * size for byte, each in enumerate(items)] == [True] * 4


@pytest.mark.parametrize(("size", "most"), [(1, 2 * BATCH_ITEMS), (BATCH_BYTES, 2)])
def test_a_generator_runs_only_a_little_ahead_of_its_reader(source, size, most):
    stream = source.items.iter(lambda: itertools.repeat(bytes(size)))
    eventually(lambda: state(source)[0] >= most)
    assert {state(source)[0] for _ in range(10)} == {most}
    assert len(list(itertools.islice(stream, most + 1))) == most + 1


def test_the_actor_serves_the_loops_body_and_other_streams(source):
    streams = [source.items.iter(itertools.count) for _ in range(2)]
    for expected, first, second in zip(range(3 * BATCH_ITEMS), *streams, strict=False):
        assert first == second == expected < state(source)[0]


def test_an_error_comes_after_the_items_and_the_actor_lives_on(source):
    stream, items = source.items.iter(then, lambda: 1 / 0), []
    assert isinstance(stream.ended.exception(WAIT), ActorError)
    with pytest.raises(ActorError, match="division by zero") as raised:
        collect(stream, items)
    assert items == [0, 1, 2]
    assert "in then" in str(raised.value)
    assert list(stream) == []
    with pytest.raises(ActorError, match="the item"):
        list(source.items.iter(lambda: [threading.Lock()]))
    assert state(source)[1] == ["closed", "closed"]


def test_a_death_comes_after_the_items(new_procs, faults, kind):
    procs = new_procs(on_failure=lambda failure: True)
    source = procs.spawn("source", kind)
    stream, items = source.items.iter(itertools.count), []
    eventually(lambda: state(source)[0] == 2 * BATCH_ITEMS)
    with pytest.raises(SupervisionError):
        next(source.items.iter(then, die, 0))
    with pytest.raises(SupervisionError, match="SIGKILL"):
        collect(stream, items)
    assert items == list(range(2 * BATCH_ITEMS))
    with pytest.raises(SupervisionError):
        next(source.items.iter(range, 1))


def test_each_way_of_leaving_closes_the_generator_before_the_next_call(source):
    def breaking():
        for _ in source.items.iter(itertools.count):
            break

    def raising():
        with contextlib.suppress(KeyError):
            for _ in source.items.iter(itertools.count):
                raise KeyError

    def in_a_block():
        with source.items.iter(itertools.count) as stream:
            next(stream)
        assert list(stream) == []
        assert stream.ended.get(0) is None
        return stream

    async def breaking_async():
        async for _ in source.items.iter(itertools.count):
            break

    ways = [breaking, raising, in_a_block, lambda: asyncio.run(breaking_async())]
    for count, leave in enumerate(ways, 1):
        _kept = leave()
        assert state(source)[1] == ["closed"] * count


def test_cancelling_the_reader_cancels_a_generator_that_awaits(spawn):
    feed = spawn(Feed)

    async def main():
        stream = feed.follow.iter()
        feed.put.broadcast("news")
        assert await anext(stream) == "news"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        with pytest.raises(RuntimeError, match="interrupted"):
            await anext(stream)
        return stream

    _kept = asyncio.run(main())
    eventually(lambda: feed.count_closed.call_one().get(WAIT) == 1)


def test_ctrl_c_in_a_wait_closes_the_stream(spawn):
    feed = spawn(Feed)
    stream = feed.stuck.iter()
    assert next(stream) == "first"

    def interrupt():
        eventually(lambda: stream._replies.listeners)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        # Python sleeps through a signal that comes just before a wait's system call.
        waiting.notify(stream._replies.listeners)

    (thread := threading.Thread(target=interrupt)).start()
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    thread.join()
    assert feed.count_closed.call_one().get(WAIT) == 0  # It would wait behind `stuck`.


def test_a_concurrent_generator_goes_on_while_a_serial_call_waits_for_it(spawn):
    feed = spawn(Feed)
    stream = feed.locked.iter(4 * BATCH_ITEMS)
    next(stream)
    put = feed.put.call_one("needs the lock")
    assert len(list(stream)) == 4 * BATCH_ITEMS - 1
    put.get(WAIT)


def hold_open(source):
    os.held = source.items.iter(itertools.count)
    return next(os.held)


@pytest.mark.parametrize("ending", ["death", "stop"])
def test_the_readers_end_closes_the_generator(new_procs, faults, spawn, ending):
    source = spawn(Source)
    reader = new_procs(on_failure=lambda failure: True).spawn("reader", Runner)
    assert ask(reader, hold_open, source) == 0
    (reader.run.call_one(die) if ending == "death" else reader.stop()).exception(WAIT)
    eventually(lambda: state(source)[1] == ["closed"])


def test_the_deadline_covers_the_whole_stream(spawn, start_clock):
    feed = spawn(Feed)
    stream = feed.stuck.options(timeout=0.01).iter()
    assert next(stream) == "first"
    start_clock(silent=1)
    with pytest.raises(TimeoutError, match=r"feed.stuck did not end within 0.01 s on rank 0"):
        next(stream)
    assert feed.count_closed.call_one().get(WAIT) == 0


def test_a_stop_closes_a_half_read_stream_before_the_cleanup(source):
    port, receiver = Channel.open()
    stream = source.until_stopped.iter(port)
    next(stream)
    source.stop().get(WAIT)
    assert [receiver.recv().get(WAIT) for _ in range(2)] == ["closed", "cleaned up"]
    with pytest.raises(StoppedError):
        list(stream)


def test_a_stop_waits_for_a_slow_finally(pair, tmp_path):
    class Slow(Actor):
        @endpoint
        def items(self):
            try:
                yield from itertools.count()
            finally:
                time.sleep(ABANDON_SECONDS + 0.25)
                (tmp_path / "closed").touch()

    slow = pair.slice(n=0).spawn("slow", Slow)
    stream = slow.items.iter()
    eventually(lambda: len(stream._replies._steps) == 2 * BATCH_ITEMS)
    slow.stop().get(WAIT)
    assert (tmp_path / "closed").exists()


def test_a_script_ends_quietly_with_half_read_streams_but_finishes_accepted_readers(run):
    script = run("""
        import asyncio
        from mesh_client import Actor, endpoint, this_host

        class Source(Actor):
            @endpoint
            async def items(self, count):
                try:
                    for item in range(count):
                        yield item
                    if count == 1:
                        await asyncio.Event().wait()
                finally:
                    say("closed", count)

        class Reader(Actor):
            @endpoint
            def read(self, source):
                say("read", len(list(source.items.iter(2000))))

        procs = this_host().spawn_procs()
        paused = procs.spawn("paused", Source).items.iter(10**9)
        stuck = procs.spawn("stuck", Source).items.iter(1)
        next(paused), next(stuck)
        procs.spawn("reader", Reader).read.broadcast(procs.spawn("source", Source))
    """)
    script.succeed()
    for line in ["closed 1\n", "closed 1000000000", "read 2000"]:
        assert line in script.stdout


def test_a_paused_stream_shows_as_a_running_call(source):
    def running():
        status = stub.GetStatus(GetStatusRequest(), timeout=WAIT)
        return 'endpoint: "items"' in str(status)

    with rpc.blocking_channel(here().ctx.proc.job_dir.grpc_socket()) as channel:
        stub = InspectionStub(channel)
        with source.items.iter(itertools.count):
            eventually(lambda: state(source)[0] == 2 * BATCH_ITEMS)
            eventually(running)
        eventually(lambda: not running())


def test_iter_all_gives_each_step_of_all_ranks(spawn, pair, kind):
    sources = spawn(kind, pair)
    steps = sources.items.iter_all(range, per_rank([0, 10]), per_rank([3, 13]))
    assert [step.values() for step in steps] == [[0, 10], [1, 11], [2, 12]]
    steps = sources.slice(n=slice(1, 2)).items.iter_all(range, 1)
    assert [step.item(n=0) for step in steps] == [0]

    steps, seen = sources.items.iter_all(range, per_rank([2, 99])), []
    with pytest.raises(RuntimeError, match="ended after 2 items on rank 0"):
        collect(steps, seen)
    assert len(seen) == 2

    steps = sources.items.iter_all(lambda: (1 / (3 - n * current_rank().rank) for n in range(9)))
    with pytest.raises(ActorError, match="rank 1"):
        collect(steps, seen)
    assert len(seen) == 2 + 3
    assert [len(log) for _, log in values(sources.state.call())] == [3, 4]


def test_all_ranks_run_the_steps_of_their_streams_in_one_order(spawn, pair, kind):
    sources = spawn(kind, pair)
    with sources.logged.iter_all("a") as first, sources.logged.iter_all("b") as second:
        for _ in range(50):
            next(first), next(second), next(second)
    (_, log), (_, other) = values(sources.state.call())
    assert log == other
    assert (log.count("a"), log.count("b")) == (52, 102)


def listed(method):
    return functools.wraps(method)(lambda self: list(method(self)))


def passed_on(method):
    return functools.wraps(method)(lambda self: method(self))


mood = contextvars.ContextVar("mood", default="calm")


class Odd(Actor):
    @endpoint
    @listed
    def as_list(self):
        yield 1

    @endpoint
    @passed_on
    def wrapped(self):
        mood.set("wild")
        while True:
            yield mood.get()

    @endpoint
    def mood(self):
        return mood.get()

    @endpoint
    def read(self, me):
        return next(me.wrapped.iter())


def test_the_wrong_way_of_calling_says_which_is_right(spawn, pair):
    sources = spawn(Source, pair)
    one = sources.slice(n=0)
    for way in ["call", "call_one", "call_settled", "choose", "stream", "broadcast"]:
        with pytest.raises(TypeError, match=r"source\.items yields; read its items with iter"):
            getattr(one.items, way)(range, 1)
    with pytest.raises(TypeError, match="does not yield"):
        one.state.iter()
    with pytest.raises(TypeError, match="missing a required argument"):
        one.items.iter()
    with pytest.raises(ValueError, match="use iter_all"):
        sources.items.iter(range, 1)
    with pytest.raises(TypeError, match="cannot be sent"):
        pickle.dumps(one.items.iter(range, 1))
    with pytest.raises(ValueError, match="cannot reply through a port"):
        endpoint(explicit_response_port=True)(lambda self, port: (yield))


def test_wrapped_generators_own_variables_and_reading_oneself(spawn):
    odd = spawn(Odd)
    assert odd.as_list.call_one().get(WAIT) == [1]
    with pytest.raises(ActorError, match="returned a list"):
        next(odd.as_list.iter())
    with odd.wrapped.iter() as moods:
        assert set(itertools.islice(moods, 3 * BATCH_ITEMS)) == {"wild"}
        assert odd.mood.call_one().get(WAIT) == "calm"
    with pytest.raises(ActorError, match="deadlock"):
        odd.read.call_one(odd).get(WAIT)


def test_streams_and_channels_cross_hosts(spawn):
    def mixed():
        return (bytes([n]) * (3 << 20 if n % 50 == 0 else 1) for n in range(200))

    def send_all(port):
        for item in itertools.islice(mixed(), 51):
            port.send(item)

    with Agent() as agent:
        hosts = attach_to_workers(workers=[agent.address], ca="trust_all_connections")
        procs = hosts.spawn_procs(on_failure=lambda failure: True)
        far, reader = procs.spawn("far", Source), procs.spawn("reader", Runner)
        assert list(far.items.iter(mixed)) == list(mixed())
        next(far.items.iter(itertools.count))
        assert state(far)[1] == ["closed", "closed"]

        port, receiver = Channel.open()
        ask(reader, send_all, port)
        port.close()
        assert len(list(receiver)) == 51

        near = spawn(Source)
        ask(reader, hold_open, near)
        reader.run.broadcast(die)
        eventually(lambda: state(near)[1] == ["closed"])
        hosts.stop().get(WAIT)


def test_streams_run_in_the_simulator(job, kind):
    with sim_proc_mesh(hosts=2, gpus=2) as procs:
        sources = procs.spawn("sources", kind)
        assert [step.values() for step in sources.items.iter_all(range, 2)] == [[0] * 4, [1] * 4]
        one = sources.slice(hosts=1, gpus=1)
        assert list(one.items.iter(range, 300)) == list(range(300))
