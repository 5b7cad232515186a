"""An async actor's loop reads its own links, and must behave as any asyncio loop does."""

import asyncio
import contextvars
import signal
import socket
import threading
import time
from selectors import EpollSelector

import pytest

from mesh_client import Actor, ActorError, concurrent_endpoint, endpoint, this_host
from mesh_server.transport.unix import reading_loop
from support import WAIT, eventually

setting = contextvars.ContextVar("setting", default="unset")


class Player(Actor):
    def __init__(self):
        setting.set("from the constructor")
        self.tasks, self.gate = [], asyncio.Event()

    @endpoint
    async def run(self, function, *args):
        return await function(self, *args)

    @endpoint
    async def invert(self, number):
        return 1 / number

    @endpoint
    async def repeat(self, me):
        if not self.waiting.done():
            me.repeat.broadcast(me)

    @concurrent_endpoint
    async def wait_at_gate(self):
        await self.gate.wait()
        return "through"

    @concurrent_endpoint
    async def count(self):
        if not self.tasks:
            asyncio.get_running_loop().call_later(0, self.tasks.append, "timer")
        self.tasks.append("call")

    @endpoint
    async def open_gate(self):
        self.gate.set()

    @endpoint
    async def replace_setting(self):
        for task in self.tasks:
            task.cancel()
        self.tasks.append(asyncio.current_task())
        before = setting.get()
        setting.set("from a message")
        return before, len(set(self.tasks))


@pytest.fixture(scope="module")
def procs(job):
    yield this_host().spawn_procs({"n": 2})
    assert job == []


@pytest.fixture
def players(procs):
    mesh = procs.spawn("players", Player)
    yield mesh.slice(n=0), mesh.slice(n=1)
    mesh.stop().get(WAIT)  # So that the next pair has the main threads.


@pytest.fixture
def play(players):
    """Runs a coroutine function in one player, with that player and a handle of the other."""
    return lambda function: players[0].run.call_one(function, players[1]).get(WAIT)


def test_each_message_has_a_task_of_its_own_in_the_actors_context(players):
    futures = [players[0].replace_setting.call_one() for _ in range(50)]
    expected = [("from the constructor", 1), *(("from a message", n) for n in range(2, 51))]
    assert [future.get(WAIT) for future in futures] == expected


def test_what_a_message_schedules_runs_before_the_next_message(players):
    async def note(self, number):
        asyncio.get_running_loop().call_soon(self.tasks.append, number)
        return len(self.tasks)

    futures = [players[0].run.call_one(note, number) for number in range(200)]
    assert [future.get(WAIT) for future in futures] == list(range(200))


def test_an_endless_run_of_messages_leaves_room_for_timers_and_sockets(players):
    async def begin(self, me):
        async def wait():
            ours, theirs = socket.socketpair()
            with ours, theirs:
                ours.setblocking(False)
                asyncio.get_running_loop().call_later(0.01, theirs.send, b"heard")
                return await asyncio.get_running_loop().sock_recv(ours, 10)

        self.waiting = asyncio.create_task(wait())
        for _ in range(100):
            me.repeat.broadcast(me)

    async def end(self):
        return self.waiting.done() and self.waiting.result()

    me, _ = players
    me.run.call_one(begin, me).get(WAIT)
    assert eventually(lambda: me.run.call_one(end).get(WAIT)) == b"heard"


def test_a_backlog_of_concurrent_calls_leaves_room_for_timers(players):
    async def queue_calls(self, me):
        for _ in range(3000):
            me.count.broadcast()
        await asyncio.sleep(0.1)

    async def place_of_timer(self):
        return self.tasks.index("timer") if len(self.tasks) == 3001 else None

    me, _ = players
    me.run.call_one(queue_calls, me).get(WAIT)
    assert eventually(lambda: me.run.call_one(place_of_timer).get(WAIT)) < 1000


def test_gather_gives_results_in_order_and_errors_as_it_is_asked(play):
    async def gather(self, other):
        invert = other.invert.call_one
        done = invert(4)
        await done
        mixed = await asyncio.gather(
            done, invert(0), asyncio.sleep(0, "slept"), done, return_exceptions=True
        )
        with pytest.raises(ActorError, match="ZeroDivisionError"):
            await asyncio.gather(invert(1), invert(0))
        return await asyncio.gather(*map(invert, range(1, 3000))), mixed

    many, [first, error, slept, again] = play(gather)
    assert many == [1 / number for number in range(1, 3000)]
    assert (first, type(error), slept, again) == (0.25, ActorError, "slept", 0.25)


def test_a_cancelled_gather_leaves_its_calls_running(play):
    async def give_up(self, other):
        futures = [other.wait_at_gate.call_one() for _ in range(3)]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*futures), 0.01)
        other.open_gate.broadcast()
        return await asyncio.gather(*futures)

    assert play(give_up) == ["through"] * 3


