"""What the history costs: the same work in a job that records one, and in a job that does not.

As a script, this is one such job: `python -m benchmarks.history WORK`.
"""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from benchmarks.adapters import free_ports
from benchmarks.job import Job, check

PAIRS, TURNS, TURN_SECONDS = 2, 5, 1.0
WORK = {
    "round-trip": "a `call_one` round trip",
    "pipelined": "a run of pipelined calls",
    "call-8": "a `call` on 8 procs",
    "ddp": "a DDP step on 2 ranks",
}


def cost(job: Job, work: str) -> float:
    """The mean time of the work with a history, as a multiple of that without.

    The two jobs take turns, as the machine's speed drifts by more than the difference. The one that
    waits is suspended, so its sampling is not charged to the other. A turn is as long as the time
    between two samples, and a mean counts the calls that a sample has held up.
    """
    ratios = []
    for pair in range(PAIRS):
        with contextlib.ExitStack() as stack:
            settings = ("on", "off")[:: -1 if pair % 2 else 1]
            sides = {setting: stack.enter_context(_Side(work, setting)) for setting in settings}
            for _ in range(TURNS):
                times = {setting: side.take_turn() for setting, side in sides.items()}
                ratios.append(times["on"] / times["off"])
    return statistics.median(ratios)


class _Side:
    """A job in another process, which runs only during its turns."""

    def __init__(self, work: str, setting: str) -> None:
        self._script = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.history", work],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "MESH_HISTORY": setting},
            text=True,
        )
        self.take_turn()  # The warm-up.

    def __enter__(self) -> "_Side":
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGCONT)
        self._script.communicate()

    def take_turn(self) -> float:
        self._signal(signal.SIGCONT)
        print(file=self._script.stdin, flush=True)
        seconds = float(self._script.stdout.readline())
        self._signal(signal.SIGSTOP)
        return seconds

    def _signal(self, number: int) -> None:
        import psutil  # The peers import this module too, and may lack it.

        script = psutil.Process(self._script.pid)
        for process in [script, *script.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def _prepare(work: str) -> Callable[[], object]:
    job, numbers = Job("mesh"), list(range(1000))
    if work == "round-trip":
        worker = job.workers(1)
        return lambda: check(worker.call_one("echo", 1), 1)
    if work == "pipelined":
        worker = job.workers(1)
        return lambda: check(worker.pipeline("echo", numbers), numbers)
    if work == "call-8":
        workers = job.workers(8)
        return lambda: check(workers.call("echo", 1), [1] * 8)
    ranks, [port] = job.workers(2, use_torch=True), free_ports(1)
    ranks.call("join_ranks", ranks.call("pid", False), f"tcp://127.0.0.1:{port}")
    return lambda: ranks.call("train")


def main(work: str) -> None:
    """For each line of input, work for one turn, and print the mean time."""
    action = _prepare(work)
    for _ in sys.stdin:
        count, began = 0, time.perf_counter()
        while (seconds := time.perf_counter() - began) < TURN_SECONDS:
            action()
            count += 1
        print(seconds / count, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
