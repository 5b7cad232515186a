"""Large messages between separate hosts, over links that are slow, filtered or cut."""

import contextlib
import os
import subprocess
import textwrap

import pytest

from mesh_server.model.limits import MIB
from mesh_server.transport.grpc.certificates import new_credentials
from support import eventually
from support.network import Launcher, Network, address_of, require_namespaces

pytestmark = pytest.mark.procs

PORT, BULK_PORT = 7777, 7800

needs_bulk = pytest.mark.skipif(
    os.environ.get("MESH_TRANSPORT") == "grpc", reason="this transport has no bulk port"
)

START = """
import zlib
DATA = os.urandom(1 << 20) * 16

class Notes(Actor):
    def __init__(self):
        self.sizes = []

    @endpoint
    def note(self, data):
        self.sizes.append(len(data))
        return self.sizes

procs = attach().spawn_procs({"gpus": 2})
runners, notes = procs.spawn("runners", Runner).get(), procs.spawn("notes", Notes).get()
runners.run.call(int).get()

def everyone_gets(data):
    return set(runners.run.call(zlib.crc32, data).get().values()) == {zlib.crc32(data)}
"""


class Cluster(Network):
    def __init__(self, stack, directory):
        super().__init__(stack, hosts=3)
        self.launcher = stack.enter_context(contextlib.closing(Launcher(directory)))
        self.credentials = new_credentials().save(directory / "credentials").parent
        self.agents = list(map(self.start_agent, self.hosts))
        self.addresses = list(map(address_of, self.agents))

    def start_agent(self, host, port=PORT, bulk_port=BULK_PORT):
        options = "--credentials", self.credentials, "--bulk-port", bulk_port
        return self.launcher.agent(f"{host.address}:{port}", *options, inside=host)

    def run(self, source, hosts=3):
        source = START + textwrap.dedent(source)
        addresses = self.addresses[:hosts]
        return self.launcher.script(source, self.credentials, addresses, self.controller)


@contextlib.contextmanager
def slowed(machine):
    """Let a machine send so slowly that 16 MB would take minutes."""
    tc = [*machine.enter, "tc", "qdisc"]
    limit = "add dev eth0 root tbf rate 500kbit burst 8k latency 4s"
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
    yield _cluster
    _cluster.heal()
    assert not [agent.stderr for agent in _cluster.agents if "Traceback" in agent.stderr]
    _cluster.launcher.end_all_but(_cluster.agents)


def wait_until_it_has_sent(machine, more):
    before = machine.traffic()[1]
    eventually(lambda: machine.traffic()[1] > before + more)


def test_a_large_message_delays_only_its_own_actor_and_a_stop_waits_for_it(cluster):
    script = cluster.run(
        """
        pause("ready")
        mine = notes.slice(gpus=0)
        mine.note.broadcast(DATA)
        after = mine.note.call_one(b"ab")
        pause("sent")
        others = runners.run.call(int).get().values(), notes.slice(gpus=1).note.call_one(b"").get()
        stop = procs.stop()
        say(*others, after.done(), stop.done(), "passed")
        say(stop.get(), after.get())
        """,
        hosts=1,
    )
    script.expect("ready")
    with slowed(cluster.controller):
        script.enter()
        wait_until_it_has_sent(cluster.controller, 30_000)
        script.enter()
        script.expect("passed")
    assert script.succeed()[2:] == ["[0, 0] [0] False False passed", f"None [{16 * MIB}, 2]"]


def test_a_release_of_the_hosts_waits_for_a_large_message(cluster):
    script = cluster.run(
        """
        from mesh_client.meshes import hosts_and_procs

        hosts_and_procs._FLUSH_SECONDS = 0.01
        pause("ready")
        reply = notes.slice(gpus=0).note.call_one(DATA)
        release = attach().stop()
        say(reply.get(), release.get())
        """,
        hosts=1,
    )
    script.expect("ready")
    with slowed(cluster.controller):
        script.enter()
        wait_until_it_has_sent(cluster.controller, 60_000)
    assert script.succeed()[1] == f"[{16 * MIB}] None"


