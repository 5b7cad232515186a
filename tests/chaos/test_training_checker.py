"""Each check of the training job rejects a history that breaks it."""

from types import SimpleNamespace

import pytest

from chaos.training.checker import LIVES, check


def event(kind, **facts):
    return SimpleNamespace(kind=kind, **facts)


def restored(version, *written):
    stamps = [step * LIVES + life for step, life in written]
    return event("restored", life=2, version=version, stamps=stamps)


START = [event("safe", version=5), event("born", life=2), event("safe", version=7)]


def test_a_whole_recovery_passes():
    events = [restored(6, (6, 1)), restored(6, (6, 1)), event("stepped", steps=[7, 7])]
    events += [event("failure", report="...; no spare is left"), event("left", status=0, things=[])]
    assert list(check(START + events)) == []


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ([restored(6, (5, 1), (6, 1))], "torn: version 6 was restored with"),
        ([restored(6, (6, 0), (6, 1))], "torn: version 6 was restored with"),
        ([event("pulled", version=6, stamps=[5 * LIVES])], "torn: version 6 was pulled with"),
        ([restored(6, (6, 0)), restored(6, (6, 1))], "restored different states"),
        ([restored(4, (4, 1))], "version 5 was safe, but 4"),
        ([event("stepped", steps=[7, 8])], "finished the steps [7, 8]"),
        ([event("lost", text="gone")], "lost: gone"),
        ([event("failure", report="rank 0 died")], "was told that rank 0 died"),
        ([event("stuck", what="no step")], "recovery: no step"),
        ([event("left", status=0, things=["a socket"])], "left ['a socket']"),
    ],
)
def test_a_broken_history_is_rejected(events, words):
    [violation] = check(START + events)
    assert words in violation
