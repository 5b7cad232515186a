"""What a job's history holds, in memory and indexed for the page."""

import collections

from mesh_api.v1.history_pb2 import ActorSample, RecordedJob, RecordedProc
from mesh_client.dashboard.activity import Activity, Period
from mesh_client.doctor import Case, examine
from mesh_server.history.reader import History
from mesh_server.model.ids import GATEWAY, ProcId
from mesh_server.model.wire import shape_from_proto

_MOST_SAMPLES = 2000


class Recording:
    """One job, as of the last `refresh`. Not thread-safe."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.job = RecordedJob()
        self.activity = Activity()
        self.refresh()

    def refresh(self) -> None:
        """Read what the job has written since the last time, if anything."""
        if self.history.job() == self.job:
            return
        case = Case.of(self.history)
        self.findings, self.events, self.code = examine(case), case.events, case.code
        self.meshes = {mesh.id: mesh for mesh in case.meshes if mesh.id != GATEWAY.mesh}
        self.shapes = {id: shape_from_proto(mesh.shape) for id, mesh in self.meshes.items()}
        self.host_names = {host.id: host.name for host in case.hosts}
        self._index(case)
        self._add_activity(case)
        self.job = case.job

    def generations(self, mesh: int, rank: int) -> list[RecordedProc]:
        """Return the procs that have had a rank, oldest first."""
        return self._generations.get((mesh, rank), [])

    def proc(self, mesh: int, rank: int) -> RecordedProc:
        """Return the latest proc of a rank, or an empty record if it has had none."""
        return next(reversed(self.generations(mesh, rank)), RecordedProc())

    def actors(self, proc: RecordedProc) -> list[ActorSample]:
        """Return the latest sample of each actor that a proc has had."""
        return self._actors.get(ProcId.from_proto(proc.id), [])

    def _index(self, case: Case) -> None:
        self._generations: dict[tuple[int, int], list[RecordedProc]] = collections.defaultdict(list)
        self._actors: dict[ProcId, list[ActorSample]] = collections.defaultdict(list)
        for proc in case.procs:
            self._generations[proc.id.mesh, proc.id.rank].append(proc)
        for actor in case.actors:
            if actor.mesh in self.meshes:
                self._actors[ProcId.from_proto(actor.proc)].append(actor)

    def _add_activity(self, case: Case) -> None:
        if self.activity.samples > _MOST_SAMPLES:  # Start again from those that the history kept.
            self.activity = Activity()
        for sample in case.samples:
            if sample.time > self.activity.until:
                self.activity.add_sample(sample, self.meshes)
        # An actor that has ended may have had calls since the last sample that it is in.
        for proc in case.procs:
            for actor in self.actors(proc):
                mesh = self.meshes[actor.mesh]
                if end := min(filter(None, (mesh.ended, proc.ended)), default=0):
                    # Rounded, so that ranks which end together share a period.
                    self.activity.add_actor(actor, Period(mesh.created, round(end, 1)))
