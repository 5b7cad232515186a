"""Lets a process that no host agent has started, such as a rank of torchrun, be a proc of a job.

A host agent counts a proc as alive while a process that it started is. So it starts a stand-in,
which gives its identity to the guest over a socket, and exits when the guest closes that socket.
"""

import contextlib
import json
import os
import socket
import sys
import tempfile
from collections.abc import Iterator

from mesh_client.actors import hooks
from mesh_client.calls import scope
from mesh_client.calls.future import start_on
from mesh_client.meshes.embedded import EmbeddedRunner
from mesh_client.meshes.launch_options import BootstrapCommand
from mesh_server.agent.proc import Pickles, Proc
from mesh_server.host.starter import PROC_VARIABLE
from mesh_server.model.ids import ProcId
from mesh_server.model.job_directory import JobDirectory, runtime_parent
from mesh_server.model.limits import STOP_SECONDS
from mesh_server.transport import waiting
from mesh_server.transport.loop import io_loop

_JOIN_SECONDS = 300.0


class _Guest(EmbeddedRunner):
    """While this proc lasts, the code of its process belongs to the job."""

    def __init__(self, job_dir: JobDirectory, me: ProcId, settled: waiting.Flag) -> None:
        super().__init__(job_dir, me)
        self._settled = settled

    def start(self, proc: Proc, bootstrap: Pickles) -> None:
        super().start(proc, bootstrap)
        scope.outermost = self.scope
        self._settled.set()


def stand_in_command(path: str) -> BootstrapCommand:
    """Return the command of a proc whose place is taken by the guest that listens at `path`."""
    return BootstrapCommand(args=("-m", "mesh_client.monarch.guests", path))


@contextlib.contextmanager
def joining() -> Iterator[str]:
    """Give the path for `stand_in_command`. The block's end waits until this process has joined."""
    with (
        tempfile.TemporaryDirectory(prefix="mesh-guest-", dir=runtime_parent()) as directory,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(path := os.path.join(directory, "guest"))
        listener.listen()
        listener.settimeout(_JOIN_SECONDS)
        yield path
        try:
            stand_in, _ = listener.accept()
        except TimeoutError:
            raise TimeoutError(f"no job took this process in within {_JOIN_SECONDS:g} s") from None
    _join(stand_in)


def _join(stand_in: socket.socket) -> None:
    with stand_in.makefile() as lines:
        identity = json.loads(lines.readline())
    job_dir, me = JobDirectory.from_environ(identity), ProcId.parse(identity[PROC_VARIABLE])
    loop, settled, pid = io_loop(), waiting.Flag(), os.getpid()
    guests: list[_Guest] = []

    async def run() -> None:
        try:
            guests.append(guest := _Guest(job_dir, me, settled))
            loop.add_reader(stand_in, guest.abort)  # The stand-in was killed.
            await guest.run()
        finally:
            scope.outermost = None
            scope.process_scopes.pop(job_dir.job, None)
            loop.remove_reader(stand_in)
            stand_in.close()
            settled.set()

    running = start_on(loop, run)

    @hooks.before_exit.register
    def leave() -> None:
        if os.getpid() == pid and not running.done():
            loop.call_soon_threadsafe(guests[0].exit)
            with contextlib.suppress(TimeoutError):
                running.exception(STOP_SECONDS)

    settled.wait()
    if scope.outermost is None:
        raise ConnectionError("the job ended before this process joined") from running.exception()


def _stand_in(path: str) -> None:
    identity = JobDirectory.from_environ(os.environ).to_environ()
    with socket.socket(socket.AF_UNIX) as guest:
        guest.connect(path)
        guest.sendall(
            json.dumps(identity | {PROC_VARIABLE: os.environ[PROC_VARIABLE]}).encode() + b"\n"
        )
        guest.recv(1)


if __name__ == "__main__":
    _stand_in(sys.argv[1])
