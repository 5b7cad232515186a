"""`python -m chaos.syncs`: syncs weights through a store while its procs are killed.

It exits with 1 if a reader ever sees a torn version. Each attempt at a version has other contents,
so a mix of two attempts shows too.
"""

import argparse
import collections
import contextlib
import os
import random
import sys
import threading

import psutil
import torch

from mesh_client import Actor, Restart, SupervisionError, attach_to_workers, endpoint
from mesh_client.store import StateStore, VersionGoneError, pulling
from support import WAIT, eventually, is_alive, values
from support.loopback_agents import Agent
from support.sharded import PRELOAD, keepers, state_of

SHAPES = {"wide": (64, 2001), "tall": (1003, 96), "row": (1, 5)}
VICTIMS = ("trainer", "generator", "keeper")


class Member(Actor):
    def __init__(self, store, skips_a_read=False):
        self.store, self.state = store, state_of(-1, 1, SHAPES)
        if skips_a_read:
            pairs = pulling._pairs
            pulling._pairs = lambda *args: list(pairs(*args))[1:]

    @endpoint
    def pid(self):
        return os.getpid()

    @endpoint
    def publish(self, version, contents):
        self.store.publish(state_of(contents, 0, SHAPES), version).get(WAIT)

    @endpoint
    def pull(self, pin):
        """Return the version, or None if it is gone, the contents, and whether they are whole."""
        try:
            version = self.store.pull(self.state, version=pin).get(WAIT)
        except VersionGoneError:
            version = None
        expected = state_of(self.state["step"], 1, SHAPES)
        same = all(torch.equal(self.state[name].tensor, expected[name].tensor) for name in SHAPES)
        return version, self.state["step"], same


class Run:
    """Two hosts, each with a trainer and with one replica of two generators."""

    def __init__(self, hosts, seed, copies, scope, plant=False):
        self.random, self.counts, self.violations = random.Random(seed), collections.Counter(), []
        self.store, self.versions = StateStore("weights", copies=copies), {}
        self.procs = [
            hosts.spawn_procs(
                {"gpus": gpus}, preload=PRELOAD, restart=Restart(100, 1.0, scope=each)
            )
            for gpus, each in ((1, scope), (2, "rank"))
        ]
        self.trainers = self.procs[0].spawn("trainers", Member, self.store)
        self.generators = self.procs[1].spawn("generators", Member, self.store, plant)

    def sync(self, version, kill):
        """Publish a version until that has worked, while both replicas pull what there is."""
        killer = self._killer(kill)
        has_published = False
        while not has_published:
            self.versions[contents := len(self.versions)] = version
            publishing = self.trainers.publish.call(version, contents)
            if self.counts["syncs"]:
                self._pull()
            with contextlib.suppress(SupervisionError):
                has_published = bool(publishing.get(WAIT))
        self._pull()
        killer()
        self.counts["syncs"] += 1

    def stop(self):
        """Stop everything, once the last victim has been replaced."""
        eventually(lambda: all(map(self._processes, VICTIMS)))
        for each in (*self.procs, self.store):
            each.stop().get(WAIT)

    def _pull(self):
        try:
            pin = self.store.pin().get(WAIT)
        except VersionGoneError:
            self.counts["lost"] += 1
            return
        with pin:
            replies = values(self.generators.pull.call_settled(pin))
        pulled = set()
        for reply in replies:
            if isinstance(reply, SupervisionError):
                continue
            if isinstance(reply, Exception):
                raise reply
            version, contents, is_whole = reply
            self.counts["pulls" if version is not None else "lost"] += 1
            if not is_whole or version not in (None, self.versions.get(contents)):
                self.violations.append(f"a generator has a torn version {pin}: {reply}")
            if version is not None:
                pulled.add((version, contents))
        if len(pulled) > 1:
            self.violations.append(f"the pin of version {pin} gave {sorted(pulled)}")

    def _killer(self, kind):
        """Kill a process in a moment. Return a function that waits until it is gone."""
        choice, delay = self.random.random(), self.random.uniform(0, 0.02)
        if not kind or not (processes := eventually(lambda: self._processes(kind))[0]):
            return lambda: None
        victim = processes[int(choice * len(processes))]
        (timer := threading.Timer(delay, victim.kill)).start()
        self.counts[f"{kind} kills"] += 1
        return lambda: (timer.join(), eventually(lambda: not is_alive(victim.pid)))

    def _processes(self, kind):
        with contextlib.suppress(SupervisionError, psutil.NoSuchProcess):  # From the last kill.
            if kind == "keeper":
                return [list(keepers(self.store).values())]
            mesh = self.trainers if kind == "trainer" else self.generators
            return [list(map(psutil.Process, values(mesh.pid.call())))]


def run(hosts, seed, syncs, *, kill_every=10, copies=2, scope="mesh", plant=False):
    """Return the counts of what happened, and the violations."""
    job = Run(hosts, seed, copies, scope, plant)
    for version in range(syncs):
        turn, rest = divmod(version + 1, kill_every)
        job.sync(version, None if rest else VICTIMS[turn % len(VICTIMS)])
    job.stop()
    return job.counts, job.violations


def main():
    parser = argparse.ArgumentParser(prog="python -m chaos.syncs", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(1 << 16), help="default: a random one")
    add("--syncs", type=int, default=1000, help="default: %(default)s")
    add("--kill-every", type=int, default=10, metavar="SYNCS", help="default: %(default)s")
    add("--copies", type=int, choices=(1, 2), default=2, help="default: %(default)s")
    add("--scope", choices=("mesh", "rank"), default="mesh", help="of the trainers' restarts")
    add("--plant", action="store_true", help="have readers skip a block, which must be caught")
    options = vars(parser.parse_args())
    print(f"seed {options['seed']}", flush=True)
    with Agent() as first, Agent() as second:
        addresses = [first.address, second.address]
        hosts = attach_to_workers(workers=addresses, ca="trust_all_connections")
        counts, violations = run(hosts, **options)
        hosts.stop().get(WAIT)
    print(", ".join(f"{count} {name}" for name, count in sorted(counts.items())))
    print(f"{len(violations)} torn versions", *violations[:5], sep="\n")
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
