"""Host agents on loopback: attaching to them, working across them, and losing them."""

import hashlib
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from mesh_client import (
    Actor,
    ActorError,
    Channel,
    Restart,
    StoppedError,
    SupervisionError,
    attach_to_workers,
    context,
    current_rank,
    enable_transport,
    endpoint,
    per_rank,
    this_host,
    this_proc,
)
from mesh_server.agent import router
from mesh_server.model.limits import CREDIT_WINDOW, MIB
from support import WAIT, Runner, eventually, is_alive, values
from support.loopback_agents import MESH, Agent, reserved_address

NAMES = ["east", "east", "west", "west"]


class Keeper(Actor):
    def __init__(self, *kept):
        self.kept = list(kept)

    @endpoint
    def add(self, item, ballast=b""):
        self.kept.append(item)

    @endpoint
    def items(self):
        return self.kept

    @endpoint
    def digests(self):
        return [digest(each) for each in self.kept]

    @endpoint
    def stall(self, until):
        eventually(until.exists)


class Owner(Actor):
    def __init__(self, hosts, reports):
        self.reports = reports
        self.procs = hosts.spawn_procs({"gpus": 1}, name="crew")
        self.runners = self.procs.spawn("runners", Runner)

    def __supervise__(self, failure):
        self.reports.send((failure.mesh_name, failure.ranks))
        return True

    @endpoint
    def run(self, function):
        return function(self)


def digest(data):
    return hashlib.sha256(data).hexdigest()


def agent_name():
    return os.getenv("AGENT")


def on(actor, function, *args):
    return actor.run.call_one(function, *args).get(WAIT)


def start_runner(hosts, **options):
    return hosts.spawn_procs(**options).spawn("runner", Runner)


@pytest.fixture(scope="module")
def agents(job):
    with Agent("east") as east, Agent("west") as west:
        yield [east.address, west.address]


@pytest.fixture(scope="module")
def hosts(agents):
    hosts = attach_to_workers(workers=agents)
    yield hosts
    hosts.stop().get(WAIT)


@pytest.fixture(scope="module")
def procs(hosts):
    return hosts.spawn_procs({"gpus": 2})


@pytest.fixture(scope="module")
def runners(procs):
    return procs.spawn("runners", Runner)


@pytest.fixture
def east(runners):
    return runners.slice(hosts=0, gpus=0)


@pytest.fixture
def west(runners):
    return runners.slice(hosts=1, gpus=1)


@pytest.fixture
def spare(job):
    with Agent("spare") as agent:
        yield agent


@pytest.fixture(autouse=True)
def _no_unexpected_failures(job, request):
    yield
    # pytest would hold these past the check for leaks, and a used handle keeps gRPC's thread alive.
    request.node.funcargs.clear()
    if "faults" not in request.fixturenames:
        unexpected, job[:] = [failure.report() for failure in job], []
        assert unexpected == []


def test_hosts_come_first_and_rank_as_listed(hosts, procs, runners):
    assert hosts.initialized.get(WAIT) is True
    assert hosts.sizes == {"hosts": 2}
    assert list(procs.sizes.items()) == [("hosts", 2), ("gpus", 2)]
    assert procs.host_mesh == hosts
    assert values(runners.run.call(agent_name)) == NAMES
    assert values(runners.run.call(lambda: current_rank().rank)) == [0, 1, 2, 3]
    assert len(set(values(runners.run.call(os.getpid)))) == 4
    with pytest.raises(ValueError, match="already have the dimension 'hosts'"):
        hosts.spawn_procs({"hosts": 1})


def test_the_same_agents_in_another_order_and_spelling(agents, hosts):
    enable_transport("tcp://127.0.0.1:0")
    again = attach_to_workers(workers=[f"tcp://{agents[1]}", agents[0]], ca="trust_all_connections")
    assert again.slice(hosts=0) == hosts.slice(hosts=1)
    with again.spawn_procs() as procs:
        assert values(procs.spawn("runners", Runner).run.call(agent_name)) == ["west", "east"]


