"""A signal handler or a finalizer may cut into a call anywhere, to raise or to make calls."""

import itertools
import os
import sys
import threading
import time

import pytest

from mesh_client import Actor, Channel, endpoint, per_rank
from mesh_client.calls.scope import here
from mesh_server.model.limits import CREDIT_WINDOW, MIB
from mesh_server.transport.bulk import segments
from support import WAIT, Runner, ask, eventually
from support.interrupts import Handler, interrupt


class Echo(Actor):
    @endpoint
    def late(self, value):
        time.sleep(0.002)  # So that the answer finds its caller waiting, which is the harder case.
        return value

    @endpoint
    def now(self, value):
        return value


class Diary(Actor):
    def __init__(self):
        self.entries = []

    @endpoint
    def write(self, entry):
        self.entries.append(entry)

    @endpoint
    def tear_out(self):
        entries, self.entries = self.entries, []
        return entries


def at_every_place(attempt):
    """Call `attempt(step)` for each step, until several in a row have run out of places."""
    places = []
    for step in itertools.count(1):
        places.append(attempt(step).place)
        if len(places) > 10 and not any(places[-10:]):
            break
    assert "_wait" in places
    assert "try_frame" in places or os.environ.get("MESH_TRANSPORT") == "grpc"
    eventually(lambda: not here().ctx.router.calls.pending)


@pytest.fixture(params=[1, 3])
def echo(request, new_procs):
    """Returns a function that sends to an endpoint, and what the answer is for a value."""
    actors = new_procs({"gpus": request.param}).spawn("echo", Echo)
    actors.now.call(0).get(WAIT)
    if request.param == 1:
        return (lambda name, value: getattr(actors, name).call_one(value)), lambda got: {got}
    return (lambda name, value: getattr(actors, name).call(value)), lambda got: set(got.values())


def test_an_interrupted_wait_loses_no_answer(echo):
    send, values = echo

    def attempt(step):
        earlier, future = send("late", -step), send("late", step)
        with Handler(step, interrupt) as handler:
            future.get(WAIT)
        assert values(future.get(WAIT)) == {step} and values(earlier.get(WAIT)) == {-step}
        return handler

    at_every_place(attempt)


def test_a_handler_may_call_the_actor_that_is_being_called(echo):
    send, values = echo

    def attempt(step):
        inner = []
        with Handler(step, lambda: inner.append(send("now", -step).get(WAIT))) as handler:
            outer = send("late", step).get(WAIT)
        assert values(outer) == {step} and all(values(each) == {-step} for each in inner)
        return handler

    at_every_place(attempt)


def test_a_handler_may_wait_for_the_future_that_is_being_waited_for(echo):
    send, values = echo

    def attempt(step):
        future, inner = send("late", step), []
        with Handler(step, lambda: inner.append(future.get(WAIT))) as handler:
            outer = future.get(WAIT)
        assert values(outer) == {step} and all(each is outer for each in inner)
        return handler

    at_every_place(attempt)


def at_every_place_of_a_send(new_procs, outer, action):
    """Yield what each of two ranks has run, after `action` has cut into `outer` at each place."""
    diaries = new_procs({"gpus": 2}).spawn("diaries", Diary)
    outer(diaries)
    diaries.tear_out.call().get(WAIT)
    for step in itertools.count(1):
        with Handler(step, lambda: action(diaries)) as handler:
            outer(diaries)
        if handler.place is None:
            return
        yield list(diaries.tear_out.call().get(WAIT).values())


def test_a_handler_that_sends_and_then_raises_makes_no_message_run_twice(new_procs):
    def save_and_interrupt(diaries):
        diaries.write.broadcast("inner")
        interrupt()

    def outer(diaries):
        diaries.write.broadcast("outer")

    runs = list(at_every_place_of_a_send(new_procs, outer, save_and_interrupt))
    outcomes = {tuple("+".join(sorted(entries)) for entries in ranks) for ranks in runs}
    assert outcomes == {("inner", "inner"), ("inner+outer", "inner+outer")}


@pytest.mark.parametrize("inner", ["i", per_rank(["i", "i"])], ids=["shared", "per rank"])
def test_a_handler_that_sends_leaves_each_rank_its_own_arguments(new_procs, inner):
    def outer(diaries):
        diaries.write.call(per_rank(["a", "b"]))

    runs = list(at_every_place_of_a_send(new_procs, outer, lambda d: d.write.call(inner)))
    outcomes = {tuple("".join(sorted(map(str, entries))) for entries in ranks) for ranks in runs}
    assert outcomes == {("ai", "bi")}


