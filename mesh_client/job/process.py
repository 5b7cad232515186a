"""The job whose hosts are simulated by host agents on this machine."""

import contextlib
import importlib
import itertools
import tempfile
from collections.abc import Mapping

from mesh_client.attaching import attach_to_workers
from mesh_client.host_mesh import HostMesh
from mesh_client.job.agent_process import AgentProcess, end_all
from mesh_client.job.base import JobTrait, checked_sizes
from mesh_client.launching import BootstrapCommand
from mesh_server.model.limits import LEASE_SECONDS, STOP_SECONDS
from mesh_server.transport.credentials import Credentials


class ProcessJob(JobTrait):
    """Runs a host agent on loopback for each host of `meshes`, such as `{"trainers": 2}`.

    The agents get the script's environment with `env` added, its working directory and its
    `sys.path`. They end when the script does. `lease` is that of `attach_to_workers`.
    """

    def __init__(
        self,
        meshes: Mapping[str, int],
        env: Mapping[str, str] | None = None,
        *,
        lease: float = LEASE_SECONDS,
    ) -> None:
        self._sizes = checked_sizes(meshes)
        self._env = BootstrapCommand().with_env(env or {}).env
        self._lease = lease
        self._credentials: Credentials | None = None
        self._agents: list[AgentProcess] = []
        self._attached: dict[str, HostMesh] = {}

    @property
    def active(self) -> bool:
        """Whether any of its agents is running."""
        return any(agent.is_running() for agent in self._agents)

    def _create(self) -> None:
        self._kill()
        certificates = importlib.import_module("mesh_server.transport.certificates")  # Slow.
        self._credentials = credentials = certificates.new_credentials()
        with tempfile.TemporaryDirectory(prefix="mesh-job-") as directory:
            credentials.save(directory)
            try:
                for _ in range(sum(self._sizes.values())):
                    self._agents.append(AgentProcess(directory, self._env))
                for agent in self._agents:
                    agent.wait_until_listening()
            except BaseException:
                self._kill()
                raise

    def _attach(self) -> Mapping[str, HostMesh]:
        addresses = (agent.address for agent in self._agents)
        for name, size in self._sizes.items():
            self._attached[name] = attach_to_workers(
                workers=itertools.islice(addresses, size), ca=self._credentials, lease=self._lease
            )
        return self._attached

    def _kill(self) -> None:
        """Stop the procs first: their owners would take the loss of a host for a failure."""
        attached, self._attached = self._attached, {}
        agents, self._agents = self._agents, []
        try:
            with contextlib.suppress(RuntimeError):  # The controller's job has ended.
                for stopping in [hosts.stop() for hosts in attached.values()]:
                    stopping.exception(STOP_SECONDS)
        finally:
            end_all(agents)
