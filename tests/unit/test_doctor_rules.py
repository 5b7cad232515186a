"""The doctor's rules, on histories that are made up."""

import random

import pytest

from mesh_api.v1 import history_pb2 as records
from mesh_api.v1 import inspection_pb2 as states
from mesh_api.v1 import supervision_pb2 as events
from mesh_api.v1.history_pb2 import ActorSample, ProcSample, RecordedHost, RecordedMesh, Sample
from mesh_api.v1.supervision_pb2 import Event
from mesh_client.doctor import Case, examine
from mesh_server.model.limits import MIB

PROCS, ACTORS = 3, 4
TORCH = "/env/site-packages/torch"
GLOO = "RuntimeError: [gloo/transport/tcp/pair.cc:544] Connection closed by peer [127.0.0.1]"


def findings(samples=(), happened=(), actors=None, script=None, hosts=None, procs=()):
    job = records.RecordedJob(id="j", outcome=records.JOB_OUTCOME_RUNNING, script=script)
    meshes = [RecordedMesh(id=PROCS, name="procs"), RecordedMesh(id=ACTORS, name="trainers")]
    running = states.CONDITION_RUNNING
    hosts = hosts or [RecordedHost(id=n, name=f"h{n}", cores=2, state=running) for n in (0, 1)]
    actors = actors or (samples[-1].actors if samples else ())
    return examine(Case(job, hosts, meshes, procs, actors, happened, samples))


def found(*args, **kwargs):
    return [(finding.kind, finding.ranks) for finding in findings(*args, **kwargs)]


def frame(function, line=1, file="/work/train.py"):
    return {"file": file, "line": line, "function": function}


def actor(rank, *frames, calls=0, errors=0, begun=None, **fields):
    return ActorSample(
        mesh=ACTORS,
        rank=rank,
        proc={"mesh": PROCS, "rank": rank},
        frames=frames,
        running=[{"endpoint": "step"}] * bool(frames),
        timings=[{"endpoint": "step", "calls": calls, "errors": errors}],
        collectives={"0": begun} if isinstance(begun, int) else begun,
        **{"state": states.CONDITION_RUNNING if frames else states.CONDITION_IDLE, **fields},
    )


def proc(rank=0, **fields):
    return ProcSample(id={"mesh": PROCS, "rank": rank}, **fields)


def failed(time, rank, summary, detail="", *, mesh=PROCS, cause=None, **casualty):
    casualties = [{"rank": rank, "summary": summary, "detail": detail, **casualty}]
    failure = {"id": int(time * 100) + 1, "mesh_name": "procs", "casualties": casualties}
    event = Event(kind=events.EVENT_KIND_FAILED, time=time, ranks=[rank], failure=failure)
    event.mesh = event.proc_mesh = mesh
    if cause:
        event.failure.cause.CopyFrom(cause.failure)
    return event


def restarting(time):
    return Event(kind=events.EVENT_KIND_RESTARTING, time=time, mesh=PROCS, proc_mesh=PROCS)


def test_the_cause_is_named_though_its_victim_was_reported_first():
    cause = failed(1.1, 2, "was killed by SIGKILL", f"long ago: {GLOO}", exit_code=-9)
    owner = failed(900, 0, "owned it, and did not handle the failure", mesh=9, cause=cause)
    happened = [failed(1, 0, "exited with code 1", GLOO), cause, failed(2, 1, "got SIGTERM"), owner]
    script = {"error": "mesh_client.errors.SupervisionError: rank 0 ..."}
    [finding] = findings(happened=happened, script=script)
    assert finding.summary == "rank 2 of 'procs' was killed by SIGKILL"
    assert "3 more followed" in finding.evidence[-1]


def test_unrelated_failures_are_each_named_but_not_without_end():
    happened = [failed(1, 0, "exited"), failed(2, 1, "aborted", mesh=9)]
    assert found(happened=happened) == [("failure", (0,)), ("failure", (1,))]
    daily = [failed(86400 * day, day, "exited") for day in range(30)]
    assert [ranks for _, ranks in found(happened=daily)] == [(0,), (26,), (27,), (28,), (29,)]


@pytest.mark.parametrize(
    ("gap", "kinds"), [(5, ["crash_loop"]), (3600, ["failure"] * 3)], ids=["quick", "hourly"]
)
def test_a_crash_loop_is_three_crashes_in_quick_succession(gap, kinds):
    happened = [e for n in range(3) for e in (failed(n * gap, 1, "exited"), restarting(n * gap))]
    assert [kind for kind, _ in found(happened=happened)] == kinds


