"""Runs a host agent as a child process that exits when this process does."""

import atexit
import os
import site
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO, cast

from mesh_client.meshes.launch_options import WORKER_MODULE
from mesh_server.host.processes.proc_setup import inheritable_environment
from mesh_server.host.processes.roots import boot_command, find_roots
from mesh_server.model.limits import STOP_SECONDS

LOOPBACK = "127.0.0.1:0"

_lifelines: dict["HostAgentProcess", int] = {}
"""The write end of each host agent's stdin. A host agent exits when that pipe is closed.

They are raw descriptors, which neither garbage collection nor the interpreter's cleanup closes,
because the host agents must still run while the controller stops its procs at exit.
"""


class HostAgentProcess:
    """A child host agent, by default on a free loopback port, with the credentials in `directory`.

    The constructor starts it, with `env` added to this process's environment.
    """

    def __init__(self, directory: str, env: Mapping[str, str], listen: str = LOOPBACK) -> None:
        self.address = ""
        theirs, ours = os.pipe()
        try:
            self._child = subprocess.Popen(
                [*agent_command(directory, listen), "--until-eof"],
                stdin=theirs,
                stdout=subprocess.PIPE,
                env=agent_environment(env),
                start_new_session=True,  # Ctrl-C is for the script alone.
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        _lifelines[self] = ours
        self.pid = self._child.pid
        self._output = cast(IO[bytes], self._child.stdout)

    def wait_until_listening(self) -> None:
        """Return once `address` is known. Raises `RuntimeError` if the host agent exits first."""
        with self._output:
            for line in self._output:
                if line.startswith(b"listening on "):
                    self.address = line.split()[-1].decode()
                    return
        raise RuntimeError(f"a host agent exited with code {self._child.wait()} as it started")

    def close_lifeline(self) -> None:
        """Close this process's end of the host agent's stdin, which asks it to exit."""
        if self in _lifelines:
            os.close(_lifelines.pop(self))

    def reap(self) -> None:
        """Wait for the host agent to exit, and kill it if that takes too long."""
        try:
            self._child.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        self._output.close()

    def disown(self) -> None:
        """Keep `subprocess` from warning that the host agent still runs, or waiting for it."""
        self._child.returncode = 0


def end_all(agents: Sequence[HostAgentProcess]) -> None:
    """Ask the host agents to exit, and kill those that do not."""
    for agent in agents:
        agent.close_lifeline()
    for agent in agents:
        agent.reap()


def agent_command(directory: str, listen: str = LOOPBACK) -> list[str]:
    """Return the command that runs a host agent, from this copy of the runtime."""
    command = boot_command(sys.executable, find_roots(WORKER_MODULE), "mesh_client.cli")
    return [*command, "host", "--listen", listen, "--credentials", directory]


def agent_environment(extra: Mapping[str, str]) -> dict[str, str]:
    """Return this process's environment and `sys.path`, with `extra` added."""
    path = [*filter(None, [extra.get("PYTHONPATH")]), *_own_path()]
    return {**inheritable_environment(), **extra, "PYTHONPATH": os.pathsep.join(path)}


def _own_path() -> list[str]:
    """`sys.path` without the interpreter's own entries, which would break another interpreter."""
    standard = os.path.dirname(os.__file__)
    installed = {standard, os.path.join(standard, "lib-dynload"), *site.getsitepackages()}
    entries = map(os.path.abspath, sys.path)
    return [entry for entry in entries if entry not in installed and os.path.exists(entry)]


@atexit.register
def _at_exit() -> None:
    for agent in _lifelines:
        agent.disown()


def _after_fork() -> None:
    for agent in list(_lifelines):
        agent.close_lifeline()
        agent.disown()


os.register_at_fork(after_in_child=_after_fork)
