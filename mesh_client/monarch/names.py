"""Monarch's modules, and where their names are here."""

_ACTOR = "mesh_client"
_ALLOCATION = "mesh_client.monarch.allocation"
_CONFIG = "mesh_client.monarch.config"
_EXTRAS = "mesh_client.monarch.extras"
_BINDINGS = "monarch._rust_bindings.monarch_hyperactor"

MODULES: dict[str, tuple[str, ...]] = {
    "monarch": (
        f"{_CONFIG}: configure configured get_global_config",
        f"{_CONFIG}: clear_runtime_config get_runtime_config",
        "mesh_client.tensor",
    ),
    "monarch.actor": (_ACTOR,),
    "monarch.config": (_CONFIG,),
    "monarch.fetch": ("mesh_client.tensor: call_on_shard_and_fetch fetch_shard inspect show",),
    "monarch.job": ("mesh_client.job", f"{_EXTRAS}: DEFAULT_JOB_PATH"),
    "monarch.job.kubernetes": ("mesh_client.job: KubernetesJob",),
    "monarch.rdma": (
        "mesh_client.rdma",
        f"{_EXTRAS}: get_rdma_backend is_ibverbs_available is_rdma_available",
    ),
    "monarch.spmd": ("mesh_client.spmd",),
    "monarch.tools.commands": (f"{_ALLOCATION}: create get_or_create info kill",),
    "monarch.tools.config": (f"{_ALLOCATION}: Config Workspace",),
    "monarch.tools.network": ("mesh_client.spmd: AddrType",),
    "monarch.utils": ("mesh_client.monarch.utils: setup_env_for_distributed",),
    "monarch._src.actor.actor_mesh": (_ACTOR, f"{_EXTRAS}: _context"),
    "monarch._src.actor.allocator": (
        f"{_ALLOCATION}: RemoteAllocator TorchXRemoteAllocInitializer",
    ),
    "monarch._src.actor.bootstrap": (f"{_ACTOR}: attach_to_workers run_worker_loop_forever",),
    "monarch._src.actor.endpoint": (f"{_ACTOR}: Endpoint endpoint", f"{_EXTRAS}: EndpointProperty"),
    "monarch._src.actor.future": (f"{_ACTOR}: Future",),
    "monarch._src.actor.host_mesh": (f"{_ACTOR}: HostMesh this_host this_proc",),
    "monarch._src.actor.mock": ("mesh_client.testing: patch_actor",),
    "monarch._src.actor.proc_mesh": (f"{_ACTOR}: ProcMesh get_or_spawn_controller",),
    "monarch._src.actor.shape": (f"{_ACTOR}: Extent Shape Slice",),
    "monarch._src.job.job": (
        "mesh_client.job: JobState JobTrait LocalJob job_load",
        f"{_EXTRAS}: DEFAULT_JOB_PATH",
    ),
    "monarch._src.job.process": ("mesh_client.job: ProcessJob",),
    "monarch._src.job.slurm": ("mesh_client.job: SlurmJob",),
    "monarch._src.spmd.host_mesh": ("mesh_client.monarch.store_hosts: host_mesh_from_store",),
    f"{_BINDINGS}.alloc": (f"{_ALLOCATION}: AllocConstraints",),
    f"{_BINDINGS}.channel": (f"{_CONFIG}: ChannelTransport",),
    f"{_BINDINGS}.config": (_CONFIG,),
    f"{_BINDINGS}.shape": (f"{_ACTOR}: Extent Point Shape Slice",),
    f"{_BINDINGS}.supervision": (f"{_ACTOR}: MeshFailure SupervisionError",),
}
"""Each source is "module: name name ...", or a module alone for all of its `__all__`."""
