"""A wait that cannot end raises and says why, and flow control never causes one."""

import asyncio
import concurrent.futures
import os
import sys
import threading
import time

import pytest

from mesh_client import (
    Actor,
    Channel,
    Restart,
    SupervisionError,
    concurrent_endpoint,
    current_rank,
    endpoint,
    this_host,
    this_proc,
)
from mesh_client.actors import deadlocks
from mesh_client.calls import receiver
from mesh_client.calls.scope import here
from mesh_server.model.limits import CREDIT_WINDOW, MIB
from support import WAIT, AsyncRunner, Runner, ask, die, eventually, generation


def call_round(ring):
    return ring[0].run.call_one(call_round, ring[1:]).get() if ring else "done"


async def through_await(future):
    return await future


async def through_task_group(future):
    async with asyncio.TaskGroup() as group:
        group.create_task(future)


async def through_wait(future):
    [task], _ = await asyncio.wait([asyncio.create_task(through_await(future))])
    return task.result()


WAYS = [
    through_await,
    lambda future: asyncio.gather(future),
    lambda future: asyncio.wait_for(future, WAIT),
    through_task_group,
    through_wait,
]


async def await_round(ring):
    if ring:
        (actor, way), *rest = ring
        await WAYS[way](actor.run.call_one(await_round, rest))


def test_a_cycle_of_sync_actors_raises_and_names_them(new_procs):
    a, b, c = (new_procs().spawn(name, Runner) for name in "abc")
    text = str(a.run.call_one(call_round, [b, c, a]).exception(WAIT))
    assert "deadlock" in text
    for waiter, callee in ("ab", "bc", "ca"):
        assert f"rank 0 of {waiter!r} waits in run() for {callee}.run" in text
    assert ask(a, call_round, [b, c]) == "done"


def test_a_cycle_is_found_through_every_way_of_awaiting(new_procs):
    procs = new_procs()
    ring = [(procs.spawn(f"n{way}", AsyncRunner), way) for way in range(len(WAYS))]
    assert "deadlock" in str(ring[-1][0].run.call_one(await_round, ring).exception(WAIT))


class Relay(Actor):
    @endpoint
    def items(self, reader):
        yield "first"
        yield reader.run.call_one(int).get()


class AsyncRelay(Actor):
    @endpoint
    async def items(self, reader):
        yield "first"
        yield await reader.run.call_one(int)


def test_a_generator_that_waits_for_its_reader_raises(new_procs):
    async def read(relay, me):
        return [item async for item in relay.items.iter(me)]

    procs = new_procs()
    reader, relay = procs.spawn("reader", Runner), procs.spawn("relay", Relay)
    first = reader.run.call_one(lambda: list(relay.items.iter(reader)))
    other = procs.spawn("other", AsyncRunner)
    second = other.run.call_one(read, procs.spawn("async relay", AsyncRelay), other)
    assert "deadlock" in str(first.exception(WAIT))
    assert "deadlock" in str(second.exception(WAIT))


def test_gathering_ones_own_endpoint_raises(new_procs):
    me = new_procs().spawn("me", AsyncRunner)
    assert "deadlock" in str(me.run.call_one(await_round, [(me, 1)]).exception(WAIT))


def test_long_waits_that_form_no_cycle_are_left_alone(new_procs):
    async def call_itself_in_passing(me):
        sys.task = asyncio.create_task(me.run.call_one(asyncio.sleep, 0, "later"))
        slow = asyncio.create_task(asyncio.sleep(3.5))
        await asyncio.wait([sys.task, slow], return_when=asyncio.FIRST_COMPLETED)

    async def result():
        return await sys.task

    me, (a, b) = new_procs().spawn("me", AsyncRunner), (new_procs().spawn(n, Runner) for n in "ab")
    chain = a.run.call_one(lambda: b.run.call_one(time.sleep, 3.5).get())
    assert ask(me, call_itself_in_passing, me) is chain.get(WAIT) is None
    assert ask(me, result) == "later"


def test_a_ring_exchange_of_large_messages_finishes(new_procs):
    def exchange(ring):
        for _ in range(3):
            ring.slice(n=1 - current_rank().rank).run.broadcast(len, bytes(40 * MIB))

    ring = new_procs({"n": 2}).spawn("ring", Runner)
    assert ring.run.call(exchange, ring).get(WAIT).values() == [None, None]


class Batcher(Actor):
    def __init__(self):
        deadlocks.STALL_SECONDS = 0
        self.batch = asyncio.Barrier(8)

    @concurrent_endpoint
    async def infer(self, request):
        return await self.batch.wait()


def test_a_server_that_waits_for_a_whole_batch_gets_it(new_procs, caplog):
    server = new_procs().spawn("server", Batcher)
    futures = [server.infer.call_one(bytes(10 * MIB)) for _ in range(8)]
    assert sorted(future.get(WAIT) for future in futures) == list(range(8))
    assert "may now have 128 MiB" in caplog.text


class Front(Actor):
    @endpoint(explicit_response_port=True)
    def ask(self, port, worker, work):
        worker.run.broadcast(work, port)


@pytest.mark.parametrize("how", ["proc", "restarted proc", "actor"])
def test_a_call_ends_when_the_holder_of_its_port_does(new_procs, faults, how):
    restart = Restart() if how == "restarted proc" else None
    worker = new_procs(restart=restart).spawn("worker", Runner)
    work = (lambda port: 1 / 0) if how == "actor" else (lambda port: die())
    with pytest.raises(SupervisionError, match="worker"):
        new_procs().spawn("front", Front).ask.call_one(worker, work).get(WAIT)
    eventually(lambda: faults or restart)


