"""An endpoint's exception, or a caller's mistake, reaches the caller and harms nobody."""

import asyncio
import importlib
import itertools
import os
import pickle
import socket
import sys
import threading

import pytest

from mesh_api.v1.common_pb2 import Failure
from mesh_client import (
    Actor,
    ActorError,
    UnpicklableError,
    current_rank,
    endpoint,
    this_host,
)
from mesh_client.calls import collectors
from mesh_client.errors import KnownFailures
from support import WAIT, AsyncRunner, Runner, eventually, values


class KeywordError(Exception):
    def __init__(self, text, *, code):
        super().__init__(text)
        self.code = code


class SpeechlessError(Exception):
    def __str__(self):
        raise RuntimeError("no words")


class Unloadable:
    def __reduce__(self):
        return throw, (ImportError, "no such codec")


class Shop(Actor):
    def __init__(self, price):
        self.price, self.orders = price, 0

    @endpoint
    def quote(self, count, *, discount=0):
        self.orders += 1
        return self.price * count - discount

    @endpoint
    def order_count(self):
        return self.orders


class DeliveringShop(Shop):
    @endpoint
    def quote(self, count):
        return super().quote(count) + 5

    @endpoint
    def quote_dozen(self):
        return self.quote(12)


def throw(make, *args):
    raise make(*args)


async def throw_later(make, *args):
    await asyncio.sleep(0)
    raise make(*args)


def throw_on(errors):
    rank = current_rank().rank
    if rank in errors:
        raise errors[rank]
    return rank


def needing_a_keyword(_):
    return KeywordError("out of paper", code=7)


def holding_a_lock(_):
    error = OSError("out of paper")
    error.lock = threading.Lock()
    return error


def from_a_private_module(directory):
    (directory / "private_errors.py").write_text("class PrivateError(Exception): ...")
    sys.path.append(str(directory))
    return importlib.import_module("private_errors").PrivateError("out of paper")


def error_of(future, kind=ActorError):
    with pytest.raises(kind) as caught:
        future.get(WAIT)
    return caught.value


@pytest.fixture(scope="module")
def procs(job):
    with this_host().spawn_procs({"gpus": 3}) as procs:
        yield procs


@pytest.fixture
def runners(procs, job):
    """Three actors, which must outlive whatever the test makes them raise."""
    runners = procs.spawn("runners", Runner)
    pids = values(runners.run.call(os.getpid))
    yield runners
    assert values(runners.run.call(os.getpid)) == pids
    runners.stop().get(WAIT)
    assert job == []


@pytest.fixture
def runner(runners):
    return runners.slice(gpus=0)


@pytest.fixture
def _patient(monkeypatch):
    """An error waits for the other ranks, however busy the machine is."""
    monkeypatch.setattr(collectors, "GRACE_SECONDS", WAIT)


@pytest.fixture
def one_proc(procs):
    return procs.slice(gpus=0)


def test_error_carries_the_exception_and_the_remote_traceback(runner):
    future = runner.run.call_one(throw, KeyError, "lr")
    error = error_of(future)
    assert (type(error.exception), error.exception.args, error.rank) == (KeyError, ("lr",), 0)
    assert "in throw\n    raise make(*args)" in str(error)
    assert str(error).endswith("KeyError: 'lr'")
    assert "mesh_client" not in str(error)
    assert future.exception() is error


def test_error_is_not_mistaken_for_a_local_one_or_for_a_death(runner):
    error = error_of(runner.run.call_one(throw, ValueError))
    assert not isinstance(error, ValueError | RuntimeError)


def test_error_names_the_endpoint_rank_host_and_pid(runners):
    pid = values(runners.run.call(os.getpid))[2]
    error = error_of(runners.run.call(throw_on, {2: OSError("disk full")}))
    assert (error.rank, error.ranks) == (2, (2,))
    headline = str(error).splitlines()[0]
    for fact in ("runners.run", "rank 2", "gpus=2", socket.gethostname(), f"pid {pid}"):
        assert fact in headline


