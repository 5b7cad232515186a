"""The script of a job under faults: it keeps traffic going, and respawns what fails.

It waits to be measured when it is "ready" and when it has "settled". Each line on stdin takes it
a step on: to begin, to settle, to get busy again, and to end in the way that the line names.
Before it settles, a line such as "0 2 with" has it make that kind of stop on those two hosts.
"""

import concurrent.futures
import faulthandler
import functools
import importlib
import itertools
import os
import signal
import sys
import threading
import time

from chaos.actors import Borrower, Sink, announce
from chaos.couriers import Couriers, stop_in_mid_work
from chaos.flood import flood
from chaos.futures import Futures
from chaos.history import History
from chaos.plan import CLEAN, HOSTS, LEASE, PER_HOST, RANKS
from chaos.stranger import intrude
from chaos.traffic import Driver, Traffic, World
from mesh_client import attach_to_workers, this_host
from mesh_server.transport.grpc.credentials import Credentials

_RETRY_SECONDS = 0.1
_PROBE_SECONDS = 10.0
_NOTICE_SECONDS = 1.5  # More than a proc outlasts a SIGTERM that only it has had.


class Workload:
    """Each activity runs on a thread of its own."""

    def __init__(self, history, patience, seed, torch, credentials, addresses):
        self._history, self._patience = history, patience
        self._credentials, self._addresses = credentials, addresses
        self._calm = threading.Event()
        self._broken = [threading.Event() for _ in range(HOSTS)]
        self._hosts = hosts = attach_to_workers(workers=addresses, ca=credentials, lease=LEASE)
        procs = hosts.spawn_procs(
            {"gpus": PER_HOST}, lambda: announce(history), "workers", on_failure=self._on_failure
        )
        self._procs = procs = procs.flatten("rank")
        places = [this_host(), *(hosts.slice(hosts=host) for host in range(HOSTS))]
        meshes = procs.spawn("sinks", Sink, history), procs.spawn("borrowers", Borrower, history)
        self._world = World(history, patience, seed, torch, addresses, places, *meshes)
        self._drivers = procs.spawn("drivers", Driver, self._world)
        self._drivers.initialized.get()
        self._traffic = Traffic(self._world)
        for host in range(HOSTS):
            threading.Thread(target=self._mend, args=[host], daemon=True).start()

    def warm_up(self):
        """Have each host send the next a volley, and use every way once."""
        volley = self._drivers.slice(rank=slice(0, RANKS, PER_HOST)).volley
        self._traffic.futures.ask("volleys", volley.call)
        self._finish()

    def run_until(self, wait):
        """Keep the job busy while `wait()` blocks, and then see every future to its end."""
        drivers = [functools.partial(self._drive, rank) for rank in range(RANKS)]
        with concurrent.futures.ThreadPoolExecutor(RANKS + 2) as pool:
            running = [pool.submit(each) for each in (*drivers, self._send, self._probe)]
            wait()
            self._calm.set()
        for each in running:
            each.result()
        self._finish()

    def stop_on_request(self):
        """Make the stop that each line of stdin asks for, until an empty one."""
        for number, line in enumerate(iter(input, "")):
            *pair, how = line.split(maxsplit=2)
            low, high = sorted(map(int, pair))
            hosts = self._hosts.slice(hosts=slice(low, high + 1, high - low))
            addresses = [self._addresses[low], self._addresses[high]]
            stop_in_mid_work(self._history, hosts, addresses, how, f"couriers{number}")

    def stir(self):
        """Leave the workers busy, each with a nested proc, and return couriers in their procs."""
        futures, couriers = self._traffic.futures, Couriers(self._history, self._procs, "couriers")
        futures.attempt("nest", self._drivers.nest.call)
        for _ in range(3):
            futures.send("step", lambda _: self._drivers.step.broadcast())
        return couriers

    def _finish(self):
        while not self._traffic.futures.attempt("finish", self._drivers.finish.call):
            time.sleep(_RETRY_SECONDS)
        self._traffic.finish()

    def _on_failure(self, failure):
        self._history.record("failure", report=failure.report(), handled=True)
        for rank in failure.ranks:
            self._broken[rank // PER_HOST].set()
        return True

    def _mend(self, host):
        futures, broken = Futures(self._history, self._patience), self._broken[host]
        procs = self._procs.slice(rank=slice(host * PER_HOST, (host + 1) * PER_HOST))
        while broken.wait():
            broken.clear()
            if not futures.attempt("respawn", procs.respawn):
                broken.set()

    def _drive(self, rank):
        futures, driver = Futures(self._history, self._patience), self._drivers.slice(rank=rank)
        while not self._calm.is_set():
            if not futures.attempt("step", driver.step.call_one):
                time.sleep(_RETRY_SECONDS)

    def _send(self):
        while not self._calm.is_set():
            self._traffic.step()

    def _probe(self):
        """Play the stranger and flood an actor now and then, and at least once undisturbed."""
        futures = Futures(self._history, self._patience)
        for rank in itertools.cycle(range(RANKS)):
            if not (self._intrude(futures, rank) and self._flood(futures, rank)):
                time.sleep(_RETRY_SECONDS)
            elif self._calm.wait(_PROBE_SECONDS):
                return

    def _intrude(self, futures, rank):
        sink, address = self._world.sinks.slice(rank=rank), self._addresses[rank // PER_HOST]
        whereabouts = futures.ask("whereabouts", sink.whereabouts.call_one)
        return whereabouts and intrude(self._history, address, self._credentials, whereabouts)

    def _flood(self, futures, rank):
        proc, sink = self._procs.slice(rank=rank), self._world.sinks.slice(rank=rank)
        return flood(futures, self._history, proc, sink)


def main(path, patience, seed, library, credentials, *addresses):
    faulthandler.register(signal.SIGUSR1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    importlib.import_module(library)
    history, credentials = History(path), Credentials.load(credentials)
    workload = Workload(
        history, float(patience), int(seed), library == "torch", credentials, addresses
    )
    history.record("born", process=os.getpid(), role="controller")
    workload.warm_up()
    history.record("ready")
    input()
    workload.run_until(workload.stop_on_request)
    history.record("settled")
    input()
    couriers = workload.stir()
    history.record("busy")
    _end(history, couriers, input())


def _end(history, couriers, how):
    """Load the couriers, and then return, raise, or wait for a signal."""
    signals = []
    if how == "handled sigterm to all":
        signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    couriers.load(slow=how not in CLEAN)
    history.record("ending", how=how, mesh="couriers", ranks=RANKS)
    if how == "raise":
        raise RuntimeError("the script was told to raise")
    if how != "return":
        while not signals:
            time.sleep(_RETRY_SECONDS)
        time.sleep(_NOTICE_SECONDS)
        couriers.actors.save.call().get()
        couriers.load(slow=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