def test_create_task_still_makes_a_task_of_a_future(play):
    async def wrap(self, other):
        made = [
            asyncio.create_task(other.invert.call_one(2)),
            asyncio.ensure_future(other.invert.call_one(4)),
        ]
        return [type(each) for each in made], await asyncio.gather(*made)

    assert play(wrap) == ([asyncio.Task] * 2, [0.5, 0.25])


def test_an_actor_may_gather_calls_to_itself_if_it_awaits_them_later(players):
    async def begin(self, me):
        self.gathering = asyncio.gather(me.invert.call_one(2), me.invert.call_one(4))

    async def end(self):
        # This message may overtake the actor's own, and waiting for those would be a deadlock.
        return self.gathering.done() and await self.gathering

    me, _ = players
    me.run.call_one(begin, me).get(WAIT)
    assert eventually(lambda: me.run.call_one(end).get(WAIT)) == [0.5, 0.25]


def test_sockets_threads_timers_and_subprocesses_wake_the_idle_loop(play):
    async def wait_for_each(self, other):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            threading.Timer(0.01, theirs.send, [b"socket"]).start()
            received = await asyncio.get_running_loop().sock_recv(ours, 10)
        await asyncio.to_thread(time.sleep, 0.01)
        child = await asyncio.create_subprocess_exec("sh", "-c", "exit 3")
        return received, await asyncio.sleep(0.01, "timer"), await child.wait()

    assert play(wait_for_each) == (b"socket", "timer", 3)


def test_an_event_that_comes_during_a_blocking_get_is_seen_afterwards(play):
    async def block(self, other):
        loop = asyncio.get_running_loop()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.setblocking(False)
            reading = asyncio.create_task(loop.sock_recv(ours, 10))
            await asyncio.sleep(0)
            theirs.send(b"early")
            return other.invert.call_one(2).get(WAIT), await reading

    assert play(block) == (0.5, b"early")


def test_a_loop_that_never_sleeps_still_gets_calls_and_replies(play):
    async def spin(self, other):
        for number in range(1, 50):
            future = other.invert.call_one(number)
            while not future.done():
                await asyncio.sleep(0)
        return await future

    assert play(spin) == 1 / 49


def test_a_signal_handler_may_call_and_wait_while_the_loop_awaits_calls(play):
    async def call_under_signals(self, other):
        inner = []

        def handler(*_):
            inner.append(other.invert.call_one(2).get(WAIT))
            if len(inner) < 100:
                signal.setitimer(signal.ITIMER_REAL, 0.0005)

        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.0005)
        while len(inner) < 100:
            assert await other.invert.call_one(4) == 0.25
            assert await asyncio.gather(*map(other.invert.call_one, [1, 2])) == [1, 0.5]
        return inner

    assert play(call_under_signals) == [0.5] * 100


def test_an_actor_gets_the_kind_of_loop_that_its_proc_has_chosen(new_procs):
    def choose():
        import uvloop

        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())

    async def look(self, other):
        kind = type(asyncio.get_running_loop()).__module__
        return kind, await asyncio.gather(other.invert.call_one(2))

    mesh = new_procs({"n": 2}, bootstrap=choose).spawn("players", Player)
    assert mesh.slice(n=0).run.call_one(look, mesh.slice(n=1)).get(WAIT) == ("uvloop", [0.5])


def test_tasks_of_messages_start_in_order_when_the_loop_is_woken_between_two(play):
    async def start_two(self, other):
        loop, made = asyncio.get_running_loop(), asyncio.Event()
        tasks, started = [], []

        async def note(number):
            started.append(number)

        def start():
            tasks.append(reading_loop.new_task(loop, note(1), contextvars.Context()))
            loop.call_soon_threadsafe(made.set)
            tasks.append(reading_loop.new_task(loop, note(2), contextvars.Context()))

        reading_loop.submit(loop, start)
        await made.wait()
        await asyncio.gather(*tasks)
        return started

    assert play(start_two) == [1, 2]


def test_a_handler_that_waits_just_before_the_loop_sleeps_swallows_no_event(play):
    async def interrupt(self, other):
        loop, woken, select = asyncio.get_running_loop(), asyncio.Event(), EpollSelector.select

        def select_and_handle_a_signal(selector, timeout):
            EpollSelector.select = select
            events = select(selector, 0)
            loop.call_soon_threadsafe(woken.set)
            other.invert.call_one(2).get(WAIT)
            return events

        await asyncio.sleep(0)
        EpollSelector.select = select_and_handle_a_signal
        return await woken.wait()

    assert play(interrupt)
