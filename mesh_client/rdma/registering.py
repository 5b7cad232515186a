"""Makes memory of this proc a buffer."""

from collections.abc import Sequence

from mesh_client.calls.scope import here
from mesh_client.meshes.context import ActorInstance
from mesh_client.rdma import settings
from mesh_client.rdma.local_memory import LocalMemory
from mesh_client.rdma.nixl.exporter import ExportedMemory
from mesh_client.rdma.regions import Region
from mesh_client.rdma.remote_buffer import RemoteBuffer
from mesh_server.model.ids import NO_HOST
from mesh_server.transport.bulk import registrations
from mesh_server.transport.loop import refuse_forked


def register(regions: Sequence[Region]) -> RemoteBuffer:
    """Register memory of this proc, for the running actor."""
    memory, where = LocalMemory(regions), here()
    refuse_forked()
    proc = where.ctx.proc
    if proc.buffers is None:
        raise RuntimeError("one-sided buffers need real procs, and this one is simulated")
    if proc.router.host == NO_HOST:
        raise RuntimeError("a guest on another machine can use buffers, but cannot make one")
    size, exported = memory.layout.size, None
    if settings.uses_nixl() and size and memory.has_long_runs:
        memory = exported = ExportedMemory(regions)
    memory.pin(is_registered=True)
    name = proc.buffers.register(memory, proc.place.host, where.owner.actor_mesh)
    try:
        if exported:
            exported.export(registrations.path_of(proc.job_dir, name))
    except BaseException:
        proc.buffers.drop([name.key])
        raise
    owner = ActorInstance(where).actor_id
    return RemoteBuffer(proc.job, name, owner, size, memory.writable, bool(exported))
