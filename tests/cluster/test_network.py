"""Jobs on separate hosts, with TLS, over a network that resets and partitions."""

import contextlib
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from mesh_server.model.limits import MIB
from mesh_server.transport.grpc.certificates import new_credentials
from support import WAIT, eventually, is_alive
from support.network import MESH, Launcher, Network, address_of, require_namespaces

PORT, BULK_PORT = 7777, 7800
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"
DEBUGGING_EXAMPLE = EXAMPLE.with_name("debugging.py")

TALLY = """
class Tally(Actor):
    def __init__(self):
        self.seen = []

    @endpoint
    def note(self, number):
        self.seen.append(number)
        return number

    @endpoint
    def numbers(self):
        return self.seen

def count(tally, total):
    for start in range(0, total, 500):
        numbers = range(start, min(start + 500, total))
        answers = [tally.note.call_one(number) for number in numbers]
        assert [answer.get() for answer in answers] == list(numbers)
    return tally.numbers.call_one().get() == list(range(total))

def start(**options):
    procs = attach(**options).spawn_procs()
    runners, tallies = procs.spawn("runners", Runner), procs.spawn("tallies", Tally)
    a, b = runners.slice(hosts=0), runners.slice(hosts=1)
    a.run.call_one(lambda: b.run.call_one(int).get()).get()
    return procs, runners, a, b, tallies
"""


class Cluster(Network):
    """A network with an agent on each host."""

    def __init__(self, stack, directory):
        super().__init__(stack, hosts=3)
        self.launcher = stack.enter_context(contextlib.closing(Launcher(directory)))
        self.credentials = new_credentials().save(directory / "credentials").parent
        self.agents = [
            self.launcher.agent(
                f"{host.address}:{PORT}",
                *("--credentials", self.credentials, "--bulk-port", BULK_PORT),
                inside=host,
            )
            for host in self.hosts
        ]
        self._all_addresses = [address_of(agent) for agent in self.agents]
        self.addresses = self._all_addresses[:2]

    def run(self, *sources, hosts=2):
        source, addresses = "\n".join(map(textwrap.dedent, sources)), self._all_addresses[:hosts]
        return self.launcher.script(source, self.credentials, addresses, self.controller)

    def mesh(self, *words):
        """Return what a command prints about the running script's job."""
        command = [*self.controller.enter, *MESH, *words]
        env = {**os.environ, "MESH_RUNTIME_DIR": str(self.launcher.sites()[0].parent)}
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout


@contextlib.contextmanager
def slowed(machine, rate):
    """Limit what a machine sends. The queue holds a second, and then drops packets."""
    tc = [*machine.enter, "tc", "qdisc"]
    limit = f"add dev eth0 root tbf rate {rate} burst 8k latency 1s"
    subprocess.run([*tc, *limit.split()], check=True)
    try:
        yield
    finally:
        subprocess.run([*tc, "del", "dev", "eth0", "root"], check=True)


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    require_namespaces()
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"))


@pytest.fixture
def cluster(_cluster):
    """The agents serve one test after another, and must keep nothing of any."""
    yield _cluster
    _cluster.heal()
    for agent in _cluster.agents:
        assert agent.process.poll() is None
        assert "Traceback" not in agent.stderr
    _cluster.launcher.end_all_but(_cluster.agents)
    eventually(lambda: not any(agent.children() for agent in _cluster.agents))


