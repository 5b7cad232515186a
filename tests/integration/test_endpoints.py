"""Declaring endpoints, and sending to them with each adverb."""

import asyncio
import functools
import itertools
import operator
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mesh_client import (
    Accumulator,
    Actor,
    ActorError,
    ActorMesh,
    ValueMesh,
    as_endpoint,
    concurrent_endpoint,
    current_rank,
    endpoint,
    this_host,
    this_proc,
)
from support import WAIT, AsyncRunner, Runner, eventually, values

ADVERBS = ["call", "call_settled", "call_one", "choose", "stream", "broadcast"]


class Ledger(Actor):
    def __init__(self, *entries, currency="EUR"):
        self.entries, self.currency = list(entries), currency

    @endpoint
    def add(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    @endpoint
    def add_twice(self, entry):
        return [self.add(entry), self.add(entry)]

    @endpoint
    def dump(self):
        return self.entries

    @endpoint
    def price(self, amount, /, unit="piece", *, note=""):
        return f"{amount} {self.currency}/{unit}{note}"

    @endpoint
    def scaled_rank(self, factor):
        return factor * current_rank().rank

    def total(self, start=0):
        return sum(self.entries, start)

    def total_to(self, port):
        port.send(self.total())


class Turnstile(Actor):
    """Logs who enters and leaves. Nobody leaves `queue` until it has been unlocked."""

    def __init__(self):
        self.log, self.unlocked = [], asyncio.Event()
        self.built_on = threading.get_ident(), id(asyncio.get_running_loop())

    @endpoint
    async def stroll(self, name):
        self.log.append(f"+{name}")
        for _ in range(200):
            await asyncio.sleep(0)
        self.log.append(f"-{name}")

    @concurrent_endpoint
    async def queue(self, name):
        self.log.append(f"+{name}")
        await self.unlocked.wait()
        return name

    @concurrent_endpoint
    async def jam(self):
        raise OSError("jammed")

    @endpoint
    async def unlock(self):
        self.unlocked.set()
        return self.log

    @endpoint
    async def stroll_and_unlock(self, name):
        await self.stroll(name)
        return await self.unlock()

    @endpoint
    async def is_where_it_was_built(self):
        return self.built_on == (threading.get_ident(), id(asyncio.get_running_loop()))


class Mirror(Actor):
    @endpoint
    async def echo(self, value):
        return value

    @endpoint
    async def ask_serially(self, me):
        return await me.echo.call_one("serial")

    @concurrent_endpoint
    async def ask_concurrently(self, me):
        return await me.echo.call_one("concurrent")

    @concurrent_endpoint
    async def ask_and_block(self, me):
        return me.echo.call_one("blocking").get(WAIT)


@pytest.fixture(scope="module")
def grid(job):
    yield this_host().spawn_procs({"y": 2, "x": 2})
    assert job == []


@pytest.fixture
def proc(grid):
    return grid.slice(y=0, x=0)


@pytest.fixture
def ledgers(grid):
    return grid.spawn("ledgers", Ledger)


@pytest.fixture
def ledger(proc):
    return proc.spawn("ledger", Ledger)


def test_call_gives_a_value_for_each_point(ledgers):
    answers = ledgers.scaled_rank.call(3).get(WAIT)
    assert isinstance(answers, ValueMesh)
    assert (answers.sizes, answers.values()) == ({"y": 2, "x": 2}, [0, 3, 6, 9])


def test_arguments_reach_the_constructor_and_the_endpoint(proc):
    ledger = proc.spawn("ledger", Ledger, 4, 5, currency="NOK")
    assert ledger.dump.call_one().get(WAIT) == [4, 5]
    assert ledger.price.call_one(2).get(WAIT) == "2 NOK/piece"
    assert ledger.price.call_one(2, "kg", note="!").get(WAIT) == "2 NOK/kg!"


def test_no_keyword_is_taken_by_the_runtime(proc):
    class Options(Actor):
        def __init__(this, /, **given):
            this.given = given

        @endpoint
        def merge(this, /, **more):
            return this.given, more

    words = dict.fromkeys(["self", "name", "Class", "timeout", "port", "args", "shared"], 1)
    options = proc.spawn("options", Options, **words)
    assert options.merge.call_one(**words).get(WAIT) == (words, words)


def test_call_one_takes_any_mesh_of_one_actor_and_no_other(ledgers):
    assert ledgers.slice(y=slice(1, 2), x=0).add.call_one("kept").get(WAIT) == 1
    with pytest.raises(ValueError, match=r"ledgers\.add has \{y: 2, x: 2\}"):
        ledgers.add.call_one("refused")
    assert values(ledgers.dump.call()) == [[], [], ["kept"], []]


def test_choose_spreads_calls_over_its_slice_only(ledgers):
    for future in [ledgers.slice(x=0).add.choose(number) for number in range(64)]:
        assert future.get(WAIT) > 0
    top, top_right, bottom, bottom_right = values(ledgers.dump.call())
    assert top and bottom and not top_right and not bottom_right
    assert sorted(top + bottom) == list(range(64))


def test_choose_leaves_the_users_random_state_alone(ledgers):
    state = random.getstate()
    ledgers.dump.choose().get(WAIT)
    assert random.getstate() == state


def test_broadcast_reaches_its_slice_and_returns_none(ledgers):
    assert ledgers.slice(y=1).add.broadcast("news") is None
    assert values(ledgers.dump.call()) == [[], [], ["news"], ["news"]]


def test_stream_gives_answers_in_the_order_that_they_come(grid, tmp_path):
    def wait_for_own_file():
        name = str(current_rank().rank)
        eventually((tmp_path / name).exists)
        return name

    futures = grid.spawn("runners", Runner).run.stream(wait_for_own_file)
    for name, future in zip("2031", futures, strict=True):
        assert not future.done()
        (tmp_path / name).touch()
        assert future.get(WAIT) == name


def test_stream_and_call_settled_keep_the_values_beside_an_error(grid):
    def invert_rank():
        return 6 // current_rank().rank

    runners = grid.spawn("runners", Runner)
    failed, *rest = values(runners.run.call_settled(invert_rank))
    assert isinstance(failed.exception, ZeroDivisionError) and rest == [6, 3, 2]
    streamed = [
        future.exception(WAIT) or future.get() for future in runners.run.stream(invert_rank)
    ]
    assert sorted(each for each in streamed if not isinstance(each, ActorError)) == [2, 3, 6]


def test_accumulator_starts_from_the_identity_and_folds_in_rank_order(ledgers):
    summed = Accumulator(ledgers.scaled_rank, 1000, operator.add)
    assert summed.accumulate(1).get(WAIT) == 1006
    assert summed.accumulate(factor=2).get(WAIT) == 1012
    joined = Accumulator(ledgers.scaled_rank, ">", "{}{}".format)
    assert joined.accumulate(2).get(WAIT) == ">0246"
    assert isinstance(joined.accumulate(None).exception(WAIT), ActorError)


def test_order_holds_across_adverbs_and_slices_with_no_one_waiting(ledgers):
    last = ledgers.slice(y=1, x=1)
    wide = [ledgers, ledgers.slice(x=1), ledgers.flatten("all").slice(all=slice(1, 4, 2))]
    ways = [getattr(last.add, adverb) for adverb in ADVERBS]
    ways += [getattr(mesh.add, name) for mesh in wide for name in ("call", "stream", "broadcast")]
    for number, way in zip(range(600), itertools.cycle(ways)):
        way(number)
    assert last.dump.call_one().get(WAIT) == list(range(600))


def test_order_holds_between_small_and_large_messages(proc):
    class Sizes(Ledger):
        @endpoint
        def measure(self, data):
            self.entries.append(len(data))

    sizes = [0, 3 << 20, 1, 40_000, 2, 900_000, 2 << 20, 3] * 4
    actor = proc.spawn("sizes", Sizes)
    for size in sizes:
        actor.measure.broadcast(bytes(size))
    assert actor.dump.call_one().get(WAIT) == sizes


def test_threads_that_send_at_once_keep_their_order_and_get_their_own_answers(ledger):
    def send_all(thread):
        futures = [ledger.add.call_one((thread, number)) for number in range(500)]
        return [future.get(WAIT) for future in futures]

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(send_all, range(4)))
    entries = ledger.dump.call_one().get(WAIT)
    for thread, positions in enumerate(answers):
        assert positions == sorted(positions)
        assert [entries[at - 1] for at in positions] == [(thread, n) for n in range(500)]


