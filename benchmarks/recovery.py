"""How soon training goes on after the loss of a host, and what it costs to be ready for that."""

import contextlib
import os
import signal
import statistics
import time

from benchmarks.job import Job, check
from benchmarks.timing import seconds

WARM_UP_STEPS = 4
PUBLISH_STEPS, PUBLISH_TURNS, PUBLISH_SECONDS = 3, 8, 20.0


def kill_to_step(job: Job, size: str) -> float:
    """From SIGKILL of the last rank's host until a step has finished again.

    If the run went back, it must repeat the loss that it had given for that step.
    """
    run = job.training(size)
    losses: dict[int, float] = {}
    while WARM_UP_STEPS not in losses:
        losses.update([run.step()])
    victims, start = run.last_host(), time.perf_counter()
    for pid in victims:
        with contextlib.suppress(ProcessLookupError):  # It has died with its parent.
            os.kill(pid, signal.SIGKILL)
    step, loss = run.step()
    elapsed = time.perf_counter() - start
    check(1 < step <= WARM_UP_STEPS + 1, True)
    check(loss, losses.get(step, loss))
    return elapsed


def publishing_step(job: Job, size: str) -> float:
    """The time of steps that each publish the state, as a multiple of steps that do not.

    The two take turns. A turn ends only when its copies have reached the other host.
    """
    run = job.training(size)

    def turn(publish: bool) -> None:
        steps = [run.step(publish=publish)[0] for _ in range(PUBLISH_STEPS)]
        while publish and run.store.latest().get() != steps[-1]:
            time.sleep(0.001)

    turn(True)
    ratios: list[float] = []
    deadline = time.monotonic() + PUBLISH_SECONDS
    while len(ratios) < PUBLISH_TURNS and time.monotonic() < deadline:
        ratios.append(seconds(turn, True) / seconds(turn, False))
    return statistics.median(ratios)
