"""A host agent, as a child process that cannot outlive this one."""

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

_MODULE = "mesh_client.cli"

_lifelines: dict["AgentProcess", int] = {}
"""Plain descriptors, which neither a dropped job nor the interpreter's cleanup closes: the agents
must still be there while the controller stops its procs at exit."""


class AgentProcess:
    """Starts when it is made, on a free loopback port, with the credentials in `directory`."""

    def __init__(self, directory: str, env: Mapping[str, str]) -> None:
        self.address = ""
        theirs, ours = os.pipe()
        try:
            self._child = subprocess.Popen(
                [*agent_command(directory), "--until-eof"],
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
        """Return once `address` is known. Raises RuntimeError if the agent exits first."""
        with self._output:
            for line in self._output:
                if line.startswith(b"listening on "):
                    self.address = line.split()[-1].decode()
                    return
        raise RuntimeError(f"a host agent exited with code {self._child.wait()} as it started")

    def _let_go(self) -> None:
        if self in _lifelines:
            os.close(_lifelines.pop(self))

    def _reap(self) -> None:
        try:
            self._child.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        self._output.close()

    def _disown(self) -> None:
        self._child.returncode = 0


def end_all(agents: Sequence[AgentProcess]) -> None:
    """Ask the agents to exit, and kill those that do not."""
    for agent in agents:
        agent._let_go()
    for agent in agents:
        agent._reap()


def agent_command(directory: str) -> list[str]:
    """Return the command for an agent on a free loopback port, from this copy of the runtime."""
    command = boot_command(sys.executable, find_roots(WORKER_MODULE), _MODULE)
    return [*command, "host", "--listen", "127.0.0.1:0", "--credentials", directory]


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
        agent._disown()


def _after_fork() -> None:
    for agent in list(_lifelines):
        agent._let_go()
        agent._disown()


os.register_at_fork(after_in_child=_after_fork)
