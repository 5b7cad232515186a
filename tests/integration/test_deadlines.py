"""A deadline or a cancel gives a call up, says who was silent, and leaves the actor alive."""

import asyncio
import gc
import math
import os
import signal
import sys
import time
import weakref
from concurrent.futures import CancelledError

import cloudpickle
import pytest

from mesh_client import (
    Actor,
    ActorError,
    Channel,
    concurrent_endpoint,
    context,
    endpoint,
    this_host,
)
from support import WAIT, Runner, eventually, values

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Clerk(Actor):
    def __init__(self):
        self.notes = []

    @endpoint
    def note(self, *words):
        self.notes += words
        return self.notes

    @endpoint
    def hold(self, gate, ranks=(0, 1, 2), raising=()):
        """The given ranks wait until the file `gate` exists."""
        rank = context().actor_instance.rank.rank
        if rank in raising:
            raise OSError("disk full")
        if rank in ranks:
            gate.with_suffix(f".{rank}").touch()
            while not gate.exists():
                time.sleep(0.005)
            self.notes.append("held")
        return rank


class AsyncClerk(Actor):
    def __init__(self):
        self.notes, self.gate = [], asyncio.Event()

    @endpoint
    async def note(self, *words):
        self.notes += words
        return self.notes

    @endpoint
    async def release(self):
        self.gate.set()

    @endpoint
    async def hold(self, port, error=None):
        await self._hold(port, error)

    @concurrent_endpoint
    async def hold_beside(self, port, error=None):
        await self._hold(port, error)
        return "released"

    async def _hold(self, port, error):
        port.send("started")
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.notes.append("cancelled")
            port.send("cancelled")
            if error:
                raise error from None
            raise


@pytest.fixture(scope="module")
def procs(job):
    yield this_host().spawn_procs({"gpus": 3})
    assert [failure.report() for failure in job] == []


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


@pytest.fixture
def clerks(procs, gate):
    clerks = procs.spawn("clerks", Clerk).get(WAIT)
    values(clerks.note.call())
    yield clerks
    gate.touch()
    clerks.stop().get(WAIT)


@pytest.fixture
def async_clerk(procs):
    clerk = procs.slice(gpus=0).spawn("clerk", AsyncClerk).get(WAIT)
    yield clerk
    clerk.stop().get(WAIT)


@pytest.fixture
def flush(procs):
    """Returns once all that was sent to the procs has arrived, cancels included."""
    runners = procs.spawn("runners", Runner)
    yield lambda: values(runners.run.call(os.getpid))
    runners.stop().get(WAIT)


def test_timeout_names_the_silent_ranks_and_the_actors_live_on(clerks, gate, start_clock):
    call = clerks.hold.options(timeout=0.05).call(gate, [0, 2])
    eventually(lambda: gate.with_suffix(".0").exists() and gate.with_suffix(".2").exists())
    start_clock(silent=2)
    with pytest.raises(TimeoutError, match=r"within 0.05 s to clerks.hold from ranks 0, 2$"):
        call.get(WAIT)
    gate.touch()
    assert values(clerks.note.call()) == [["held"], [], ["held"]]


def test_silent_rank_of_a_slice_is_counted_within_the_whole_mesh(clerks, gate, start_clock):
    call = clerks.slice(gpus=slice(1, 3)).hold.options(timeout=0.05).call(gate, [2])
    start_clock(silent=1)
    with pytest.raises(TimeoutError, match=r"within 0.05 s .* from rank 2$"):
        call.get(WAIT)


@pytest.mark.parametrize("adverb", ["call_one", "choose"])
def test_single_calls_have_deadlines(clerks, gate, adverb):
    send = getattr(clerks.slice(gpus=1).hold.options(timeout=0.05), adverb)
    with pytest.raises(TimeoutError, match=r"within 0.05 s to clerks.hold from rank 1$"):
        send(gate).get(WAIT)


def test_call_settled_keeps_what_came_before_the_deadline(clerks, gate, start_clock):
    call = clerks.hold.options(timeout=0.05).call_settled(gate, [1], raising=[2])
    start_clock(silent=1)
    value, late, error = values(call)
    assert (value, type(late), type(error)) == (0, TimeoutError, ActorError)
    assert str(late).endswith("from rank 1")


def test_stream_gives_the_answers_and_then_the_timeout(clerks, gate, start_clock):
    *answers, late = clerks.hold.options(timeout=0.05).stream(gate, [1])
    start_clock(silent=1)
    assert sorted(each.get(WAIT) for each in answers) == [0, 2]
    with pytest.raises(TimeoutError, match=r"within 0.05 s .* from rank 1$"):
        late.get(WAIT)


def test_deadline_belongs_to_the_copy_and_travels_with_it(procs, clerks, gate):
    patient = clerks.slice(gpus=0).hold
    hasty = patient.options(timeout=0.05)
    waiting = patient.call_one(gate)
    runner = procs.slice(gpus=1).spawn("runner", Runner)
    error = runner.run.call_one(lambda: hasty.call_one(gate).exception(WAIT)).get(WAIT)
    assert "within 0.05 s" in str(error) and not waiting.done()
    gate.touch()
    assert waiting.get(WAIT) == 0
    assert values(clerks.hold.options(timeout=WAIT).call(gate)) == [0, 1, 2]


@pytest.mark.parametrize("timeout", [-1, math.inf, math.nan])
def test_impossible_deadline_is_refused(clerks, timeout):
    with pytest.raises(ValueError, match=f"timeout must be .*, not {timeout}"):
        clerks.note.options(timeout=timeout)


