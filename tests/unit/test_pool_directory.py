"""The decisions of a pool's directory, and a holder's use of a turn, as plain code."""

from types import SimpleNamespace

import pytest

from mesh_client.calls.actor_ref import ActorRef
from mesh_client.pool import directory
from mesh_client.pool.directory import Directory, Placement
from mesh_client.pool.replica import Turn
from mesh_server.model.shape import Shape

WHOLE = Shape.from_sizes({"dp": 3, "tp": 2})
HERE, THERE = Placement(0, 0), Placement(1, 0)


def actors(**selection):
    return ActorRef(SimpleNamespace(mesh=1, name="models", whole=WHOLE), WHOLE.select(**selection))


class Holder:
    """Records what it is told."""

    def __init__(self):
        self.told = []

    def __getattr__(self, method):
        return lambda *args: self.told.append((method, *args))

    def take(self, method):
        found = [each[1:] for each in self.told if each[0] == method]
        self.told = [each for each in self.told if each[0] != method]
        return found


@pytest.fixture
def pool():
    timers, holders = [], [Holder() for _ in range(3)]
    made = Directory([actors(dp=0), actors(dp=1)], lambda _, action: timers.append(action))
    for holder in holders:
        made.join(holder)
    for holder in holders:
        holder.told.clear()
    return made, holders, timers


def test_a_change_is_answered_when_every_holder_has_settled_it_or_ended(pool):
    made, (a, b, c), _ = pool
    made.remove(a, 7, actors(dp=0))
    [(members, change)] = c.take("on_members")
    assert list(members) == [1]
    made.settled(a, change)
    made.settled(b, change)
    assert a.take("on_answer") == []
    made.leave(c)
    assert a.take("on_answer") == [(7, "")]


@pytest.mark.parametrize("selection", [{"dp": 2}, {"tp": 0}, {"dp": slice(1, 3)}])
def test_only_whole_members_can_be_removed(pool, selection):
    made, (a, b, _), _ = pool
    made.remove(a, 7, actors(**selection))
    [(_, refusal)] = a.take("on_answer")
    assert "of 'models': only whole replicas" in refusal and b.told == []


def test_a_member_cannot_be_added_again(pool):
    made, (a, b, _), _ = pool
    made.add(a, 7, [actors(dp=2), actors(dp=1)])
    [(_, refusal)] = a.take("on_answer")
    assert "already has ranks 2" in refusal and b.told == []


def test_holders_that_move_one_session_at_once_agree(pool):
    made, (a, b, c), _ = pool
    made.place(a, b"key", None, HERE)
    made.place(b, b"key", None, THERE)
    assert a.take("on_session") == b.take("on_session") == [(b"key", HERE)]
    made.place(b, b"key", HERE, THERE)
    made.place(c, b"key", HERE, Placement(0, 1))
    made.report(a, {}, {b"key": HERE})
    assert [each.take("on_session") for each in (a, b, c)] == [[(b"key", THERE)]] * 3


def test_the_session_that_is_unused_for_longest_is_forgotten(pool, monkeypatch):
    made, (a, b, _), _ = pool
    monkeypatch.setattr(directory, "MAX_SESSIONS", 2)
    made.place(a, b"busy", None, HERE)
    made.place(a, b"idle", None, HERE)
    made.report(a, {}, {b"busy": HERE})
    made.place(a, b"new", None, HERE)
    made.place(b, b"busy", None, THERE)
    made.place(b, b"idle", None, THERE)
    assert b.take("on_session") == [(b"busy", HERE), (b"idle", THERE)]


def test_each_holder_hears_of_the_requests_of_the_live_others(pool):
    made, (a, b, c), timers = pool
    made.report(a, {0: 2}, {})
    made.report(b, {0: 1, 1: 4}, {})
    timers.pop()()
    assert timers == []
    heard = [each.take("on_loads")[0][0] for each in (a, b, c)]
    assert heard == [{0: 1, 1: 4}, {0: 2}, {0: 3, 1: 4}]
    made.leave(b)
    timers.pop()()
    assert c.take("on_loads")[0][0] == {0: 2}


def test_a_turn_goes_to_one_holder_after_another_and_outlives_them(pool):
    made, (a, b, c), _ = pool
    for holder in (a, b, c):
        made.want_turn(holder, 0)
    assert a.told == [("on_turn", 0, False), ("on_turn_wanted", 0)] and b.told == c.told == []
    made.return_turn(a, 0)
    assert b.told == [("on_turn", 0, True)] and c.told == []
    made.leave(b)
    assert c.told == [("on_turn", 0, False)]


def test_a_wanted_turn_serves_those_that_waited_for_it_and_no_later_request():
    turn = Turn()
    assert [turn.enter("first"), turn.enter("second")] == [True, False]
    turn.on_granted(is_wanted=True)
    assert turn.enter("late")
    for request in ("first", "second"):
        assert [each for each in ("first", "second", "late") if turn.is_for(each)] == [request]
        assert not turn.give_up_if_due()
        turn.leave(request)
    assert turn.give_up_if_due() and not turn.is_for("late")
    turn.on_granted(is_wanted=False)
    turn.leave("late")
    assert not turn.enter("next") and turn.is_for("next")
