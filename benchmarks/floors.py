"""The least that a case could cost, where that is not its own measurement on a bare adapter."""

import importlib
import os
import subprocess
import sys

from benchmarks.carriers import TENSOR_BYTES
from benchmarks.job import Job, check
from benchmarks.timing import median_seconds, seconds
from benchmarks.trees import aged_tree


def interpreter(job: Job, code: str = "pass") -> float:
    """A new Python process that runs `code` and ends."""
    return seconds(subprocess.check_call, [sys.executable, "-c", f"{code}; import os; os._exit(0)"])


def memcpy(job: Job, size: int = TENSOR_BYTES) -> float:
    """One thread's copy between warm pages."""
    source, target = (memoryview(bytearray(fill) * size) for fill in (b"\1", b"\2"))

    def copy(_: int) -> None:
        target[:] = source

    return median_seconds(copy, warm_ups=1, at_least=3)


def awaited_calls(job: Job, at_once: int) -> float:
    """Calls from one bare event loop to another."""
    return Job("bare_async").time_awaited_calls(at_once)


def bytes_round_trip(job: Job, size: int) -> float:
    """`size` bytes to a bare fork, and back."""
    worker, data = job.workers(1), bytes(size)
    return median_seconds(
        lambda _: check(worker.call_one("echo", data), data), warm_ups=300, at_least=500
    )


def streams(job: Job, hosts: int, size: int = 0) -> float:
    """`size` bytes and then a call, on a bare gRPC stream to each of `hosts` processes."""
    workers = importlib.import_module("benchmarks.adapters.bare_grpc").spawn_over_tcp(hosts)

    def action(serial: int) -> None:
        if hosts == 1 and not size:
            check(workers.call_one("echo", serial), serial)
        else:
            check(workers.call("echo", serial, megabytes=size >> 20), [serial] * hosts)

    return median_seconds(action, warm_ups=1 if size else 100, at_least=3)


def eager_chain(job: Job, operators: int) -> float:
    """The operators on a local tensor."""
    torch = importlib.import_module("torch")

    def action(serial: int) -> None:
        value = torch.full((4,), float(serial))
        for _ in range(operators):
            value = value + 1
        check(value.tolist(), [serial + operators] * 4)

    return median_seconds(action, warm_ups=1, at_least=3)


def stat_tree(job: Job) -> float:
    """One `stat` of each file in the tree."""
    with aged_tree() as (source, names):
        paths = [f"{source}/{name}" for name in names]
        return median_seconds(lambda _: list(map(os.stat, paths)), warm_ups=1, at_least=15)
