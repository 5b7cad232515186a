"""The job whose hosts are simulated by host agents on this machine."""

import contextlib
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any

from mesh_client.job import detached, saving
from mesh_client.job.base import JobTrait
from mesh_client.job.checks import checked_env, unless_zero
from mesh_client.job.detached import HostAgent
from mesh_client.job.host_agent_process import (
    HostAgentProcess,
    agent_command,
    agent_environment,
    end_all,
)
from mesh_server.model.limits import LEASE_SECONDS


class ProcessJob(JobTrait):
    """A job that runs a host agent on this machine for each host, to try a cluster's script here.

    The host agents get the script's environment, working directory and `sys.path`. They end when
    the script does, unless `state` is given a `cached_path`.

    Args:
        meshes: The number of hosts in each host mesh, by the mesh's name.
        env: Environment variables to add for the host agents.
        lease: Seconds that a host may be silent before it counts as lost.
        spares: How many more hosts to keep ready, to take the place of any that is lost.

    Example:
        hosts = ProcessJob({"trainers": 2}).state().trainers
    """

    kind = "process"
    _saved_by_default = False
    _shares_directory = False

    def __init__(
        self,
        meshes: Mapping[str, int],
        env: Mapping[str, str] | None = None,
        *,
        lease: float = LEASE_SECONDS,
        spares: int = 0,
    ) -> None:
        super().__init__(meshes, lease=lease, spares=spares)
        self._env = checked_env(env)
        self._children: list[HostAgentProcess] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_children": []}

    def _spec(self) -> dict[str, Any]:
        spec = {"meshes": self._sizes, "env": self._env, "lease": self._lease}
        return spec | unless_zero(spares=self._spares)

    def _create(self) -> dict[str, Any]:
        self._remove_directory()
        return {"agents": self._start_agents(self._count)}

    def _start_agents(self, count: int) -> list[HostAgent]:
        """Start host agents. The credentials are on disk only until they have been read."""
        # A `TemporaryDirectory` would be removed at exit, while a new spare is still starting.
        directory = tempfile.mkdtemp(prefix=saving.PRIVATE_PREFIX)
        try:
            self._credentials.save(directory)
            if self._path is None:
                return self._start_children(count, directory)
            return detached.start_all(
                range(count), lambda _: self._start_detached(directory), lambda _, one: _end(one)
            )
        finally:
            shutil.rmtree(directory, ignore_errors=True)

    def _start_children(self, count: int, directory: str) -> list[HostAgent]:
        children: list[HostAgentProcess] = []
        try:
            children.extend(HostAgentProcess(directory, self._env) for _ in range(count))
            for child in children:
                child.wait_until_listening()
        except BaseException:
            end_all(children)
            raise
        self._children.extend(children)
        return [
            HostAgent(
                address=child.address, pid=child.pid, birth=detached.start_time_of(child.pid) or 0
            )
            for child in children
        ]

    def _start_detached(self, directory: str) -> HostAgent:
        command = [*agent_command(directory), "--detach"]
        result = detached.run(command, env=agent_environment(self._env))
        return detached.parse_announcement(result, "127.0.0.1", "a host agent")

    def _is_running(self) -> bool:
        return any(map(_is_alive, self._record["agents"]))

    def _lost_positions(self) -> list[int]:
        return [at for at, agent in enumerate(self._record["agents"]) if not _is_alive(agent)]

    def _replace_host(self, position: int) -> str:
        agents = self._record["agents"]
        if ours := [child for child in self._children if child.pid == agents[position]["pid"]]:
            end_all(ours)  # A child that has died must still be reaped.
            with contextlib.suppress(ValueError):  # The job has been killed meanwhile.
                self._children.remove(ours[0])
        elif _is_alive(agents[position]):
            _end(agents[position])
        [agents[position]] = self._start_agents(1)
        return str(agents[position]["address"])

    def _addresses(self) -> list[str]:
        return [agent["address"] for agent in self._record["agents"]]

    def _kill(self) -> None:
        self._end_children()
        for agent in filter(_is_alive, self._record["agents"]):
            _end(agent)

    def _end_children(self) -> None:
        children, self._children = self._children, []
        end_all(children)


def _is_alive(agent: HostAgent) -> bool:
    return detached.start_time_of(agent["pid"]) == agent["birth"]


def _end(agent: HostAgent) -> None:
    detached.end(agent, f"the host agent {agent['pid']}")