def test_rank_is_that_in_the_whole_mesh_even_when_a_slice_was_called(runners):
    error = error_of(runners.slice(gpus=slice(1, 3)).run.call(throw_on, {1: OSError()}))
    assert error.rank == 2
    assert "gpus=2" in str(error)


@pytest.mark.usefixtures("_patient")
def test_identical_errors_fold_into_one(runners):
    error = error_of(runners.run.call(throw, OSError, "disk full"))
    assert error.ranks == (0, 1, 2)
    assert "ranks 0-2" in str(error)
    assert str(error).count("disk full") == 1


@pytest.mark.usefixtures("_patient")
def test_different_errors_are_all_named(runners):
    errors = {0: OSError("disk full"), 2: KeyError("lr")}
    error = error_of(runners.run.call(throw_on, errors))
    assert type(error.exception) is type(errors[error.rank])
    assert "OSError: disk full" in str(error) and "KeyError: 'lr'" in str(error)


def test_call_fails_while_other_ranks_are_stuck(runners, tmp_path):
    def fail_or_wait(gate):
        throw_on({1: OSError("disk full")})
        eventually(gate.exists)

    assert error_of(runners.run.call(fail_or_wait, tmp_path / "gate")).ranks == (1,)
    (tmp_path / "gate").touch()


def test_stream_loses_only_the_rank_that_raised(runners):
    futures = runners.run.stream(throw_on, {1: OSError()})
    outcomes = [future.exception(WAIT) or future.get() for future in futures]
    assert [each.rank for each in outcomes if isinstance(each, ActorError)] == [1]
    assert sorted(each for each in outcomes if isinstance(each, int)) == [0, 2]


def test_call_settled_keeps_what_worked(runners):
    first, error, last = values(runners.run.call_settled(throw_on, {1: OSError()}))
    assert (first, last) == (0, 2)
    assert (error.rank, type(error.exception)) == (1, OSError)


def test_each_hop_wraps_the_error_again(runners):
    def relay(peer):
        peer.run.call_one(throw, OSError, "disk full").get(WAIT)

    error = error_of(runners.slice(gpus=0).run.call_one(relay, runners.slice(gpus=1)))
    assert type(error.exception) is ActorError
    assert type(error.exception.exception) is OSError
    for fact in ("in relay", "in throw", "disk full"):
        assert fact in str(error)


def test_chained_cause_and_notes_are_in_the_traceback(runner):
    def fail():
        error = RuntimeError("no config")
        error.add_note("try --config")
        raise error from FileNotFoundError("run.toml")

    error = error_of(runner.run.call_one(fail))
    for fact in ("FileNotFoundError: run.toml", "RuntimeError: no config", "try --config"):
        assert fact in str(error)


@pytest.mark.parametrize("kind", [OSError, SystemExit, asyncio.CancelledError, GeneratorExit])
@pytest.mark.parametrize("cls, function", [(Runner, throw), (AsyncRunner, throw_later)])
def test_an_error_an_exit_or_a_cancellation_leaves_the_actor_alive(one_proc, cls, function, kind):
    actor = one_proc.spawn("actor", cls)
    for _ in range(2):
        assert type(error_of(actor.run.call_one(function, kind)).exception) is kind
    actor.stop().get(WAIT)


@pytest.mark.parametrize(
    "make, name",
    [
        (needing_a_keyword, "KeywordError"),
        (holding_a_lock, "OSError"),
        (from_a_private_module, "PrivateError"),
    ],
)
def test_exception_that_cannot_travel_arrives_as_text(runner, tmp_path, make, name):
    error = error_of(runner.run.call_one(throw, make, tmp_path))
    assert type(error.exception) is UnpicklableError
    assert f"{name}: out of paper" in str(error.exception)
    assert f"{name}: out of paper" in str(error) and "in throw" in str(error)


def test_exception_that_cannot_be_printed_arrives(runner):
    error = error_of(runner.run.call_one(throw, SpeechlessError))
    assert type(error.exception) is SpeechlessError


@pytest.mark.parametrize("text", ["0123456789" * 100_000, "caf\udce9"], ids=["long", "surrogate"])
def test_awkward_message_arrives_whole(runner, text):
    error = error_of(runner.run.call_one(throw, ValueError, text))
    assert error.exception.args == (text,)
    assert b"ValueError: " + text.encode(errors="backslashreplace") in str(error).encode()