def test_an_ipv6_address(job):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"no IPv6 loopback: {error}")
    with Agent("six", "[::1]:0") as agent:
        hosts = attach_to_workers(workers=[agent.address])
        assert on(start_runner(hosts), agent_name) == "six"
        hosts.stop().get(WAIT)


def test_bad_arguments_are_refused_at_once(agents, tmp_path):
    with pytest.raises(TypeError, match="list of addresses"):
        attach_to_workers(workers=agents[0])
    for match, arguments in {
        "is empty": {"workers": []},
        "'127.0.0.1' is not an address": {"workers": ["127.0.0.1"]},
        "more than once": {"workers": [agents[0], f"tcp://{agents[0]}"]},
        "must be positive": {"workers": agents, "lease": 0},
        "mesh credentials": {"workers": agents, "ca": tmp_path},
    }.items():
        with pytest.raises(ValueError, match=match):
            attach_to_workers(**arguments)


def test_work_waits_for_an_agent_that_starts_late(job):
    with reserved_address() as address:
        hosts = attach_to_workers(workers=[address])
        answer = start_runner(hosts).run.call_one(agent_name)
        assert isinstance(hosts.initialized.exception(0.2), TimeoutError)
        with Agent("late", address):
            assert answer.get(WAIT) == "late"
            hosts.stop().get(WAIT)


def test_only_the_silent_agents_are_named(agents, hosts, faults):
    hosts.get(WAIT)
    with reserved_address() as first, reserved_address() as second:
        mixed = attach_to_workers(workers=[first, agents[0], second], timeout=0.5)
        answer = start_runner(mixed.slice(hosts=0)).run.call_one(os.getpid)
        with pytest.raises(ConnectionError, match="did not answer") as caught:
            mixed.initialized.get(WAIT)
        with pytest.raises(SupervisionError, match=first):
            answer.get(WAIT)
        eventually(lambda: faults)
    named = [address in str(caught.value) for address in (first, agents[0], second)]
    assert named == [True, False, True]


def test_a_script_exits_quietly_while_an_attach_is_pending(run):
    with reserved_address() as address:
        script = run(
            """
            hosts = mesh_client.attach_to_workers(workers=sys.argv[1:], ca="trust_all_connections")
            say(type(hosts.initialized.exception(0.5)).__name__)
            """,
            address,
        )
        assert script.succeed() == ["TimeoutError"]


@pytest.mark.parametrize(
    ("constant", "theirs", "words"),
    [("PROTOCOL_VERSION", 999, "protocol 999"), ("PYTHON_VERSION", "3.0", "Python 3.0")],
)
def test_another_version_is_refused_naming_both(hosts, run, constant, theirs, words):
    with reserved_address() as address:
        agent = run(
            f"""
            from mesh_server.host import daemon
            say(daemon.{constant})
            daemon.{constant} = {theirs!r}
            mesh_client.run_worker_loop_forever(address=sys.argv[1])
            """,
            address,
        )
        with pytest.raises(ConnectionError) as caught:
            attach_to_workers(workers=[address]).get(WAIT)
        agent.process.terminate()
        (ours,) = agent.succeed()
    assert f"{words} and the controller {ours}" in str(caught.value)


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
def test_a_port_in_use_is_an_error_under_any_name(agents, name):
    address = agents[0].replace("127.0.0.1", name)
    command = [*MESH, "host", "--listen", address, "--until-eof"]
    second = subprocess.run(command, input="", capture_output=True, text=True, timeout=WAIT)
    assert second.returncode == 1
    assert f"{address.rpartition(':')[2]}: the port is in use" in second.stderr
    assert "Traceback" not in second.stderr


def test_stop_frees_a_host_for_the_next_controller_and_shutdown_ends_it(hosts, spare, run):
    mine = attach_to_workers(workers=[spare.address])
    runner = start_runner(mine)
    pid = on(runner, os.getpid)
    mine.stop().get(WAIT)
    assert not is_alive(pid)
    with pytest.raises(StoppedError):
        on(runner, os.getpid)
    with pytest.raises(RuntimeError, match="was released"):
        mine.spawn_procs()
    script = run(
        """
        hosts = mesh_client.attach_to_workers(workers=sys.argv[1:])
        hosts.spawn_procs().spawn("runner", Runner).run.call_one(print, "next").get()
        hosts.shutdown().get()
        """,
        spare.address,
    )
    assert [line.split()[-1] for line in script.succeed()] == ["next"]
    assert spare.process.wait(WAIT) == 0


