"""Channels, response ports and `send`."""

import asyncio
import os
import sys

import pytest

from mesh_client import (
    Actor,
    ActorError,
    Channel,
    ChannelClosedError,
    Port,
    PortReceiver,
    Restart,
    concurrent_endpoint,
    current_rank,
    endpoint,
    send,
    this_host,
)
from mesh_client.calls.scope import here
from support import WAIT, Runner, ask, die, values


class Switchboard(Actor):
    """Puts callers on hold, to be answered by later messages."""

    def __init__(self):
        self.on_hold = {}

    @endpoint(explicit_response_port=True)
    def dial(self, port, line):
        self.on_hold[line] = port
        return "ignored"

    @endpoint
    def answer(self, line, words):
        self.on_hold.pop(line).send(words)

    @endpoint
    def hang_up(self, line):
        self.on_hold.pop(line).exception(ConnectionResetError(line))

    @endpoint(explicit_response_port=True)
    def with_port(self, port, function):
        function(port)


@pytest.fixture(scope="module")
def trio(job):
    yield this_host().spawn_procs({"n": 3})
    assert job == []


@pytest.fixture
def runners(trio):
    return trio.spawn("runners", Runner)


@pytest.fixture
def board(trio):
    return trio.slice(n=0).spawn("board", Switchboard)


def take(receiver, count):
    return [receiver.recv().get(WAIT) for _ in range(count)]


def own_rank(offset=0):
    return current_rank().rank + offset


def test_a_response_port_answers_later_and_in_any_order(board):
    calls = [board.dial.call_one(line) for line in range(3)]
    board.answer.broadcast(2, "last first")
    assert calls[2].get(WAIT) == "last first"
    assert not calls[0].done()
    board.hang_up.broadcast(1)
    board.answer.broadcast(0, None)
    assert calls[0].get(WAIT) is None
    with pytest.raises(ConnectionResetError):
        calls[1].get(WAIT)


def test_response_ports_keep_their_ranks(trio):
    boards = trio.spawn("boards", Switchboard)
    future = boards.slice(n=slice(1, 3)).dial.call("line")
    for rank in (2, 1):
        boards.slice(n=rank).answer.call_one("line", f"from {rank}").get(WAIT)
    assert values(future) == ["from 1", "from 2"]


def test_another_proc_can_answer_through_a_response_port(board, runners):
    deputy = runners.slice(n=2)

    def delegate(port):
        deputy.run.broadcast(lambda: port.send(os.getpid()))

    assert board.with_port.call_one(delegate).get(WAIT) == deputy.run.call_one(os.getpid).get(WAIT)


def test_a_call_takes_the_first_answer_and_a_broadcast_none(board):
    def answer_twice(port):
        port.send("first")
        port.send("second")

    board.with_port.broadcast(answer_twice)
    assert board.with_port.call_one(answer_twice).get(WAIT) == "first"
    assert board.with_port.call_one(answer_twice).get(WAIT) == "first"


def test_an_endpoint_that_raises_instead_of_answering_fails_the_call(board):
    error = board.with_port.call_one(lambda port: port.exception("no exception")).exception(WAIT)
    assert isinstance(error, ActorError) and isinstance(error.exception, TypeError)


def test_the_caller_does_not_pass_the_response_port(board):
    with pytest.raises(TypeError, match=r"Switchboard\.dial"):
        board.dial.call_one(Channel.open()[0], "line")


def test_async_endpoints_take_response_ports(trio):
    class Hasty(Actor):
        def __init__(self):
            self.finished = asyncio.Event()

        @concurrent_endpoint(explicit_response_port=True)
        async def start(self, port):
            port.send("started")
            await self.finished.wait()

        @endpoint(explicit_response_port=True)
        async def finish(self, port):
            self.finished.set()
            port.send("finished")

    hasty = trio.slice(n=0).spawn("hasty", Hasty)
    assert hasty.start.call_one().get(WAIT) == "started"
    assert hasty.finish.call_one().get(WAIT) == "finished"


def test_a_channel_keeps_each_senders_order_whatever_the_sizes(runners):
    def count(port):
        for number in range(50):
            port.send((own_rank(), number, bytes(2 << 20 if number % 20 == 0 else 0)))

    port, receiver = Channel.open()
    assert isinstance(port, Port) and isinstance(receiver, PortReceiver)
    runners.run.broadcast(count, port)
    received = take(receiver, 150)
    for rank in range(3):
        assert [number for sender, number, _ in received if sender == rank] == list(range(50))


