"""Reading a model's weights from another worker: 256 MB in 256 tensors.

An adapter `NAME` has a module `NAME_bundles`, with `pair(between_hosts, tls) -> Pair`.
"""

import importlib
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from benchmarks.job import Job, check
from benchmarks.timing import median_seconds, seconds
from benchmarks.worker import BUFFER_BYTES, new_memory

TENSORS = 256
_TURNS = 9

Action = Callable[[int], None]


class Weights:
    """A worker's tensors, in sets that are named by their count. All pages have been touched."""

    def __init__(self) -> None:
        self.sets: dict[int, dict[str, Any]] = {}

    def allocate(self, count: int) -> None:
        """Make `BUFFER_BYTES` in `count` tensors, each with its own storage."""
        torch = importlib.import_module("torch")
        self.sets[count] = {
            f"layer{at}": torch.ones(BUFFER_BYTES // count // 4) for at in range(count)
        }

    def mark(self, count: int, serial: int) -> None:
        """Set the first element of a set and its last."""
        tensors = list(self.sets[count].values())
        tensors[0][0] = tensors[-1][-1] = serial

    def marks(self, count: int) -> list[float]:
        """Return those elements."""
        tensors = list(self.sets[count].values())
        return [float(tensors[0][0]), float(tensors[-1][-1])]

    def as_arrays(self, count: int) -> dict[str, Any]:
        """Return a set as NumPy arrays, which is what Ray has in place of a bundle."""
        return {name: tensor.numpy() for name, tensor in self.sets[count].items()}

    def copy_in(self, count: int, arrays: dict[str, Any]) -> list[float]:
        """Fill a set from such arrays, and return its `marks`."""
        for name, tensor in self.sets[count].items():
            tensor.numpy()[:] = arrays[name]
        return self.marks(count)


class Pair(Protocol):
    """An owner of `Weights`, and a reader with its own."""

    def pullers(self, count: int) -> list[Callable[[], list[float]]]:
        """Allocate, and return each way by which the reader can get the set and its `marks`."""

    def mark(self, count: int, serial: int) -> None:
        """Mark the owner's set."""


_pairs: dict[tuple[bool, bool], Pair] = {}
_actions: dict[tuple[bool, bool, int], list[Action]] = {}


def read(job: Job, between_hosts: bool = False, tls: bool = False) -> float:
    """The read, in the system's quickest way. Between hosts, it must lead its trial."""
    ways = _reads(job, between_hosts, tls, TENSORS)
    return min(median_seconds(way, warm_ups=1, at_least=3) for way in ways)


def read_in_single_tensors(job: Job) -> float:
    """The read on one host, as a multiple of that of one tensor of the same size."""
    [many], [one] = _reads(job, False, False, TENSORS), _reads(job, False, False, 1)
    return _ratio(many, one)


def read_in_sockets(job: Job, tls: bool) -> float:
    """The read between hosts, as a multiple of the same bytes on a bare socket."""
    [ours] = _reads(job, True, tls, TENSORS)
    return _ratio(ours, _bare_socket(tls))


def bare_socket(job: Job, tls: bool) -> float:
    """One `sendall` in another process, and `recv_into` here, on loopback."""
    return median_seconds(_bare_socket(tls), warm_ups=1, at_least=3)


def _ratio(action: Action, floor: Action) -> float:
    """The two take turns, since the machine's speed drifts."""
    ratios = [seconds(action, turn) / seconds(floor, turn) for turn in range(1 + _TURNS)]
    return statistics.median(ratios[1:])


def _reads(job: Job, between_hosts: bool, tls: bool, count: int) -> list[Action]:
    if (place := (between_hosts, tls)) not in _pairs:
        _pairs[place] = importlib.import_module(f"{job._adapter}_bundles").pair(*place)
    pair = _pairs[place]

    def checked(pull: Callable[[], list[float]]) -> Action:
        def action(serial: int) -> None:
            pair.mark(count, serial)
            check(pull(), [serial] * 2)

        return action

    if (*place, count) not in _actions:
        _actions[*place, count] = list(map(checked, pair.pullers(count)))
    return _actions[*place, count]


def _bare_socket(tls: bool) -> Action:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        tempfile.TemporaryDirectory() as folder,
    ):
        pem = Path(folder, "key.pem")
        if tls:
            certificates = importlib.import_module("mesh_server.transport.grpc.certificates")
            made = certificates.new_credentials()
            pem.write_text(f"{made.certificate}\n{made.key}")
        port = str(listener.getsockname()[1])
        subprocess.Popen([sys.executable, "-m", __name__, port, str(pem) if tls else ""])
        connection = listener.accept()[0]
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            context.load_verify_locations(cadata=made.authority)
            connection = context.wrap_socket(connection)
    memory = new_memory()

    def action(serial: int) -> None:
        connection.sendall(bytes([serial % 256]))
        received = 0
        while received < BUFFER_BYTES:
            received += connection.recv_into(memory[received:])
        check([memory[0], memory[-1]], [serial % 256] * 2)

    return action


def _send_on_request(port: str, pem: str) -> None:
    connection, memory = socket.create_connection(("127.0.0.1", int(port))), new_memory()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if pem:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem)
        connection = context.wrap_socket(connection, server_side=True)
    while mark := connection.recv(1):
        memory[0] = memory[-1] = mark[0]
        connection.sendall(memory)


if __name__ == "__main__":
    _send_on_request(*sys.argv[1:])
