"""Three host agents with TLS, each in a network namespace, and a machine for the controller."""

import contextlib
import io
import os
import sys
from pathlib import Path

import psutil

from chaos.plan import BULK_PORT, HOSTS
from mesh_server.transport.grpc.certificates import new_credentials
from support import MESH
from support.network import Launcher, Network, address_of

_PORT = 7777
_LISTENING = "0A"
_TESTS = Path(__file__).parent.parent


class Cluster(Network):
    """The agents serve one job after another. Each process's output goes to `directory`."""

    def __init__(self, stack, directory, patches=()):
        """`patches` name the functions of `chaos.patches` that every process is to run first."""
        super().__init__(stack, HOSTS)
        path = [_TESTS / "chaos" / "startup", _TESTS, os.environ.get("PYTHONPATH")]
        self._environment = {
            "PYTHONPATH": os.pathsep.join(str(each) for each in path if each),
            "CHAOS_PATCHES": " ".join(patches),
            "CHAOS_DIRECTORY": str(directory),
        }
        self._launcher = Launcher(directory)
        stack.callback(self._close)
        self.credentials = new_credentials().save(directory / "credentials").parent
        self.every_agent = []
        """Those that were killed too."""
        self.agents = [self._start_agent(host) for host in range(HOSTS)]
        self.addresses = [address_of(agent) for agent in self.agents]

    def restart_agent(self, host):
        """Start an agent in the place of one that was killed, and wait until it listens."""
        self.agents[host] = self._start_agent(host)
        address_of(self.agents[host])

    def signal_all(self, number):
        """Signal every process of every machine, as Slurm does."""
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def replace_agents(self):
        """Start an agent in the place of each that has exited."""
        hosts = [host for host in range(HOSTS) if self.agents[host].process.poll() is not None]
        for host in hosts:
            self.agents[host] = self._start_agent(host)
        for host in hosts:
            address_of(self.agents[host])

    def start_controller(self, module, *arguments):
        """Run a module on the controller's machine, with the credentials and addresses last."""
        command = [sys.executable, "-m", module, *arguments, self.credentials, *self.addresses]
        return self._launcher.start(command, self.controller, self._environment)

    def leftovers(self, *, agents_stay):
        """Describe the processes, sockets and shared memory of jobs that are still there."""
        agents = {agent.process.pid for agent in self.agents if agents_stay}
        found = [str(path) for path in self._launcher.sites()]
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                if process.pid in agents:
                    found += [f"an agent holds {each}" for each in _job_files(process)]
                else:
                    found.append(f"process {process.pid}: {' '.join(process.cmdline())[:200]}")
        return found

    def _start_agent(self, host):
        """The last host's procs use gRPC in place of Unix links, so that each run covers both."""
        machine = self.hosts[host]
        options = ["--listen", f"{machine.address}:{_PORT}", "--credentials", self.credentials]
        options += ["--bulk-port", BULK_PORT]
        env = {**self._environment, "MESH_TRANSPORT": "grpc" if host == HOSTS - 1 else "unix"}
        agent = self._launcher.start([*MESH, "host", "--until-eof", *options], machine, env)
        self.every_agent.append(agent)
        return agent

    def _processes(self):
        return [process for machine in self.machines for process in machine.processes()]

    def _close(self):
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.redirect_stdout(io.StringIO()):  # It would print what `directory` holds.
            self._launcher.close()


def _job_files(process):
    """Its shared memory, named Unix sockets and TCP connections. psutil sees only our namespace."""
    held = {os.readlink(each) for each in Path(f"/proc/{process.pid}/fd").iterdir()}
    unix, tcp = (_sockets(process, kind) for kind in ("unix", "tcp*"))
    named = {row[6]: row[7] for row in unix if len(row) > 7}
    named |= {row[9]: f"a connection with {row[2]}" for row in tcp if row[3] != _LISTENING}
    sockets = [name for inode, name in named.items() if f"socket:[{inode}]" in held]
    return [*sockets, *(target for target in held if target.startswith("/memfd:"))]


def _sockets(process, kind):
    tables = Path(f"/proc/{process.pid}/net").glob(kind)
    return [row.split() for table in tables for row in table.read_text().splitlines()[1:]]
