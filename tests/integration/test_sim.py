"""Simulated hosts: the real routing and supervision, with scripted faults."""

import asyncio
import os
import queue
import subprocess
import sys
import threading

import pytest

import mesh_client
from mesh_client import (
    Actor,
    AllocSpec,
    ProcMesh,
    SimAllocator,
    SupervisionError,
    current_rank,
    endpoint,
    sim_proc_mesh,
    this_host,
)
from mesh_client.sim import executor
from mesh_server.host.network import gathering
from mesh_server.model.job_directory import runtime_parent
from support import WAIT, AsyncRunner, Runner, eventually, generation, values


class Notebook(Actor):
    def __init__(self):
        self.notes = []

    @endpoint
    def note(self, value):
        self.notes.append(value)

    @endpoint
    def read(self):
        return self.notes


class Parent(Actor):
    def __init__(self):
        self.procs = this_host().spawn_procs({"gpus": 2})
        self.children = self.procs.spawn("children", Runner)
        self.heard = []

    def __supervise__(self, failure):
        self.heard.append(failure.report())
        return True

    @endpoint
    def state(self):
        return self.procs, self.children, self.heard


def rank():
    return current_rank().rank


@pytest.fixture
def simulate(job, request, caplog):
    """Gives an allocator and its procs. The runtime must log nothing."""
    made = []

    def simulate(hosts, gpus, on_failure=None, **settings):
        made.append(SimAllocator(**settings))
        alloc = made[-1].allocate(AllocSpec(hosts=hosts, gpus=gpus))
        return made[-1], ProcMesh.from_alloc(alloc, on_failure=on_failure).get(WAIT)

    if "faults" in request.fixturenames:
        request.getfixturevalue("faults")
    yield simulate
    for allocator in made:
        allocator.shutdown().get(2 * WAIT)
    assert caplog.get_records("call") + caplog.records == []
    assert "faults" in request.fixturenames or job == []


def test_the_shorthand_runs_setup_and_actors_in_this_process(job, tmp_path):
    def setup(context):
        (tmp_path / str(context.message_rank.rank)).touch()

    actors = sim_proc_mesh(hosts=3, gpus=2, setup=setup, latency=0.002).spawn("actors", Runner)
    assert values(actors.run.call(rank)) == list(range(6))
    assert set(values(actors.run.call(os.getpid))) == {os.getpid()}
    assert values(actors.run.call(len, bytes(3 << 20))) == [3 << 20] * 6
    assert len(list(tmp_path.iterdir())) == 6
    mesh_client.shutdown_context().get(WAIT)
    with pytest.raises(RuntimeError, match="has ended"):
        actors.run.call(rank).get(WAIT)


def test_actors_block_on_each_other_within_and_across_hosts(simulate):
    _, procs = simulate(4, 4, latency=0.001)
    first, second = procs.spawn("first", Runner), procs.spawn("second", Runner)
    assert values(first.run.call(lambda: sum(values(second.run.call(rank))))) == [120] * 16


def test_an_actor_keeps_its_thread_and_may_block_on_its_own_mesh(simulate):
    _, procs = simulate(2, 4)
    plain, waiting = procs.spawn("plain", Runner), procs.spawn("waiting", AsyncRunner)
    threads = values(plain.run.call(threading.get_ident))
    assert len(set(threads)) == 8 and values(plain.run.call(threading.get_ident)) == threads

    async def answer():
        return "answered"

    async def block():
        return waiting.slice(hosts=1, gpus=0).run.call_one(answer).get(WAIT)

    assert waiting.slice(hosts=0, gpus=0).run.call_one(block).get(WAIT) == "answered"


def test_a_kill_interrupts_a_sync_endpoint(simulate, monkeypatch):
    sim, procs = simulate(1, 1, on_failure=lambda _: True)
    monkeypatch.setattr(threading, "steps", steps := [], raising=False)

    def train():
        try:
            threading.steps.append("began")
            eventually(lambda: False)
        except BaseException as error:
            threading.steps.append(type(error))

    procs.spawn("trainer", Runner).run.broadcast(train)
    eventually(lambda: steps)
    sim.lose_host(0)
    eventually(lambda: steps == ["began", asyncio.CancelledError])