@pytest.mark.procs
def test_two_ports_on_each_host_and_none_on_the_controllers_machine(cluster):
    cluster.controller.filter("tcp flags & (syn | ack) == syn counter drop")
    for host in (cluster.a, cluster.b):
        host.filter(f"tcp dport != {PORT} tcp flags & (syn | ack) == syn counter drop")
    script = cluster.run("""
        far = attach().spawn_procs({"gpus": 2}).spawn("far", Runner)
        near = this_host().spawn_procs().spawn("near", Runner)

        def visit():
            nested = this_host().spawn_procs().spawn("nested", Runner)
            peers = [far.slice(hosts=1, gpus=1), near, nested]
            return [each.run.call_one(os.readlink, "/proc/self/ns/net").get() for each in peers]

        say(*far.slice(hosts=0, gpus=0).run.call_one(visit).get())
        pause("visited")
    """)
    script.expect("visited")
    ports = [PORT] if os.environ.get("MESH_TRANSPORT") == "grpc" else [PORT, BULK_PORT]
    assert [sorted(machine.ports()) for machine in cluster.machines] == [[], ports, ports, ports]
    script.enter()
    visited = (cluster.b, cluster.controller, cluster.a)
    expected = [str(Path(f"/proc/{each.pid}/ns/net").readlink()) for each in visited]
    assert script.succeed()[0].split() == expected
    assert [machine.matched() for machine in cluster.machines] == [0, 0, 0, 0]


def test_a_message_crosses_once_for_each_host(cluster):
    script = cluster.run("""
        runners = attach().spawn_procs({"gpus": 4}).spawn("runners", Runner)
        runners.run.call(int).get()
        pause("step")
        for _ in range(256):
            assert runners.run.call(len, os.urandom(16 << 10)).get().values() == [16 << 10] * 8
        pause("step")
        runners.run.broadcast(len, os.urandom(32 << 20))
        runners.run.call(int).get()
        pause("step")
    """)
    script.expect("step")
    for step, size in (2, 4 * MIB), (3, 32 * MIB):
        before = {host: host.traffic()[0] for host in (cluster.a, cluster.b)}
        script.enter()
        script.expect("step", step)
        for host, received in before.items():
            assert size < host.traffic()[0] - received < 1.5 * size
    script.enter()
    script.succeed()


@pytest.mark.parametrize("sender", ["controller", "a"])
def test_resets_lose_repeat_and_reorder_nothing(cluster, sender):
    call = "count(*job)" if sender == "controller" else "a.run.call_one(count, *job).get()"
    script = cluster.run(
        TALLY,
        f"""
        procs, runners, a, b, tallies = start()
        job = tallies.slice(hosts=1), 100_000
        pause("ready")
        pause({call}, failures.empty())
        """,
    )
    script.expect("ready")
    ends = getattr(cluster, sender), cluster.b
    # Resets at both ends cut off calls, answers, receipts and handshakes.
    for end, other in ends, ends[::-1]:
        end.filter(
            f"ip saddr {other.address} meta l4proto tcp numgen random mod 80 0 "
            "counter reject with tcp reset"
        )
    script.enter()
    eventually(lambda: script.stdout.count("\n") > 1 or script.process.poll() is not None, 150)
    resets = [end.matched() for end in ends]
    print("resets:", resets)
    cluster.heal()
    script.enter()
    assert script.succeed() == ["ready", "True True"]
    assert min(resets) >= 3


def test_a_live_host_that_refuses_ends_its_procs_before_a_spare_starts_them(cluster):
    script = cluster.run("""
        procs = attach(spares=1, lease=3600).spawn_procs(restart=mesh_client.Restart())
        runner = procs.spawn("runner", Runner)
        old = runner.run.call_one(os.getpid).get()
        pause("ready")
        while not runner.run.call_one(int).exception():
            pass
        say(runner.run.call_one(os.path.exists, f"/proc/{old}").get())
    """)
    script.expect("ready")
    cluster.a.filter(f"tcp dport {PORT} counter reject with tcp reset")
    script.enter()
    eventually(lambda: "refused" in cluster.mesh("status"))
    assert script.stdout.split() == ["ready"]
    cluster.heal()
    assert (script.wait(), script.stdout.split()) == (0, ["ready", "False"])


