"""torchrun, which restarts its ranks from a checkpoint on disk."""

import contextlib
import subprocess
import sys
from multiprocessing.connection import Listener
from pathlib import Path

from benchmarks.adapters import free_ports
from benchmarks.llama import RANKS


class Training:
    """A run under one torchrun agent. That agent survives, so no new node has to be found."""

    def __init__(self, folder: Path) -> None:
        self._listener = Listener(family="AF_UNIX")
        flags = [f"--nproc-per-node={RANKS}", "--max-restarts=3", "--monitor-interval=0.01"]
        flags += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
        ranks = ["-m", "benchmarks.llama", str(self._listener.address), str(folder)]
        subprocess.Popen([sys.executable, "-m", "torch.distributed.run", *flags, *ranks])
        self._reports = self._listener.accept()
        self._pid = 0

    def step(self) -> tuple[int, float]:
        """Wait for the next finished step, and return its number and the last rank's loss."""
        while True:
            with contextlib.suppress(EOFError):
                step, loss, self._pid = self._reports.recv()
                return step, loss
            self._reports = self._listener.accept()

    def last_host(self) -> list[int]:
        """Return the pid of the last rank."""
        return [self._pid]
