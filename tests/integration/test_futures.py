"""Waiting for an answer from threads and from event loops, and giving it up."""

import asyncio
import concurrent.futures
import math
import threading
import time

import pytest
import uvloop

from mesh_client import Actor, ActorError, Channel, Future, concurrent_endpoint, endpoint, this_host
from support import WAIT, Runner, eventually


class Lockers(Actor):
    """`collect(key)` answers with whatever `deposit(key, ...)` brings, before or after."""

    def __init__(self):
        self.lockers, self.log = {}, []

    def locker(self, key):
        return self.lockers.setdefault(key, asyncio.Queue())

    @concurrent_endpoint
    async def collect(self, key):
        try:
            return await self.locker(key).get()
        except asyncio.CancelledError:
            self.log.append(f"gave up {key}")
            raise

    @endpoint
    async def deposit(self, key, item):
        self.locker(key).put_nowait(item)

    @endpoint
    async def divide(self, top, bottom):
        return top / bottom

    @endpoint
    async def history(self):
        return self.log


@pytest.fixture(scope="module")
def pair(job):
    yield this_host().spawn_procs({"n": 2})
    assert job == []


@pytest.fixture
def both(pair):
    return pair.spawn("lockers", Lockers)


@pytest.fixture
def lockers(both):
    return both.slice(n=0)


def test_a_timeout_leaves_the_call_running(lockers):
    future = lockers.collect.call_one("a")
    assert isinstance(future, Future)
    for wait in (future.get, future.result):
        with pytest.raises(TimeoutError, match=r"lockers\.collect"):
            wait(timeout=0.01)
    assert isinstance(future.exception(timeout=0), TimeoutError)
    assert not future.done()
    lockers.deposit.broadcast("a", ["parcel"])
    assert future.get(math.inf) == ["parcel"]
    assert future.result() is future.get(0)
    assert future.done() and future.exception() is None


def test_a_timeout_names_the_ranks_that_are_silent(both):
    future = both.collect.call("a")
    both.slice(n=0).deposit.call_one("a", 0).get(WAIT)
    eventually(lambda: str(future.exception(0)).endswith("from rank 1"))
    both.slice(n=1).deposit.broadcast("a", 1)
    assert future.get(WAIT).values() == [0, 1]


def test_a_timeout_works_on_an_actors_own_thread(pair, lockers):
    def be_impatient():
        future = lockers.collect.call_one("a")
        early = future.exception(0.01)
        lockers.deposit.broadcast("a", "late")
        return type(early), future.get(WAIT)

    runner = pair.slice(n=1).spawn("runner", Runner)
    assert runner.run.call_one(be_impatient).get(WAIT) == (TimeoutError, "late")


def test_an_error_is_raised_by_every_get_and_returned_by_exception(lockers):
    future = lockers.divide.call_one(1, 0)
    for wait in (future.get, future.result, future.get):
        with pytest.raises(ActorError) as caught:
            wait(WAIT)
        assert caught.value is future.exception()


def test_a_future_finishes_with_no_one_waiting(lockers):
    future = lockers.divide.call_one(6, 3)
    eventually(future.done)
    assert future.get(0) == 2


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_await_gives_the_result_or_raises(both, lockers, run):
    async def main():
        future = both.divide.call(1, 2)
        assert (await future).values() == (await future).values() == [0.5, 0.5]
        assert [await each for each in both.divide.stream(4, 2)] == [2, 2]
        with pytest.raises(ActorError, match="ZeroDivisionError"):
            await lockers.divide.call_one(1, 0)

    run(main())


def test_await_leaves_the_loop_running(lockers):
    async def main():
        asyncio.get_running_loop().call_soon(lockers.deposit.broadcast, "a", "from the loop")
        return await lockers.collect.call_one("a")

    assert asyncio.run(main()) == "from the loop"


def test_asyncio_takes_a_future_wherever_it_takes_a_coroutine(lockers):
    def half(number):
        return lockers.divide.call_one(number, 2)

    async def main():
        assert await asyncio.gather(*map(half, range(100))) == [n / 2 for n in range(100)]
        good, bad = await asyncio.gather(half(2), half("two"), return_exceptions=True)
        assert good == 1 and isinstance(bad, ActorError)
        assert await asyncio.wait_for(half(4), WAIT) == 2
        assert sorted([await each for each in asyncio.as_completed([half(2), half(4)])]) == [1, 2]
        async with asyncio.TaskGroup() as group:
            task = group.create_task(half(6))
        assert task.result() == 3

    asyncio.run(main())
    assert asyncio.run(half(8)) == 4