@pytest.mark.parametrize("where", ["here", "elsewhere"])
def test_arguments_and_results_are_copies(proc, where):
    first, second = ["built"], ["sent"]
    ledger = (this_proc() if where == "here" else proc).spawn("ledger", Ledger, first)
    ledger.add.broadcast(second)
    first.clear()
    second.clear()
    ledger.dump.call_one().get(WAIT)[0].append("scribble")
    assert ledger.dump.call_one().get(WAIT) == [["built"], ["sent"]]


def test_local_classes_and_closures_travel_with_what_they_hold(proc):
    noise = os.urandom(9 << 20)

    class Caller(Actor):
        @endpoint
        def call_it(self, function):
            return function()

    assert proc.spawn("caller", Caller).call_it.call_one(lambda: noise[1:]).get(WAIT) == noise[1:]


@pytest.mark.parametrize("adverb", ADVERBS)
def test_a_call_that_cannot_be_right_is_never_sent(ledger, adverb):
    add = getattr(ledger.add, adverb)
    add("right")
    for args, kwargs in [((), {}), ((1, 2), {}), ((1,), {"memo": 2}), ((1,), {"entry": 2})]:
        with pytest.raises(TypeError, match=r"Ledger\.add\(\)"):
            add(*args, **kwargs)
    with pytest.raises(TypeError, match="lock"):
        add(threading.Lock())
    assert ledger.dump.call_one().get(WAIT) == ["right"]