def test_the_pool_grows_for_blocked_actors_and_shrinks_again(simulate, monkeypatch):
    monkeypatch.setattr(executor, "OWN_THREADS", 0)
    _, procs = simulate(4, 8)
    before = threading.active_count()
    monkeypatch.setattr(threading, "meeting", threading.Barrier(32), raising=False)
    arrivals = procs.spawn("actors", Runner).run.call(lambda: threading.meeting.wait(WAIT))
    assert sorted(values(arrivals)) == list(range(32))
    eventually(lambda: threading.active_count() <= before)


def test_further_async_actors_share_a_thread_and_may_block_on_another_mesh(simulate, monkeypatch):
    monkeypatch.setattr(executor, "OWN_THREADS_PER_NAME", 0)
    _, procs = simulate(2, 4)
    first, second = procs.spawn("first", AsyncRunner), procs.spawn("second", AsyncRunner)

    async def thread():
        return threading.get_ident()

    async def ask():
        return len(set(values(second.run.call(thread)))), len(await second.run.call(thread))

    assert values(first.run.call(ask)) == [(1, 8)] * 8


def test_a_killed_async_actor_takes_only_its_own_tasks_with_it(simulate, monkeypatch):
    monkeypatch.setattr(executor, "OWN_THREADS", 0)
    sim, procs = simulate(1, 2, on_failure=lambda _: True)
    monkeypatch.setattr(asyncio, "kept", tasks := {}, raising=False)

    async def begin():
        asyncio.kept[current_rank().rank] = asyncio.create_task(asyncio.Event().wait())

    values(procs.spawn("actors", AsyncRunner).run.call(begin))
    sim.kill_proc(procs.slice(gpus=0))
    eventually(tasks[0].cancelled)
    assert not tasks[1].done()


def test_an_actor_spawns_procs_and_supervises_them(simulate):
    sim, procs = simulate(2, 1)
    parent = procs.spawn("parents", Parent).slice(hosts=1)
    nested, children, _ = parent.state.call_one().get(WAIT)
    assert values(children.run.call(rank)) == [0, 1]
    sim.kill_proc(nested.slice(gpus=1))
    (report,) = eventually(lambda: parent.state.call_one().get(WAIT)[2])
    assert "sim-1" in report and "was killed" in report


def test_a_killed_proc_reaches_the_hook_and_is_respawned(simulate, faults):
    sim, procs = simulate(2, 2)
    actors = procs.spawn("actors", Runner)
    values(actors.run.call(rank))
    sim.kill_proc(procs.slice(hosts=1, gpus=0))
    assert "was killed" in eventually(lambda: faults)[0].report()
    with pytest.raises(SupervisionError):
        values(actors.run.call(rank))
    procs.respawn().get(WAIT)
    assert values(actors.run.call(generation)) == [0, 0, 1, 0]
    assert sim.fault_log == [("kill_proc", 1, 2, None)]


def test_a_partition_holds_traffic_and_then_delivers_it_in_order(simulate):
    sim, procs = simulate(2, 1, latency=0.005)
    books = procs.spawn("books", Notebook)
    values(books.read.call())
    sim.partition(1)
    for number in range(200):
        books.note.broadcast(number)
    held = books.slice(hosts=1).read.call_one()
    assert books.slice(hosts=0).read.call_one().get(WAIT) == list(range(200))
    assert isinstance(held.exception(0.1), TimeoutError)
    sim.restore_host(1)
    assert held.get(WAIT) == list(range(200))
    sim.partition(0, 0.05)
    assert values(books.read.call()) == [list(range(200))] * 2


@pytest.mark.parametrize(("fault", "cause"), [("partition", "lease"), ("lose_host", "crashed")])
def test_a_lost_host_is_named_and_refilled_once_it_is_back(simulate, fault, cause):
    heard = queue.SimpleQueue()
    sim, procs = simulate(3, 2, on_failure=lambda failure: heard.put(failure) or True, lease=0.2)
    actors = procs.spawn("actors", Runner)
    values(actors.run.call(rank))
    getattr(sim, fault)(1)
    with pytest.raises(SupervisionError, match="sim-1"):
        values(actors.run.call(rank))
    assert cause in heard.get(timeout=WAIT).report()
    with pytest.raises(ConnectionError, match="sim-1 did not answer"):
        procs.respawn().get(WAIT)
    sim.restore_host(1)
    procs.respawn().get(WAIT)
    assert values(actors.run.call(generation)) == [0, 0, 1, 1, 0, 0]


