"""Measures a host's procs from outside, or takes their stacks, when the coordinator asks."""

import asyncio
import importlib
import logging
from collections.abc import Callable, Mapping

from mesh_api.v1.inspection_pb2 import Finding, Probe, ProcessFinding
from mesh_server.model.ids import ProcId
from mesh_server.transport.tasks import ErrorHandler, Tasks

_log = logging.getLogger("actormesh")


class Prober:
    """Runs each probe on a thread, so that the host agent's loop never waits for one."""

    def __init__(self, report: Callable[[Finding], object], on_error: ErrorHandler) -> None:
        self._report = report
        self._tasks = Tasks(on_error)

    def start(self, probe: Probe, pids: Mapping[ProcId, int]) -> None:
        """Report a finding soon. Only the processes in `pids` are ever looked at."""
        self._tasks.start(self._run(probe, sorted(set(probe.pids) & set(pids.values()))))

    async def _run(self, probe: Probe, pids: list[int]) -> None:
        processes = []
        try:
            processes = await asyncio.to_thread(_inspect, pids, probe.stacks)
        except (OSError, RuntimeError) as error:  # This process is out of descriptors or threads.
            _log.warning("the procs of this host cannot be inspected", exc_info=error)
        self._report(Finding(probe=probe.id, processes=processes))


def _inspect(pids: list[int], stacks: bool) -> list[ProcessFinding]:
    # Imported only here, because psutil would slow every start.
    stats = importlib.import_module("mesh_server.host.processes.stats")
    found: list[ProcessFinding] = stats.take_stacks(pids) if stacks else stats.measure(pids)
    return found