def test_a_worker_loop_serves_until_shutdown(hosts, run):
    with reserved_address() as address:
        source = "mesh_client.run_worker_loop_forever(address=sys.argv[1]); say('returned')"
        worker = run(source, f"tcp://{address}")
        mine = attach_to_workers(workers=[address])
        pid = on(start_runner(mine), os.getpid)
        mine.shutdown().get(WAIT)
    assert not is_alive(pid)
    assert worker.succeed() == ["returned"]
    with pytest.raises(RuntimeError, match="was shut down"):
        mine.spawn_procs()


def test_two_jobs_share_agents_without_meeting(agents, runners, run):
    mine = values(runners.run.call(os.getpid))
    script = run(
        """
        hosts = mesh_client.attach_to_workers(workers=sys.argv[1:])
        runners = hosts.spawn_procs({"gpus": 2}).spawn("runners", Runner)
        say(*runners.run.call(os.getpid).get().values(), "up")
        input()
        """,
        *agents,
    )
    script.expect("up")
    assert values(runners.run.call(os.getpid)) == mine
    script.enter()
    theirs = {int(pid) for pid in script.succeed()[0].split()[:-1]}
    assert len(theirs - set(mine)) == 4
    eventually(lambda: not any(map(is_alive, theirs)))
    assert values(runners.run.call(os.getpid)) == mine


def test_actors_call_each_other_through_handles(runners, east, west):
    assert on(east, lambda: on(west, agent_name)) == "west"
    assert on(west, lambda: on(east, agent_name)) == "east"
    others = runners.slice(gpus=0)
    assert on(west, lambda: values(others.run.call(agent_name))) == ["east", "west"]


def test_a_remote_actor_calls_the_controllers_host(east, new_procs):
    near = new_procs().spawn("near", Runner)
    inside = this_proc().spawn("inside", Runner)
    assert on(east, lambda: on(near, os.getpid)) == on(near, os.getpid)
    assert on(east, lambda: on(inside, os.getpid)) == os.getpid()


def test_every_adverb_and_slice_keeps_the_order(procs):
    keepers = procs.spawn("keepers", Keeper)
    last = keepers.slice(hosts=1, gpus=1)
    sends = [keepers.add.broadcast, last.add.call_one, keepers.slice(gpus=1).add.call]
    for number in range(300):
        sends[number % 3](number, bytes(2 * MIB if number % 100 == 7 else 0))
    assert last.items.call_one().get(WAIT) == list(range(300))
    assert keepers.items.call().get(WAIT).item(hosts=0, gpus=0) == list(range(0, 300, 3))


def test_an_error_on_one_host_leaves_the_other_answers(runners):
    def divide():
        return 6 // (current_rank().rank - 2)

    with pytest.raises(ActorError, match="ZeroDivisionError") as caught:
        runners.run.call(divide).get(WAIT)
    assert caught.value.ranks == (2,)
    settled = values(runners.run.call_settled(divide))
    assert [settled[rank] for rank in (0, 1, 3)] == [-3, -6, 6]


def test_a_slow_rank_does_not_hold_back_its_hosts_answers(runners, tmp_path):
    def answer(gate):
        eventually(lambda: current_rank().rank != 3 or gate.exists())
        return current_rank().rank

    answers = runners.run.stream(answer, tmp_path / "gate")
    try:
        assert {next(answers).get(WAIT) for _ in range(3)} == {0, 1, 2}
    finally:
        (tmp_path / "gate").touch()
    assert next(answers).get(WAIT) == 3


def test_ports_carry_values_in_order_between_any_hosts(runners, east, west):
    port, receiver = Channel.open()
    runners.run.broadcast(lambda: [port.send((current_rank().rank, n)) for n in range(20)])
    received = [receiver.recv().get(WAIT) for _ in range(80)]
    for rank in range(4):
        assert [n for sender, n in received if sender == rank] == list(range(20))

    def ask_west():
        port, receiver = Channel.open(once=True)
        west.run.broadcast(lambda: port.send(agent_name()))
        return receiver.recv().get(WAIT)

    assert on(east, ask_west) == "west"


