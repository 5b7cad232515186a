"""Histories for tests: a directory of their own, and what the doctor finds in the last one."""

import pytest

from mesh_client.doctor import diagnose
from mesh_server.history.reader import History


@pytest.fixture
def state_home(tmp_path_factory, monkeypatch):
    """Gives the jobs that this test starts a directory of histories to themselves."""
    monkeypatch.setenv("XDG_STATE_HOME", str(home := tmp_path_factory.mktemp("state")))
    return home / "actormesh"


@pytest.fixture
def doctor(state_home):
    """`doctor()` gives the findings about the last job that this test has started."""

    def doctor():
        history = History.last()
        assert history.actors(), "there is nothing to examine"
        return diagnose(history)

    return doctor