def test_a_holder_that_has_handed_the_port_on_may_end(new_procs):
    def reply_later(port):
        time.sleep(2.5)
        port.send("reply")

    def hand_on(port):
        last.run.call_one(lambda port: threading.Timer(0, reply_later, [port]).start(), port).get()
        here().ctx.run(lambda: asyncio.sleep(0.01))  # By now the caller is being told of `last`.
        ask(witness, int)
        os._exit(1)

    last, middle = new_procs().spawn("last", Runner), new_procs(restart=Restart())
    front, witness = new_procs().spawn("front", Front), this_proc().spawn("witness", Runner)
    assert front.ask.call_one(middle.spawn("middle", Runner), hand_on).get(WAIT) == "reply"


def test_a_bootstrap_may_spawn_and_call_an_actor(new_procs):
    def prepare():
        sys.early = ask(this_proc().spawn("helper", Runner), int, "42")

    assert ask(new_procs(bootstrap=prepare).spawn("late", Runner), lambda: sys.early) == 42


def produce(port, count):
    for sys.sent in range(1, count + 1):
        port.send(bytes(MIB))


def test_a_channel_that_is_not_read_blocks_its_sender_until_it_is(new_procs, monkeypatch):
    monkeypatch.setattr(receiver, "STALL_SECONDS", WAIT)
    procs, (port, channel) = new_procs(), Channel.open()
    sending = procs.spawn("source", Runner).run.call_one(produce, port, 200)
    observer = procs.spawn("observer", Runner)
    eventually(lambda: ask(observer, lambda: getattr(sys, "sent", 0)) >= CREDIT_WINDOW // MIB)
    assert isinstance(sending.exception(0.5), TimeoutError)
    assert ask(observer, lambda: sys.sent) < 1.25 * CREDIT_WINDOW // MIB
    assert [len(channel.recv().get(WAIT)) for _ in range(200)] == [MIB] * 200
    sending.get(WAIT)


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_sender_finishes_although_nothing_is_read(new_procs, monkeypatch, caplog, is_dropped):
    monkeypatch.setattr(receiver, "STALL_SECONDS", 0.1)
    port, channel = Channel.open()
    if is_dropped:
        del channel
    ask(new_procs().spawn("source", Runner), produce, port, 150)
    assert ("nobody has read a full channel" in caplog.text) != is_dropped


def test_a_cycle_through_a_stop_raises(new_procs):
    def own_a_worker(me):
        with this_host().spawn_procs() as procs:
            call = procs.spawn("worker", Runner).run.call_one(ask, me, int)
        return str(call.exception())

    owner = new_procs().spawn("owner", Runner)
    assert "waits in run() for a stop" in ask(owner, own_a_worker, owner)


class EarlyReplier(Actor):
    @endpoint(explicit_response_port=True)
    def work(self, port, caller):
        if current_rank().rank:
            time.sleep(3.5)
        port.send("reply")
        if not current_rank().rank:
            ask(caller, int)


def test_a_rank_that_has_replied_is_no_part_of_a_cycle(new_procs):
    caller, pair = (
        new_procs().spawn("caller", Runner),
        new_procs({"n": 2}).spawn("pair", EarlyReplier),
    )
    assert ask(caller, lambda: pair.work.call(caller).get().values()) == ["reply"] * 2


def through_a_pool(wait):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return pool.submit(wait).result()


def through_a_thread(wait):
    results = []
    thread = threading.Thread(target=lambda: results.append(wait()))
    thread.start()
    thread.join()
    return results[0]


def test_a_cycle_is_found_through_threads(new_procs):
    procs, ways = new_procs(), [through_a_pool, through_a_thread, asyncio.to_thread]
    actors = [procs.spawn(f"n{at}", kind) for at, kind in enumerate([Runner, Runner, AsyncRunner])]
    calls = [
        me.run.call_one(way, lambda me=me: str(me.run.call_one(int).exception()))
        for me, way in zip(actors, ways, strict=True)
    ]
    assert ["deadlock" in call.get(WAIT) for call in calls] == [True] * 3


class Reporter(Runner):
    """Calls its owner from its constructor, from the generation `first` on."""

    def __init__(self, owner, first):
        if generation() >= first:
            self.error = str(owner.ping.call_one().exception())

    @endpoint
    def report(self):
        return self.error


class Owner(Actor):
    @endpoint
    def ping(self):
        pass

    @endpoint
    def start(self, me, first):
        self.procs = this_host().spawn_procs()
        return self.procs.spawn("reporter", Reporter, me, first).get()

    def __supervise__(self, failure):
        self.procs.respawn().get()
        return True


class AsyncOwner(Actor):
    @endpoint
    async def ping(self):
        pass

    @endpoint
    async def start(self, me, first):
        self.procs = this_host().spawn_procs()
        return await self.procs.spawn("reporter", Reporter, me, first)

    async def __supervise__(self, failure):
        await self.procs.respawn()
        return True


@pytest.mark.parametrize("kind", [Owner, AsyncOwner])
@pytest.mark.parametrize("wait", ["start", "respawn"])
def test_a_constructor_that_calls_the_actor_which_waits_for_it_raises(new_procs, kind, wait):
    owner = new_procs().spawn("owner", kind)
    reporter = owner.start.call_one(owner, int(wait == "respawn")).get(WAIT)
    if wait == "respawn":
        assert isinstance(reporter.run.call_one(die).exception(WAIT), SupervisionError)
    eventually(lambda: not reporter.report.call_one().exception(WAIT))
    error = reporter.report.call_one().get(WAIT)
    assert "deadlock" in error and f"for a {wait}" in error
