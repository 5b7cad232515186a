"""The records of a job: meshes, their members, and who owns what."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from mesh_api.v1.agent_pb2 import World
from mesh_api.v1.allocation_pb2 import Placement
from mesh_api.v1.common_pb2 import Failure, Patience, Piece
from mesh_server.coordinator.state.restart_policy import RestartDecider
from mesh_server.model.clock import Timer
from mesh_server.model.countdown import Callback
from mesh_server.model.errors import NotFoundError
from mesh_server.model.host_table import HostTable
from mesh_server.model.ids import ProcId
from mesh_server.model.shape import Shape
from mesh_server.transport.bulk.segments import Segment

PicklePart = Piece | Segment
"""Part of a pickle. If all ranks get the pickle, a segment may hold all but its first piece."""


class Phase(enum.IntEnum):
    """The stages of a proc or actor. It only moves forward, and may skip any but the last."""

    WAITING = enum.auto()  # Not launched yet.
    STARTING = enum.auto()
    RUNNING = enum.auto()
    DRAINING = enum.auto()  # Finishing its mailbox.
    RELEASING = enum.auto()  # What it owns is being stopped.
    CLEANING = enum.auto()  # An actor runs `__cleanup__`; a proc exits.
    GONE = enum.auto()  # Its code no longer runs, but what it owns is still being stopped.
    ENDED = enum.auto()


class Stop(NamedTuple):
    """Why something is being stopped, and how long that may take."""

    reason: str
    patience: Patience
    sender: ProcId | None = None
    """A proc whose messages to the mesh are still on their way."""


@dataclass(eq=False, kw_only=True)
class Member:
    """One generation of a proc or an actor. A member belongs to one mesh, and can own others."""

    phase: Phase = Phase.WAITING
    owned: dict[int, "ProcMeshRecord | ActorMeshRecord"] = field(default_factory=dict)
    failure: Failure | None = None
    stop: Stop | None = None
    timer: Timer | None = None
    unresponsive: bool = False
    """Whether it has missed a deadline while being stopped."""
    on_ended: list[Callback] = field(default_factory=list)

    @property
    def can_fail(self) -> bool:
        """Whether its end would be a new failure: it has not failed, and is not meant to end."""
        return self.failure is None and self.phase < Phase.RELEASING

    @property
    def can_own(self) -> bool:
        """Whether it may still create meshes and be told of their failures."""
        return self.can_fail and self.phase > Phase.WAITING


@dataclass(eq=False, kw_only=True)
class ProcRecord(Member):
    """One generation of a proc. A replacement gets a new record."""

    mesh: "ProcMeshRecord"
    id: ProcId
    host: int = 0
    pid: int = 0
    restarts: int = 0
    rank_has_run: bool = False
    """Whether this generation or an earlier one joined the job, or was lost with its host."""
    actors: dict[int, "ActorRecord"] = field(default_factory=dict)

    @property
    def proc(self) -> "ProcRecord":
        """The proc that this member runs in: itself."""
        return self


@dataclass(eq=False, kw_only=True)
class ActorRecord(Member):
    """One generation of an actor. A replacement gets a new record."""

    mesh: "ActorMeshRecord"
    proc: ProcRecord
    generation: int = 0
    waiting_for: str = ""
    """The method that a stop has been waiting for, as the actor last reported it."""


@dataclass(eq=False)
class WorldRecord:
    """Some procs of one mesh that have torchrun's variables. See `worlds.py`."""

    settings: World
    """What its procs are told. The port is zero until a host agent has found one."""
    ranks: list[int]
    holds_port: bool
    """Whether the user left the port to us."""
    given_address: str = ""
    """The `master_addr` that the user chose, if any."""
    address_family: int | None = None
    has_moved: bool = False
    """Whether rank 0 has another host or address than when it was last launched."""
    spare_port: int = 0
    is_aborted: bool = False
    """Whether the survivors have been told of a death since a rank was last launched."""


M = TypeVar("M", ProcRecord, ActorRecord)


