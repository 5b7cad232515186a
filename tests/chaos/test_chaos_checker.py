"""Each check passes a history that keeps its promise, and fails one that breaks it."""

import collections
from types import SimpleNamespace

import pytest

from chaos import checker
from chaos.history import History
from chaos.stderr import dropped
from chaos.usage import Usage
from mesh_server.model.limits import CREDIT_WINDOW, MIB

PATIENCE = 30
CONTROLLER, WORKER, NESTED, SUCCESSOR, PEER = 1, 2, 3, 4, 5
HOST = "192.0.2.2:7777"


def event(kind, time=1, pid=CONTROLLER, **facts):
    return SimpleNamespace(kind=kind, time=time, pid=pid, **facts)


def sent(number, what="broadcast", time=1, pid=CONTROLLER):
    return event("sent", time, pid, number=number, what=what, ranks=[0])


def ended(number, error=None, text="", time=1, pid=CONTROLLER):
    return event("ended", time, pid, number=number, error=error, text=text)


def ran(*numbers, by=WORKER, sender=CONTROLLER):
    return [event("ran", pid=by, sender=sender, number=each, rank=0) for each in numbers]


def transfer(time, error=None):
    return event("transfer", time, began=time - 0.1, hosts=["elsewhere", HOST], error=error)


def grew(**amounts):
    return event("grew", 101, name="coordinator 6", amounts=amounts)


def worker(process, time, rank=0, life=0):
    return event("born", time, process=process, role="worker", rank=rank, life=life, forked=time)


def report(pid, cause="was killed by SIGKILL"):
    return f"rank 0 of proc mesh 'workers' (host node at {HOST}, pid {pid}) {cause}"


def failure(text, time=3, *, handled=True):
    return event("failure", time, report=text, handled=handled)


def fault(name, **facts):
    return event("fault", 2, name=name, began=1, **facts)


def gone(process, time):
    return event("gone", time, process=process)


def posted(parcel, error=None):
    return event("posted", parcel=parcel, mesh="couriers", rank=0, error=error)


def carried(parcel, time=2):
    return event("carried", time, parcel=parcel)


def stopped(how, errors=()):
    facts = {"mesh": "couriers", "ranks": 1, "hosts": [HOST], "errors": errors}
    return event("stopped", 5, how=how, began=1, over=5, **facts)


def left(ending, status, things=()):
    return event("left", 110, ending=ending, status=status, things=things)


def ending(how, status):
    return [event("ending", 101, how=how, mesh="couriers", ranks=1), left(how, status)]


def named(count, method="carry", rank=0):
    return event("dropped", 109, mesh="couriers", rank=rank, method=method, count=count)


BORN = [
    worker(WORKER, 0),
    event("born", 0, process=NESTED, role="nested", owner=WORKER),
]
REPLACED = [fault("kill", process=WORKER), failure(report(WORKER)), worker(SUCCESSOR, 4, life=1)]
THREE = [step(number) for number in (1, 2, 3) for step in (sent, ended)]
AT_FIVE = [step(number, time=5) for number in (2, 3) for step in (sent, ended)]
FROM_PEER = [step(number, time=5, pid=PEER) for number in (1, 2) for step in (sent, ended)]
CALL = [sent(1, "call")]
KILL = fault("kill nested", process=NESTED)
LOST = report(WORKER, "ended because its host was lost: no answer for 2 s")
UNREACHABLE = "BufferLostError('the buffer of drivers is lost: connection reset')"
CLEANED = event("cleaned", 3, mesh="couriers", rank=0)
PARCELS = [posted("a"), posted("b"), CLEANED]

