"""`python -m chaos.soak`: exits with 1 if a process grows over many calls, spawns and stops."""

import argparse
import contextlib
import functools
import time

import psutil
from tabulate import tabulate

from chaos import command
from chaos.cluster import Cluster
from chaos.usage import least
from mesh_server.model.limits import MIB
from support import eventually

_WARM_UP_CYCLES = 12
_SETTLE_SECONDS = 1.5  # A link to a proc is kept for a second after its end.


def _arguments():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    add = parser.add_argument
    add("--calls", type=int, default=1_000_000, help="how many, after a fifth more to warm up")
    add("--cycles", type=int, default=500, help="spawns and stops of a proc, likewise")
    add("--patience", type=float, default=30, help="the seconds that a process gets to shrink")
    return command.parse(parser)


def _run(options, directory):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, directory, ["gauge", "small_tables", *options.plant])
        script = cluster.start_controller("chaos.soak.controller")
        _work(script, options.calls // 5, max(options.cycles // 5, _WARM_UP_CYCLES))
        processes = dict(_family(script, ["controller", "coordinator", "template", "worker"]))
        for host, agent in enumerate(cluster.agents):
            processes |= _family(agent, [f"{r} {host}" for r in ("agent", "template", "worker")])
        least(processes, directory)  # The gauge itself fills some caches at first.
        before = least(processes, directory, _SETTLE_SECONDS, lambda _: False)
        began = time.monotonic()
        _work(script, options.calls, options.cycles)
        seconds = time.monotonic() - began
        growth = functools.partial(_growth, before, options.cycles)
        after = least(processes, directory, options.patience, lambda now: not growth(now))
    print(f"{options.calls:,} calls and {options.cycles:,} cycles in {seconds:.0f} s")
    print(_table(before, after))
    return growth(after)


def _work(script, calls, cycles):
    """Each cycle says when it is done, so a hang is noticed however long the work is."""
    done = script.stdout.count("done")
    script.enter(f"{calls} {cycles}")
    for cycle in range(1, cycles + 1):
        script.expect("done", done + cycle)


def _family(script, roles):
    """Name a process, its only child, and so on. After a stall, py-spy is briefly a child too."""

    def family():
        found = [psutil.Process(script.process.pid), *script.children(recursive=True)]
        return len(found) == len(roles) and found

    return zip(roles, eventually(family), strict=True)


def _growth(before, cycles, after):
    return [
        f"{name}: {each}"
        for name in after
        for each in after[name].growth_since(before[name], cycles)
    ]


def _table(before, after):
    def cells(usage):
        return f"{usage.memory / MIB:.1f}", usage.threads, usage.descriptors, usage.objects.total()

    rows = [
        [name, *map("{} -> {}".format, cells(before[name]), cells(after[name]))] for name in after
    ]
    return tabulate(rows, ["process", "MiB", "threads", "descriptors", "objects"], "github")


if __name__ == "__main__":
    command.run(_run, _arguments())
