"""The commands that bring procs and their actors to life."""

import itertools
from collections.abc import Iterable, Sequence

from mesh_api.v1.agent_pb2 import Construct, ProcCommand
from mesh_api.v1.common_pb2 import Piece
from mesh_server.coordinator.state.effects import Effects
from mesh_server.coordinator.state.records import (
    ActorMeshRecord,
    ActorRecord,
    AnyMesh,
    Phase,
    ProcMeshRecord,
    ProcRecord,
)
from mesh_server.model.ids import LOCAL_HOST
from mesh_server.model.limits import CHUNK
from mesh_server.model.wire import shape_to_proto
from mesh_server.transport.bulk.segments import Segment


def launch(effects: Effects, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]) -> None:
    """Start the procs that still wait, and construct their actors in the order of the spawns."""
    procs = [proc for proc in procs if proc.phase is Phase.WAITING and proc.failure is None]
    for proc in procs:
        proc.phase = Phase.STARTING
    _send_pieces(effects, mesh, procs)
    effects.launch(mesh, procs)
    for actors in mesh.actor_meshes.values():
        construct(
            effects, actors, (proc.actors[actors.id] for proc in procs if actors.id in proc.actors)
        )
    effects.tell(procs, ProcCommand(constructed_through=mesh.last_actor_mesh))


def construct(effects: Effects, mesh: ActorMeshRecord, actors: Iterable[ActorRecord]) -> None:
    """Have the actors constructed, where their procs have been launched."""
    due = [
        each for each in actors if each.phase is Phase.WAITING and each.proc.phase > Phase.WAITING
    ]
    _send_pieces(effects, mesh, [actor.proc for actor in due])
    ranks = shape_to_proto(mesh.shape)
    for generation, alike in itertools.groupby(due, lambda actor: actor.generation):
        command = Construct(
            mesh=mesh.id, name=mesh.name, ranks=ranks, is_async=mesh.is_async, generation=generation
        )
        effects.tell([actor.proc for actor in alike], ProcCommand(construct=command))
    for actor in due:
        actor.phase = Phase.STARTING


def _send_pieces(effects: Effects, mesh: AnyMesh, procs: Sequence[ProcRecord]) -> None:
    by_rank = {proc.id.rank: proc for proc in procs}
    for piece in mesh.pieces if procs else ():
        if isinstance(piece, Segment):
            _send_segment(effects, piece, procs)
        elif not piece.HasField("rank"):
            effects.tell(procs, ProcCommand(piece=piece))
        elif piece.rank in by_rank:
            effects.tell([by_rank[piece.rank]], ProcCommand(piece=piece))


def _send_segment(effects: Effects, segment: Segment, procs: Sequence[ProcRecord]) -> None:
    near = [proc for proc in procs if proc.host == LOCAL_HOST]
    far = [proc for proc in procs if proc.host != LOCAL_HOST]
    effects.tell(near, ProcCommand(piece=Piece(path=segment.path, bulk=segment.size)))
    for data in segment.chunks(CHUNK) if far else ():
        effects.tell(far, ProcCommand(piece=Piece(data=data, bulk=segment.size)))