def test_timeout_of_a_get_names_the_ranks_and_gives_nothing_up(clerks, gate):
    held, queued = clerks.hold.call(gate), clerks.note.call("queued")
    with pytest.raises(TimeoutError, match=r"clerks.note from ranks 0-2$"):
        queued.get(0.05)
    gate.touch()
    assert values(held) == [0, 1, 2] and values(queued) == [["held", "queued"]] * 3


def test_queued_calls_that_expire_or_are_cancelled_never_run(clerks, gate, flush):
    clerks.hold.broadcast(gate)
    clerks.note.broadcast("before")
    cancelled = clerks.note.call("cancelled")
    expired = clerks.note.options(timeout=0.05).call("expired")
    after = clerks.note.call("after")
    assert cancelled.cancel() and cancelled.done() and not cancelled.cancel()
    with pytest.raises(CancelledError):
        cancelled.get(WAIT)
    assert "within 0.05 s" in str(expired.exception(WAIT))
    flush(), flush()  # The first may have overtaken a cancel that the I/O thread was about to send.
    gate.touch()
    assert values(after) == [["held", "before", "after"]] * 3


def test_running_sync_call_runs_on_and_its_answer_is_dropped(clerks, gate):
    clerk = clerks.slice(gpus=0)
    call = clerk.hold.call_one(gate)
    eventually(gate.with_suffix(".0").exists)
    assert call.cancel()
    gate.touch()
    assert clerk.note.call_one().get(WAIT) == ["held"]
    assert isinstance(call.exception(WAIT), CancelledError)


def test_finished_call_cannot_be_cancelled(clerks):
    call = clerks.note.call("done")
    values(call)
    assert not call.cancel() and values(call) == [["done"]] * 3


def test_cancel_of_one_future_of_a_stream_ends_the_rest(clerks, gate):
    answer, *unanswered = clerks.hold.stream(gate, [1, 2])
    assert answer.get(WAIT) == 0 and unanswered[1].cancel()
    assert [type(each.exception(WAIT)) for each in unanswered] == [CancelledError] * 2


@pytest.mark.parametrize("name", ["hold", "hold_beside"])
@pytest.mark.parametrize("error", [None, OSError("while unwinding")])
def test_cancel_reaches_a_running_async_call(async_clerk, name, error):
    port, news = Channel.open()
    call = getattr(async_clerk, name).call_one(port, error)
    assert news.recv().get(WAIT) == "started"
    assert call.cancel()
    assert news.recv().get(WAIT) == "cancelled"
    assert async_clerk.note.call_one("next").get(WAIT) == ["cancelled", "next"]


def test_deadline_cancels_a_running_async_call_and_frees_the_mailbox(async_clerk, start_clock):
    port, news = Channel.open()
    call = async_clerk.hold.options(timeout=0.05).call_one(port)
    assert news.recv().get(WAIT) == "started"
    start_clock(silent=1)
    assert async_clerk.note.call_one("next").get(WAIT) == ["cancelled", "next"]
    assert isinstance(call.exception(WAIT), TimeoutError)


def test_cancel_spares_other_running_calls(async_clerk):
    port, news = Channel.open()
    kept, dropped = (async_clerk.hold_beside.call_one(port) for _ in range(2))
    assert [news.recv().get(WAIT) for _ in range(2)] == ["started"] * 2
    dropped.cancel()
    assert news.recv().get(WAIT) == "cancelled"
    async_clerk.release.broadcast()
    assert kept.get(WAIT) == "released"


def test_cancelled_await_leaves_the_call_running(async_clerk):
    port, _news = Channel.open()
    call = async_clerk.hold_beside.call_one(port)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(call, 0.05))
    async_clerk.release.broadcast()
    assert call.get(WAIT) == "released"


def test_cancelled_calls_give_their_credit_back(clerks, gate):
    clerk, large = clerks.slice(gpus=0), bytes(24 << 20)
    clerk.hold.broadcast(gate)
    for _ in range(2):
        clerk.hold.call_one(gate, large).cancel()
    gate.touch()
    for _ in range(4):
        assert clerk.hold.call_one(gate, (), [large]).get(WAIT) == 0


def test_call_that_waits_for_a_constructor_can_expire(procs, gate, flush):
    class Slow(Clerk):
        def __init__(self):
            super().__init__()
            self.hold(gate)

    clerk = procs.slice(gpus=0).spawn("slow", Slow)
    expired = clerk.note.options(timeout=0.05).call_one("expired")
    assert "within 0.05 s" in str(expired.exception(WAIT))
    flush(), flush()
    gate.touch()
    assert clerk.note.call_one().get(WAIT) == ["held"]


def test_deadline_ends_the_wait_for_a_frozen_proc_whose_mailbox_is_full(procs, clerks, flush):
    clerk, pid = clerks.slice(gpus=0), flush()[0]
    sender = procs.slice(gpus=1).spawn("sender", Runner)

    def flood():
        send = clerk.note.options(timeout=0.05).call_one
        return [type(send(bytes(40 << 20)).exception(WAIT)) for _ in range(3)]

    os.kill(pid, signal.SIGSTOP)
    try:
        assert sender.run.call_one(flood).get(WAIT) == [TimeoutError] * 3
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_call_that_beats_its_deadline_is_freed_without_the_collector(clerks, gate):
    future = clerks.hold.options(timeout=WAIT).call(gate)
    call = weakref.ref(future._source)
    eventually(lambda: call().timer)
    gc.disable()
    try:
        gate.touch()
        future.get(WAIT)
        del future
        eventually(lambda: call() is None)
    finally:
        gc.enable()
