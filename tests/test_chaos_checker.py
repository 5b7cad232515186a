"""Each check passes a history that keeps its promise, and fails one that breaks it."""

import collections
from types import SimpleNamespace

import pytest

from chaos import checker
from chaos.history import History
from chaos.soak.usage import Usage
from mesh_server.model.limits import CREDIT_WINDOW, MIB

PATIENCE = 30
CONTROLLER, WORKER, NESTED, SUCCESSOR = 1, 2, 3, 4
HOST = "192.0.2.2:7777"


def event(kind, time=1, pid=CONTROLLER, **facts):
    return SimpleNamespace(kind=kind, time=time, pid=pid, **facts)


def sent(number, what="broadcast"):
    return event("sent", number=number, what=what, ranks=[0])


def ended(number, error=None, text=""):
    return event("ended", number=number, error=error, text=text)


def ran(*numbers, by=WORKER):
    return [event("ran", pid=by, sender=CONTROLLER, number=each, rank=0) for each in numbers]


def report(pid, cause="was killed by SIGKILL"):
    return f"rank 0 of proc mesh 'workers' (host node at {HOST}, pid {pid}) {cause}"


def failure(text, time=3, *, handled=True):
    return event("failure", time, report=text, handled=handled)


def fault(name, **facts):
    return event("fault", 2, name=name, began=1, **facts)


def gone(process, time):
    return event("gone", time, process=process)


BORN = [
    event("born", 0, process=WORKER, role="worker", rank=0),
    event("born", 0, process=NESTED, role="nested", owner=WORKER),
]
THREE = [step(number) for number in (1, 2, 3) for step in (sent, ended)]
CALL = [sent(1, "call")]
KILL = fault("kill nested", process=NESTED)
LOST = report(WORKER, "ended because its host was lost: no answer for 2 s")

