from collections.abc import Callable, Mapping

from mesh_api.v1.inspection_pb2 import Finding, Probe
from mesh_server.model.ids import ProcId


class Prober:
    def __init__(self, report: Callable[[Finding], object]) -> None:
        self._report = report

    def answer(self, probe: Probe, pids: Mapping[ProcId, int]) -> None:
        pass
