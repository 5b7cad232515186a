"""One large message to many hosts, each in a network namespace of its own, over shaped links.

The trial's own namespace is the sender's machine, and holds the switch. The peers run only on
loopback, so they have no figure here.
"""

import functools
import importlib
import socket
import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.carriers import TENSOR_BYTES
from benchmarks.job import Job, check
from benchmarks.timing import seconds

HOSTS = 16
RATE = "200mbit"

_PORT = 7777
_SAMPLES = 3
_SINK = f"""
import socket
connection, room = socket.create_server(("", {_PORT})).accept()[0], bytearray({TENSOR_BYTES})
while connection.recv_into(room, 0, socket.MSG_WAITALL):
    connection.sendall(room[-1:])
"""


class _Sample(NamedTuple):
    seconds: float
    copies: float


def duration(job: Job) -> float:
    """The time until every host's worker has replied."""
    return statistics.median(each.seconds for each in _broadcasts())


def copies(job: Job) -> float:
    """The bytes that leave the sender's machine, headers included, over those of the message."""
    return max(each.copies for each in _broadcasts())


def one_copy(job: Job) -> float:
    """The same bytes to one host, on a bare socket."""
    [address] = _start_hosts(1, [sys.executable, "-c", _SINK])
    while (connection := socket.socket()).connect_ex((address, _PORT)):
        connection.close()
    data = bytearray(TENSOR_BYTES)

    def action(serial: int) -> None:
        data[-1] = serial
        connection.sendall(data)
        check(connection.recv(1), data[-1:])

    return statistics.median(seconds(action, serial) for serial in range(_SAMPLES))


@functools.cache
def _broadcasts() -> list[_Sample]:
    api: Any = importlib.import_module("mesh_client")
    numpy = importlib.import_module("numpy")

    class Reader(api.Actor):  # type: ignore[misc]
        @api.endpoint  # type: ignore[untyped-decorator]
        def read(self, array: Any) -> int:
            return int(array[::4096].sum())

    agent = [sys.executable, "-m", "mesh_client.cli", "host", "--listen", f"*:{_PORT}"]
    addresses = [f"{each}:{_PORT}" for each in _start_hosts(HOSTS, [*agent, "--insecure"])]
    hosts = api.attach_to_workers(workers=addresses, ca="trust_all_connections")
    read, samples = hosts.spawn_procs().spawn("readers", Reader).read, []
    array = numpy.ones(TENSOR_BYTES, "uint8")
    read.call(array[:1]).get()

    def action(serial: int) -> None:
        array[-4096] = 1 + serial
        check(read.call(array).get().values(), [TENSOR_BYTES // 4096 + serial] * HOSTS)

    for serial in range(_SAMPLES):
        before = _bytes_sent()
        samples.append(_Sample(seconds(action, serial), (_bytes_sent() - before) / TENSOR_BYTES))
    return samples


def _start_hosts(count: int, command: Sequence[str]) -> list[str]:
    """Run `command` on new machines, and return their addresses. The trial's end ends them."""
    _run(
        "ip link add switch up type bridge",
        "ip link add eth0 type veth peer name port0",
        "ip link set port0 master switch up",
        *_plug_in("192.0.2.1"),
        "echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore",  # Or the switch would answer for eth0.
    )
    addresses = [f"192.0.2.{2 + host}" for host in range(count)]
    for port, address in enumerate(addresses, 1):
        steps = [
            f"ip link add eth0 type veth peer name port{port} netns 1",
            "ip link set lo up",
            *_plug_in(address),
            'echo && exec "$@" >&2',
        ]
        shell = ["unshare", "--net", "sh", "-ec", "\n".join(steps), "sh", *command]
        output = subprocess.Popen(shell, stdout=subprocess.PIPE).stdout
        check(output and output.readline(), b"\n")
        _run(f"ip link set port{port} master switch up")
    return addresses


def _plug_in(address: str) -> list[str]:
    return [
        f"ip address add {address}/24 dev eth0",
        "ip link set eth0 up",
        f"tc qdisc add dev eth0 root tbf rate {RATE} burst 256k latency 100ms",
    ]


def _run(*commands: str) -> None:
    subprocess.run(["sh", "-ec", "\n".join(commands)], check=True)


def _bytes_sent() -> int:
    with open("/proc/self/net/dev") as table:
        return int(table.read().partition("eth0:")[2].split()[8])
