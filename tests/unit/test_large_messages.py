"""How the segment of a large message gets to other hosts, whatever breaks on the way."""

import asyncio
import collections
import errno
import functools
import random
import threading
import weakref

import pytest

from mesh_api.v1.endpoints_pb2 import Frame
from mesh_server.host.network.large_messages import exchange
from mesh_server.host.network.large_messages.offers import plan_relays
from mesh_server.model.ids import ProcId
from mesh_server.model.limits import MIB
from mesh_server.transport.bulk.segments import SegmentWriter
from support import WAIT
from support.bulk_hosts import bulk_hosts

DATA = random.Random(2).randbytes(5 * MIB + 3)
SENDER = ProcId(4, 0, 0)


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 2 * WAIT))

    return run


def offer(origin, receivers):
    """Return a future for the end of the offer, and a weak reference to its segment."""
    writer, fetched = SegmentWriter(len(DATA)), asyncio.get_running_loop().create_future()
    writer.write(DATA)
    segment = writer.finish()
    frame = Frame(source=SENDER.to_proto(), source_host=origin.number, segment_size=len(DATA))
    origin.exchange.offers.send([host.number for host in receivers], frame, segment)
    origin.exchange.offers.when_fetched(SENDER, lambda: fetched.set_result(None))
    return fetched, weakref.ref(segment)


async def outcome(host):
    frame, pending = await host.delivered.get()
    assert frame.segment_size == len(DATA) and not frame.HasField("transfer")
    settled = asyncio.Event()
    pending.listeners.append(settled.set)
    if not pending.is_settled:
        await settled.wait()
    return pending


async def has_it(host):
    return (await outcome(host)).segment.map() == DATA


class Wiretap:
    """Counts the bytes that go to each host. `cut(host, sent)` may stop them at a megabyte."""

    def __init__(self, monkeypatch):
        self.sent, self.cut = collections.Counter(), lambda host, sent: None
        send_part = exchange._send_part

        def tapped(connection, part):
            for at in range(0, len(part) or 1, MIB):
                self.cut(connection, self.sent[connection.peer])
                send_part(connection, part[at : at + MIB])
                self.sent[connection.peer] += len(part[at : at + MIB])

        monkeypatch.setattr(exchange, "_send_part", tapped)


@pytest.fixture
def tap(monkeypatch):
    return Wiretap(monkeypatch)


def count_asks(host):
    """Return the list of the hosts that fetch from `host` over a bulk connection."""
    askers, serve = [], host.exchange._serve
    host.bulk.register(exchange.PURPOSE_MESSAGES, lambda c: (askers.append(c.peer), serve(c)))
    return askers


@pytest.mark.parametrize("hosts", [1, 2, 16, 1000])
@pytest.mark.parametrize("size", [2 * MIB, 64 * MIB, 4096 * MIB])
def test_one_copy_leaves_the_origin_and_at_most_two_leave_another_host(hosts, size):
    plan = plan_relays(range(hosts), size)
    sources = collections.Counter(relays[0] if relays else None for relays in plan.values())
    assert len(plan) == hosts and sources[None] == 1 and sources[0] == 0
    assert max(sources.values()) == (1 if size >= hosts * MIB or hosts < 3 else 2)
    assert all(0 < relay < (host or hosts) for host in plan for relay in plan[host])


@in_a_loop
async def test_a_broadcast_goes_from_host_to_host_and_then_is_let_go():
    async with bulk_hosts(5) as hosts:
        origin, receivers = hosts[2], hosts[:2] + hosts[3:]
        askers = list(map(count_asks, hosts))
        fetched, segment = offer(origin, receivers)
        assert [await has_it(host) for host in receivers] == [True] * 4
        await fetched
        await asyncio.sleep(0)
        assert askers == [[], [3], [1], [4], [0]]
        assert not any(host.exchange._fetches._kept for host in hosts)
        while segment():  # The thread that sent it may not have returned yet.
            await asyncio.sleep(0.01)