ALL_REDUCE = frame("step", 9), frame("all_reduce", file=f"{TORCH}/distributed/distributed_c10d.py")
BARRIER = frame("step", 20), frame("barrier", file=f"{TORCH}/distributed/distributed_c10d.py")
BACKWARD = frame("step", 8), frame("_engine_run_backward", file=f"{TORCH}/autograd/graph.py")
ITEM, STUCK = (frame("step", 10),), (frame("step", 5), frame("load", 41))


def waiting(rank, stack, begun=8, seconds=30, **fields):
    return actor(rank, *stack, begun=begun, still_seconds=seconds, **fields)


@pytest.mark.parametrize(
    ("actors", "culprits"),
    [
        ([waiting(0, ALL_REDUCE), waiting(1, STUCK, 7), waiting(2, ALL_REDUCE)], (1,)),
        ([waiting(0, STUCK, 7), waiting(1, BACKWARD)], (0,)),
        ([waiting(0, ITEM), waiting(1, STUCK, 7)], (1,)),
        ([waiting(0, ALL_REDUCE), actor(1, begun=7)], (1,)),
        ([waiting(0, ALL_REDUCE), waiting(1, STUCK, 7, 0), waiting(2, ALL_REDUCE, 8, 2)], (1,)),
        ([waiting(0, ALL_REDUCE), waiting(1, BARRIER), waiting(2, ALL_REDUCE)], (1,)),
        ([waiting(0, ALL_REDUCE), waiting(1, ALL_REDUCE, state=states.CONDITION_FROZEN)], (1,)),
        (
            [
                waiting(0, ALL_REDUCE, {"dp": 5}),
                waiting(1, ITEM, {"dp": 4, "tp": 3}),
                waiting(2, STUCK, {"tp": 2}),
            ],
            (2,),
        ),
        ([waiting(0, ALL_REDUCE, 8, 90), waiting(1, ALL_REDUCE, 8, 90)], ()),
        ([waiting(0, ALL_REDUCE), waiting(1, ALL_REDUCE)], None),
        ([waiting(0, ALL_REDUCE, 8, 5), waiting(1, STUCK, 7)], None),
        ([waiting(0, STUCK), waiting(1, ITEM)], None),
    ],
    ids=[
        *("plain", "DDP", "NCCL", "returned", "spinning", "mismatch", "frozen", "two groups"),
        *("all wait long", "a large collective", "a short wait", "no collective"),
    ],
)
def test_who_hangs_a_collective(actors, culprits):
    expected = [] if culprits is None else [("hang", culprits)]
    assert found([Sample(actors=actors)]) == expected


def test_a_hang_is_forgotten_if_it_ended_well_and_explains_the_timeouts_if_not():
    samples = [Sample(time=1, actors=[waiting(0, ALL_REDUCE), waiting(1, STUCK, 7)])]
    assert found(samples, actors=[actor(0, calls=1)]) == []
    assert found(samples, actors=[waiting(0, ALL_REDUCE, 9, 0)]) == []
    exited = Event(kind=events.EVENT_KIND_EXITED, time=2, mesh=PROCS, ranks=[0])
    assert found(samples, [exited]) == []
    timeout = failed(2, 0, "exited with code 1", "[gloo/unbound_buffer.cc] Timed out waiting")
    [finding] = findings(samples, [timeout], actors=[actor(0, calls=1, errors=1, begun=8)])
    assert finding.summary == "rank 1 of 'trainers' hangs a collective, at train.py:41"
    assert found(happened=[timeout]) == [("failure", (0,))]


def test_a_rank_whose_hang_the_jobs_end_interrupted_is_named_with_its_line():
    def evidence(ended):
        rounds = [[waiting(0, ALL_REDUCE), each] for each in (waiting(1, STUCK, 7), ended)]
        samples = [Sample(time=time, actors=actors) for time, actors in enumerate(rounds)]
        job = records.RecordedJob(outcome=records.JOB_OUTCOME_FAILED)
        [finding] = examine(Case(job, samples=samples))
        return finding.evidence[0]

    assert "train.py:41" in evidence(actor(1, calls=1, errors=1, begun=7))
    assert "is idle" in evidence(actor(1, calls=1, begun=7))


def profiled(shares, rounds=30, seed=0, steps=lambda time: 5 * time, own=lambda rank: 1):
    """Samples of ranks that are in `load` for `shares(rank, time)` of the time, and else wait."""
    chance = random.Random(seed).random

    def sample(rank, time):
        seconds = sum(chance() < shares(rank, time) for _ in range(8)) / 8
        profile = [
            {"frame": frame("load", 41), "seconds": seconds * own(rank)},
            {"frame": frame("step", 9), "seconds": 1 - seconds, "may_wait": True},
        ]
        done = {"calls": steps(time), "begun": steps(time)}
        return actor(rank, profile=profile, profile_seconds=1, profile_ticks=8, **done)

    return [Sample(time=t, actors=[sample(rank, t) for rank in range(4)]) for t in range(rounds)]


