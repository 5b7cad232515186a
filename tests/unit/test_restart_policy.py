"""The decision to restart, on a fake clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mesh_api.v1.allocation_pb2 import RestartPolicy
from mesh_server.coordinator.state.restart_policy import Restart, RestartDecider
from support.fake_world import FakeClock


def new_decider(**policy):
    clock = FakeClock()
    return clock, RestartDecider(RestartPolicy(**policy), clock)


def crash(decider):
    return decider.on_procs_failed(is_stopping=False, has_host=True)


def test_the_default_policy_never_restarts():
    assert crash(new_decider()[1]) is Restart.NONE


@pytest.mark.parametrize(
    "whole_mesh, scope", [(False, Restart.FAILED_PROCS), (True, Restart.WHOLE_MESH)]
)
def test_failures_of_procs_and_actors_share_one_limit(whole_mesh, scope):
    _, decider = new_decider(max_restarts=2, within_seconds=60, whole_mesh=whole_mesh)
    assert decider.on_actor_failed(is_stopping=False, shares_owner=True) is scope
    assert [crash(decider), crash(decider)] == [scope, Restart.NONE]


def test_a_restart_counts_for_exactly_the_window():
    clock, decider = new_decider(max_restarts=1, within_seconds=60)
    crash(decider)
    clock.advance(59)
    assert crash(decider) is Restart.NONE
    clock.advance(1)
    assert crash(decider) is Restart.FAILED_PROCS


def test_failures_that_a_restart_cannot_mend_do_not_count():
    _, decider = new_decider(max_restarts=1, within_seconds=60)
    assert decider.on_procs_failed(is_stopping=True, has_host=True) is Restart.NONE
    assert decider.on_procs_failed(is_stopping=False, has_host=False) is Restart.NONE
    assert decider.on_actor_failed(is_stopping=True, shares_owner=True) is Restart.NONE
    assert decider.on_actor_failed(is_stopping=False, shares_owner=False) is Restart.NONE
    assert crash(decider) is Restart.FAILED_PROCS


@given(st.integers(0, 3), st.lists(st.integers(0, 12)))
def test_a_crash_is_restarted_exactly_when_the_window_has_room(limit, pauses):
    clock, decider = new_decider(max_restarts=limit, within_seconds=10)
    restarts = []
    for pause in pauses:
        clock.advance(pause)
        has_room = sum(clock.now - time < 10 for time in restarts) < limit
        assert (crash(decider) is Restart.FAILED_PROCS) == has_room
        restarts += [clock.now] * has_room
