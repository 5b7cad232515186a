"""Work for a stop or an exit to find: parcels that are queued, running, in transit or passed on."""

import os
import time

from mesh_client import Actor, SupervisionError, current_rank, endpoint
from mesh_server.model.limits import MIB

HURRY_SECONDS = 0.3
"""The timeout of a hurried stop."""

_STEP_SECONDS = 0.05
_SLOW_SECONDS = 1.5  # More than a hurried stop, an error or a signal allows.
_HOPS = 5
_BALLAST = 2 * MIB


class Courier(Actor):
    """Records each parcel once it has finished with it."""

    def __init__(self, history, mesh):
        self._history, self._mesh = history, mesh
        self._rank = current_rank().rank

    @endpoint
    def carry(self, couriers, parcel, seconds, hops, ballast):
        time.sleep(seconds)
        if hops:  # To another host: each has two neighbouring ranks.
            rank = (self._rank + 3) % couriers.size()
            _post(self._history, self._mesh, couriers, rank, seconds, hops - 1, ballast)
        self._history.record("carried", parcel=parcel)

    @endpoint
    def save(self):
        self._history.record("saved", mesh=self._mesh, rank=self._rank)

    def __cleanup__(self, error):
        self._history.record("cleaned", mesh=self._mesh, rank=self._rank)


class Couriers:
    """A mesh of couriers that have started. Its `name` must be the only one in the job."""

    def __init__(self, history, procs, name):
        self._history, self._name = history, name
        self.actors = procs.flatten("rank").spawn(name, Courier, history, name)
        self.actors.initialized.get()

    def load(self, *, slow):
        """Give every rank a queue, and then send two parcels that go from host to host.

        The last of those is still on its way when the queues are empty.
        """
        post = self._history, self._name, self.actors
        for rank in range(self.actors.size()):
            for seconds in (_STEP_SECONDS, _SLOW_SECONDS if slow else _STEP_SECONDS, 0):
                _post(*post, rank, seconds)
        _post(*post, 0, _STEP_SECONDS, _HOPS)
        _post(*post, self.actors.size() - 1, _STEP_SECONDS, _HOPS, os.urandom(_BALLAST))


def stop_in_mid_work(history, hosts, addresses, how, name):
    """Start couriers on two procs of each host, load them, and end them in the way `how`."""
    failures = []

    def on_failure(failure):
        failures.append(failure)
        return True

    began = time.monotonic()
    try:
        with hosts.spawn_procs({"gpus": 2}, name=name, on_failure=on_failure) as procs:
            couriers = Couriers(history, procs, name)
            couriers.load(slow=how == "hurried stop")
            if how == "stop":
                couriers.actors.stop().get()
            elif how == "hurried stop":
                procs.stop(timeout=HURRY_SECONDS).get()
            over = time.monotonic()
    except (SupervisionError, ConnectionError) as error:
        failures.append(error)
    if failures or how == "with":
        over = time.monotonic()
    facts = {"mesh": name, "ranks": 2 * hosts.size(), "errors": list(map(str, failures))}
    history.record("stopped", how=how, hosts=addresses, began=began, over=over, **facts)


def _post(history, mesh, couriers, rank, seconds, hops=0, ballast=b""):
    """A parcel is accepted once its broadcast has returned. The event says if it was refused."""
    parcel, error = os.urandom(6).hex(), None
    try:
        couriers.slice(rank=rank).carry.broadcast(couriers, parcel, seconds, hops, ballast)
    except SupervisionError as refusal:
        error = str(refusal)
    history.record("posted", parcel=parcel, mesh=mesh, rank=rank, error=error)
