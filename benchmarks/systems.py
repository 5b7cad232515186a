"""The systems that are compared, each in all the ways that it is run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class System:
    """How to run a trial. `way` tells it from the others of its `family`."""

    family: str
    way: str
    adapter: str
    env: dict[str, str] = field(default_factory=dict)

    @property
    def is_peer(self) -> bool:
        """Whether it runs in the peers' own environment."""
        return self.family in ("Monarch", "Ray")

    @property
    def title(self) -> str:
        """Its name in messages."""
        return f"{self.family} ({self.way})" if self.way else self.family


OURS, FLOOR = "actormesh", "floor"

_MESH = {"BENCH_MESH_API": "mesh_client"}
_MONARCH = {"BENCH_MESH_API": "monarch.actor"}
# The second setting keeps Ray on loopback, where it would look for an outside route.
_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_ZERO_COPY = {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1", "BENCH_CARRIER": "copied"}

SYSTEMS = {
    "actormesh": System(OURS, "", "mesh", _MESH),
    "actormesh-grpc": System(
        OURS, "`MESH_TRANSPORT=grpc`", "mesh", {**_MESH, "MESH_TRANSPORT": "grpc"}
    ),
    "actormesh-copied": System(OURS, "in a copy", "mesh", {**_MESH, "BENCH_CARRIER": "copied"}),
    "monarch": System("Monarch", "", "mesh", _MONARCH),
    "monarch-rdma": System(
        "Monarch", "`RDMABuffer`", "mesh", {**_MONARCH, "BENCH_CARRIER": "lent"}
    ),
    "monarch-numpy": System("Monarch", "NumPy", "mesh", {**_MONARCH, "BENCH_CARRIER": "numpy"}),
    "ray": System("Ray", "", "ray", _RAY),
    "ray-zero-copy": System("Ray", "zero-copy", "ray", {**_RAY, **_ZERO_COPY}),
    "ray-numpy": System("Ray", "NumPy", "ray", {**_RAY, "BENCH_CARRIER": "numpy"}),
    "ray-compiled": System(
        "Ray", "compiled", "ray_compiled", {**_RAY, "RAY_CGRAPH_get_timeout": "120"}
    ),
    "rsync": System("rsync", "", "rsync"),
    "torchrun": System("torchrun", "", "torchrun"),
    "floor": System(FLOOR, "", "bare"),
    "floor-grpc": System(FLOOR, "gRPC stream", "bare_grpc"),
}