@dataclass(eq=False, kw_only=True)
class MeshRecord(Generic[M]):
    """The base of proc and actor meshes. `members` has the current generation of each proc rank."""

    id: int
    name: str
    owner: ProcRecord | ActorRecord | None
    shape: Shape
    pieces: list[PicklePart] = field(default_factory=list)
    """The pickle of the procs' bootstrap or the actors' constructor, kept for replacements."""
    members: dict[int, M] = field(default_factory=dict)
    is_ending: bool = False
    """Set when a stop begins to wait for its work, or else together with `stop`."""
    stop: Stop | None = None
    ended: bool = False
    on_ended: list[Callback] = field(default_factory=list)
    starting: set[int] = field(default_factory=set)
    """The ranks whose current member has not reported that it runs."""
    shared: bool = False
    """Whether it belongs to the job, so that its failure is reported to nobody."""
    guest: "ProcMeshRecord | None" = None
    """The guest that it is or descends from, which gets its output and alerts. Or else None."""
    on_stop: list[Callback] = field(default_factory=list)
    """Called when it is first asked to stop."""


@dataclass(eq=False, kw_only=True)
class ProcMeshRecord(MeshRecord[ProcRecord]):
    """A mesh of procs."""

    is_named: bool = True
    is_auxiliary: bool = False
    """Whether its procs only serve their host, and so never need to move."""
    post_mortem: bool = False
    may_exit: bool = False
    """Whether a proc that exits with status 0 has finished, rather than failed."""
    is_remote: bool = False
    """Whether it is a guest on another machine than its host, which no proc can dial."""
    placement: Placement | None = None
    restart_decider: RestartDecider
    generation: int = 0
    actor_meshes: dict[int, "ActorMeshRecord"] = field(default_factory=dict)
    last_actor_mesh: int = 0
    last_failures: dict[int, Failure] = field(default_factory=dict)
    """For each rank at which a proc has failed or been replaced, the latest such failure."""
    outgoing: set[ProcRecord] = field(default_factory=set)
    """Procs that have been replaced and have not ended yet."""
    devices: Sequence[Sequence[int]] = ()
    """For each host of the placement, the GPUs that the mesh holds there. Empty for none."""
    worlds: dict[int, WorldRecord] = field(default_factory=dict)
    """The world of each rank that is in one."""
    last_world: int = 0
    entering_world: set[int] = field(default_factory=set)
    """The ranks that have not reported that they have their world's variables."""
    world_error: str = ""
    """Why the latest world that could not be formed got no port."""

    @property
    def procs(self) -> "ProcMeshRecord":
        """The procs that this mesh runs on: itself."""
        return self

    @property
    def host_table(self) -> HostTable:
        """Where each rank's next generation would run. Without a placement it has no hosts."""
        return HostTable(self.placement.hosts if self.placement else (), len(self.shape))


@dataclass(eq=False, kw_only=True)
class ActorMeshRecord(MeshRecord[ActorRecord]):
    """A mesh of actors."""

    procs: ProcMeshRecord
    is_async: bool = False
    interface: bytes = b""
    """What a guest makes a handle from."""
    unreported: Failure | None = None
    """Failures of members that are being gathered into one report."""
    report_timer: Timer | None = None


AnyMesh = ProcMeshRecord | ActorMeshRecord
_Named = TypeVar("_Named", bound=AnyMesh)


def named(meshes: Iterable[_Named], name: str, kind: str) -> list[_Named]:
    """Return the meshes with this name, or else with this id, or raise `NotFoundError`."""
    meshes = list(meshes)
    found = [mesh for mesh in meshes if mesh.name == name]
    found = found or [mesh for mesh in meshes if str(mesh.id) == name]
    if not found:
        names = sorted({mesh.name for mesh in meshes})
        raise NotFoundError(f"no {kind} is named {name!r}; the job has {names}")
    return found


def meshes_under(top: AnyMesh) -> list[AnyMesh]:
    """Return `top` and every mesh that ends with it: those on it, and those that they own."""
    found, left = {top: None}, [top]
    while left:
        mesh = left.pop()
        below = [owned for member in mesh.members.values() for owned in member.owned.values()]
        if isinstance(mesh, ProcMeshRecord):
            below += mesh.actor_meshes.values()
        left += [each for each in below if each not in found]
        found.update(dict.fromkeys(below))
    return list(found)