def test_ranks_leave_a_silent_host_which_is_a_spare_once_it_is_back(cluster):
    script = cluster.run("""
        procs = attach(spares=1, lease=8).spawn_procs(restart=mesh_client.Restart())
        runner = procs.spawn("runner", Runner)
        pause(runner.run.call_one(os.getpid).get(), "ready")
        runner.run.call_one(int).exception()  # It waits until the host is given up.
        pause(runner.run.call_one(os.readlink, "/proc/self/ns/net").get(), "moved")
    """)
    script.expect("ready")
    cluster.cut(cluster.a, cluster.controller, cluster.b)
    script.enter()
    script.expect("moved")
    old, _, network, _ = script.stdout.split()
    assert network == str(Path(f"/proc/{cluster.b.pid}/ns/net").readlink())
    eventually(lambda: not is_alive(int(old)))
    cluster.heal()
    eventually(lambda: f"{cluster.addresses[0]} is a spare" in cluster.mesh("events"))
    script.enter()
    assert script.wait() == 0


def test_calls_wait_out_a_partition_shorter_than_the_lease(cluster):
    script = cluster.run(
        TALLY,
        """
        procs, runners, a, b, tallies = start()
        other = procs.spawn("other", Tally).slice(hosts=1)
        other.numbers.call_one().get()
        pause("ready")
        relayed = a.run.call_one(count, other, 1000)
        say(count(tallies.slice(hosts=1), 1000), relayed.get(), failures.empty())
        """,
    )
    script.expect("ready")
    cluster.cut(cluster.b, cluster.controller, cluster.a)
    cluster.b.filter("tcp flags & (syn | ack) == syn counter drop", "iif eth0 drop")
    script.enter()
    eventually(lambda: cluster.b.matched() >= 3)  # Each of the three links is dialling again.
    assert script.stdout == "ready\n"
    cluster.heal()
    assert script.succeed() == ["ready", "True True True"]


def test_past_the_lease_the_host_is_named_emptied_and_refilled(cluster):
    script = cluster.run(
        TALLY,
        """
        procs, runners, a, b, tallies = start(lease=4)
        pause(*runners.run.call(os.getpid).get().values(), "ready")
        try:
            b.run.call_one(int).get()
        except mesh_client.SupervisionError as error:
            say(repr(str(error)))
        failure = failures.get()
        say(failure.ranks, repr(failure.report()))
        pause("lost")
        procs.respawn().get()
        say(*runners.run.call(os.getpid).get().values())
        say(a.run.call_one(count, tallies.slice(hosts=1), 10).get())
        """,
    )
    script.expect("ready")
    kept, lost = map(int, script.stdout.split()[:2])
    cluster.cut(cluster.b, cluster.controller, cluster.a)
    script.enter()
    script.expect("\nlost")
    eventually(lambda: not is_alive(lost))
    cluster.heal()

    next_job = cluster.run(
        "say(attach().spawn_procs().spawn('r', Runner).run.call(int).get().values())"
    )
    assert next_job.succeed() == ["[0, 0]"]

    script.enter()
    _, error, failure, _, pids, counted = script.succeed()
    for report in (error, failure):
        assert cluster.addresses[1] in report and cluster.addresses[0] not in report
    assert failure.startswith("[1] ")
    first, second = map(int, pids.split())
    assert (first, counted) == (kept, "True") and second != lost


def test_a_partition_between_two_hosts_costs_one_of_them(cluster):
    script = cluster.run(
        TALLY,
        """
        procs, runners, a, b, tallies = start(lease=4)
        def reach_b():
            try:
                return b.run.call_one(str, "reached").get()
            except mesh_client.SupervisionError:
                return "failed"

        pause("ready")
        try:
            say(a.run.call_one(reach_b).get())
        except mesh_client.SupervisionError:
            say("failed")
        failure = failures.get()
        [rank] = failure.ranks
        say(repr(failure.report()))
        pause(runners.slice(hosts=1 - rank).run.call_one(str, "survived").get())
        procs.respawn().get()
        say(a.run.call_one(reach_b).get())
        """,
    )
    script.expect("ready")
    cluster.cut(cluster.a, cluster.b)
    script.enter()
    script.expect("survived")
    cluster.heal()
    script.enter()
    _, during, report, _, after = script.succeed()
    assert (during, after) == ("failed", "reached")
    assert all(address in report for address in cluster.addresses)