def test_a_spare_takes_over_and_the_host_that_returns_is_the_next(simulate):
    heard = queue.SimpleQueue()
    sim, procs = simulate(2, 1, on_failure=lambda failure: heard.put(failure) or True, spares=1)
    actors = procs.spawn("actors", Runner).get(WAIT)
    for lost, spare in (1, 2), (0, 1):
        sim.lose_host(lost)
        assert f"spare sim-{spare} has taken its place" in heard.get(timeout=WAIT).report()
        procs.respawn().get(WAIT)
        sim.restore_host(lost)
    assert values(actors.run.call(generation)) == [1, 1]


def test_the_same_seed_gives_the_same_faults_and_the_mesh_recovers(simulate):
    def faults_of(seed):
        sim, procs = simulate(4, 2, on_failure=lambda _: True, seed=seed, latency=0.001)
        actors = procs.spawn("actors", Runner)
        caused = sim.inject_faults(procs, 12, interval=0.005, outage=0.05).get(WAIT)
        assert caused == sim.fault_log
        eventually(
            lambda: not (procs.respawn().exception(WAIT) or actors.run.call(rank).exception(WAIT))
        )
        assert any(values(actors.run.call(generation)))
        return caused

    first = faults_of(7)
    assert {fault.kind for fault in first} == {"partition", "lose_host", "kill_proc"}
    assert first == faults_of(7) != faults_of(8)


def test_bad_arguments_are_named(simulate):
    sim, procs = simulate(2, 1)
    with pytest.raises(ValueError, match="latency must be"):
        SimAllocator(latency=-1)
    with pytest.raises(RuntimeError, match="no simulation running"):
        SimAllocator().partition(0)
    with pytest.raises(ValueError, match="host 2 is out of range for 2 hosts"):
        sim.lose_host(2)
    with pytest.raises(ValueError, match="flood"):
        sim.inject_faults(procs, 1, kinds=["flood"])
    with pytest.raises(ValueError, match="does not belong"):
        sim.kill_proc(simulate(1, 1)[1])


def test_an_unhandled_failure_ends_the_script_and_leaves_nothing():
    script = (
        "import threading, mesh_client as m; sim = m.SimAllocator();"
        "m.ProcMesh.from_alloc(sim.allocate(m.AllocSpec(hosts=2, gpus=2))).get();"
        "print(*m.calls.scope.process_scopes, flush=True);"
        "sim.lose_host(1); threading.Event().wait()"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=WAIT, check=False
    )
    assert ended.returncode == 1
    assert "unhandled failure" in ended.stderr and "sim-1" in ended.stderr
    assert list(runtime_parent().glob(f"actormesh-{ended.stdout.strip()}-*")) == []


@pytest.mark.parametrize(("hosts", "gpus"), [(1, 8), (16, 1), (16, 8), (16, 64), (1024, 8)])
def test_frames_grow_with_hosts_and_threads_are_bounded(simulate, monkeypatch, hosts, gpus):
    monkeypatch.setattr(gathering, "LINGER_SECONDS", WAIT)  # A busy machine must not split bundles.
    threads = threading.active_count()
    sim, procs = simulate(hosts, gpus)
    books = procs.spawn("books", Notebook)
    values(books.read.call())
    sent, received = sim.frame_counts()
    assert len(values(books.read.call())) == hosts * gpus
    assert sim.frame_counts() == (sent + 1, received + hosts)
    assert threading.active_count() - threads < executor.OWN_THREADS_PER_NAME + 32


def test_an_ended_simulation_leaves_no_proc_in_memory(run):
    source = """
        import gc, time, weakref
        from mesh_client import AllocSpec, SimAllocator
        from mesh_server.agent.proc import Proc

        sim = SimAllocator()
        sim.allocate(AllocSpec(hosts=2, gpus=2)).spawn_procs().initialized.get()
        procs = weakref.WeakSet(each for each in gc.get_objects() if type(each) is Proc)
        say(len(procs))
        sim.shutdown().get()
        deadline = time.monotonic() + 20
        while procs and time.monotonic() < deadline:
            gc.collect()
            time.sleep(0.05)
        say(len(procs))
    """
    assert run(source).succeed() == ["5", "0"]
