"""Buffers between hosts with TLS, on a network that resets connections and blocks ports."""

import contextlib
import os

import pytest

from cluster.test_network import BULK_PORT, Cluster
from support import eventually
from support.network import require_namespaces

pytestmark = pytest.mark.procs

NETWORK = "grpc" if os.environ.get("MESH_TRANSPORT") == "grpc" else "tcp"
START = """
import random
from mesh_client.rdma import RDMABuffer

def noise(seed):
    return random.Random(seed).randbytes(6 << 20)

def turn(buffer, number):
    buffer.write_from(noise(number), timeout=150).get()
    buffer.read_into(found := bytearray(buffer.size()), timeout=150).get()
    return found == noise(number)

runners = attach(lease=150).spawn_procs().spawn("runners", Runner)
a, b = (runners.slice(hosts=host).run.call_one for host in range(2))
buffer = b(lambda: RDMABuffer(bytearray(noise(-1)))).get()
"""


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    require_namespaces()
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("cluster"))


@pytest.fixture
def cluster(_cluster):
    yield _cluster
    _cluster.heal()
    assert not any("Traceback" in agent.stderr for agent in _cluster.agents)
    _cluster.launcher.end_all_but(_cluster.agents)


@pytest.mark.parametrize("operation", ["write_from", "read_into"])
def test_a_transfer_goes_on_after_its_connections_are_reset(cluster, operation):
    script = cluster.run(
        START,
        f"""
        def move():
            data = bytearray(noise(1))
            buffer.{operation}(data, timeout=150).get()
            buffer.read_into(found := bytearray(len(data))).get()
            return found == data == noise({1 if operation == "write_from" else 0})

        pause(a(turn, buffer, 0).get(), a(lambda: buffer.backend).get())
        say(a(move).get())
        """,
    )
    script.expect(f"True {NETWORK}")
    receiver, sender = (cluster.b, cluster.a)[:: 1 if operation == "write_from" else -1]
    # The first acknowledgements get through, so the resets come in the middle of the bytes.
    # A SYN gets through too, since a port that refuses for long enough loses its host.
    sender.filter(
        f"ip saddr {receiver.address} tcp flags & (syn | rst) == 0 quota over 1 kbytes "
        "counter reject with tcp reset"
    )
    script.enter()
    eventually(sender.matched)
    cluster.heal()
    assert script.succeed()[-1] == "True"


def test_a_blocked_bulk_port_leaves_grpc(cluster):
    cluster.b.filter(f"tcp dport {BULK_PORT} reject with tcp reset")
    script = cluster.run(START, "say(a(turn, buffer, 0).get(), a(lambda: buffer.backend).get())")
    assert (script.wait(), script.stdout) == (0, "True grpc\n"), script.stderr