def test_a_straggler_is_found_even_if_it_has_only_lately_become_one():
    [finding] = findings(profiled(lambda rank, time: 0.9 if rank == 2 else 0.3))
    assert finding.summary == "rank 2 of 'trainers' is a straggler: the extra time goes to load()"
    lately = profiled(lambda rank, time: 0.9 if rank > 1 and time > 185 else 0.1, rounds=200)
    assert found(lately) == [("straggler", (2, 3))]


def test_chance_a_crowded_core_and_one_long_checkpoint_make_no_straggler():
    for seed in range(100):
        share = 0.1 + seed % 9 / 10
        assert found(profiled(lambda *_, share=share: share, 4 + seed % 20, seed)) == []
    # Rank 2 is always in `load`, but gets a third of a core.
    starved = profiled(
        lambda rank, _: 0.9 if rank == 2 else 0.3, own=lambda r: 1 / 3 if r == 2 else 1
    )
    assert found(starved) == []
    saving = profiled(lambda r, time: r == 0 and time > 10, steps=lambda time: min(time, 10))
    assert found(saving) == []


def memory(size_at, left=4096, seconds=40, **fields):
    return [
        Sample(
            time=time,
            hosts=[{"id": 0, "memory_left_bytes": left * MIB}],
            procs=[proc(anonymous_bytes=int(size_at(time) * MIB))],
            actors=[actor(0, *fields.get("stack", ()), calls=time * fields.get("rate", 1))],
        )
        for time in range(seconds)
    ]


def test_memory_that_will_run_out():
    [finding] = findings(memory(lambda time: 500 + 20 * time + 100 * (time % 3 == 1)))
    assert finding.kind == "memory" and "runs out in 3 min" in finding.summary


@pytest.mark.parametrize(
    "samples",
    [
        memory(lambda time: 500 + 100 * min(time, 25)),
        memory(lambda time: 500 + 1000 * (time > 20)),
        memory(lambda time: 500 + 200 * (time % 5)),
        memory(lambda time: 500 + 4 * time, left=1 << 20),
        memory(lambda time: 500 + 50 * time, seconds=10, rate=0),
        memory(
            lambda time: 500 + 50 * time, stack=[frame("f", file="<frozen importlib._bootstrap>")]
        ),
    ],
    ids=["plateau", "step", "sawtooth", "far from the limit", "loading", "importing"],
)
def test_memory_that_will_not(samples):
    assert found(samples) == []


@pytest.mark.parametrize(
    ("queued", "expected"),
    [(lambda t: 10 * t, [("mailbox", (0,))]), (lambda t: 900 - 10 * t, []), (lambda t: 500, [])],
    ids=["growing", "draining", "steady"],
)
def test_a_mailbox(queued, expected):
    assert (
        found([Sample(time=t, actors=[actor(0, queued=queued(t))]) for t in range(20)]) == expected
    )


@pytest.mark.parametrize(
    ("silences", "is_found"),
    [
        ([0, 9, 10, 11], True),
        ([0, 1, 2, 3], False),
        ([0, 0, 0, 40], False),
        ([20, 21, 22, 0], False),
    ],
    ids=["silent", "briefly", "the coordinator was paused", "it is back"],
)
def test_a_silent_host(silences, is_found):
    samples = [Sample(hosts=[{"id": 1, "silent_seconds": seconds}]) for seconds in silences]
    assert found(samples) == [("silent_host", ())] * is_found


@pytest.mark.parametrize(
    ("count", "runnable", "threads", "is_found"),
    [(8, 1, 1, True), (2, 8, 8, True), (1, 16, 1, True), (4, 4, 1, False), (2, 1, 64, False)],
    ids=["procs", "OpenMP", "own threads", "helpers that neighbours starve", "an idle pool"],
)
def test_oversubscription(count, runnable, threads, is_found):
    procs = [proc(r, runnable_threads=runnable, compute_threads=threads) for r in range(count)]
    samples = [Sample(time=time, procs=procs) for time in range(10)]
    assert found(samples) == [("oversubscribed", ())] * is_found
    importing = [actor(r, frame("f", file="<frozen importlib._bootstrap>")) for r in range(count)]
    assert found([Sample(time=t, procs=procs, actors=importing) for t in range(10)]) == []


def test_a_paused_rank_is_not_also_blamed_for_the_hang():
    actors = [waiting(0, ALL_REDUCE), waiting(1, STUCK, 7, state=states.CONDITION_PAUSED)]
    paused = records.RecordedProc(pauses=[{"mesh": ACTORS, "rank": 1, **frame("load", 41)}])
    [finding] = findings([Sample(actors=actors)], procs=[paused])
    assert finding.summary == "rank 1 of 'trainers' is paused in the debugger"
    assert "`mesh debug --job j`" in finding.advice
