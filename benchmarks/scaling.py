"""Measures how time and memory grow with the work, and prints a Markdown table of medians.

Each case runs at two sizes, interleaved in one run. A growth of no more than the ratio of the sizes
is linear or better.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from tabulate import tabulate

import mesh_client
from mesh_client import Actor, HostMesh, MeshFailure, ProcMesh, endpoint, this_host
from mesh_server.transport.bulk import segments
from mesh_server.transport.bulk.memory import create_memfd

_MB = 1 << 20
_CALLS = 20
_BLOCK = 25
_WAIT = 600
_NOISE = 2 * _MB


class Cost(NamedTuple):
    """Seconds on the clock, CPU seconds of all the job's processes, and bytes."""

    wall: float
    cpu: float
    memory: int


Costs = dict[str, Cost]


class Idler(Actor):
    """Needs no import, so that its start costs only what the runtime does."""

    @endpoint
    def pid(self) -> int:
        return os.getpid()


class Worker(Actor):
    """Reads each page of what it is given, since a mapping that nobody reads costs nothing."""

    @endpoint
    def keep(self, size: int) -> None:
        self._kept = _tensor(size)

    @endpoint
    def give(self) -> object:
        return self._kept

    @endpoint
    def take(self, tensor: np.ndarray) -> int:
        return _read(tensor)

    @endpoint
    def take_from(self, other: "Worker") -> int:
        return _read(other.give.call_one().get(_WAIT))


class Holder(Worker):
    """Is given its tensor as a constructor's argument."""

    def __init__(self, tensor: np.ndarray) -> None:
        _read(tensor)


def _tensor(size: int) -> np.ndarray:
    return np.ones(size, np.uint8)


def _read(tensor: np.ndarray) -> int:
    return int(tensor[::4096].sum())


def _cpu_seconds(pid: int) -> float:
    """Return what a process has used, to the nanosecond, with the children that it has reaped."""
    times = psutil.Process(pid).cpu_times()
    clock = (~pid << 3) | 2  # As `clock_getcpuclockid` makes it.
    return time.clock_gettime(clock) + times.children_user + times.children_system


def _peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def _family() -> list[int]:
    return [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]


@contextlib.contextmanager
def _measured(costs: Costs, case: str) -> Iterator[None]:
    """Memory is the rise of each old process's peak RSS, plus the PSS of each new one."""
    peaks = {}
    for pid in _family():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Makes the peak what it is now.
        peaks[pid] = _peak_bytes(pid)
    cpu = sum(map(_cpu_seconds, peaks))
    start = time.perf_counter()
    yield
    wall, measuring = time.perf_counter() - start, time.thread_time()
    family = _family()
    others = sum(map(_cpu_seconds, family[1:]))
    cpu = others + _cpu_seconds(os.getpid()) - (time.thread_time() - measuring) - cpu
    memory = sum(
        _peak_bytes(pid) - peaks[pid]
        if pid in peaks
        else psutil.Process(pid).memory_full_info().pss
        for pid in family
    )
    costs[case] = Cost(wall, cpu, memory)


def _procs_costs(count: int) -> Costs:
    costs: Costs = {}
    dead: set[int] = set()
    all_dead = threading.Event()

    def on_failure(failure: MeshFailure) -> bool:
        dead.update(failure.ranks)
        if len(dead) == count:
            all_dead.set()
        return True

    def start() -> tuple[ProcMesh, Idler, list[int]]:
        procs = this_host().spawn_procs({"procs": count}, on_failure=on_failure)
        workers = procs.spawn("workers", Idler)
        return procs, workers, list(workers.pid.call().get(_WAIT).values())

    this_host().spawn_procs().spawn("warm", Idler).pid.call().get(_WAIT)
    with _measured(costs, "start, to the first reply"):
        procs, workers, _ = start()
    with _measured(costs, f"{_CALLS} calls on the mesh"):
        for _ in range(_CALLS):
            workers.pid.call().get(_WAIT)
    blocks = [workers.slice(procs=slice(at, at + _BLOCK)) for at in range(0, count, _BLOCK)]
    with _measured(costs, f"those calls, on {_BLOCK} procs at a time"):
        for block in blocks * _CALLS:
            block.pid.call().get(_WAIT)
    with _measured(costs, "stop"):
        procs.stop().get(_WAIT)
    _, _, pids = start()
    with _measured(costs, "SIGKILL to all, to the last report"):
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        if not all_dead.wait(_WAIT):
            raise TimeoutError(f"only {len(dead)} of {count} deaths were reported")
    return costs