# The check, what the two histories share, and what the sound and the broken one have beyond that.
CASES = {
    "reordered": (checker.in_order, THREE, ran(1, 2, 3), ran(1, 3, 2)),
    "reordered across lives": (
        checker.in_order,
        [*THREE, *REPLACED],
        [*ran(3, by=SUCCESSOR), *ran(1, 2)],
        [*ran(2, by=SUCCESSOR), *ran(1, 3)],
    ),
    "repeated": (checker.at_most_once, THREE, ran(1, 2, 3), ran(1, 2, 2, 3)),
    "repeated by a successor": (
        checker.at_most_once,
        [*THREE, *REPLACED, *ran(1, 2)],
        ran(3, by=SUCCESSOR),
        ran(2, 3, by=SUCCESSOR),
    ),
    "a gap within one life": (
        checker.only_a_death_loses_a_broadcast,
        [*THREE, *REPLACED, *ran(1)],
        ran(3, by=SUCCESSOR),
        ran(3),
    ),
    "a lost beginning": (checker.only_a_death_loses_a_broadcast, THREE, ran(1, 2, 3), ran(2, 3)),
    "lost by a sender that knew of the death": (
        checker.only_a_death_loses_a_broadcast,
        [*REPLACED, *CALL, *AT_FIVE, *ran(3, by=SUCCESSOR)],
        [ended(1, "SupervisionError", report(WORKER), time=6)],
        [ended(1, "SupervisionError", report(WORKER), time=3)],
    ),
    "lost on the way to a life that may never have begun": (
        checker.only_a_death_loses_a_broadcast,
        [*REPLACED, *CALL, ended(1, "SupervisionError", report(WORKER)), *AT_FIVE],
        [worker(PEER, 6, life=2), *ran(3, by=PEER)],
        ran(3, by=SUCCESSOR),
    ),
    "every broadcast of a young sender": (
        checker.only_a_death_loses_a_broadcast,
        [*REPLACED, *FROM_PEER, *ran(2, by=SUCCESSOR, sender=PEER)],
        [worker(PEER, 0, rank=1)],
        [worker(PEER, 4.5, rank=1)],
    ),
    "a value from nowhere": (checker.calls_with_a_value_ran, [*CALL, ended(1)], ran(1), []),
    "a transfer that fails by itself": (
        checker.only_a_fault_fails_a_transfer,
        [fault("reset", hosts=["192.0.2.3:7777"])],
        [transfer(3, "TimeoutError()")],
        [transfer(3, UNREACHABLE)],
    ),
    "a transfer that fails on a mended way": (
        checker.only_a_fault_fails_a_transfer,
        [fault("reset", hosts=[HOST]), transfer(60, UNREACHABLE)],
        [transfer(0.5), transfer(70)],
        [transfer(3)],
    ),
    "a transfer from an actor that lives": (
        checker.only_a_fault_fails_a_transfer,
        [KILL, failure(report(NESTED)), transfer(3, UNREACHABLE)],
        [failure(report(NESTED), handled=False)],
        [],
    ),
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
        [left("sigkill", -9)],
        [left("sigkill", -9, ["process 2"])],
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
    "lost in a short fault that was slow to lift": (
        checker.only_the_dead_are_declared_dead,
        [failure(LOST, 5)],
        [event("fault", 4, name="short partition", began=1, hosts=[HOST])],
        [fault("short partition", hosts=[HOST])],
    ),
    "a healthy host lost to one that is cut off": (
        checker.only_the_dead_are_declared_dead,
        [failure(report(WORKER, "ended because its host was lost to node at 192.0.2.3:7777"))],
        [fault("one-sided partition", hosts=[HOST])],
        [fault("one-sided partition", hosts=["192.0.2.3:7777"])],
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
    "more memory": (checker.servers_stay_flat, [], [grew(memory=MIB)], [grew(memory=64 * MIB)]),
    "more threads": (checker.servers_stay_flat, [], [grew(threads=1)], [grew(threads=20)]),
    "more files": (checker.servers_stay_flat, [], [grew(descriptors=1)], [grew(descriptors=20)]),
    "a stranger's pickle": (checker.strangers_are_not_unpickled, [], [], [event("unpickled")]),
    "a stranger at the bulk port": (
        checker.strangers_get_no_bulk_connection,
        [],
        [],
        [event("admitted", host=1)],
    ),
    "dropped in silence": (
        checker.accepted_work_ran_or_was_named,
        [*PARCELS, carried("a"), stopped("hurried stop")],
        [named(1)],
        [named(1, rank=1), named(1, "save")],
    ),
    "more dropped than named": (
        checker.accepted_work_ran_or_was_named,
        [*PARCELS, posted("c", "stopped"), *ending("sigterm to all", -15), named(1)],
        [named(1)],
        [],
    ),
    "a cleanup dropped in silence": (
        checker.accepted_work_ran_or_was_named,
        ending("raise", 1),
        [named(None, None)],
        [named(None)],
    ),
    "lost without a kill": (
        checker.accepted_work_ran_or_was_named,
        PARCELS,
        ending("sigkill", -9),
        ending("ctrl-c", -2),
    ),
    "named by a clean exit": (
        checker.a_clean_end_gives_up_nothing,
        [*PARCELS, carried("a"), *ending("return", 0)],
        [carried("b", 105)],
        [named(1)],
    ),
    "finished after the stop": (
        checker.a_clean_end_gives_up_nothing,
        [*PARCELS, carried("a"), stopped("with")],
        [carried("b", 4)],
        [carried("b", 6)],
    ),
    "refused when passed on": (
        checker.a_clean_end_gives_up_nothing,
        [CLEANED, posted("a", "stopped")],
        [stopped("hurried stop")],
        [stopped("stop")],
    ),
    "lost by a stop on healthy hosts": (
        checker.a_clean_end_gives_up_nothing,
        [*PARCELS, stopped("stop")],
        [fault("long partition", hosts=[HOST])],
        [fault("reset", hosts=[HOST]), fault("kill agent", hosts=["192.0.2.3:7777"])],
    ),
    "a stop that raises": (
        checker.a_clean_end_gives_up_nothing,
        [CLEANED, stopped("with", [LOST])],
        [fault("kill agent", hosts=[HOST])],
        [],
    ),
    "no save": (
        checker.a_signalled_job_can_save,
        [CLEANED, *ending("handled sigterm to all", 0)],
        [event("saved", 102, mesh="couriers", rank=0)],
        [],
    ),
    "a signal that does not show": (
        checker.the_status_shows_the_ending,
        [CLEANED],
        ending("sigterm to all", -15),
        ending("sigterm to all", 0),
    ),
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


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rank 3 of 'a': the stop dropped an unfinished call of f()", [(3, "f", 1)]),
        (
            "ranks 0-1, 4 of 'a': the stop dropped 12 unfinished calls of f()",
            [(0, "f", 12), (1, "f", 12), (4, "f", 12)],
        ),
        ("rank 0 of 'a': the stop ran out of time, and dropped f()", [(0, "f", None)]),
        (
            "rank 0 of 'a': the stop ran out of time, and dropped all that it had to do",
            [(0, None, None)],
        ),
        ("the stop of 'a' dropped messages that were still on their way", [(None, None, None)]),
        ("\n[a 2] WARNING: a stopping actor dropped a broadcast of f()", [(2, "f", None)]),
        ("waiting for f() in rank 0 of 'a'. Ctrl-C gives up.", []),
    ],
)
def test_dropped_work_is_read_from_stderr(line, expected):
    found = [tuple(facts.values()) for facts in dropped(f"noise\nactormesh: {line}\n")]
    assert found == [("a", *each) for each in expected]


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
