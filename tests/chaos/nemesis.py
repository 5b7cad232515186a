"""Inflicts planned faults on a running job, several at a time."""

import concurrent.futures
import contextlib
import signal
import time

import psutil

from chaos.plan import BULK_PORT, COSTS_A_HOST, HOSTS, KILLS, LEASE, PER_HOST, RANKS, STOPS
from support import eventually

_PACE_SECONDS = 0.15
_REST_SECONDS = {
    "reset": LEASE / 4,
    "short partition": 0.75 * LEASE,
    "long partition": 2 * LEASE,
    "one-sided partition": 2 * LEASE,
    "kill agent": 2 * LEASE,
}
"""A link needs time to dial again, or short silences would add up to more than the lease."""


class Nemesis:
    """A fault waits for a live victim, so a job that does not recover makes it raise."""

    def __init__(self, cluster, script, census, history, patience):
        self._cluster = cluster
        self._script = script
        self._census = census
        self._history = history
        self._patience = patience

    def inflict(self, faults, deadline):
        """Begin each fault, in order, as soon as no other is using what it needs."""
        waiting, running = list(faults), {}
        with concurrent.futures.ThreadPoolExecutor(4 * RANKS) as pool:
            while running or (waiting and time.monotonic() < deadline):
                for future in [each for each in running if each.done()]:
                    del running[future]
                    future.result()
                busy = set().union(*running.values())
                fault = next((each for each in waiting if busy.isdisjoint(_needs(each))), None)
                if fault and time.monotonic() < deadline:
                    waiting.remove(fault)
                    running[pool.submit(self._strike, fault)] = _needs(fault)
                time.sleep(_PACE_SECONDS)

    def _strike(self, fault):
        if fault.name in KILLS or "freeze" in fault.name:
            self._await_victim(fault, lambda: self._signal(fault))
            return
        if fault.name in STOPS:
            self._stop(fault)
            return
        if fault.name in COSTS_A_HOST:  # Or one after another would never let the host recover.
            self._await_victim(fault, lambda: self._census.living(rank=fault.rank))
        if fault.name == "one-sided partition":
            self._await_victim(
                fault, lambda: all(self._census.living(rank=r) for r in range(RANKS))
            )
        began = time.monotonic()
        if fault.name == "kill agent":
            self._kill_agent(fault)
        else:
            self._disturb_network(fault)
        hosts = [self._cluster.addresses[h] for h in (fault.host, fault.peer) if h is not None]
        self._history.record("fault", name=fault.name, began=began, hosts=hosts)
        time.sleep(_REST_SECONDS[fault.name])

    def _await_victim(self, fault, condition):
        try:
            eventually(condition, self._patience)
        except AssertionError:
            raise AssertionError(f"{fault} found no victim in {self._patience:g} s") from None

    def _signal(self, fault):
        """Return whether there was a victim."""
        roles = {"kill nested": {"role": "nested"}, "freeze controller": {"role": "controller"}}
        began = time.monotonic()
        for pid in self._census.living(**roles.get(fault.name, {"rank": fault.rank})):
            with contextlib.suppress(psutil.NoSuchProcess):
                victim = psutil.Process(pid)
                if victim.status() != psutil.STATUS_ZOMBIE:
                    _kill_or_freeze(victim, fault)
                    self._history.record("fault", name=fault.name, began=began, process=pid)
                    return True
        return False

    def _stop(self, fault):
        """Have the controller make the stop, once both hosts are in the job."""
        census, ranks = self._census, (fault.rank, fault.peer * PER_HOST)
        self._await_victim(fault, lambda: all(census.living(rank=rank) for rank in ranks))
        began, before = time.monotonic(), census.kinds["stopped"]
        self._script.enter(f"{fault.host} {fault.peer} {fault.name}")
        try:
            eventually(lambda: census.kinds["stopped"] > before, self._patience)
        except AssertionError:
            raise AssertionError(f"{fault} had not ended after {self._patience:g} s") from None
        self._history.record("fault", name=fault.name, began=began)

    def _kill_agent(self, fault):
        agent = self._cluster.agents[fault.host]
        agent.process.kill()
        agent.wait()
        time.sleep(fault.seconds)
        self._cluster.restart_agent(fault.host)

    def _disturb_network(self, fault):
        machine = self._cluster.hosts[fault.host]
        others = "192.0.2.0/24" if fault.peer is None else self._cluster.hosts[fault.peer].address
        if fault.name == "one-sided partition":
            others = "{" + ", ".join(h.address for h in self._cluster.hosts if h != machine) + "}"
        seconds = fault.seconds
        if fault.name == "reset" and fault.rank % 2:  # Transfers break again and again, midway.
            sometimes = "tcp flags & (syn | rst) == 0 numgen random mod 8 0 reject with tcp reset"
            machine.filter(*(f"tcp {end} {BULK_PORT} {sometimes}" for end in ("sport", "dport")))
            seconds *= 3
        elif fault.name == "reset":
            # Dropping a SYN or a reset too would leave one end waiting, as in a partition.
            machine.filter(f"ip saddr {others} tcp flags & (syn | rst) == 0 reject with tcp reset")
        else:
            machine.filter(f"ip saddr {others} drop", outbound=[f"ip daddr {others} drop"])
        time.sleep(seconds)
        machine.filter()


def _kill_or_freeze(victim, fault):
    victim.send_signal(signal.SIGKILL if fault.name in KILLS else signal.SIGSTOP)
    time.sleep(fault.seconds)
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.resume()


def _needs(fault):
    """A proc may be killed while it is frozen, but each host's network has one fault at a time.

    Only a third host can show which of two is cut off, so a one-sided partition needs them all.
    A stop's hosts may be reset or briefly cut off, but losing one would excuse its lost work.
    """
    if fault.name in STOPS:
        return {"stop", ("present", fault.host), ("present", fault.peer)}
    if fault.name in ("kill nested", "freeze controller"):
        return {fault.name}
    if fault.name == "kill" or "freeze" in fault.name:
        return {(fault.name == "kill", fault.rank)}
    if fault.name in COSTS_A_HOST:
        present = range(HOSTS) if fault.name == "one-sided partition" else [fault.host]
        return {fault.host, *(("present", host) for host in present)}
    return {fault.host, fault.name} if fault.name == "short partition" else {fault.host}