@in_a_loop
async def test_a_broadcast_survives_the_death_of_a_host_on_the_way(tap):
    loop, dead = asyncio.get_running_loop(), threading.Event()

    async def kill():
        await hosts[2].close()
        dead.set()

    def cut(connection, sent):
        if connection.peer == 2 and sent >= 2 * MIB:
            dead.wait(WAIT)
        if connection.peer == 3 and sent >= MIB and not dead.is_set():
            asyncio.run_coroutine_threadsafe(kill(), loop).result()

    async with bulk_hosts(5) as hosts:
        tap.cut, askers = cut, list(map(count_asks, hosts))
        fetched, _ = offer(hosts[0], hosts[1:])
        assert [await has_it(hosts[each]) for each in (1, 3, 4)] == [True] * 3
        assert askers[0] == [1] and sorted(askers[1]) == [2, 3] and askers[3] == [4]
        assert not fetched.done()
        hosts[0].drop(2)
        await fetched


@in_a_loop
async def test_only_the_next_host_turns_away_from_one_that_has_frozen(tap, monkeypatch):
    monkeypatch.setattr(exchange, "_KEEPALIVE_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "PATIENCE_SECONDS", WAIT)
    frozen, keepalives = [], threading.Semaphore(0)

    def cut(connection, sent):
        if connection.peer == 3 and not frozen:
            frozen.append(connection)
            for _ in range(3):
                keepalives.acquire(timeout=WAIT)
            raise TimeoutError
        if connection.peer == 4 and frozen:
            keepalives.release()

    async with bulk_hosts(5) as hosts:
        tap.cut, askers = cut, list(map(count_asks, hosts))
        offer(hosts[0], hosts[1:])
        assert [await has_it(host) for host in hosts[1:]] == [True] * 4
        assert [sorted(each) for each in askers] == [[1], [2, 3], [3], [4], []]


@pytest.mark.parametrize("origin", [0, 1])
@in_a_loop
async def test_a_transfer_resumes_after_each_reset(tap, origin):
    broken = set()

    def cut(connection, sent):
        if sent and sent not in broken:
            broken.add(sent)
            raise ConnectionResetError

    async with bulk_hosts(2) as hosts:
        tap.cut, receiver = cut, hosts[1 - origin]
        offer(hosts[origin], [receiver])
        assert await has_it(receiver)
        assert len(broken) == 5 and hosts[origin].links[receiver.number].size < 1000


@in_a_loop
async def test_the_link_carries_the_rest_when_bulk_connections_bring_no_more(tap):
    def cut(connection, sent):
        if sent >= 2 * MIB:
            raise ConnectionResetError

    async with bulk_hosts(2) as (origin, receiver):
        tap.cut = cut
        offer(origin, [receiver])
        offer(origin, [receiver])
        assert await has_it(receiver) and await has_it(receiver)
        over_the_link = 2 * len(DATA) - tap.sent[1]
        assert 0 < over_the_link < origin.links[1].size < 1.1 * over_the_link


@in_a_loop
async def test_a_fetch_is_abandoned_when_its_origin_leaves(tap):
    began, left = threading.Event(), threading.Event()
    tap.cut = lambda _, sent: sent and (began.set(), left.wait(WAIT))
    async with bulk_hosts(3) as (origin, *receivers):
        offer(origin, receivers)
        assert await asyncio.to_thread(began.wait, WAIT)
        for host in receivers:
            host.drop(0)
        left.set()
        assert [(await outcome(host)).is_abandoned for host in receivers] == [True, True]


@in_a_loop
async def test_a_host_without_memory_fails_alone(monkeypatch):
    reserve, turns = SegmentWriter.reserve, iter([True])

    def run_out_once(writer, limit):
        if next(turns, False):
            raise OSError(errno.ENOSPC, "out of memory")
        return reserve(writer, limit)

    monkeypatch.setattr(SegmentWriter, "reserve", run_out_once)
    async with bulk_hosts(3) as (origin, first, second):
        fetched, _ = offer(origin, [first, second])
        lost = await outcome(first)
        assert (lost.segment, lost.is_abandoned) == (None, False) and await has_it(second)
        await fetched
