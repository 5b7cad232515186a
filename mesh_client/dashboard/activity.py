"""Turns a job's samples, whose counts are cumulative, into what happened between them."""

import collections
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mesh_api.v1.history_pb2 import ActorSample, EndpointTiming, ProcSample, RecordedMesh, Sample

_RECENT_SAMPLES = 10


@dataclass
class Calls:
    """Some calls of one endpoint that have ended."""

    count: int = 0
    errors: int = 0
    seconds: float = 0.0
    histogram: collections.Counter[int] = field(default_factory=collections.Counter)

    @classmethod
    def between(cls, earlier: EndpointTiming, later: EndpointTiming) -> "Calls":
        """Return the calls that ended between two samples of one actor."""
        counts = {n: count - earlier.histogram.get(n, 0) for n, count in later.histogram.items()}
        return cls(
            later.calls - earlier.calls,
            later.errors - earlier.errors,
            later.seconds - earlier.seconds,
            collections.Counter(counts),
        )

    def add(self, other: "Calls") -> None:
        """Count the other's calls too."""
        self.count += other.count
        self.errors += other.errors
        self.seconds += other.seconds
        self.histogram.update(other.histogram)


class Period(NamedTuple):
    """The time within which some calls ended."""

    start: float
    end: float


class Usage(NamedTuple):
    """What one proc used at one time. None is unknown."""

    time: float
    cpu: int | None
    memory: int | None
    gpu: int | None
    gpu_memory: int | None

    @classmethod
    def of(cls, proc: ProcSample, time: float) -> "Usage":
        """Read a proc's sample. CPU and GPU are in percent, and memory is in bytes."""
        return cls(
            round(time, 1),
            round(proc.cpu_percent) if proc.HasField("cpu_percent") else None,
            proc.memory_bytes if proc.HasField("memory_bytes") else None,
            round(proc.gpu_percent) if proc.HasField("gpu_percent") else None,
            proc.gpu_memory_bytes if proc.HasField("gpu_memory_bytes") else None,
        )


class Activity:
    """The calls, resource use and stacks in the samples that it has been given, oldest first."""

    def __init__(self) -> None:
        self.samples = 0
        self.until = 0.0
        """The time of the last sample."""
        self.calls: dict[tuple[int, str], dict[Period, Calls]] = collections.defaultdict(dict)
        """By actor mesh and endpoint, summed over the ranks."""
        self.usage: dict[tuple[int, int], list[Usage]] = collections.defaultdict(list)
        """By proc mesh and rank."""
        self.stacks: dict[tuple[int, int], tuple[float, ActorSample]] = {}
        """By actor mesh and rank: the latest sample that has a stack, with its time."""
        self._counted: dict[tuple[int, int, int], tuple[float, dict[str, EndpointTiming]]] = {}
        self._recent: dict[tuple[int, int, str], collections.deque[tuple[int, float]]] = (
            collections.defaultdict(functools.partial(collections.deque, maxlen=_RECENT_SAMPLES))
        )

    def add_sample(self, sample: Sample, meshes: Mapping[int, RecordedMesh]) -> None:
        """Take in the next sample of the job."""
        for proc in sample.procs:
            if proc.memory_bytes:  # A process that is exiting has none left.
                self.usage[proc.id.mesh, proc.id.rank].append(Usage.of(proc, sample.time))
        for actor in sample.actors:
            if mesh := meshes.get(actor.mesh):
                self.add_actor(actor, Period(max(self.until, mesh.created), sample.time))
                if actor.frames:
                    self.stacks[actor.mesh, actor.rank] = sample.time, actor
        self.samples += 1
        self.until = sample.time

    def add_actor(self, actor: ActorSample, life: Period) -> None:
        """Count the calls that are new in an actor's sample, which was taken at `life.end`."""
        key = actor.mesh, actor.rank, actor.proc.generation
        start, counted = self._counted.get(key, (life.start, {}))
        for timing in actor.timings:
            earlier = counted.get(timing.endpoint, EndpointTiming())
            if timing.calls > earlier.calls:
                new, periods = (
                    Calls.between(earlier, timing),
                    self.calls[actor.mesh, timing.endpoint],
                )
                periods.setdefault(Period(min(start, life.end), life.end), Calls()).add(new)
                self._recent[actor.mesh, actor.rank, timing.endpoint].append(
                    (new.count, new.seconds)
                )
                counted[timing.endpoint] = timing
        self._counted[key] = life.end, counted

    def recent_mean(self, mesh: int, rank: int, endpoint: str) -> float | None:
        """Return the mean time of an actor's latest calls of an endpoint. None if it had none."""
        recent = self._recent.get((mesh, rank, endpoint))
        return sum(s for _, s in recent) / sum(count for count, _ in recent) if recent else None
