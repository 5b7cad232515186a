"""Chooses the cores and memory to ask Slurm for, where the user has named none.

Slurm's own default is one core and the site's smallest memory, for all the procs of a node.
"""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

_WHOLE_NODE = "--exclusive"
_ALL_MEMORY = "--mem=0"

_OPTIONS = {
    "cores": ("-c", "--cpus-per-task", "--cpus-per-gpu", "--mincpus"),
    "memory": ("--mem", "--mem-per-cpu", "--mem-per-gpu"),
    "exclusive": ("--exclusive",),
    "shared": ("-s", "--oversubscribe"),
    "partition": ("-p", "--partition"),
    "gpus": ("--gpus-per-node", "--gpus-per-task"),
    "all_gpus": ("-G", "--gpus"),
    "gres": ("--gres",),
}


class NodeType(NamedTuple):
    """The size of some nodes of a partition, as `sinfo` gives it."""

    partition: str
    """With a `*` at the end if it is the default one."""
    cpus: int
    megabytes: int
    gres: str


def default_options(
    given: Sequence[str],
    env: Mapping[str, str],
    nodes: int,
    node_types: Callable[[], Sequence[NodeType]],
    *,
    may_take_whole_nodes: bool,
) -> list[str]:
    """Return the options to add to `given`, the user's own options for `sbatch`.

    A job that asks for some of a node's GPUs gets the same share of its cores and memory. Any other
    job that names no cores gets whole nodes, and a whole node comes with all its memory.
    """
    asked = _read(given, env)
    if "exclusive" in asked:
        return [] if "memory" in asked or asked["exclusive"] else [_ALL_MEMORY]
    share = None
    if not asked.keys() >= {"cores", "memory"} and (gpus := _gpus_per_node(asked, nodes)):
        share = _share(gpus, asked.get("partition", ""), node_types())
    is_free_to_choose = may_take_whole_nodes and not asked.keys() & {"cores", "shared"}
    if is_free_to_choose and (share is None or share.is_whole):
        options = {"cores": _WHOLE_NODE, "memory": _ALL_MEMORY}
    elif share:
        memory = _ALL_MEMORY if share.is_whole else f"--mem={share.megabytes}M"
        options = {"cores": f"--cpus-per-task={share.cpus}", "memory": memory}
    else:
        options = {}
    return [option for what, option in options.items() if what not in asked]


class _Share(NamedTuple):
    cpus: int
    megabytes: int
    is_whole: bool


def _share(gpus: int, partitions: str, types: Sequence[NodeType]) -> _Share | None:
    """Return the part of a node that goes with so many GPUs, on the poorest node that has them."""

    def is_chosen(name: str) -> bool:
        return name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*")

    counted = [(each, _count_gpus(each.gres)) for each in types if is_chosen(each.partition)]
    if not (fitting := [(each, total) for each, total in counted if total >= gpus]):
        return None
    return _Share(
        cpus=max(1, min(each.cpus * gpus // total for each, total in fitting)),
        megabytes=max(1, min(each.megabytes * gpus // total for each, total in fitting)),
        is_whole=all(total == gpus for _, total in fitting),
    )


def _read(given: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Return the values of `_OPTIONS` that are set, as arguments or as `SBATCH_*` variables."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for what, flags in _OPTIONS.items():
        variables = [f"SBATCH_{flag[2:].upper().replace('-', '_')}" for flag in flags]
        variables += ["SBATCH_MEM_PER_NODE"] if what == "memory" else []
        default = next((env[name] for name in variables if name in env), None)
        parser.add_argument(*flags, dest=what, nargs="?", const="", default=default)
    found = vars(parser.parse_known_args(given)[0])
    return {what: value for what, value in found.items() if value is not None}


def _gpus_per_node(asked: Mapping[str, str], nodes: int) -> int:
    def count(what: str) -> int:
        return _count_gpus(",".join(f"gpu:{each}" for each in asked[what].split(",")))

    if "gpus" in asked:
        return count("gpus")
    if "all_gpus" in asked:
        return -(-count("all_gpus") // nodes)
    return _count_gpus(asked.get("gres", ""))


def _count_gpus(gres: str) -> int:
    """Count the GPUs in a list such as "gpu:a100:4(S:0,1),nic:2". A missing number is 1."""
    entries = [each.split(":") for each in re.sub(r"\(.*?\)", "", gres).split(",")]
    return sum(int(each[-1]) if each[-1].isdecimal() else 1 for each in entries if each[0] == "gpu")