# The check, what the two histories share, and what the sound and the broken one have beyond that.
CASES = {
    "reordered": (checker.in_order_and_once, THREE, ran(1, 2, 3), ran(1, 3, 2)),
    "repeated": (checker.in_order_and_once, THREE, ran(1, 2, 3), ran(1, 2, 2, 3)),
    "repeated by a successor": (
        checker.in_order_and_once,
        [*THREE, *ran(1, 2)],
        ran(3, by=SUCCESSOR),
        ran(2, 3, by=SUCCESSOR),
    ),
    "a gap within one life": (
        checker.nothing_lost_in_silence,
        [*THREE, *ran(1)],
        ran(3, by=SUCCESSOR),
        ran(3),
    ),
    "a value from nowhere": (checker.nothing_lost_in_silence, [*CALL, ended(1)], ran(1), []),
    "a hang": (checker.every_future_ends, [*CALL, *ran(1)], [ended(1)], []),
    "a hang that a death ends": (
        checker.every_future_ends,
        CALL,
        [gone(CONTROLLER, 5)],
        [gone(CONTROLLER, 50)],
    ),
    "a late end": (
        checker.every_future_ends,
        [sent(1)],
        [ended(1)],
        [event("ended", 90, number=1, error=None, text="")],
    ),
    "a lost beginning": (checker.nothing_lost_in_silence, THREE, ran(1, 2, 3), ran(2, 3)),
    "an error without a fault": (
        checker.only_the_dead_are_declared_dead,
        [*CALL, ended(1, "SupervisionError", LOST)],
        [event("fault", name="kill agent", began=0, hosts=[HOST])],
        [],
    ),
    "no recovery": (checker.every_future_ends, [], [], [event("stuck", what="no victim")]),
    "a vague error": (
        checker.errors_name_their_cause,
        [*CALL, fault("kill", process=WORKER), failure(report(WORKER))],
        [ended(1, "SupervisionError", report(WORKER))],
        [ended(1, "SupervisionError", "rank 0 of proc mesh 'workers' has failed")],
    ),
    "a traceback": (checker.errors_name_their_cause, [], [], [event("traceback", text="...")]),
    "shared bytes": (
        checker.messages_are_copies,
        [],
        [event("copy", what="a read", expected=7, found=7)],
        [event("copy", what="a read", expected=7, found=8)],
    ),
    "an orphan": (
        checker.nothing_outlives_its_owner,
        [gone(WORKER, 2)],
        [gone(NESTED, 4)],
        [gone(NESTED, 40)],
    ),
    "an unreported death": (checker.failures_climb, [KILL], [failure(report(NESTED))], []),
    "a death behind a partition": (
        checker.failures_climb,
        [KILL, fault("long partition", hosts=[HOST])],
        [failure(LOST.replace(f", pid {WORKER}", ""))],
        [failure(LOST.replace(f"pid {WORKER}", f"pid {SUCCESSOR}"))],
    ),
    "a failure that stops climbing": (
        checker.failures_climb,
        [KILL, failure(report(NESTED), handled=False)],
        [failure(f"{report(NESTED)}\n{report(WORKER, 'did not handle that')}")],
        [],
    ),
    "a leftover": (
        checker.the_controller_takes_all_with_it,
        [],
        [event("left", 101, ending="sigkill", things=[])],
        [event("left", 101, ending="sigkill", things=["process 2"])],
    ),
    "frozen and declared dead": (
        checker.only_the_dead_are_declared_dead,
        [fault("long freeze", process=WORKER)],
        [],
        [failure(report(WORKER))],
    ),
    "lost within the lease": (
        checker.only_the_dead_are_declared_dead,
        [failure(LOST)],
        [fault("long partition", hosts=[HOST])],
        [fault("short partition", hosts=[HOST]), fault("kill agent", hosts=["192.0.2.3:7777"])],
    ),
    "lost long after": (
        checker.only_the_dead_are_declared_dead,
        [fault("long partition", hosts=[HOST])],
        [failure(LOST)],
        [failure(LOST, 60)],
    ),
    "no backpressure": (
        checker.slow_actors_hold_bounded_memory,
        [],
        [event("flood", accepted=CREDIT_WINDOW, grown=0)],
        [event("flood", accepted=2 * CREDIT_WINDOW, grown=0)],
    ),
    "a swollen mailbox": (
        checker.slow_actors_hold_bounded_memory,
        [],
        [event("flood", accepted=0, grown=CREDIT_WINDOW)],
        [event("flood", accepted=0, grown=4 * CREDIT_WINDOW)],
    ),
    "a stranger's pickle": (checker.strangers_are_not_unpickled, [], [], [event("unpickled")]),
}


def broken_promises(events):
    violations = checker.check([*BORN, *events, event("settled", 100)], PATIENCE)
    return {violation.promise for violation in violations}


@pytest.mark.parametrize(("check", "shared", "sound", "broken"), CASES.values(), ids=CASES)
def test_a_broken_promise_is_named_and_a_kept_one_is_not(check, shared, sound, broken):
    [promise] = [name for name, checks in checker.PROMISES.items() if check in checks]
    assert broken_promises([*shared, *sound]) == set()
    assert broken_promises([*shared, *broken]) == {promise}
    assert list(check(checker.Facts([*BORN, *shared, *broken, event("settled", 100)], PATIENCE)))


def test_every_check_has_a_case():
    checks = {check for checks in checker.PROMISES.values() for check in checks}
    assert {case[0] for case in CASES.values()} == checks


def test_a_history_is_read_up_to_its_last_whole_event(tmp_path):
    history = History(tmp_path / "history")
    history.record("sent", number=1)
    with open(history.path, "a") as file:
        file.write('{"kind": "ended"')
        file.flush()
        [first], offset = history.read()
        file.write("}\n")
    assert (first.number, history.read(offset)[0]) == (1, [SimpleNamespace(kind="ended")])


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("memory", 100 * MIB),
        ("threads", 12),
        ("descriptors", 12),
        ("objects", collections.Counter(Peer=100)),
    ],
)
def test_each_kind_of_growth_fails_a_soak(name, more):
    before = Usage(40 * MIB, 9, 25, collections.Counter(Peer=3))
    after = before._replace(**{name: getattr(before, name) + more})
    assert len(after.growth_since(before, 500)) == 1
    assert before.growth_since(after, 500) == before.growth_since(before, 500) == []