def test_error_survives_pickling(runners):
    error = error_of(runners.run.call(throw_on, {2: OSError("disk full")}))
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.rank, copy.exception.args) == (str(error), 2, ("disk full",))


@pytest.mark.parametrize("adverb", ["call", "call_one", "choose", "stream", "broadcast"])
def test_wrong_arguments_fail_at_the_call_site(one_proc, adverb):
    shop = one_proc.spawn("shop", Shop, 3)
    send = getattr(shop.quote, adverb)
    with pytest.raises(TypeError, match=r"Shop\.quote.*missing.*'count'"):
        send()
    with pytest.raises(TypeError, match=r"Shop\.quote.*too many"):
        send(1, 2)
    with pytest.raises(TypeError, match=r"Shop\.quote.*'rebate'"):
        send(1, rebate=2)
    assert shop.order_count.call_one().get(WAIT) == 0


def test_wrong_constructor_arguments_fail_at_the_spawn(one_proc):
    with pytest.raises(TypeError, match=r"Shop.*missing.*'price'"):
        one_proc.spawn("shop", Shop)


def test_unpicklable_argument_is_named_at_the_call_site(runner):
    with pytest.raises(TypeError, match=r"argument 2\['guards'\]\[1\], a _thread\.lock"):
        runner.run.call_one(len, {"guards": [None, threading.Lock()]})


def test_unpicklable_constructor_argument_is_named_at_the_spawn(one_proc):
    with pytest.raises(TypeError, match=r"argument 'price', a _thread\.lock"):
        one_proc.spawn("shop", Shop, price=threading.Lock())


def test_unpicklable_result_is_named(runner):
    error = error_of(runner.run.call_one(lambda: {"guard": threading.Lock()}))
    assert "the result['guard'], a _thread.lock" in str(error)


def test_argument_that_cannot_be_loaded_fails_only_its_call(runner):
    error = error_of(runner.run.call_one(id, Unloadable()))
    assert error.exception.args == ("no such codec",)


def test_result_that_cannot_be_loaded_fails_only_its_call(runner):
    assert "no such codec" in str(error_of(runner.run.call_one(Unloadable), Exception))


def test_endpoints_are_plain_methods_inside_the_actor(one_proc):
    shop = one_proc.spawn("shop", DeliveringShop, 2)
    assert shop.quote_dozen.call_one().get(WAIT) == 29


def test_blocking_on_its_own_handle_raises(runners):
    def ask(peer):
        return peer.run.call(len, "abc").get().values()

    first, second = runners.slice(gpus=0), runners.slice(gpus=1)
    assert first.run.call_one(ask, second).get(WAIT) == [3]
    for including_itself in (first, runners):
        error = error_of(first.run.call_one(ask, including_itself))
        assert type(error.exception) is RuntimeError
        assert "only it can answer" in str(error)


def test_awaiting_its_own_handle_raises(one_proc):
    async def ask(peer):
        await peer.run.call_one(asyncio.sleep, 0)

    actor = one_proc.spawn("actor", AsyncRunner)
    assert "only it can answer" in str(error_of(actor.run.call_one(ask, actor)))


def test_threads_that_meet_one_failure_at_once_get_one_object():
    def race(step):
        """Another thread gets its turn at the `step`th call that this one makes."""
        known, got, calls = KnownFailures(), [], itertools.count()
        other = threading.Thread(target=lambda: got.append(known.get(Failure(id=1))))

        def switch(frame, event, _):
            if event == "call" and next(calls) == step:
                other.start()
                other.join(0.02)  # It may rightly have to wait for this thread.

        sys.setprofile(switch)
        mine = known.get(Failure(id=1))
        sys.setprofile(None)
        if other.ident is None:
            return None
        other.join(WAIT)
        return got == [mine]

    outcomes = list(
        itertools.takewhile(lambda same: same is not None, map(race, itertools.count()))
    )
    assert len(outcomes) > 2 and all(outcomes)
