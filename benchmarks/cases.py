"""The rows of the table: what is measured, on which systems, and against what target."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from benchmarks import (
    broadcast,
    bundles,
    floors,
    history,
    measurements,
    recovery,
    routing,
    weight_sync,
)
from benchmarks.carriers import TENSOR_BYTES
from benchmarks.job import HOSTS, Job
from benchmarks.worker import BUFFER_BYTES

Measure = Callable[[Job], float]


class Floor(NamedTuple):
    """What a case costs with no runtime. Without a `measure`, the case's own runs on bare forks."""

    title: str
    measure: Measure | None = None


@dataclass(frozen=True)
class Case:
    """One measurement, of which less is better.

    `targets` maps each of our systems that runs it to the least ratio of the better peer's
    figure to ours, or to `None` where the figure is only reported. A figure whose `unit` is neither
    seconds nor bytes, such as `memcpys`, is a ratio to start with, and is compared with 1.
    """

    name: str
    title: str
    measure: Measure
    targets: dict[str, float | None]
    floor: Floor | None
    peers: tuple[str, ...] = ("monarch", "ray")
    unit: str = "seconds"

    @property
    def is_relative(self) -> bool:
        """Whether the figure is a ratio."""
        return self.unit not in ("seconds", "bytes")

    def floor_of(self, ours: str) -> str | None:
        """Return the system that gives the floor for one of ours."""
        return self.floor and ("floor-grpc" if ours == "actormesh-grpc" else "floor")

    def runs_on(self, system: str) -> bool:
        """Return whether `system` has a figure for this case."""
        return system in (*self.targets, *self.peers, *map(self.floor_of, self.targets))

    def measure_on(self, system: str) -> Measure:
        """Return the measurement that gives the figure of `system`."""
        return (system == "floor" and self.floor and self.floor.measure) or self.measure


_SOCKET, _FORK, _MEMCPY = Floor("socket"), Floor("fork"), Floor("memcpy", floors.memcpy)
_BATCH_BYTES = Floor("socket, as bytes", partial(floors.bytes_round_trip, size=4 * 8 * 128 * 4))
_MONARCH = ("monarch",)
_EVERY_WAY = ("monarch", "monarch-rdma", "ray", "ray-zero-copy", "ray-numpy")


def _streams(hosts: int, size: int = 0) -> Floor:
    return Floor("gRPC stream", partial(floors.streams, hosts=hosts, size=size))


def _tensor_cases(verb: str, targets: dict[str, float | None]) -> list[Case]:
    write, done = verb == "write", "written" if verb == "write" else "read"
    ways = {
        "argument": ("as argument", partial(measurements.tensor_argument, procs=1, write=write)),
        "result": ("as result", partial(measurements.tensor_result, write=write)),
        "broadcast": ("to 4 procs", partial(measurements.tensor_argument, procs=4, write=write)),
    }
    return [
        Case(f"tensor-{way}-{verb}", f"64 MB {how}, {done}", measure, targets, _MEMCPY, _EVERY_WAY)
        for way, (how, measure) in ways.items()
    ]


def _bundle_between_hosts(*, tls: bool) -> list[Case]:
    name, kind = ("hosts-bundle-tls", "TLS") if tls else ("hosts-bundle", "TCP")
    return [
        Case(
            name,
            f"that bundle between two host agents{', with TLS' * tls}",
            partial(bundles.read, between_hosts=True, tls=tls),
            {"actormesh": None},
            Floor(f"{kind} socket", partial(bundles.bare_socket, tls=tls)),
            () if tls else _MONARCH,
        ),
        Case(
            f"{name}-socket",
            f"that read, against a bare {kind} socket",
            partial(bundles.read_in_sockets, tls=tls),
            {"actormesh": 1 / 1.5},
            None,
            peers=(),
            unit="sockets",
        ),
    ]


def _weight_sync(*, between_hosts: bool) -> list[Case]:
    prefix, where = (
        ("hosts-store", "between two hosts") if between_hosts else ("store", "on one host")
    )
    steps = {"pull": "pull of 256 MB by 2 column-sharded generators"}
    if between_hosts:
        floor, unit, most = (
            Floor("TCP socket", partial(bundles.bare_socket, tls=False)),
            "socket",
            1.5,
        )
    else:
        floor, unit, most = Floor("memcpy", partial(floors.memcpy, size=BUFFER_BYTES)), "memcpy", 2
        steps = {"publish": "publish of 256 MB by 2 row-sharded trainers", **steps}
    rivals = {
        "gloo": ("`full_tensor()` and a gloo broadcast", "broadcasts"),
        "checkpoint": ("`torch.distributed.checkpoint`", "checkpoints"),
    }

    def case(name: str, title: str, measure: Callable[..., float], **more: Any) -> Case:
        step = partial(measure, name=name.partition("-")[0], between_hosts=between_hosts)
        fields = {"targets": {"actormesh": None}, "floor": None, "peers": (), **more}
        return Case(f"{prefix}-{name}", title, step, **fields)

    cases = []
    for name, title in steps.items():
        ratio = {"targets": {"actormesh": 1 / most}, "unit": f"{unit}s"}
        cases += [
            case(name, f"`StateStore` {title}, {where}", weight_sync.step, floor=floor),
            case(f"{name}-{unit}", f"that, against a {unit}", weight_sync.step_in_floors, **ratio),
        ]
    for name, (title, units) in rivals.items():
        ratio = {"targets": {"actormesh": 1}, "unit": units}
        cases += [
            case(name, f"the same sync by {title}, {where}", weight_sync.rival),
            case(
                f"{name}-ratio",
                "publish and pull, against that",
                weight_sync.sync_in_rivals,
                **ratio,
            ),
        ]
    return cases