@contextlib.contextmanager
def _two_hosts() -> Iterator[HostMesh]:
    command = [sys.executable, "-m", "mesh_client.cli", "host"]
    command += ["--listen", "127.0.0.1:0", "--until-eof"]
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        agents = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(2)]
        addresses = [agent.stdout.readline().split()[-1] for agent in agents]
        hosts = mesh_client.attach_to_workers(workers=addresses).get(_WAIT)
        yield hosts
        hosts.shutdown().get(_WAIT)


def _filled_memfd(tensor: np.ndarray) -> int:
    memfd = create_memfd()
    with open(memfd, "wb", closefd=False) as file:
        file.write(tensor.data)
    return memfd


def _transfer(costs: Costs, case: str, size: int) -> contextlib.AbstractContextManager[None]:
    """A virtual machine's host takes back pages that stay free, and is slow to return them. A small
    case would find recently freed ones and a large one would not, so both are given some."""
    os.close(_filled_memfd(_tensor(3 * size)))
    return _measured(costs, case)


def _tensor_costs(megabytes: int) -> Costs:
    """Each case is a first transfer, so it pays for its shared memory."""
    costs: Costs = {}
    size = megabytes * _MB
    tensor = _tensor(size)
    segments.trim(0)  # The script's pool outlasts a job.
    with _transfer(costs, "a plain write to new shared memory", size):
        os.close(_filled_memfd(tensor))
    with this_host().spawn_procs() as procs:
        worker = procs.spawn("worker", Worker)
        worker.keep.call_one(size).get(_WAIT)
        # First, since its block stays in use, and the next case would reuse a free one.
        with _transfer(costs, "as a constructor's argument", size):
            procs.spawn("holder", Holder, tensor).initialized.get(_WAIT)
        with _transfer(costs, "as an argument", size):
            worker.take.call_one(tensor).get(_WAIT)
        with _transfer(costs, "as a result", size):
            _read(worker.give.call_one().get(_WAIT))
    del tensor
    with _two_hosts() as hosts:
        workers = hosts.spawn_procs().spawn("workers", Worker)
        giver, taker = workers.slice(hosts=0), workers.slice(hosts=1)
        giver.keep.call_one(1).get(_WAIT)
        taker.take_from.call_one(giver).get(_WAIT)
        giver.keep.call_one(size).get(_WAIT)
        with _transfer(costs, "between two host agents", size):
            taker.take_from.call_one(giver).get(_WAIT)
    return costs


def _cells(small: list[Cost], large: list[Cost]) -> list[str]:
    low, high = (Cost(*map(statistics.median, zip(*runs, strict=True))) for runs in (small, large))
    memory = f"{low.memory / _MB:,.0f} → {high.memory / _MB:,.0f}"
    return [
        f"{low.wall * 1e3:,.0f} → {high.wall * 1e3:,.0f}",
        f"{high.wall / low.wall:.1f}x",
        f"{high.cpu / low.cpu:.1f}x",
        memory,
        f"{high.memory / low.memory:.1f}x" if low.memory >= _NOISE else "",
    ]


def _table(unit: str, sizes: list[int], rounds: int) -> str:
    measure = _procs_costs if unit == "procs" else _tensor_costs
    runs: dict[str, dict[int, list[Cost]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for index, size in enumerate(sizes):
            for case, cost in measure(size).items():
                runs[case][index].append(cost)
            mesh_client.shutdown_context().get(_WAIT)
    title = f"{sizes[0]} → {sizes[1]} {unit}"
    headers = [title, "ms", "growth", "growth of CPU time", "MB", "growth"]
    rows = [[case, *_cells(*by_size.values())] for case, by_size in runs.items()]
    return tabulate(rows, headers, "github", disable_numparse=True)


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def main() -> None:
    """Print the table for procs, and the table for a tensor."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    pair = {"type": _count, "nargs": 2, "metavar": ("SMALL", "LARGE")}
    parser.add_argument("--procs", default=[25, 250], help="default: 25 250", **pair)
    parser.add_argument("--megabytes", default=[64, 640], help="default: 64 640", **pair)
    parser.add_argument("--rounds", type=_count, default=3, help="default: 3")
    options = parser.parse_args()
    print(_table("procs", options.procs, options.rounds), end="\n\n", flush=True)
    print(_table("MB", options.megabytes, options.rounds))


if __name__ == "__main__":
    main()
