"""Bulk connections between hosts, on real sockets within one process."""

import asyncio
import contextlib
import os
import random
import socket
import threading

import pytest

from mesh_api.v1.bulk_pb2 import PURPOSE_BUFFERS, PURPOSE_MESSAGES, BulkHello, BulkWelcome
from mesh_api.v1.host_pb2 import Neighbour
from mesh_server.host.network.bulk import handshake, listener
from mesh_server.host.network.bulk.network import BulkUnavailableError
from mesh_server.host.network.bulk.pacing import Pacer
from mesh_server.model.address import Address
from mesh_server.transport.grpc.certificates import new_credentials
from support import WAIT
from support.bulk_hosts import JOB, bulk_hosts

SIZE = 3_000_017
DATA = random.Random(1).randbytes(SIZE)


def cut(buffer, step):
    return [memoryview(buffer)[at : at + step] for at in range(0, len(buffer), step)]


def echo(connection):
    room = bytearray(SIZE)
    connection.receive_into(cut(room, 1001))
    connection.send([room, b"", bytes([connection.peer])])


def ask(network, host):
    room = bytearray(SIZE + 1)
    with network.request(host, PURPOSE_BUFFERS) as connection:
        connection.send(cut(DATA, 70_001))
        connection.receive_into(cut(room, 1_000_003))
    assert room[:-1] == DATA
    return connection, room[-1]


@pytest.mark.parametrize("credentials", [None, new_credentials()], ids=["plain", "tls"])
def test_every_host_can_ask_every_other_on_a_connection_that_is_used_again(credentials):
    async def run():
        async with bulk_hosts(3, credentials) as hosts:
            for host in hosts:
                host.bulk.register(PURPOSE_BUFFERS, echo)
            for me, other in [(0, 1), (1, 0), (1, 2), (2, 1)]:
                first, seen_as = await asyncio.to_thread(ask, hosts[me].bulk, other)
                second, _ = await asyncio.to_thread(ask, hosts[me].bulk, other)
                assert seen_as == me and first is second and first.pair.last_transfer > 0

    asyncio.run(run())


def test_requests_to_the_portless_host_run_side_by_side():
    together = threading.Barrier(4, timeout=WAIT)

    async def run():
        async with bulk_hosts(2) as (local, remote):
            local.bulk.register(PURPOSE_BUFFERS, lambda each: (together.wait(), echo(each)))
            await asyncio.gather(*(remote.bulk.run(lambda: ask(remote.bulk, 0)) for _ in range(4)))

    asyncio.run(run())


def test_one_request_gets_one_dial_even_if_the_word_of_it_comes_first():
    told, dials = threading.Event(), []

    async def run():
        async with bulk_hosts(2) as (local, remote):
            network, dial_for = remote.bulk, local.bulk.dial_for
            accept, on_dialled = network.accept, network.on_dialled
            local.bulk.register(PURPOSE_BUFFERS, echo)
            local.bulk.dial_for = lambda host: dials.append(host) or dial_for(host)
            network.accept = lambda *arrival: (told.wait(WAIT), accept(*arrival))

            def tell(**outcome):
                on_dialled(**outcome)
                asyncio.get_running_loop().call_later(0.05, told.set)  # Time to ask again.

            network.on_dialled = tell
            await asyncio.to_thread(ask, network, 0)
            assert dials == [1]

    asyncio.run(run())


def test_only_a_caller_with_the_token_and_a_known_job_gets_in():
    credentials = new_credentials()
    authority, token = credentials.authority.encode(), credentials.token

    def dial(port, authority, **fields):
        hello = BulkHello(**{"job": JOB, "host": 1, "token": token, **fields})
        handshake.dial(Address("127.0.0.1", port), authority, hello).close()

    async def run():
        async with bulk_hosts(2, credentials) as (_, host):
            for shown, fields, complaint in [
                (authority, {"token": ""}, "token is missing or wrong"),
                (authority, {"token": token[:-1]}, "token is missing or wrong"),
                (authority, {"job": "other"}, "does not know this job"),
                (new_credentials().authority.encode(), {}, "CERTIFICATE_VERIFY_FAILED"),
            ]:
                with pytest.raises(OSError, match=complaint):
                    await asyncio.to_thread(dial, host.port, shown, **fields)
            with pytest.raises((OSError, ValueError)):
                await asyncio.to_thread(dial, host.port, b"")
            await asyncio.to_thread(dial, host.port, authority)

    asyncio.run(run())


def test_without_credentials_another_user_is_refused(monkeypatch):
    user = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: user + 1)

    async def run():
        async with bulk_hosts(2) as (local, _):
            with pytest.raises(BulkUnavailableError, match="only the user who started it"):
                await asyncio.to_thread(ask, local.bulk, 1)

    asyncio.run(run())


def test_callers_that_say_nothing_keep_nobody_out(monkeypatch):
    monkeypatch.setattr(listener, "MOST_HANDSHAKES", 3)

    async def run():
        async with bulk_hosts(2) as (local, host):
            host.bulk.register(PURPOSE_BUFFERS, echo)
            with contextlib.ExitStack() as stack:
                silent = [
                    stack.enter_context(socket.create_connection(("127.0.0.1", host.port), WAIT))
                    for _ in range(5)
                ]
                await asyncio.to_thread(ask, local.bulk, 1)
                assert [await asyncio.to_thread(each.recv, 1) for each in silent[:3]] == [b""] * 3

    asyncio.run(run())


def test_a_request_ends_when_its_purpose_is_unknown_its_host_stalls_or_is_dropped():
    began, finish = threading.Semaphore(0), threading.Event()

    def wait(network, purpose, patience=WAIT):
        with network.request(1, purpose) as connection:
            connection.patience = patience
            connection.receive_message(BulkWelcome)

    async def run():
        async with bulk_hosts(2) as (local, host):
            host.bulk.register(PURPOSE_BUFFERS, lambda _: (began.release(), finish.wait(WAIT)))
            with pytest.raises(ConnectionResetError):
                await asyncio.to_thread(wait, local.bulk, PURPOSE_MESSAGES + 50)
            with pytest.raises(TimeoutError, match="nothing moved"):
                await asyncio.to_thread(wait, local.bulk, PURPOSE_BUFFERS, 0.1)
            waiting = asyncio.create_task(asyncio.to_thread(wait, local.bulk, PURPOSE_BUFFERS))
            for _ in range(2):
                assert await asyncio.to_thread(began.acquire, timeout=WAIT)
            local.bulk.set_neighbour(Neighbour(host=1))
            with pytest.raises(ConnectionError):
                await waiting
            assert not local.bulk.may_reach(1)
            finish.set()

    asyncio.run(run())


@pytest.mark.parametrize(("rate", "round_trip"), [(250e3, 0.001), (12e6, 0.001), (1e9, 0.08)])
def test_the_pacer_fills_a_link_and_not_its_queue(rate, round_trip):
    pacer, step, sent, carried, longest_wait = Pacer(), 0.001, 0, [0], 0
    for tick in range(6000):
        acknowledged = int(carried[max(0, tick - round(round_trip / step))])
        sent += pacer.room(
            tick * step,
            acknowledged=acknowledged,
            in_flight=sent - acknowledged,
            round_trip=round_trip,
            segment=1448,
        )
        carried.append(min(sent, carried[-1] + rate * step))
        longest_wait = max(longest_wait, (sent - carried[-1]) / rate)
    assert carried[-1] - carried[-2001] > 0.99 * 2 * rate and longest_wait < 0.1
