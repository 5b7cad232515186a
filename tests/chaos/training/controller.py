"""The script of the training job. It trains and reads the store until its stdin gets a line."""

import faulthandler
import signal
import sys
import threading
import time

from chaos.history import History
from chaos.training.actors import Trainer, announce, blank, stamps_in
from chaos.training.checker import HOSTS, LEASE, RANKS, SPARES
from mesh_client import ActorError, Restart, SupervisionError
from mesh_client.job import ProcessJob
from mesh_client.store import StateStore, VersionGoneError

_PAUSE_SECONDS = 0.05


def _read(history, store, calm):
    """Note which version is safe, and pull the whole state as a generator or an evaluator would."""
    while not calm.wait(_PAUSE_SECONDS):
        try:
            if (version := store.latest().get()) is not None:
                history.record("safe", version=version)
                version = store.pull(state := {**blank(), "stamp": 0}).get()
                plain = state.pop("stamp")
                history.record("pulled", version=version, stamps=stamps_in(state, plain))
        except VersionGoneError as error:
            history.record("lost", text=str(error))


def _train(history, procs, trainers, calm, broken):
    while not calm.is_set():
        try:
            if broken.is_set():  # The spares had run out.
                broken.clear()
                procs.respawn(all=True).get()
            results = trainers.step.call().get().values()
            history.record("stepped", steps=[step for step, _ in results], life=results[0][1])
        except (ActorError, RuntimeError) as error:
            history.record("interrupted", text=str(error)[:500])
            if not isinstance(error, SupervisionError | ActorError):
                broken.set()
            time.sleep(_PAUSE_SECONDS)


def main(path, *_):
    faulthandler.register(signal.SIGUSR1)
    history, calm, broken = History(path), threading.Event(), threading.Event()

    def on_failure(failure):
        history.record("failure", report=failure.report())
        broken.set()
        return True

    hosts = ProcessJob({"trainers": HOSTS}, spares=SPARES, lease=LEASE).state().trainers
    procs = hosts.spawn_procs(
        {"gpus": RANKS // HOSTS},
        lambda: announce(history),
        restart=Restart(max_restarts=1000, scope="mesh"),
        on_failure=on_failure,
    )
    store = StateStore("state", copies=2)
    trainers = procs.spawn("trainers", Trainer, history, store)
    threads = [
        threading.Thread(target=_read, args=[history, store, calm]),
        threading.Thread(target=_train, args=[history, procs, trainers, calm, broken]),
    ]
    for thread in threads:
        thread.start()
    input()
    calm.set()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