@pytest.mark.parametrize("size", [0, MIB // 8, 2 * MIB], ids=["written", "queued", "in a segment"])
def test_a_handler_that_waits_in_the_middle_of_a_send_does_not_hold_up_the_loop(new_procs, size):
    def wait_for_the_loop(diaries):
        here().ctx.proc.loop.call_soon_threadsafe(segments.trim)
        assert diaries.write.call(bytes(MIB // 16)).exception(WAIT) is None

    def outer(diaries):
        diaries.write.broadcast(bytes(size))

    runs = at_every_place_of_a_send(new_procs, outer, wait_for_the_loop)
    outcomes = {tuple(sorted(map(len, entries))) for ranks in runs for entries in ranks}
    assert outcomes == {tuple(sorted([size, MIB // 16]))}


@pytest.mark.parametrize("raises", [False, True])
def test_other_threads_do_not_mix_up_a_send_whose_handler_waits(new_procs, raises):
    other, threads = new_procs().spawn("runner", Runner), []

    def flood(diaries):
        for _ in range(40):
            diaries.write.broadcast(per_rank(["", ""]))

    def wait_beside_a_flood(diaries):
        threads.append(threading.Thread(target=flood, args=[diaries]))
        threads[-1].start()
        ask(other, time.sleep, 0.005)
        if raises:
            interrupt()

    def outer(diaries):
        try:
            diaries.write.broadcast(per_rank(["a", "b"]))
        finally:
            sys.setprofile(None)
            while threads:
                threads.pop().join()

    runs = at_every_place_of_a_send(new_procs, outer, wait_beside_a_flood)
    outcomes = {tuple("".join(map(str, entries)) for entries in ranks) for ranks in runs}
    assert outcomes == {("a", "b"), ("", "") if raises else ("a", "b")}


def test_credit_that_comes_while_a_handler_waits_is_not_lost(new_procs):
    def handler(frame, event, _):
        if event == "call" and frame.f_code.co_name == "charge":
            sys.setprofile(None)
            heard.append(receiver.recv().get(WAIT))  # Credit goes ahead of what the actor sends.

    runner, (port, receiver), heard = new_procs().spawn("runner", Runner), Channel.open(), []
    runner.initialized.get(WAIT)
    sys.setprofile(handler)
    runner.run.broadcast(lambda _: port.send("taken"), bytes(CREDIT_WINDOW))
    assert heard == ["taken"]
    assert runner.run.options(timeout=WAIT).call_one(int).get() == 0


@pytest.mark.parametrize(
    "work", ["mesh_client.shutdown_context()", "this_host().spawn_procs()", "runners.stop()"]
)
def test_a_handler_may_start_and_stop_things_in_the_middle_of_a_send(run, work):
    script = run(f"""
        def handler(frame, event, _):
            if event == "call" and frame.f_code.co_name == "_transmit":
                sys.setprofile(None)
                {work}.get()
                say("handled")

        runners = start_runners()
        runners.run.call(int).get()
        sys.setprofile(handler)
        runners.run.call(int).exception()
    """)
    assert (script.wait(), script.stdout) == (0, "handled\n")


def test_a_handler_that_raises_its_own_error_leaves_the_ranks_in_step(new_procs):
    def alarm(_):
        raise TimeoutError

    runs = list(at_every_place_of_a_send(new_procs, lambda d: d.write.broadcast("outer"), alarm))
    assert {tuple(map(len, ranks)) for ranks in runs} == {(0, 0), (1, 1)}


def test_a_handler_may_send_any_number_of_messages_in_the_middle_of_a_send(new_procs):
    def flood(diaries):
        for index in range(100):
            diaries.write.broadcast(per_rank([index, index]))

    def outer(diaries):
        diaries.write.broadcast(per_rank(["a", "b"]))

    for ranks in at_every_place_of_a_send(new_procs, outer, flood):
        for entries, own in zip(ranks, "ab", strict=True):
            assert entries in ([own, *range(100)], [*range(100), own])


def test_a_handler_may_wait_anywhere_in_a_workers_taking_of_a_message(new_procs):
    def install(echo, step):
        def action():
            sys.setprofile(None)
            sys.outcome = echo.now.call_one(step).get(WAIT)

        sys.outcome = None
        Handler(step, action).__enter__()

    runner, echo = new_procs().spawn("runner", Runner), new_procs().spawn("echo", Echo)
    for step in range(1, 150):
        ask(runner, install, echo, step)
        assert eventually(lambda: ask(runner, lambda: sys.outcome)) == step


FINALIZERS = """
    import gc

    class Tally(Actor):
        freed = 0

        @endpoint
        def free(self):
            self.freed += 1

        @endpoint
        def echo(self, own):
            return own

        @endpoint
        def count(self):
            return self.freed

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            {finalizer}

    def wait_if_possible(future):
        try:
            future.get()
        except RuntimeError as error:
            assert "this finalizer cannot wait" in str(error)

    tally = this_host().spawn_procs({{"gpus": 2}}).spawn("tally", Tally).get()
    for step in range(1000):
        gc.set_threshold(1 + step % 97)  # So that the collector runs at every place in turn.
        Garbage()
        own = [step, -step]
        assert tally.echo.call(mesh_client.per_rank(own)).get().values() == own
    gc.collect()
    while (freed := tally.count.call().get().values()) != [1000, 1000]:
        assert max(freed) <= 1000
    say("all freed once")
"""


@pytest.mark.parametrize(
    "finalizer", ["tally.free.broadcast()", "wait_if_possible(tally.free.call())"]
)
def test_finalizers_may_send_and_wait_wherever_the_collector_runs(run, finalizer):
    assert run(FINALIZERS.format(finalizer=finalizer)).succeed() == ["all freed once"]


def test_a_timer_signal_may_send_and_wait_at_any_moment(run):
    script = run("""
        def check(step, own):
            assert step == own

        def handler(*_):
            for _ in range(40):
                runners.run.broadcast(check, 0, 0)
            runners.run.call(int).get()
            signal.setitimer(signal.ITIMER_REAL, 0.002)

        runners = start_runners().get()
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        for step in range(1000):
            runners.run.broadcast(check, step, mesh_client.per_rank([step]))
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        say(runners.run.call_one(str, "sound").get())
    """)
    assert script.succeed() == ["sound"]


def test_a_finalizer_on_the_io_loop_is_refused_a_wait_and_its_message_is_delivered(new_procs):
    diary, errors = new_procs().spawn("diary", Diary), []
    diary.tear_out.call_one().get(WAIT)

    def finalizer():
        errors.append(diary.write.call_one("sent").exception())

    here().ctx.proc.loop.call_soon_threadsafe(finalizer)
    assert "this finalizer cannot wait" in str(eventually(lambda: errors)[0])
    assert diary.tear_out.call_one().get(WAIT) == ["sent"]