def test_as_asyncio_gives_a_future_of_the_running_loop(lockers):
    async def main():
        slow = lockers.collect.call_one("a").as_asyncio()
        quick = lockers.divide.call_one(1, 0).as_asyncio()
        assert asyncio.isfuture(slow) and slow.get_loop() is asyncio.get_running_loop()
        first = await asyncio.wait([slow, quick], return_when=asyncio.FIRST_COMPLETED)
        assert first == ({quick}, {slow}) and isinstance(quick.exception(), ActorError)
        lockers.deposit.broadcast("a", "at last")
        return await slow

    assert asyncio.run(main()) == "at last"


def test_threads_and_their_loops_can_all_wait_for_one_future(lockers):
    future, ready = lockers.collect.call_one("a"), threading.Barrier(5)

    async def on_a_loop():
        asyncio.get_running_loop().call_soon(ready.wait, WAIT)
        return await future

    def on_a_thread():
        ready.wait(WAIT)
        return future.get(WAIT)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        waits = [pool.submit(asyncio.run, on_a_loop()) for _ in range(2)]
        waits += [pool.submit(on_a_thread) for _ in range(2)]
        ready.wait(WAIT)
        lockers.deposit.broadcast("a", ["shared"])
        results = [wait.result(WAIT) for wait in waits]
    assert results[0] == ["shared"] and all(result is results[0] for result in results)


def test_a_future_outlives_a_cancelled_await_and_its_loop(lockers):
    future = lockers.collect.call_one("a")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(future, 0.01))
    lockers.deposit.broadcast("a", "still here")
    assert asyncio.run(future) == "still here"
    assert lockers.history.call_one().get(WAIT) == []


def test_cancel_reaches_a_running_async_endpoint(lockers):
    future = lockers.collect.call_one("a")
    assert lockers.history.call_one().get(WAIT) == []
    assert future.cancel() and not future.cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        future.get(0)
    eventually(lambda: lockers.history.call_one().get(WAIT) == ["gave up a"])


def test_cancel_drops_a_queued_call(pair, lockers, tmp_path):
    runner = pair.slice(n=0).spawn("runner", Runner)
    runner.run.broadcast(eventually, (tmp_path / "free").exists)
    assert runner.run.call_one((tmp_path / "ran").touch).cancel()
    for _ in range(2):  # The cancellation may leave after the first call, but not after the second.
        lockers.history.call_one().get(WAIT)
    (tmp_path / "free").touch()
    assert runner.run.call_one((tmp_path / "ran").exists).get(WAIT) is False


def test_cancel_leaves_a_finished_future_as_it_is(lockers):
    future = lockers.divide.call_one(1, 1)
    eventually(future.done)
    assert not future.cancel() and future.get(0) == 1


def test_a_deadline_fails_the_call_and_cancels_it(lockers):
    lockers.initialized.get(WAIT)
    error = lockers.collect.options(timeout=0.05).call_one("a").exception(WAIT)
    assert isinstance(error, TimeoutError) and "0.05 s" in str(error) and "rank 0" in str(error)
    assert lockers.divide.options(timeout=WAIT).call_one(3, 1).get(WAIT) == 3


@pytest.mark.parametrize("timeout", [-1, math.inf, math.nan])
def test_a_deadline_must_be_a_time(lockers, timeout):
    with pytest.raises(ValueError, match="timeout"):
        lockers.collect.options(timeout=timeout)


def test_a_future_cannot_be_sent(lockers):
    with pytest.raises(TypeError, match="send its result"):
        lockers.deposit.call_one("a", lockers.history.call_one())


def test_a_main_thread_that_never_stops_calling_keeps_nothing_from_the_loop(new_procs):
    def send_soon(port):
        threading.Timer(0.1, port.send, ["heard"]).start()

    busy, other = (new_procs().spawn("runner", Runner) for _ in range(2))
    port, receiver = Channel.open()
    other.run.call_one(send_soon, port).get(WAIT)
    news, deadline = receiver.recv(), time.monotonic() + WAIT
    while not news.done() and time.monotonic() < deadline:
        busy.run.call_one(int).get(WAIT)
    assert news.done() and news.get() == "heard"


class StopsWhenLoaded:
    def __reduce__(self):
        return next, (iter(()),)


@pytest.mark.parametrize("source", ["port", "call", "call_one"])
@pytest.mark.parametrize("wait", ["await", "task"])
def test_a_stop_iteration_is_raised_and_never_becomes_the_awaited_value(new_procs, source, wait):
    if source == "port":
        port, receiver = Channel.open()
        port.exception(StopIteration("no value"))
        future = receiver.recv()
    else:
        future = getattr(new_procs().spawn("runner", Runner).run, source)(StopsWhenLoaded)

    async def main():
        return await (asyncio.create_task(future) if wait == "task" else future)

    with pytest.raises(RuntimeError, match="StopIteration") as raised:
        asyncio.run(main())
    assert isinstance(raised.value.__cause__, StopIteration)
    with pytest.raises(StopIteration):
        future.get()