def test_a_channel_carries_copies_and_exceptions_within_a_proc(job):
    port, receiver = Channel.open()
    value = [1]
    port.send(value)
    value.append(2)
    port.exception(KeyError("between"))
    port.send(value)
    assert take(receiver, 1) == [[1]]
    with pytest.raises(KeyError, match="between"):
        take(receiver, 1)
    assert take(receiver, 1) == [[1, 2]]


def test_an_actor_hears_its_channel_while_its_mailbox_waits(runners):
    def listen(announce):
        port, receiver = Channel.open()
        announce.send(port)
        return take(receiver, 2)

    announce, announcements = Channel.open()
    heard = runners.slice(n=0).run.call_one(listen, announce)
    (port,) = take(announcements, 1)
    runners.slice(n=1).run.call_one(port.send, "from a sibling").get(WAIT)
    port.send("from the controller")
    assert sorted(heard.get(WAIT)) == ["from a sibling", "from the controller"]


def test_values_go_to_futures_in_the_order_that_they_are_waited_for(job):
    port, receiver = Channel.open()
    futures = [receiver.recv() for _ in range(3)]
    for letter in "abc":
        port.send(letter)
    assert [future.get(WAIT) for future in reversed(futures)] == ["a", "b", "c"]


def test_tasks_that_wait_together_get_values_in_the_order_that_they_began(job):
    async def main():
        port, receiver = Channel.open()
        waiting = asyncio.gather(*(receiver.recv() for _ in range(3)))
        await asyncio.sleep(0)
        for letter in "abc":
            port.send(letter)
        return "".join(await waiting)

    assert {asyncio.run(main()) for _ in range(500)} == {"abc"}


def test_recv_can_be_awaited(runners):
    async def main():
        port, receiver = Channel.open()
        runners.run.broadcast(lambda: port.send(own_rank()))
        return await asyncio.gather(*(receiver.recv() for _ in range(3)))

    assert sorted(asyncio.run(main())) == [0, 1, 2]


def test_a_recv_that_timed_out_can_be_waited_for_again(job):
    port, receiver = Channel.open()
    future = receiver.recv()
    assert isinstance(future.exception(0.01), TimeoutError)
    port.send("late")
    assert future.get(WAIT) == "late"


def test_a_dropped_or_cancelled_recv_loses_nothing(job):
    port, receiver = Channel.open()
    receiver.recv()
    cancelled = receiver.recv()
    assert cancelled.cancel()
    port.send("first")
    port.send("second")
    assert take(receiver, 1) == ["first"]


def test_a_recv_that_timed_out_loses_nothing_while_its_error_is_held(job):
    port, receiver = Channel.open()
    error = receiver.recv().exception(0.01)
    port.send("first")
    port.send("second")
    assert take(receiver, 1) == ["first"]
    assert isinstance(error, TimeoutError)


def test_a_recv_that_asyncio_gave_up_loses_nothing(job):
    async def main():
        port, receiver = Channel.open()
        try:
            await asyncio.wait_for(receiver.recv(), 0.01)
        except TimeoutError:
            port.send("first")
            port.send("second")
            return await receiver.recv()

    assert asyncio.run(main()) == "first"


def test_a_channel_for_one_value_takes_no_second(job):
    port, receiver = Channel.open(once=True)
    port.send("only")
    port.send("extra")
    assert take(receiver, 1) == ["only"]
    with pytest.raises(RuntimeError, match="one value"):
        take(receiver, 1)


def test_a_receiver_stays_where_it_was_opened(runners):
    with pytest.raises(TypeError, match="send its Port"):
        runners.run.call(print, Channel.open()[1])


def test_sending_to_a_dropped_receiver_harms_nobody(runners):
    port = Channel.open()[0]
    assert values(runners.run.call(port.send, "unheard")) == [None] * 3


def test_send_puts_every_answer_on_the_port(runners):
    port, receiver = Channel.open()
    assert send(runners.run, (own_rank, 10), {}, port) is None
    assert sorted(take(receiver, 3)) == [10, 11, 12]


def test_send_can_choose_one_actor_and_needs_no_port(trio):
    boards = trio.spawn("boards", Switchboard)
    send(boards.dial, (), {"line": "everyone"})
    port, receiver = Channel.open(once=True)
    send(boards.answer, ("everyone",), {"words": "hello"}, port, selection="choose")
    assert take(receiver, 1) == [None]
    still_on_hold = [each is None for each in values(boards.hang_up.call_settled("everyone"))]
    assert sorted(still_on_hold) == [False, True, True]