def test_a_large_reply_delays_no_other_and_outlives_its_proc(cluster):
    script = cluster.run(
        """
        pause("ready")
        reply = runners.slice(gpus=0).run.call_one(bytes, len(DATA))
        pause("asked")
        others = notes.note.call(b"").get().values()
        stop = procs.stop()
        say(others, reply.done(), "passed")
        say(stop.get(), reply.get() == bytes(len(DATA)))
        """,
        hosts=1,
    )
    script.expect("ready")
    with slowed(cluster.a):
        script.enter()
        wait_until_it_has_sent(cluster.a, 30_000)
        script.enter()
        script.expect("passed")
        eventually(lambda: not any(each.children() for each in cluster.agents[0].children()))
    assert script.succeed()[2:] == ["[[0], [0]] False passed", "None True"]


@needs_bulk
def test_a_broadcast_leaves_its_sender_once(cluster):
    before = cluster.controller.traffic()[1]
    assert cluster.run("say(everyone_gets(DATA))").succeed() == ["True"]
    assert cluster.controller.traffic()[1] - before < 2 * 16 * MIB


@needs_bulk
def test_a_broadcast_goes_around_a_host_that_is_killed_on_the_way(cluster):
    script = cluster.run("""
        pause("ready")
        outcomes = runners.run.call_settled(zlib.crc32, DATA).get().values()
        say([each == zlib.crc32(DATA) for each in outcomes], failures.get().ranks)
    """)
    script.expect("ready")
    with slowed(cluster.controller):
        script.enter()
        wait_until_it_has_sent(cluster.b, 30_000)
        cluster.agents[1].process.kill()
    try:
        assert script.succeed()[1] == "[True, True, False, False, True, True] [2, 3]"
    finally:
        cluster.agents[1] = cluster.start_agent(cluster.b)
        address_of(cluster.agents[1])


@needs_bulk
@pytest.mark.parametrize(
    ("bulk_port", "complaint"), [(BULK_PORT, "already in use"), (65536, "from 0 to 65535")]
)
def test_an_agent_exits_if_it_cannot_have_its_bulk_port(cluster, bulk_port, complaint):
    agent = cluster.start_agent(cluster.a, PORT + 1, bulk_port)
    assert agent.wait() == 1 and complaint in agent.stderr and "Traceback" not in agent.stderr


@needs_bulk
def test_a_broadcast_gets_to_hosts_that_cannot_reach_each_other_and_loses_none(cluster):
    for host in cluster.hosts:
        others = f"iif eth0 ip saddr != {cluster.controller.address}"
        host.filter(f"{others} tcp flags & (syn | ack) == syn reject with tcp reset")
    script = cluster.run("say(everyone_gets(DATA), everyone_gets(DATA), failures.empty())")
    assert script.succeed() == ["True True True"]


@needs_bulk
@pytest.mark.parametrize(
    "verdict", ["reject with tcp reset", "drop", "meta length > 1400 reject with tcp reset"]
)
def test_a_blocked_bulk_port_is_named_once_and_grpc_is_used(cluster, verdict):
    for host in cluster.hosts:
        host.filter(f"tcp dport {BULK_PORT} {verdict}")
    script = cluster.run(
        """
        def exchange():
            replies = runners.run.call(bytes, 2 << 20).get().values()
            return replies == [bytes(2 << 20)] * 4 and everyone_gets(DATA[: 2 << 20])

        pause(exchange())
        say(exchange())
        """,
        hosts=2,
    )
    eventually(lambda: f":{BULK_PORT}: " in script.stderr)
    script.enter()
    assert (script.wait(), script.stdout) == (0, "True\nTrue\n")
    [warning] = script.complaints.splitlines()
    assert "cannot reach the bulk port" in warning
