"""The systems that are compared."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class System:
    """How to run a trial on one system. A peer runs in the peers' own environment."""

    title: str
    adapter: str
    env: dict[str, str] = field(default_factory=dict)
    is_peer: bool = False


SYSTEMS = {
    "actormesh": System("actormesh", "mesh", {"BENCH_MESH_API": "mesh_client"}),
    "actormesh-grpc": System(
        "`MESH_TRANSPORT=grpc`",
        "mesh",
        {"BENCH_MESH_API": "mesh_client", "MESH_TRANSPORT": "grpc"},
    ),
    "monarch": System("Monarch", "mesh", {"BENCH_MESH_API": "monarch.actor"}, is_peer=True),
    "rsync": System("rsync", "rsync"),
    "ray": System(
        "Ray",
        "ray",
        # The second setting keeps Ray on loopback, where it would look for an outside route.
        {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},
        is_peer=True,
    ),
}
