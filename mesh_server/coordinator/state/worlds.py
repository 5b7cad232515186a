"""Worlds: the groups of procs that have torchrun's variables, and so can form a process group.

A world outlives its procs, so a replacement is told of it before its constructors run. Unless the
user chose the port, rank 0's host agent holds one, and a spare. When all the ranks are replaced
together they move to the spare, so nothing of the old ones can be in their way, and no launch has
to wait for a host's reply.
"""

from collections.abc import Iterable, Sequence

from mesh_api.v1.agent_pb2 import ProcCommand, World
from mesh_api.v1.allocation_pb2 import FormWorldRequest
from mesh_api.v1.host_pb2 import HeldPort
from mesh_server.coordinator.state.effects import Effects
from mesh_server.coordinator.state.records import Phase, ProcMeshRecord, ProcRecord, WorldRecord
from mesh_server.model.wire import shape_from_proto


def form(
    effects: Effects,
    mesh: ProcMeshRecord,
    settings: World,
    given_address: str = "",
    address_family: int | None = None,
) -> None:
    """Make a world, whose procs leave the ones that they were in. Port zero asks for any port."""
    ranks = shape_from_proto(settings.ranks).ranks()
    settings.id = mesh.last_world = mesh.last_world + 1
    settings.max_restarts = mesh.restart_decider.max_restarts
    world = WorldRecord(settings, ranks, holds_port=not settings.master_port)
    world.given_address, world.address_family = given_address, address_family
    mesh.worlds.update(dict.fromkeys(ranks, world))
    mesh.entering_world.update(ranks)
    if world.holds_port:
        effects.hold_port(mesh.members[ranks[0]], settings)
    else:
        _announce(effects, mesh, world, _members(mesh, world))


def exists(mesh: ProcMeshRecord, ranks: Sequence[int], wanted: FormWorldRequest) -> bool:
    """Whether exactly these ranks are a world already, at the address and port that are wanted."""
    world = mesh.worlds.get(ranks[0])
    return (
        world is not None
        and world.ranks == ranks
        and all(mesh.worlds.get(rank) is world for rank in ranks)
        and wanted.master_addr in ("", world.settings.master_addr)
        and wanted.master_port in (0, world.settings.master_port)
    )


def remind(effects: Effects, proc: ProcRecord) -> None:
    """Have a proc set its world's variables again, since its own code may have changed them."""
    mesh, rank = proc.mesh, proc.id.rank
    if rank not in mesh.entering_world:
        mesh.entering_world.add(rank)
        _announce(effects, mesh, mesh.worlds[rank], [proc])


def on_port_held(effects: Effects, mesh: ProcMeshRecord, held: HeldPort) -> None:
    """Take a host agent's reply to `Effects.hold_port`."""
    world = next((each for each in mesh.worlds.values() if each.settings.id == held.world), None)
    if world is None:
        return
    world.spare_port = held.spare
    if world.settings.master_port:
        return
    if held.port:
        world.settings.master_port = held.port
        _announce(effects, mesh, world, _members(mesh, world))
        return
    for proc in _members(mesh, world):
        del mesh.worlds[proc.id.rank]
        mesh.entering_world.discard(proc.id.rank)
    mesh.world_error = held.error
    effects.changed(mesh)


def on_entered(effects: Effects, proc: ProcRecord, world_id: int) -> None:
    """Note that a proc has set its variables."""
    mesh, rank = proc.mesh, proc.id.rank
    world = mesh.worlds.get(rank)
    if world and world.settings.id == world_id and mesh.members[rank] is proc:
        mesh.entering_world.discard(rank)
        effects.changed(mesh)


def on_moved(
    world: WorldRecord, master_addr: str, peers: Sequence[str], *, is_leader: bool
) -> None:
    """Note where a world meets once a spare has taken over some ranks, and perhaps its leader."""
    world.has_moved |= is_leader or master_addr != world.settings.master_addr
    world.settings.master_addr, world.settings.peers[:] = master_addr, peers
    if is_leader:  # Whatever the user chose led to the old host.
        world.given_address = ""


def on_launched(effects: Effects, mesh: ProcMeshRecord, procs: Sequence[ProcRecord]) -> None:
    """Put replacements back in their worlds. Call it before their actors are constructed."""
    by_world: dict[WorldRecord, list[ProcRecord]] = {}
    for proc in procs:
        if world := mesh.worlds.get(proc.id.rank):
            by_world.setdefault(world, []).append(proc)
    for world, launched in by_world.items():
        world.is_aborted, leader = False, mesh.members[world.ranks[0]]
        if world.holds_port and leader in launched:
            if world.spare_port and (world.has_moved or len(launched) == len(world.ranks)):
                world.settings.master_port, world.spare_port = world.spare_port, 0
            effects.hold_port(leader, world.settings)
        if world.settings.master_port:
            _announce(effects, mesh, world, _members(mesh, world) if world.has_moved else launched)
        world.has_moved &= leader not in launched


def on_failed(effects: Effects, proc: ProcRecord) -> None:
    """Have the other procs of a failed proc's world abort the collectives that wait for it.

    Procs that run whole programs are left alone. Their launcher signals them, and they may save.
    """
    world = proc.mesh.worlds.get(proc.id.rank)
    if world and not (world.is_aborted or proc.mesh.may_exit):
        world.is_aborted = True
        survivors = _launched(_members(proc.mesh, world))
        effects.tell(survivors, ProcCommand(abort_world=world.settings.id))


def _announce(
    effects: Effects, mesh: ProcMeshRecord, world: WorldRecord, procs: Iterable[ProcRecord]
) -> None:
    world.settings.restarts = max(mesh.members[rank].restarts for rank in world.ranks)
    effects.tell(_launched(procs), ProcCommand(world=world.settings))


def _members(mesh: ProcMeshRecord, world: WorldRecord) -> list[ProcRecord]:
    """Return the world's procs, except those that have since entered another."""
    return [mesh.members[rank] for rank in world.ranks if mesh.worlds.get(rank) is world]


def _launched(procs: Iterable[ProcRecord]) -> list[ProcRecord]:
    return [proc for proc in procs if Phase.WAITING < proc.phase < Phase.GONE and not proc.failure]
