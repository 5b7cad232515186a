"""A slow actor slows its senders, and nothing else."""

import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mesh_client import (
    Actor,
    Channel,
    StoppedError,
    SupervisionError,
    endpoint,
    per_rank,
    this_host,
)
from mesh_server.agent import router
from mesh_server.model.limits import CREDIT_WINDOW, MESSAGE_OVERHEAD
from support import WAIT, Runner, eventually, values

FITTING = 8
BLOCK = bytes(CREDIT_WINDOW // FITTING)


class Sink(Actor):
    def __init__(self):
        self.numbers = []

    @endpoint
    def stall(self, until, then=None):
        eventually(until.exists)
        if then:
            raise then

    @endpoint
    def take(self, number, data=b""):
        self.numbers.append(number)

    @endpoint
    def taken(self):
        return self.numbers

    @endpoint
    def feed(self, sink, count, stall_until=None):
        if stall_until:
            sink.stall.broadcast(stall_until)
        for number in range(count):
            sink.take.broadcast(number, BLOCK)


@pytest.fixture(scope="module")
def pair(job):
    yield this_host().spawn_procs({"n": 2})
    assert job == []


@pytest.fixture
def proc(pair):
    return pair.slice(n=0)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture
def gate(tmp_path, pool):
    """A file that stalled sinks wait for. It appears at the latest before the pool is joined."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


@pytest.fixture
def sink(proc, gate):
    sink = proc.spawn("sink", Sink)
    sink.stall.broadcast(gate)
    return sink


@pytest.fixture
def warned(caplog, monkeypatch):
    """Waits until a send of this process has blocked, and gives the warnings."""
    monkeypatch.setattr(router, "CREDIT_WARNING_SECONDS", 0)
    return lambda: eventually(lambda: caplog.messages)


@pytest.fixture
def flood(pool, warned):
    """Fills a mailbox, and gives the future of one more send once that has blocked."""

    def flood(sink):
        for number in range(FITTING):
            sink.take.broadcast(number, BLOCK)
        blocked = pool.submit(sink.take.broadcast, FITTING, BLOCK)
        warned()
        return blocked

    return flood


@pytest.mark.parametrize("adverb", ["broadcast", "call", "call_one", "choose", "stream"])
def test_a_sender_blocks_at_a_full_mailbox_and_goes_on_in_order(sink, gate, pool, warned, adverb):
    def send_all():
        for number in range(2 * FITTING + 1):
            getattr(sink.take, adverb)(number, BLOCK)
            sent.append(number)

    sent = []
    sending = pool.submit(send_all)
    assert "'sink'" in warned()[0]
    assert len(sent) == FITTING
    gate.touch()
    sending.result(WAIT)
    assert sink.taken.call_one().get(WAIT) == sent == list(range(2 * FITTING + 1))


def test_tiny_messages_fill_a_mailbox_too(sink, gate, pool, warned):
    def send_until_released():
        count = 0
        while not released.is_set() and count <= CREDIT_WINDOW // MESSAGE_OVERHEAD:
            sink.take.broadcast(None)
            count += 1
        return count

    released = threading.Event()
    sending = pool.submit(send_until_released)
    warned()
    released.set()
    gate.touch()
    assert sending.result(WAIT) == len(sink.taken.call_one().get(WAIT))


def test_the_warning_names_both_actors(new_procs, gate, tmp_path):
    def log_to_file():
        router.CREDIT_WARNING_SECONDS = 0
        logging.getLogger("actormesh").addHandler(logging.FileHandler(log))

    log = tmp_path / "log"
    pair = new_procs({"n": 2}, log_to_file).get(WAIT)
    learners, readers = pair.spawn("learners", Sink).get(WAIT), pair.spawn("readers", Sink)
    feeding = readers.slice(n=0).feed.call_one(learners.slice(n=1), FITTING + 1, stall_until=gate)
    warning = eventually(log.read_text)
    assert "rank 0 of 'readers'" in warning and "rank 1 of 'learners'" in warning
    assert not feeding.done()
    gate.touch()
    feeding.get(WAIT)


def test_a_blocked_sender_delays_no_other_actor_spawn_or_stop(proc, sink, gate, flood):
    blocked = flood(sink)
    neighbour = proc.spawn("neighbour", Runner)
    for _ in range(FITTING + 2):
        assert neighbour.run.call_one(len, BLOCK).get(WAIT) == len(BLOCK)
    neighbour.stop().get(WAIT)
    assert not blocked.done()
    gate.touch()
    blocked.result(WAIT)


def test_a_blocked_sender_still_hears_from_the_slow_actor(proc, flood, gate):
    def talk_while_slow():
        eventually(gate.with_name("speak").exists)
        port.send(BLOCK)
        eventually(gate.exists)

    class Talker(Runner, Sink):
        pass

    port, receiver = Channel.open()
    talker = proc.spawn("talker", Talker)
    talker.run.broadcast(talk_while_slow)
    blocked = flood(talker)
    gate.with_name("speak").touch()
    assert receiver.recv().get(WAIT) == BLOCK
    assert not blocked.done()


def test_each_sending_proc_has_its_own_credit(pair, sink, flood):
    blocked = flood(sink)
    pair.slice(n=1).spawn("feeder", Sink).feed.call_one(sink, FITTING).get(WAIT)
    assert not blocked.done()


def test_one_slow_rank_blocks_only_sends_that_include_it(pair, gate, pool, warned):
    sinks = pair.spawn("sinks", Sink)
    sinks.slice(n=1).stall.broadcast(gate)
    for number in range(FITTING):
        sinks.take.broadcast(number, per_rank([b"", BLOCK]))
    blocked = pool.submit(sinks.take.broadcast, "both")
    assert "rank 1 of 'sinks'" in warned()[0]
    assert sinks.slice(n=0).taken.call_one().get(WAIT) == list(range(FITTING))
    gate.touch()
    blocked.result(WAIT)
    assert values(sinks.taken.call()) == [[*range(FITTING), "both"]] * 2


def test_a_message_larger_than_the_window_goes_at_once(sink, gate):
    future = sink.take.call_one("huge", bytes(CREDIT_WINDOW + len(BLOCK)))
    gate.touch()
    future.get(WAIT)
    assert sink.taken.call_one().get(WAIT) == ["huge"]


def test_unread_answers_need_no_credit(proc):
    runner = proc.spawn("runner", Runner)
    futures = [runner.run.call_one(bytes, len(BLOCK)) for _ in range(FITTING + 2)]
    assert futures[-1].get(WAIT) == futures[0].get(0) == BLOCK


def test_sends_to_oneself_need_no_credit(proc):
    sink = proc.spawn("sink", Sink)
    sink.feed.call_one(sink, FITTING + 2).get(WAIT)
    eventually(lambda: sink.taken.call_one().get(WAIT) == list(range(FITTING + 2)))


def test_cancelled_calls_give_their_credit_back(sink, gate):
    for number in range(FITTING):
        assert sink.take.call_one(number, BLOCK).cancel()
    gate.touch()
    sink.take.broadcast("after", BLOCK)
    assert sink.taken.call_one().get(WAIT)[-1] == "after"


def test_an_interrupt_ends_a_blocked_send_and_sends_nothing(sink, gate, pool, warned):
    def interrupt():
        warned()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    for number in range(FITTING):
        sink.take.broadcast(number, BLOCK)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            sink.take.broadcast("interrupted")
    finally:
        signal.signal(signal.SIGUSR1, before)
    gate.touch()
    assert sink.taken.call_one().get(WAIT) == list(range(FITTING))


@pytest.mark.parametrize("stopper", ["sender", "other proc"])
def test_a_stop_overtakes_a_full_mailbox_and_wakes_the_sender(pair, sink, gate, flood, stopper):
    def stop():
        sink.stop("too slow", timeout=0.1).get(WAIT)

    blocked = flood(sink)
    if stopper == "sender":
        stop()
    else:
        pair.slice(n=1).spawn("stopper", Runner).run.call_one(stop).get(WAIT)
    with pytest.raises(StoppedError, match="too slow"):
        blocked.result(WAIT)


def test_a_blocked_sender_wakes_when_the_actor_fails(proc, gate, flood, faults):
    sink = proc.spawn("sink", Sink)
    sink.stall.broadcast(gate, then=MemoryError("choked"))
    blocked = flood(sink)
    gate.touch()
    with pytest.raises(SupervisionError, match="choked"):
        blocked.result(WAIT)
    eventually(lambda: faults)


def test_a_blocked_sender_wakes_when_the_proc_dies(new_procs, gate, flood, faults):
    proc = new_procs()
    pid = proc.spawn("runner", Runner).run.call_one(os.getpid).get(WAIT)
    sink = proc.spawn("sink", Sink)
    sink.stall.broadcast(gate)
    blocked = flood(sink)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(SupervisionError, match="SIGKILL"):
        blocked.result(WAIT)
    eventually(lambda: faults)
