"""Starting: the commands that launch procs and construct their actors."""

import itertools
from collections.abc import Iterable, Sequence

from mesh_api.v1.agent_pb2 import Construct, ProcCommand
from mesh_server.coordinator.state import worlds
from mesh_server.coordinator.state.effects import Effects
from mesh_server.coordinator.state.records import (
    ActorMeshRecord,
    ActorRecord,
    Phase,
    ProcMeshRecord,
    ProcRecord,
)
from mesh_server.model.wire import shape_to_proto


def launch(effects: Effects, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]) -> None:
    """Start the procs that still wait, and construct their actors in the order of the spawns."""
    procs = [proc for proc in procs if proc.phase is Phase.WAITING and proc.failure is None]
    for proc in procs:
        proc.phase = Phase.STARTING
    effects.send_pickle(mesh, procs)
    effects.launch(mesh, procs)
    worlds.on_launched(effects, mesh, procs)
    for actors in mesh.actor_meshes.values():
        construct(
            effects, actors, (proc.actors[actors.id] for proc in procs if actors.id in proc.actors)
        )
    effects.tell(procs, ProcCommand(constructed_through=mesh.last_actor_mesh))


def construct(effects: Effects, mesh: ActorMeshRecord, actors: Iterable[ActorRecord]) -> None:
    """Construct those of `actors` that still wait and whose procs have been launched."""
    due = [
        each for each in actors if each.phase is Phase.WAITING and each.proc.phase > Phase.WAITING
    ]
    effects.send_pickle(mesh, [actor.proc for actor in due])
    ranks = shape_to_proto(mesh.shape)
    for key, group in itertools.groupby(due, lambda each: (each.generation, _is_early(each))):
        command = Construct(mesh=mesh.id, name=mesh.name, ranks=ranks, is_async=mesh.is_async)
        command.generation, command.during_bootstrap = key
        effects.tell([actor.proc for actor in group], ProcCommand(construct=command))
    for actor in due:
        actor.phase = Phase.STARTING


def _is_early(actor: ActorRecord) -> bool:
    """Whether the actor was spawned by a bootstrap of its own procs, which may wait for it."""
    owner = actor.mesh.owner
    is_own = owner and owner.proc.mesh is actor.proc.mesh
    return bool(owner and is_own and owner.proc.phase is Phase.STARTING)
