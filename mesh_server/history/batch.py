"""What a job has recorded since its last write."""

from dataclasses import dataclass, field

from mesh_api.v1.history_pb2 import (
    ActorSample,
    RecordedHost,
    RecordedJob,
    RecordedMesh,
    RecordedProc,
    Sample,
)
from mesh_api.v1.logs_pb2 import Writing
from mesh_api.v1.supervision_pb2 import Event


@dataclass
class Batch:
    """The records of one transaction. A host, mesh or proc replaces its earlier record."""

    job: RecordedJob
    hosts: list[RecordedHost] = field(default_factory=list)
    meshes: list[RecordedMesh] = field(default_factory=list)
    procs: list[RecordedProc] = field(default_factory=list)
    actors: list[ActorSample] = field(default_factory=list)
    """The last sample of each actor that has ended."""
    events: list[Event] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    output: list[Writing] = field(default_factory=list)