def test_a_remote_actor_spawns_on_its_own_host_and_on_another(hosts, east):
    here, there = on(east, lambda: (start_runner(this_host()), start_runner(hosts.slice(hosts=1))))
    assert (on(here, agent_name), on(there, agent_name)) == ("east", "west")
    assert on(east, lambda: this_proc().host_mesh) == hosts


def test_large_arguments_and_results_reach_each_rank(procs, runners, east):
    shared, own = os.urandom(5 * MIB), [os.urandom(3 * MIB) for _ in range(4)]
    expected = [[digest(shared), digest(each)] for each in own]
    assert values(procs.spawn("big", Keeper, shared, per_rank(own)).digests.call()) == expected
    assert values(runners.run.call(lambda a, b: a + b, shared, per_rank(own))) == [
        shared + each for each in own
    ]
    nested = on(east, lambda: procs.spawn("nested", Keeper, shared, per_rank(own)))
    assert values(nested.digests.call()) == expected


def test_a_slow_remote_actor_blocks_its_sender_and_nothing_else(
    procs, west, tmp_path, caplog, monkeypatch
):
    def send_all():
        for number in range(12):
            sink.add.broadcast(number, block)
            sent.append(number)

    monkeypatch.setattr(router, "CREDIT_WARNING_SECONDS", 0)
    sent, block = [], bytes(CREDIT_WINDOW // 8)
    sink = procs.slice(hosts=1, gpus=1).spawn("sink", Keeper)
    sink.stall.broadcast(tmp_path / "gate")
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send_all)
        try:
            assert "'sink'" in eventually(lambda: caplog.messages)[0]
            assert on(west, agent_name) == "west"
            assert len(sent) == 8
        finally:
            (tmp_path / "gate").touch()
        sending.result(WAIT)
    assert sink.items.call_one().get(WAIT) == list(range(12))


def test_a_remote_owner_supervises_monitors_and_respawns(hosts, procs):
    def watch(owner):
        owner.monitor = owner.procs.monitor().get(WAIT)

    def pids(owner):
        return values(owner.runners.run.call(os.getpid))

    def first_failure(owner):
        return next(event.ranks for event in owner.monitor if event.kind == "failed")

    port, reports = Channel.open()
    owner = procs.slice(hosts=0, gpus=0).spawn("owner", Owner, hosts, port)
    before = on(owner, pids)
    on(owner, watch)
    os.kill(before[1], signal.SIGKILL)
    assert reports.recv().get(WAIT) == ("crew", [1])
    assert on(owner, first_failure) == (1,)
    on(owner, lambda owner: owner.procs.respawn().get(WAIT))
    after = on(owner, pids)
    assert (after[0], after[1] in before) == (before[0], False)
    owner.stop().get(WAIT)
    assert not any(map(is_alive, after))


def test_a_restarted_proc_is_reached_from_another_host(hosts, east):
    def generation():
        return context().actor_instance.generation

    with hosts.slice(hosts=1).spawn_procs(restart=Restart()) as procs:
        runner, monitor = procs.spawn("runner", Runner), procs.monitor().get(WAIT)
        os.kill(on(east, lambda: on(runner, os.getpid)), signal.SIGKILL)
        next(event for event in monitor if event.kind == "restarting")
        next(event for event in monitor if event.kind == "ready" and not event.of_procs)
        assert on(east, lambda: on(runner, generation)) == 1


@pytest.mark.parametrize(("number", "lease"), [(signal.SIGKILL, 2), (signal.SIGINT, 10 * WAIT)])
def test_a_lost_agent_is_named_and_respawn_refills_it(east, spare, faults, number, lease):
    hosts = attach_to_workers(workers=[spare.address], lease=lease)
    procs = hosts.spawn_procs()
    runner = procs.spawn("runner", Runner)
    pid = on(east, lambda: on(runner, os.getpid))
    port, started = Channel.open()
    pending = runner.run.call_one(lambda: (port.send(None), signal.pause()))
    started.recv().get(WAIT)
    spare.process.send_signal(number)
    with pytest.raises(SupervisionError, match=spare.address):
        pending.get(WAIT)
    assert spare.address in eventually(lambda: faults)[0].report()
    assert spare.process.wait(WAIT) == (0 if number == signal.SIGINT else -number)
    eventually(lambda: not is_alive(pid))
    with Agent("successor", spare.address) as successor:
        assert successor.address == spare.address
        procs.respawn().get(WAIT)
        assert on(runner, agent_name) == on(east, lambda: on(runner, agent_name)) == "successor"
        hosts.stop().get(WAIT)