def test_a_handle_has_the_endpoints_of_its_class_and_no_others(ledger):
    assert {"add", "dump", "slice"} <= set(dir(ledger))
    with pytest.raises(AttributeError, match="Ledger has no endpoint 'audit'"):
        ledger.audit.call_one()
    with pytest.raises(RuntimeError, match="call_one"):
        ledger.add(1)


def test_an_unmarked_method_is_reached_only_through_as_endpoint(proc):
    ledger = proc.spawn("ledger", Ledger, 1, 2)
    with pytest.raises(RuntimeError, match="as_endpoint"):
        ledger.total()
    with pytest.raises(AttributeError, match="as_endpoint"):
        ledger.total.call()
    assert as_endpoint(ledger.total).call_one(start=10).get(WAIT) == 13
    assert as_endpoint(ledger.total_to, explicit_response_port=True).call_one().get(WAIT) == 3
    assert as_endpoint(ledger.dump).call_one().get(WAIT) == [1, 2]
    with pytest.raises(ValueError, match="method of an actor mesh"):
        as_endpoint(Ledger().total)


def test_an_endpoint_hides_a_method_of_the_mesh(proc):
    class Tape(Actor):
        @endpoint
        def stop(self):
            return "paused"

        @endpoint
        def get(self, key):
            return key

    tape = proc.spawn("tape", Tape)
    assert tape.stop.call_one().get(WAIT) == "paused"
    assert tape.get.call_one("key").get(WAIT) == "key"
    ActorMesh.stop(tape).get(WAIT)
    assert isinstance(tape.stop.call_one().exception(WAIT), RuntimeError)


def test_an_endpoint_cannot_take_the_name_of_a_property(proc):
    class Shop(Actor):
        @endpoint
        def sizes(self):
            return ["S", "M"]

    with pytest.raises(ValueError, match=r"Shop\.sizes"):
        proc.spawn("shop", Shop)


def test_self_and_super_call_endpoints_as_plain_methods(proc):
    class Negating(Ledger):
        @endpoint
        def add(self, entry):
            return -super().add(-entry)

    ledger = proc.spawn("negating", Negating, 0)
    assert ledger.add_twice.call_one(7).get(WAIT) == [-2, -3]
    assert ledger.dump.call_one().get(WAIT) == [0, -7, -7]
    assert Negating().add_twice(1) == [-1, -2]


def test_self_awaits_an_async_endpoint_as_a_plain_method(proc):
    turnstile = proc.spawn("turnstile", Turnstile)
    assert turnstile.stroll_and_unlock.call_one("a").get(WAIT) == ["+a", "-a"]


def test_a_wrapper_may_supply_an_endpoints_arguments(proc):
    def with_unit(method):
        @functools.wraps(method)
        def wrapper(self, *args):
            return method(self, "kg", *args)

        return wrapper

    class Scale(Actor):
        @endpoint
        @with_unit
        def weigh(self, unit, amount):
            return f"{amount} {unit}"

    assert proc.spawn("scale", Scale).weigh.call_one(3).get(WAIT) == "3 kg"


def test_a_class_with_both_sync_and_async_endpoints_is_refused(proc):
    class Both(Ledger):
        @endpoint
        async def later(self):
            pass

    with pytest.raises(ValueError, match="Both has the async endpoint later"):
        proc.spawn("both", Both)


