"""The rows of the table: what is measured, on which systems, and against what target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from benchmarks import measurements
from benchmarks.job import Job


@dataclass(frozen=True)
class Case:
    """One measurement, of which less is better.

    `targets` maps each of our systems that runs it to the least ratio of the better peer's
    figure to ours, or to `None` where the figure is only reported. A figure in `memcpys` is
    compared with one memcpy, and not with a peer.
    """

    name: str
    title: str
    measure: Callable[[Job], float]
    targets: dict[str, float | None]
    peers: tuple[str, ...] = ("monarch", "ray")
    unit: Literal["seconds", "bytes", "memcpys"] = "seconds"

    def runs_on(self, system: str) -> bool:
        """Return whether `system` has a figure for this case."""
        return system in self.targets or system in self.peers


def _tensor_cases(verb: str, target: float | None) -> list[Case]:
    write = verb == "write"
    ways = {
        "argument": ("as argument", partial(measurements.tensor_argument, procs=1, write=write)),
        "result": ("as result", partial(measurements.tensor_result, write=write)),
        "broadcast": ("to 4 procs", partial(measurements.tensor_argument, procs=4, write=write)),
    }
    return [
        Case(
            f"tensor-{way}-{verb}",
            f"64 MB tensor {how}, receiver {verb}s every page",
            measure,
            {"actormesh": target},
        )
        for way, (how, measure) in ways.items()
    ]


# The cases of a trial run in this order, in one fresh process.
TRIALS = {
    "calls": [
        Case(
            "first-reply",
            "from `import` to the first reply",
            measurements.import_to_first_reply,
            {"actormesh": 1},
        ),
        Case(
            "round-trip",
            "`call_one` round trip",
            measurements.round_trip,
            {"actormesh": 4, "actormesh-grpc": 1.2},
        ),
        Case(
            "pipelined",
            "5,000 pipelined calls",
            partial(measurements.pipelined, calls=5000),
            {"actormesh": 10, "actormesh-grpc": None},
        ),
        Case(
            "call-8",
            "`call` on 8 procs",
            partial(measurements.mesh_call, procs=8),
            {"actormesh": 5},
        ),
    ],
    "wide": [
        Case(
            "start-32",
            "start 32 procs, until all have replied",
            partial(measurements.start, procs=32),
            {"actormesh": 10},
        ),
        Case(
            "call-32",
            "`call` on 32 procs",
            partial(measurements.mesh_call, procs=32),
            {"actormesh": 5},
        ),
    ],
    "torch": [
        Case(
            "start-torch-first",
            "start 8 procs that use torch, first mesh",
            partial(measurements.start, procs=measurements.TORCH_PROCS, use_torch=True),
            {"actormesh": 3},
        ),
        Case(
            "start-torch-later",
            "start 8 procs that use torch, later mesh",
            measurements.start_torch_again,
            {"actormesh": 15},
        ),
        Case(
            "memory",
            "memory (PSS) of such a proc",
            measurements.torch_proc_memory,
            {"actormesh": 4},
            unit="bytes",
        ),
        *_tensor_cases("read", target=6),
        *_tensor_cases("write", target=None),
    ],
    "hosts": [
        Case(
            "hosts-round-trip",
            "`call_one` round trip to another host",
            measurements.remote_round_trip,
            {"actormesh": 1},
            peers=("monarch",),
        ),
        Case(
            "hosts-call",
            "`call` on 2 hosts of 4 procs",
            measurements.remote_mesh_call,
            {"actormesh": 2},
            peers=("monarch",),
        ),
        Case(
            "hosts-broadcast",
            "64 MB tensor to 2 hosts of 4 procs, receiver reads every page",
            measurements.remote_broadcast,
            {"actormesh": 3},
            peers=("monarch",),
        ),
    ],
    "buffers": [
        Case(
            "buffer-read",
            "256 MB `RDMABuffer` read on one host",
            measurements.buffer_read,
            {"actormesh": 3},
            peers=("monarch",),
        ),
        Case(
            "buffer-read-memcpy",
            "that read, against a warm memcpy and not a peer",
            measurements.buffer_read_in_memcpys,
            {"actormesh": 1 / 3},
            peers=(),
            unit="memcpys",
        ),
    ],
    "hosts-buffers": [
        Case(
            "hosts-buffer-read",
            "256 MB `RDMABuffer` read across hosts",
            measurements.remote_buffer_read,
            {"actormesh": 1},
            peers=("monarch",),
        ),
    ],
    "engine": [
        Case(
            "operator-chain",
            "chain of 1,000 small operators on 2 procs, result fetched",
            partial(measurements.operator_chain, procs=2, operators=1000),
            {"actormesh": 10},
            peers=("monarch",),
        ),
    ],
    "workspace": [
        Case(
            "sync-edit",
            "sync one edit in a 10,000-file tree",
            measurements.sync_one_edit,
            {"actormesh": 1},
            peers=("rsync",),
        ),
    ],
    "death": [
        Case(
            "kill-to-error",
            "from SIGKILL to the caller's error",
            measurements.kill_to_error,
            {"actormesh": 1},
        ),
    ],
    "restart": [
        Case(
            "kill-to-reply",
            "from SIGKILL to the first reply of a replaced torch rank",
            measurements.kill_to_reply,
            {"actormesh": 10},
            peers=("ray",),
        ),
    ],
}

CASES = {case.name: case for cases in TRIALS.values() for case in cases}
