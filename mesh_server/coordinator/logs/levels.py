"""Sets the level of Python's `logging` in a mesh's procs, and in their replacements."""

import itertools
from functools import partial

from mesh_api.v1.agent_pb2 import ProcCommand
from mesh_api.v1.logs_pb2 import ConfirmRequest, LogSetting
from mesh_server.coordinator.condition import Condition
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state.records import Phase, ProcMeshRecord, ProcRecord
from mesh_server.model.ids import ProcId
from mesh_server.model.log_level import LEVEL_VARIABLE

_RECHECK_SECONDS = 0.25  # A proc that is never placed fails without any event of its own.


class LogLevels:
    """Tracks each mesh's log setting, and the latest version that each proc has confirmed."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._versions = itertools.count(1)
        self._settings: dict[int, LogSetting] = {}
        self._not_yet_connected: set[ProcId] = set()
        """Procs that had not connected when their mesh's level changed. They are told later."""
        self._confirmed: dict[ProcId, int] = {}
        self._changed = Condition()
        job.observers["hello"].append(self._on_hello)
        job.observers["gone"].append(self._on_gone)

    async def change(self, mesh: ProcMeshRecord, level: int) -> None:
        """Set a mesh's level, and wait until each of its procs has applied it or is ending."""
        if mesh.id not in self._settings:
            mesh.on_ended.append(partial(self._settings.pop, mesh.id))
        self._settings[mesh.id] = setting = LogSetting(level=level, version=next(self._versions))
        self._set_in_environment(mesh)
        behind = list(mesh.members.values())
        listening = [proc for proc in behind if proc.pid and proc.phase < Phase.GONE]
        self._not_yet_connected.update(proc.id for proc in behind if proc.can_fail and not proc.pid)
        self._job.tell(listening, ProcCommand(log_setting=setting))

        def has_applied(proc: ProcRecord) -> bool:
            return not proc.can_fail or self._confirmed.get(proc.id, 0) >= setting.version

        for proc in behind:
            while not await self._changed.wait_for(partial(has_applied, proc), _RECHECK_SECONDS):
                pass

    def confirm(self, request: ConfirmRequest) -> None:
        """Record a proc's confirmation."""
        proc_id = ProcId.from_proto(request.proc)
        if any(proc_id in host.procs for host in self._job.hosts.values()):
            self._confirmed[proc_id] = max(request.version, self._confirmed.get(proc_id, 0))
            self._changed.notify_all()

    def _on_hello(self, proc: ProcRecord, _: object) -> None:
        if proc.id in self._not_yet_connected:
            self._not_yet_connected.remove(proc.id)
            self._set_in_environment(proc.mesh)  # It may have been placed since.
            self._job.tell([proc], ProcCommand(log_setting=self._settings[proc.mesh.id]))

    def _on_gone(self, proc: ProcRecord, _: None) -> None:
        self._not_yet_connected.discard(proc.id)
        self._confirmed.pop(proc.id, None)

    def _set_in_environment(self, mesh: ProcMeshRecord) -> None:
        """Put the level in the environment of later procs, so that it holds in their bootstrap."""
        level = str(self._settings[mesh.id].level)
        programs = mesh.placement.programs if mesh.placement else []
        if programs and programs[0].env.get(LEVEL_VARIABLE) != level:
            for program in programs:
                program.env[LEVEL_VARIABLE] = level
