"""What the doctor's rules are given, and what they return."""

import collections
import functools
import linecache
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from mesh_api.v1.history_pb2 import (
    JOB_OUTCOME_RUNNING,
    ActorSample,
    ProcSample,
    RecordedHost,
    RecordedJob,
    RecordedMesh,
    RecordedProc,
    Sample,
)
from mesh_api.v1.inspection_pb2 import CONDITION_STARTING, StackFrame
from mesh_api.v1.supervision_pb2 import Event
from mesh_server.history.reader import History
from mesh_server.model.failures import name_ranks
from mesh_server.model.ids import CONTROLLER, ProcId

_LONGEST_CODE = 120


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a job."""

    kind: str
    """The rule's name, such as "hang" or "straggler"."""
    summary: str
    """What is wrong, in one line."""
    evidence: tuple[str, ...]
    """The lines that show it."""
    advice: str
    """What to do next."""
    mesh: int = 0
    """The id of the mesh that it is about. Zero for none."""
    mesh_name: str = ""
    ranks: tuple[int, ...] = ()
    """The ranks of that mesh that are at fault."""
    time: float = 0.0
    """When it happened or was last seen, in seconds since the Unix epoch."""


class Round(NamedTuple):
    """The actors of one mesh in one sample, by rank."""

    time: float
    actors: dict[int, ActorSample]


class Sighting(NamedTuple):
    """One proc in one sample."""

    sample: Sample
    proc: ProcSample
    actors: Sequence[ActorSample]

    @property
    def is_warming_up(self) -> bool:
        """Whether it is in its bootstrap, a constructor or an import."""
        if CONDITION_STARTING in (self.proc.state, *(actor.state for actor in self.actors)):
            return True
        return any(f.file.startswith("<frozen importlib") for a in self.actors for f in a.frames)


@dataclass(frozen=True)
class Case:
    """The records of one job, as `History` gives them."""

    job: RecordedJob
    hosts: Sequence[RecordedHost] = ()
    meshes: Sequence[RecordedMesh] = ()
    procs: Sequence[RecordedProc] = ()
    actors: Sequence[ActorSample] = ()
    events: Sequence[Event] = ()
    samples: Sequence[Sample] = ()
    code: Callable[[str, int], str] = lambda file, line: ""
    """Returns the text of a line of the job's source, or an empty string."""

    @classmethod
    def of(cls, history: History) -> Self:
        """Read a history. Source lines come from this machine's files, unless those are newer."""
        job = history.job()

        @functools.cache
        def code(file: str, line: int) -> str:
            if not os.path.isfile(file) or os.path.getmtime(file) > job.started:
                return ""
            linecache.checkcache(file)
            return linecache.getline(file, line).strip()[:_LONGEST_CODE]

        # The samples come first, so that the other records know of all that is in them.
        samples, events = history.samples(), [event for _, event in history.events()]
        actors, procs = history.actors(), history.procs()
        return cls(job, history.hosts(), history.meshes(), procs, actors, events, samples, code)

    @property
    def is_live(self) -> bool:
        """Whether the job still runs."""
        return self.job.outcome == JOB_OUTCOME_RUNNING

    @functools.cached_property
    def rounds(self) -> dict[int, list[Round]]:
        """For each actor mesh, the samples that it is in, oldest first."""
        rounds: dict[int, list[Round]] = collections.defaultdict(list)
        for sample in self.samples:
            by_mesh: dict[int, dict[int, ActorSample]] = collections.defaultdict(dict)
            for actor in sample.actors:
                by_mesh[actor.mesh][actor.rank] = actor
            for mesh, actors in by_mesh.items():
                rounds[mesh].append(Round(sample.time, actors))
        return dict(rounds)

    @functools.cached_property
    def sightings(self) -> dict[ProcId, list[Sighting]]:
        """For each generation of a proc, the samples that it is in, oldest first."""
        sightings = collections.defaultdict(list)
        for sample in self.samples:
            actors = collections.defaultdict(list)
            for actor in sample.actors:
                actors[ProcId.from_proto(actor.proc)].append(actor)
            for proc in sample.procs:
                key = ProcId.from_proto(proc.id)
                sightings[key].append(Sighting(sample, proc, actors[key]))
        return dict(sightings)

    @functools.cached_property
    def _mesh_names(self) -> dict[int, str]:
        return {mesh.id: mesh.name for mesh in self.meshes}

    @functools.cached_property
    def _procs(self) -> dict[ProcId, RecordedProc]:
        return {ProcId.from_proto(proc.id): proc for proc in self.procs}

    def mesh_name(self, mesh: int) -> str:
        """Return a mesh's name, or its id if its record has been dropped."""
        return self._mesh_names.get(mesh, str(mesh))

    def who(self, mesh: int, ranks: Iterable[int]) -> str:
        """Return "rank 2 of 'trainers'", or "the script"."""
        if mesh == CONTROLLER.mesh:
            return "the script"
        return f"{name_ranks(ranks)} of {self.mesh_name(mesh)!r}"

    def be(self, ranks: Sequence[object]) -> str:
        """Return "is" or "are" or, for a job that has ended, "was" or "were"."""
        return verb(ranks, "is", "are") if self.is_live else verb(ranks, "was", "were")

    def place(self, proc: ProcId) -> str:
        """Return "pid 71 on host a"."""
        record = self._procs.get(proc, RecordedProc())
        host = next((each.name for each in self.hosts if each.id == record.host), "unknown")
        return f"pid {record.pid} on host {host}"

    def line(self, frame: StackFrame) -> str:
        """Return "train.py:41, in load()", with the line's text if that is known."""
        code = self.code(frame.file, frame.line)
        return f"{frame.file}:{frame.line}, in {frame.function}()" + (f": {code}" if code else "")

    def command(self, words: str) -> str:
        """Return a `mesh` command for this job, in backticks."""
        return f"`mesh {words} --job {self.job.id}`"

    def finding(
        self,
        kind: str,
        about: tuple[int, Iterable[int]],
        time: float,
        *,
        summary: str,
        evidence: Iterable[str],
        advice: str,
    ) -> Finding:
        """Return a finding about some ranks of a mesh. Empty lines of evidence are left out."""
        mesh, ranks, lines = about[0], tuple(sorted(about[1])), tuple(filter(None, evidence))
        return Finding(kind, summary, lines, advice, mesh, self.mesh_name(mesh), ranks, time)


def calls_of(actor: ActorSample) -> int:
    """Return how many calls an actor has ended."""
    return sum(timing.calls for timing in actor.timings)


def collectives_of(actor: ActorSample) -> int:
    """Return how many collectives an actor's process has begun."""
    return sum(actor.collectives.values())


def verb(ranks: Sequence[object], one: str, several: str) -> str:
    """Return the form of a verb that agrees with the number of ranks."""
    return one if len(ranks) == 1 else several