def _recovery_trials(size: str) -> dict[str, list[Case]]:
    cases = [
        Case(
            f"kill-to-step-{size}",
            f"from SIGKILL of a host to the next FSDP step, {size} Llama",
            partial(recovery.kill_to_step, size=size),
            {"actormesh": 5},
            None,
            ("torchrun",),
        ),
        Case(
            f"publish-step-{size}",
            "that step, if each publishes two copies of the state",
            partial(recovery.publishing_step, size=size),
            {"actormesh": None},
            None,
            peers=(),
            unit="plain steps",
        ),
    ]
    return {case.name: [case] for case in cases}


# The cases of a trial run in this order, in one fresh process.
TRIALS = {
    "calls": [
        Case(
            "first-reply",
            "from `import` to the first reply",
            measurements.import_to_first_reply,
            {"actormesh": 1.5},
            Floor("a new Python", floors.interpreter),
        ),
        Case(
            "round-trip",
            "`call_one` round trip",
            measurements.round_trip,
            {"actormesh": 8, "actormesh-grpc": 1.2},
            _SOCKET,
        ),
        Case(
            "script-instance",
            "round trip with an instance of the script's class",
            measurements.script_instance,
            {"actormesh": None},
            _SOCKET,
        ),
        Case(
            "pipelined",
            "5,000 pipelined calls",
            partial(measurements.pipelined, calls=5000),
            {"actormesh": 20, "actormesh-grpc": None},
            _SOCKET,
        ),
        Case(
            "call-8",
            "`call` on 8 procs",
            partial(measurements.mesh_call, procs=8),
            {"actormesh": 5},
            _SOCKET,
        ),
    ],
    "pool": [
        Case(
            name,
            f"a request through a pool{how}, against `call_one`",
            partial(routing.route_in_round_trips, key=key),
            {"actormesh": 1 / 1.5},
            None,
            peers=(),
            unit="round trips",
        )
        for name, how, key in [("route", "", None), ("route-key", " with a key", "session")]
    ],
    "async": [
        Case(
            "async-call",
            "an async actor awaits a call to another",
            partial(measurements.awaited_calls, at_once=1),
            {"actormesh": 7},
            Floor("uvloop", partial(floors.awaited_calls, at_once=1)),
        ),
        Case(
            "async-gather",
            "it gathers 1,000 such calls",
            partial(measurements.awaited_calls, at_once=1000),
            {"actormesh": 12},
            Floor("uvloop", partial(floors.awaited_calls, at_once=1000)),
        ),
    ],
    "batches": [
        Case(
            "small-tensors",
            "a dict of four 8x128 tensors, there and back",
            measurements.batch_round_trip,
            {"actormesh": 15},
            _BATCH_BYTES,
            ("monarch", "ray", "ray-zero-copy"),
        ),
        Case(
            "small-tensors-numpy",
            "the same, against peers that send them as NumPy arrays",
            measurements.batch_round_trip,
            {"actormesh": None},
            _BATCH_BYTES,
            ("monarch-numpy", "ray-numpy"),
        ),
    ],
    "wide": [
        Case(
            "start-32",
            "start 32 procs, until all have replied",
            partial(measurements.start, procs=32),
            {"actormesh": 10},
            _FORK,
        ),
        Case(
            "call-32",
            "`call` on 32 procs",
            partial(measurements.mesh_call, procs=32),
            {"actormesh": 10},
            _SOCKET,
        ),
    ],
    "graphs": [
        Case(
            "graph-round-trip",
            "round trip, against Ray's compiled graph",
            measurements.round_trip,
            {"actormesh": None},
            None,
            ("ray-compiled",),
        ),
        Case(
            "graph-call-8",
            "`call` on 8 procs, against Ray's compiled graph",
            partial(measurements.mesh_call, procs=8),
            {"actormesh": None},
            None,
            ("ray-compiled",),
        ),
    ],
    **{
        f"history-{work}": [
            Case(
                f"history-{work}",
                f"{title}, against one with `MESH_HISTORY=off`",
                partial(history.cost, work=work),
                {"actormesh": 1 / 1.02},
                None,
                peers=(),
                unit="times as long",
            )
        ]
        for work, title in history.WORK.items()
    },
    "ddp": [
        Case(
            "ddp-step",
            "DDP step on 2 ranks, a `call` for each, against torchrun",
            measurements.ddp_step,
            {"actormesh": 1 / 1.02},
            None,
            unit="torchrun steps",
        ),
    ],
    "torch": [
        Case(
            "start-torch-first",
            "start 8 procs that use torch, first mesh",
            partial(measurements.start, procs=measurements.TORCH_PROCS, use_torch=True),
            {"actormesh": 3},
            Floor("`import torch`", partial(floors.interpreter, code="import torch")),
        ),
        Case(
            "start-torch-later",
            "start 8 procs that use torch, later mesh",
            measurements.start_torch_again,
            {"actormesh": 15},
            _FORK,
        ),
        Case(
            "memory",
            "memory (PSS) of such a proc",
            measurements.torch_proc_memory,
            {"actormesh": 4},
            _FORK,
            unit="bytes",
        ),
        Case(
            "job-memory",
            "memory (PSS) of that whole job, servers included",
            measurements.torch_job_memory,
            {"actormesh": None},
            _FORK,
            unit="bytes",
        ),
        Case(
            "tensor-first",
            "64 MB as argument, read, the job's first",
            measurements.first_tensor_argument,
            {"actormesh": 1},
            _MEMCPY,
            _EVERY_WAY,
        ),
        *_tensor_cases("read", {"actormesh": 6}),
        *_tensor_cases("write", {"actormesh": 1, "actormesh-copied": None}),
    ],
    "hosts": [
        Case(
            "hosts-round-trip",
            "`call_one` round trip to another host",
            measurements.remote_round_trip,
            {"actormesh": 1},
            _streams(1),
            _MONARCH,
        ),
        Case(
            "hosts-call",
            "`call` on 2 hosts of 4 procs",
            measurements.remote_mesh_call,
            {"actormesh": 2},
            _streams(HOSTS),
            _MONARCH,
        ),
        Case(
            "hosts-broadcast",
            "64 MB to 2 hosts of 4 procs, read",
            measurements.remote_broadcast,
            {"actormesh": 3},
            _streams(HOSTS, TENSOR_BYTES),
            ("monarch", "monarch-rdma"),
        ),
    ],
    "buffers": [
        Case(
            "buffer-read",
            "256 MB `RDMABuffer` read on one host",
            measurements.buffer_read,
            {"actormesh": 3},
            Floor("memcpy", partial(floors.memcpy, size=BUFFER_BYTES)),
            ("monarch", "ray-numpy"),
        ),
        Case(
            "buffer-read-memcpy",
            "that read, against a memcpy",
            measurements.buffer_read_in_memcpys,
            {"actormesh": 1 / 3},
            None,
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
            _streams(1, BUFFER_BYTES),
            _MONARCH,
        ),
    ],
    "bundles": [
        Case(
            "bundle",
            "256 MB `TensorBundle` of 256 tensors, read on one host",
            bundles.read,
            {"actormesh": None},
            Floor("memcpy", partial(floors.memcpy, size=BUFFER_BYTES)),
            ("monarch", "ray-numpy"),
        ),
        Case(
            "bundle-single",
            "that read, against one 256 MB tensor's",
            bundles.read_in_single_tensors,
            {"actormesh": 1 / 1.3},
            None,
            peers=(),
            unit="single tensors",
        ),
    ],
    "hosts-bundles": _bundle_between_hosts(tls=False),
    "hosts-bundles-tls": _bundle_between_hosts(tls=True),
    "store": _weight_sync(between_hosts=False),
    "hosts-store": _weight_sync(between_hosts=True),
    "broadcast": [
        Case(
            "hosts-16",
            "64 MB to 16 hosts, on links of 200 Mbit/s",
            broadcast.duration,
            {"actormesh": None},
            Floor("socket, to one host", broadcast.one_copy),
            peers=(),
        ),
        Case(
            "hosts-16-copies",
            "copies of it that leave the sender",
            broadcast.copies,
            {"actormesh": 1 / 3},
            None,
            peers=(),
            unit="copies",
        ),
    ],
    "engine": [
        Case(
            "operator-chain",
            "1,000 small operators on 2 procs, result fetched",
            partial(measurements.operator_chain, procs=2, operators=1000),
            {"actormesh": 10},
            Floor("local torch", partial(floors.eager_chain, operators=1000)),
            _MONARCH,
        ),
    ],
    "workspace": [
        Case(
            "sync-edit",
            "sync one edit in a 10,000-file tree",
            measurements.sync_one_edit,
            {"actormesh": 1},
            Floor("`stat`", floors.stat_tree),
            ("rsync",),
        ),
    ],
    "death": [
        Case(
            "kill-to-error",
            "from SIGKILL to the caller's error",
            measurements.kill_to_error,
            {"actormesh": 1},
            _SOCKET,
        ),
    ],
    "restart": [
        Case(
            "kill-to-reply",
            "from SIGKILL to a replaced torch rank's reply",
            measurements.kill_to_reply,
            {"actormesh": 10},
            _FORK,
            ("ray",),
        ),
    ],
    **_recovery_trials("10M"),
    **_recovery_trials("135M"),
}

CASES = {case.name: case for cases in TRIALS.values() for case in cases}