def test_the_decorators_refuse_what_they_cannot_mark():
    with pytest.raises(ValueError, match="must be async"):
        concurrent_endpoint(lambda self: None)
    with pytest.raises(TypeError, match="plain method"):
        endpoint(staticmethod(lambda: None))


def test_an_async_endpoint_ends_before_any_later_message_starts(proc):
    turnstile = proc.spawn("turnstile", Turnstile)
    turnstile.stroll.broadcast("a")
    turnstile.stroll.broadcast("b")
    turnstile.queue.broadcast("c")
    assert turnstile.unlock.call_one().get(WAIT) == ["+a", "-a", "+b", "-b", "+c"]


def test_concurrent_endpoints_start_in_order_and_outlast_a_failing_one(proc):
    turnstile = proc.spawn("turnstile", Turnstile)
    queued = [turnstile.queue.call_one(name) for name in "abc"]
    assert isinstance(turnstile.jam.call_one().exception(WAIT).exception, OSError)
    assert not any(future.done() for future in queued)
    assert turnstile.unlock.call_one().get(WAIT) == ["+a", "+b", "+c"]
    assert [future.get(WAIT) for future in queued] == ["a", "b", "c"]


def test_an_actor_keeps_one_thread_and_loop_of_its_own(proc):
    assert proc.spawn("turnstile", Turnstile).is_where_it_was_built.call_one().get(WAIT)
    runners = [proc.spawn("runner", Runner) for _ in range(2)]
    first, second, first_again = (
        runner.run.call_one(threading.get_ident).get(WAIT) for runner in [*runners, runners[0]]
    )
    assert first == first_again != second


@pytest.mark.parametrize("kind", [Runner, AsyncRunner])
def test_a_blocked_actor_delays_no_other_in_its_proc(proc, tmp_path, kind):
    async def block():
        (tmp_path / "blocked").touch()
        return eventually((tmp_path / "free").exists)

    blocked = proc.spawn("blocked", kind).run.call_one(block)
    eventually((tmp_path / "blocked").exists)
    proc.spawn("other", AsyncRunner).run.broadcast(asyncio.to_thread, (tmp_path / "free").touch)
    assert blocked.get(WAIT) is True


@pytest.mark.parametrize(
    "wait",
    [
        lambda me: me.run.call_one(int).get(WAIT),
        lambda me: me.run.call(int).get(WAIT),
        lambda me: me.run.choose(int).get(WAIT),
        lambda me: next(me.run.stream(int)).get(WAIT),
        lambda me: Accumulator(me.run, 0, max).accumulate(int).get(WAIT),
        lambda me: asyncio.run(me.run.call_one(int)),
    ],
    ids=["call_one", "call", "choose", "stream", "accumulate", "await"],
)
def test_an_actor_that_waits_for_its_own_answer_is_told(proc, wait):
    runner = proc.spawn("lonely", Runner)
    error = runner.run.call_one(wait, runner).exception(WAIT).exception
    assert isinstance(error, RuntimeError) and "lonely.run" in str(error)


def test_an_actor_may_send_to_itself_and_wait_for_its_siblings(grid):
    runners = grid.slice(y=0).spawn("runners", Runner)
    first, second = runners.slice(x=0), runners.slice(x=1)

    def note_then_ask():
        first.run.broadcast(lambda: os.environ.update(NOTE_TO_SELF="read"))
        return second.run.call_one(os.getpid).get(WAIT)

    assert first.run.call_one(note_then_ask).get(WAIT) == second.run.call_one(os.getpid).get(WAIT)
    eventually(lambda: first.run.call_one(os.getenv, "NOTE_TO_SELF").get(WAIT) == "read")


def test_an_async_actor_can_await_itself_only_from_a_concurrent_endpoint(proc):
    mirror = proc.spawn("mirror", Mirror)
    assert mirror.ask_concurrently.call_one(mirror).get(WAIT) == "concurrent"
    for stuck in (mirror.ask_serially, mirror.ask_and_block):
        error = stuck.call_one(mirror).exception(WAIT).exception
        assert isinstance(error, RuntimeError) and "mirror.echo" in str(error)


def test_an_endpoint_can_be_sent(ledgers, proc):
    runner = proc.spawn("runner", Runner)
    answer = runner.run.call_one(lambda to: values(to.call(5)), ledgers.slice(y=1).scaled_rank)
    assert answer.get(WAIT) == [0, 5]