def test_a_host_that_is_cut_off_from_the_others_is_lost_alone(cluster):
    """Its one link is to a healthy host, which it blames and which never sees it dial."""
    script = cluster.run(
        """
        runners = attach(lease=4).spawn_procs().spawn("runners", Runner).get()
        pause("ready")
        runners.slice(hosts=0).run.broadcast(lambda: runners.slice(hosts=1).run.broadcast(int))
        say(failures.get().ranks)
        say(runners.slice(hosts=slice(1, 3)).run.call(int).get().values(), failures.empty())
        """,
        hosts=3,
    )
    script.expect("ready")
    cluster.cut(*cluster.hosts)
    script.enter()
    assert script.succeed() == ["ready", "[0]", "[0, 0] True"]


@pytest.mark.parametrize(
    ("sender", "send"),
    [
        ("controller", "b.run.call_one(len, bytes(SIZE)).get()"),
        ("b", "len(b.run.call_one(bytes, SIZE).get())"),
    ],
)
def test_a_message_that_takes_longer_than_the_lease_loses_nobody(cluster, sender, send):
    script = cluster.run(
        TALLY,
        f"""
        SIZE = 1_000_000  # It takes 8 s. The lease outlasts a lost packet's retry behind the queue.
        procs, runners, a, b, tallies = start(lease=4)
        pause("ready")
        say({send}, failures.empty())
        """,
    )
    script.expect("ready")
    with slowed(getattr(cluster, sender), "1mbit"):
        script.enter()
        assert script.succeed() == ["ready", "1000000 True"]


def test_a_slow_connection_is_kept_while_no_new_one_can_be_made(cluster):
    script = cluster.run(
        TALLY,
        """
        procs, runners, a, b, tallies = start()
        pause("ready")
        pause(b.run.call_one(int).get(), failures.empty())
        """,
    )
    script.expect("ready")
    no_new_ones = "tcp flags & (syn | ack) == syn counter drop"
    cluster.b.filter(no_new_ones, "iif eth0 drop")
    eventually(lambda: cluster.b.matched() >= 3)  # The others have noticed the silence.
    cluster.b.filter(no_new_ones)
    script.enter()
    script.expect("0 True")
    cluster.heal()
    script.enter()
    assert script.succeed() == ["ready", "0 True"]


def test_an_agent_keeps_no_connection_of_a_job_that_ended_during_a_partition(cluster):
    def connections():
        table = [*cluster.b.enter, "ss", "--no-header", "--tcp", "--processes"]
        return subprocess.check_output(table, text=True).count("users:")

    script = cluster.run(TALLY, "start(lease=4)\npause('ready')")
    script.expect("ready")
    assert connections()
    cluster.cut(cluster.b, cluster.controller, cluster.a)
    script.process.kill()
    eventually(lambda: not connections())


def test_a_wildcard_is_refused_if_its_port_is_taken_for_ipv6_only(cluster):
    first = cluster.launcher.agent("[::1]:7778", inside=cluster.a)
    address_of(first)
    second = cluster.launcher.agent(
        "*:7778", "--credentials", cluster.credentials, inside=cluster.a
    )
    assert second.wait() == 1 and "the port is in use" in second.stderr


def test_holding_the_gil_past_the_lease_loses_nobody(cluster):
    script = cluster.run(
        TALLY,
        """
        procs, runners, a, b, tallies = start(lease=4)
        def hold_the_gil():
            return ctypes.PyDLL(None).sleep(8)

        held = runners.run.call(hold_the_gil)
        say(hold_the_gil(), held.get().values())
        say(a.run.call_one(count, tallies.slice(hosts=1), 10).get(), failures.empty())
        """,
    )
    assert script.succeed() == ["0 [0, 0]", "True True"]


