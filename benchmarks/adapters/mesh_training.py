"""Training on actormesh, with a spare host and the state in a `StateStore`."""

import contextlib
import tempfile
from pathlib import Path

import psutil

from benchmarks.llama import RANKS, Rank
from mesh_client import Actor, Future, Restart, SupervisionError, attach_to_workers, endpoint
from mesh_client.job.host_agent_process import HostAgentProcess
from mesh_client.spmd import device_mesh
from mesh_client.store import StateStore
from mesh_server.transport.grpc.certificates import new_credentials

_PRELOAD = ("transformers", "mesh_client.store", "benchmarks.llama")


class Trainer(Actor):
    """One rank. A replacement goes on from the store."""

    def __init__(self, folder: Path, store: StateStore) -> None:
        self._rank, self._store = Rank(folder, device_mesh("cpu")), store
        self._done = store.restore(state := self._rank.state()).get() or 0
        if self._done:
            self._rank.load(state)
        self._publishing: Future[object] | None = None

    @endpoint
    def step(self, publish: bool) -> tuple[int, float]:
        """Take the next step, and return its number and its loss."""
        loss = self._rank.backward(self._done + 1)
        if self._publishing:
            self._publishing.get()
        self._rank.update()
        self._done += 1
        if publish:
            self._publishing = self._store.publish(self._rank.state(), version=self._done)
        return self._done, loss


class Training:
    """A run on a host agent for each rank, and one more as a spare, with TLS between them."""

    def __init__(self, folder: Path) -> None:
        credentials = str(new_credentials().save(tempfile.mkdtemp()).parent)
        self._agents = [HostAgentProcess(credentials, {}) for _ in range(RANKS + 1)]
        for agent in self._agents:
            agent.wait_until_listening()
        *workers, spare = (agent.address for agent in self._agents)
        hosts = attach_to_workers(workers=workers, spares=[spare], ca=credentials)
        procs = hosts.spawn_procs(preload=_PRELOAD, restart=Restart(scope="mesh"))
        self.store = StateStore("training", copies=2, keep=1)
        self._trainers = procs.spawn("trainers", Trainer, folder, self.store)
        self.step()
        self.store.pin().get().release()  # From now on, some version has both its copies.

    def step(self, *, publish: bool = True) -> tuple[int, float]:
        """Wait for the next finished step, and return its number and the last rank's loss."""
        while True:
            with contextlib.suppress(SupervisionError):
                return self._trainers.step.call(publish).get().values()[-1]

    def last_host(self) -> list[int]:
        """Return the pids of the last rank's host agent, and of all that it has started."""
        agent = psutil.Process(self._agents[RANKS - 1].pid)
        return [each.pid for each in (agent, *agent.children(recursive=True))]