def test_a_call_reports_a_dead_host_and_not_the_error_that_it_caused(spare, faults):
    def collective(port, victim):
        if current_rank().rank == 0:
            eventually(lambda: not is_alive(victim))
            raise ConnectionResetError
        port.send(None)
        signal.pause()

    with Agent() as other:
        hosts = attach_to_workers(workers=[other.address, spare.address], lease=3600)
        runners, (port, started) = start_runner(hosts), Channel.open()
        pending = runners.run.call(collective, port, on(runners.slice(hosts=1), os.getpid))
        started.recv().get(WAIT)
        spare.process.kill()
        with pytest.raises(SupervisionError, match=f"{spare.address}.* refused connections"):
            pending.get(WAIT)
        eventually(lambda: faults)
        hosts.stop().get(WAIT)


def test_an_error_does_not_wait_for_a_busy_rank_on_a_live_host(runners, tmp_path):
    def wait_or_raise(gate):
        return eventually(gate.exists) if current_rank().rank else 1 / 0

    try:
        with pytest.raises(ActorError, match="ZeroDivisionError"):
            runners.run.call(wait_or_raise, tmp_path / "gate").get(WAIT)
    finally:
        (tmp_path / "gate").touch()


@pytest.mark.parametrize(
    ("work", "status"),
    [
        ("far.run.broadcast(int); far.run.call(int).get()", 0),
        ("far.run.broadcast(signal.pause)", 1),
        ("pending = far.run.call(signal.pause)", 1),
        ("near.run.call(lambda: far.run.broadcast(signal.pause)).get()", 1),
    ],
)
def test_a_host_found_dead_at_the_exit_fails_the_script_only_if_it_had_work(
    spare, run, work, status
):
    script = run(
        f"""
        import os, signal
        hosts = mesh_client.attach_to_workers(workers=sys.argv[1:], lease=3600)
        far = hosts.spawn_procs().spawn("far", Runner).get()
        near = mesh_client.this_host().spawn_procs().spawn("near", Runner).get()
        {work}
        os.kill({spare.process.pid}, signal.SIGKILL)
        """,
        spare.address,
    )
    assert script.wait() == status
    assert spare.address in script.stderr and "Traceback" not in script.stderr


@pytest.mark.parametrize("what", ["actors", "procs", "hosts"])
def test_a_stop_does_not_overtake_a_large_answer(spare, what):
    hosts = attach_to_workers(workers=[spare.address])
    procs = hosts.spawn_procs()
    actors = procs.spawn("actors", Runner)
    answer = actors.run.call_one(bytes, 100 * MIB)
    {"actors": actors, "procs": procs, "hosts": hosts}[what].stop().get(WAIT)
    assert len(answer.get(WAIT)) == 100 * MIB
    hosts.stop().get(WAIT)


def test_an_address_cannot_be_attached_again_with_another_lease(hosts, agents):
    with pytest.raises(ValueError, match="attached already"):
        attach_to_workers(workers=agents, lease=7)


def test_a_stop_does_not_wait_for_a_host_that_has_left(spare):
    with Agent() as other:
        staying, leaving = (
            attach_to_workers(workers=[each.address], lease=3600) for each in (spare, other)
        )
        procs, far = staying.spawn_procs(), leaving.spawn_procs().spawn("far", Runner)
        near = procs.spawn("near", Runner)
        assert near.run.call_one(lambda: far.run.call_one(int).get(WAIT)).get(WAIT) == 0
        leaving.shutdown().get(WAIT)
    assert procs.stop().get(WAIT) is None
    staying.stop().get(WAIT)