def test_the_ddp_example_trains_across_two_hosts(cluster, tmp_path):
    (tmp_path / "verse.txt").write_text("The bear walks over the bridge.\n" * 20)
    options = ["--text", tmp_path / "verse.txt", "--ranks", 1, "--steps", 20]
    hosts = ["--hosts", *cluster.addresses, "--credentials", cluster.credentials]
    before = cluster.a.traffic()[1]
    run = cluster.launcher.start([sys.executable, EXAMPLE, *options, *hosts], cluster.controller)
    assert run.wait(2 * WAIT) == 0, run.stderr
    first, last = map(float, re.search(r"from (\d+\.\d+) to (\d+\.\d+)", run.stdout).groups())
    assert last < first / 2
    assert "all 2 ranks agree" in run.stdout
    assert cluster.a.traffic()[1] - before > 10 * MIB  # The gradients of every step.


def test_the_debugging_example_is_stepped_through_from_another_host(cluster):
    credentials = ["--credentials", cluster.credentials]
    example = [sys.executable, DEBUGGING_EXAMPLE, "--hosts", cluster.addresses[0], *credentials]
    run = cluster.launcher.start(example, cluster.controller)

    def debug(*lines):
        command = [*MESH, "debug", "--address", cluster.addresses[0], *credentials]
        console = cluster.launcher.start(command, cluster.b)
        console.enter("\n".join([*lines, "quit"]))
        return "\n".join(console.succeed())

    eventually(lambda: "to attach, run" in run.stderr)
    eventually(lambda: debug("list").count("Scorer.mean") == 4)
    steps = ["attach scorers 2", "next", "batch.append(1.0)", "detach"]
    shown = debug("cast scorers ranks(:) p len(batch)", *steps, "continue")
    for text in ("ranks 0-1, 3: 4", "rank 2: 0", "-> return total / len(batch)", "Resumed 4"):
        assert text in shown
    assert (run.wait(), run.stdout) == (0, "means: [6.0, 7.0, 0.0, 9.0]\n")


def test_commands_through_an_agent_end_when_the_script_is_killed(cluster):
    script = cluster.run("""
        runner = attach(lease=4).spawn_procs().spawn("runners", Runner).slice(hosts=0)
        runner.run.call_one(say, "hello").get()
        pause("ready")
    """)
    script.expect("ready")

    def mesh(*words):
        return cluster.launcher.start([*MESH, *words, "--address", cluster.addresses[0]], cluster.b)

    stranger = mesh("status")
    logs, events = (
        mesh(name, "-f", "--credentials", cluster.credentials) for name in ("logs", "events")
    )
    assert stranger.wait() == 1 and "needs --credentials" in stranger.stderr
    logs.expect("hello")
    events.expect("runners")
    script.process.kill()
    for command in (logs, events):
        assert command.wait() == 1 and "the job has ended" in command.stderr


def test_gloo_gets_the_interface_to_the_other_hosts_unless_it_has_one(cluster):
    script = cluster.run("""
        from mesh_client.spmd import setup_torch_elastic_env
        procs, name = attach().spawn_procs({"gpus": 2}), "GLOO_SOCKET_IFNAME"
        runners = procs.spawn("runners", Runner)
        setup_torch_elastic_env(procs.slice(hosts=0))
        say(*runners.run.call(os.getenv, name).get().values())
        runners.slice(hosts=1, gpus=1).run.call(lambda: os.environ.update({name: "ib0"})).get()
        setup_torch_elastic_env(procs.flatten("rank"))
        say(*runners.run.call(os.getenv, name).get().values())
    """)
    assert script.succeed() == ["None None None None", "eth0 eth0 eth0 ib0"]
