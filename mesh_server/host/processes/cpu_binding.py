"""Binds the calling process to cpus and NUMA nodes."""

import os
from collections.abc import Mapping
from pathlib import Path

from mesh_server.host.processes import linux
from mesh_server.host.processes.recipe import check_bind, parse_numbers


def apply_bind(bind: Mapping[str, str]) -> None:
    """Apply a `proc_bind`, or raise ValueError naming the entry that this machine can't meet."""
    check_bind(bind)
    # Named cpus come last, so that they win over the cpus of a node.
    for key, apply in (
        ("membind", linux.bind_memory),
        ("cpunodebind", _bind_to_nodes),
        ("physcpubind", _bind_to_cpus),
        ("cpus", _bind_to_cpus),
    ):
        try:
            if key in bind:
                apply(parse_numbers(bind[key]))
        except (OSError, ValueError) as error:
            raise ValueError(f"proc_bind {key}={bind[key]} can't be met here: {error}") from None


def _bind_to_nodes(nodes: set[int]) -> None:
    lists = (Path(f"/sys/devices/system/node/node{node}/cpulist").read_text() for node in nodes)
    os.sched_setaffinity(0, parse_numbers(",".join(lists)))


def _bind_to_cpus(cpus: set[int]) -> None:
    os.sched_setaffinity(0, cpus)
    if missing := cpus - os.sched_getaffinity(0):
        raise ValueError(f"cpu {min(missing)} is not available")
