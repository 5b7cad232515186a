"""A host agent's answers to probes. The looking is done on a thread, so the loop never waits."""

import asyncio
import importlib
from collections.abc import Callable, Mapping

from mesh_api.v1.inspection_pb2 import Finding, Probe, ProcessFinding
from mesh_server.model.ids import ProcId
from mesh_server.transport.tasks import Tasks


class Prober:
    """Made and used on the host agent's loop."""

    def __init__(self, report: Callable[[Finding], object]) -> None:
        self._report = report
        self._tasks = Tasks()

    def answer(self, probe: Probe, pids: Mapping[ProcId, int]) -> None:
        """Report a finding soon. Only the processes in `pids` are ever looked at."""
        self._tasks.start(self._answer(probe, sorted(set(probe.pids) & set(pids.values()))))

    async def _answer(self, probe: Probe, pids: list[int]) -> None:
        processes = await asyncio.to_thread(_look, pids, probe.stacks)
        self._report(Finding(probe=probe.id, processes=processes))


def _look(pids: list[int], stacks: bool) -> list[ProcessFinding]:
    outside = importlib.import_module(
        "mesh_server.host.processes.stats"
    )  # psutil would slow every start.
    found: list[ProcessFinding] = outside.take_stacks(pids) if stacks else outside.measure(pids)
    return found