def test_send_puts_errors_on_the_port(runners):
    port, receiver = Channel.open()
    send(runners.slice(n=1).run, (int, "one"), {}, port)
    error = receiver.recv().exception(WAIT)
    assert isinstance(error, ActorError) and isinstance(error.exception, ValueError)


def test_send_answers_to_a_port_of_a_third_proc(runners):
    port, receiver = Channel.open()
    others = runners.slice(n=slice(1, 3))
    runners.slice(n=0).run.broadcast(lambda: send(others.run, (own_rank,), {}, port))
    assert sorted(take(receiver, 2)) == [0, 1]


def test_send_lets_a_response_port_answer_many_times(board):
    def spell(port):
        for letter in "abc":
            port.send(letter)

    port, receiver = Channel.open()
    send(board.with_port, (spell,), {}, port)
    assert take(receiver, 3) == ["a", "b", "c"]


def test_send_names_an_unknown_selection(runners):
    with pytest.raises(ValueError, match="'some'"):
        send(runners.run, (int,), {}, selection="some")


def test_a_port_that_arrives_ahead_of_the_view_of_its_restarted_proc_works(new_procs):
    def open_channel():
        port, sys.receiver = Channel.open()
        return port

    def hold_views():
        routes = here().ctx.router.routes
        sys.views, routes.on_view = [], lambda view: sys.views.append(view)

    def release_views():
        proc = here().ctx.proc
        del proc.router.routes.on_view
        for view in sys.views:
            proc.loop.call_soon_threadsafe(proc.router.routes.on_view, view)

    server = new_procs().spawn("server", Runner)
    client = new_procs(restart=Restart()).spawn("client", Runner)
    ask(server, Port.send, ask(client, open_channel), 1)
    assert ask(client, lambda: sys.receiver.recv().get(WAIT)) == 1
    ask(server, hold_views)
    client.run.call_one(die).exception(WAIT)
    ask(server, Port.send, ask(client, open_channel), 2)
    ask(server, release_views)
    assert ask(client, lambda: sys.receiver.recv().get(WAIT)) == 2


def test_a_close_ends_the_loop_after_all_that_any_proc_has_sent(new_procs):
    runners = new_procs({"n": 2}).spawn("runners", Runner)  # They have yet to find this proc.
    port, receiver = Channel.open()
    runners.run.call(lambda: port.send(own_rank())).get(WAIT)
    port.close()
    assert sorted(receiver) == [0, 1]
    assert list(receiver) == []
    assert isinstance(receiver.recv().exception(WAIT), ChannelClosedError)
    with pytest.raises(ChannelClosedError):
        port.send("late")
    with pytest.raises(ActorError, match="ChannelClosedError"):
        runners.run.call(port.send, "late").get(WAIT)


def test_a_sender_closes_a_channel_that_is_read_with_async_for(runners):
    port, receiver = Channel.open()

    def produce():
        port.send(1)
        port.exception(KeyError("between"))
        port.send(2)
        port.close()
        port.close()

    async def read(seen):
        async for value in receiver:
            seen.append(value)

    runners.slice(n=0).run.broadcast(produce)
    with pytest.raises(KeyError):
        asyncio.run(read(seen := []))
    asyncio.run(read(seen))
    assert seen == [1, 2]
    with pytest.raises(ActorError, match="ChannelClosedError"):  # It had never sent.
        ask(runners.slice(n=1), port.send, "late")


def test_the_receivers_close_stops_a_sender_and_outlasts_a_dead_one(runners, new_procs, faults):
    port, receiver = Channel.open()
    doomed = new_procs(on_failure=lambda failure: True).spawn("doomed", Runner)
    ask(doomed, port.send, "last words")
    doomed.run.call_one(die).exception(WAIT)

    def flood():
        while True:
            port.send(bytes(1 << 20))

    flooding = runners.slice(n=0).run.call_one(flood)
    assert [len(each) for each in take(receiver, 2)] == [len("last words"), 1 << 20]
    receiver.close()
    assert isinstance(flooding.exception(WAIT).exception, ChannelClosedError)
    assert {len(each) for each in receiver} <= {1 << 20}


def test_a_channel_for_one_value_ends_after_it_and_a_response_port_cannot_be_closed(board):
    port, receiver = Channel.open(once=True)
    port.send("only")
    assert list(receiver) == ["only"]
    with pytest.raises(ActorError, match="only a channel can be closed"):
        board.with_port.call_one(Port.close).get(WAIT)
