"""Forms worlds, and waits until their ranks know where to meet."""

from mesh_api.v1.agent_pb2 import World
from mesh_api.v1.allocation_pb2 import FormWorldRequest
from mesh_api.v1.common_pb2 import Failure
from mesh_server.coordinator.job import Job
from mesh_server.coordinator.state import worlds
from mesh_server.coordinator.state.teardown import ending_of
from mesh_server.coordinator.world_addresses import find_addresses
from mesh_server.model.errors import RefusedError
from mesh_server.model.wire import shape_from_proto


async def form_world(job: Job, request: FormWorldRequest) -> Failure | None:
    """Carry out `Allocation.FormWorld`. Returns the failure of a rank, if there is one."""
    mesh, shape = job.ownership.procs(request.mesh), shape_from_proto(request.ranks)
    ranks = [proc.id.rank for proc in job.ownership.select(mesh, shape)]
    if request.master_port >= 2**16 or "\0" in request.master_addr:
        raise ValueError(f"{request.master_addr!r}:{request.master_port} is not an address")
    # A member may be in its bootstrap, which must not wait for itself.
    is_member = request.HasField("member") and mesh.placement is not None
    if failure := await job.ready(mesh, ranks, set() if is_member else None):
        return failure

    def can_keep() -> bool:
        return request.keep_equal and worlds.exists(mesh, ranks, request)

    if not can_keep():
        hosts = [job.hosts[each] for each in dict.fromkeys(mesh.members[r].host for r in ranks)]
        family = request.address_family if request.HasField("address_family") else None
        master, peers = await find_addresses(hosts, request.master_addr, family)
        if not (mesh.ended or can_keep()):  # Another member may have been quicker.
            port = request.master_port
            world = World(ranks=request.ranks, master_addr=master, master_port=port, peers=peers)
            worlds.form(job, mesh, world, request.master_addr, family)
    elif is_member and request.member in ranks:
        worlds.remind(job, mesh.members[request.member])
    failure = ending_of(mesh) if mesh.ended else await job.ready(mesh, ranks, mesh.entering_world)
    if failure is None and not mesh.worlds.keys() >= set(ranks):
        raise RefusedError(f"rank 0's host has no port for torch.distributed: {mesh.world_error}")
    return failure
