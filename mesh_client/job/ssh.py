"""The job that starts host agents on machines that the user can log in to."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from mesh_client.job import detached, repair
from mesh_client.job.base import JobTrait
from mesh_client.job.checks import (
    checked_env,
    checked_port,
    checked_spares,
    checked_strings,
    unless_zero,
)
from mesh_client.job.detached import HostAgent
from mesh_server.model.address import Address, is_ipv6
from mesh_server.model.limits import LEASE_SECONDS


class SSHJob(JobTrait):
    """A job that starts a host agent over ssh on each of the given machines.

    Args:
        meshes: The hosts of each host mesh, by the mesh's name. A host is whatever `ssh` takes.
        python: The interpreter on the hosts. The default is this interpreter's path.
        directory: The working directory on the hosts. The default is the home directory.
        env: Environment variables to add on the hosts.
        port: The port that the host agents listen on, or 0 for a free one. This machine must reach
            it directly.
        ssh_args: Arguments for `ssh`, which go before the host.
        bulk_port: Their second port, for large messages and buffers, or 0 for a free one.
        lease: Seconds that a host may be silent before it counts as lost.
        spares: More hosts to keep ready, to take the place of any that is lost. A number holds
            back that many from the end of the last mesh.

    Example:
        hosts = SSHJob({"trainers": ["gpu1", "me@gpu2"]}).state().trainers
    """

    kind = "ssh"
    _has_fixed_machines = True
    _shares_directory = False

    def __init__(
        self,
        meshes: Mapping[str, Sequence[str]],
        *,
        python: str | None = None,
        directory: str | None = None,
        env: Mapping[str, str] | None = None,
        port: int = 0,
        ssh_args: Sequence[str] = (),
        bulk_port: int = 0,
        lease: float = LEASE_SECONDS,
        spares: int | Sequence[str] = 0,
    ) -> None:
        self._meshes, self._spare_hosts = _split_off_spares(_checked_hosts(meshes), spares)
        sizes = {name: len(hosts) for name, hosts in self._meshes.items()}
        super().__init__(sizes, lease=lease, spares=len(self._spare_hosts))
        self._python = str(python or sys.executable)
        self._remote_directory = str(directory) if directory else None
        self._env = checked_env(env)
        self._port = checked_port(port, lowest=0)
        self._bulk_port = checked_port(bulk_port, lowest=0, name="bulk_port")
        self._ssh_args = checked_strings("ssh_args", ssh_args)

    def _spec(self) -> dict[str, Any]:
        return {
            "meshes": self._meshes,
            "python": self._python,
            "directory": self._remote_directory,
            "env": self._env,
            "port": self._port,
            "ssh_args": self._ssh_args,
            "lease": self._lease,
            **unless_zero(bulk_port=self._bulk_port),
            **({"spares": self._spare_hosts} if self._spare_hosts else {}),
        }

    def _create(self) -> dict[str, Any]:
        self._remove_directory()
        hosts = [host for hosts in self._meshes.values() for host in hosts] + self._spare_hosts
        return {"hosts": hosts, "agents": detached.start_all(hosts, self._launch, self._end)}

    def _is_running(self) -> bool:
        return any(repair.probe(self._addresses(), self._credentials))

    def _addresses(self) -> list[str]:
        return [agent["address"] for agent in self._record["agents"]]

    def _lost_positions(self) -> list[int]:
        return repair.silent_positions(self._addresses(), self._credentials)

    def _replace_host(self, position: int) -> str:
        host, old = self._agents_by_host()[position]
        # A new spare is started in the background, where nobody would answer a prompt.
        unattended = ["-o", "BatchMode=yes"] if self._spares else []
        self._end(host, old, "-o", f"ConnectTimeout={repair.DIAL_SECONDS}", *unattended)
        self._record["agents"][position] = new = self._launch(host)
        return new["address"]

    def _kill(self) -> None:
        """End the host agents one by one: this may run at exit, when no thread can be started."""
        errors = []
        for host, agent in self._agents_by_host():
            try:
                self._end(host, agent)
            except RuntimeError as error:
                errors.append(str(error))
        if errors:
            advice = f"\nif those hosts are gone for good, delete {self._path}"
            raise RuntimeError("\n".join(errors) + (advice if self._path else ""))

    def _agents_by_host(self) -> list[tuple[str, HostAgent]]:
        return list(zip(self._record["hosts"], self._record["agents"], strict=True))

    def _launch(self, host: str) -> HostAgent:
        name = self._name_of(host)
        interface = name if Address(name, 0).names_loopback() else "*"
        listen = shlex.quote(str(Address(interface, self._port)))
        credentials = shlex.quote(self._credentials.to_json())
        lines = [
            f"cd -- {_quote_path(self._remote_directory or '.')} || exit",
            *(f"export {shlex.quote(f'{key}={value}')}" for key, value in self._env.items()),
            # The shell's own printf is no process, so the credentials are on no command line.
            f"printf %s {credentials} | {_quote_path(self._python)} -P -m mesh_client.cli"
            f" host --listen {listen} --bulk-port {self._bulk_port} --credentials - --detach\n",
        ]
        result = detached.run(self._shell(host), "\n".join(lines))
        agent = detached.parse_announcement(result, name, f"an agent on {host}")
        try:
            if not repair.is_listening(agent["address"], self._credentials):
                raise ConnectionError(
                    f"the agent on {host} started, but does not answer at {agent['address']}; "
                    "this machine must reach that port directly, and port= chooses another"
                )
        except ConnectionError:
            self._end(host, agent)
            raise
        return agent

    def _end(self, host: str, agent: HostAgent, *options: str) -> None:
        detached.end(agent, f"the agent on {host}", self._shell(host, *options))

    def _shell(self, host: str, *options: str) -> list[str]:
        """Return the command that runs a script from stdin on a host, whatever its login shell."""
        return [
            "ssh",
            *self._ssh_args,
            *options,
            "-T",
            "-o",
            "RemoteCommand=none",
            "--",
            host,
            "sh",
        ]

    def _name_of(self, host: str) -> str:
        """Return the name or address that the user's configuration has for a host."""
        result = detached.run(["ssh", *self._ssh_args, "-G", "--", host])
        if not (match := re.search(r"^hostname (\S+)$", result.stdout, re.MULTILINE)):
            raise detached.failure(f"ssh cannot look up {host}", result)
        return match[1]


def _checked_hosts(meshes: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    if not isinstance(meshes, Mapping):
        raise TypeError(f"meshes must map names to hosts, as in {{'a': ['gpu1']}}, not {meshes!r}")
    checked = {name: checked_strings(f"the hosts of {name!r}", meshes[name]) for name in meshes}
    for hosts in checked.values():
        for host in hosts:
            _check_host(host)
    return checked


def _split_off_spares(
    meshes: dict[str, list[str]], spares: int | Sequence[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """Return the hosts of the meshes, and the spare hosts."""
    if not isinstance(spares, int):
        return meshes, _checked_hosts({"spares": spares})["spares"]
    if not (checked_spares(spares) and meshes):
        return meshes, []
    name, hosts = list(meshes.items())[-1]
    if spares >= len(hosts):
        raise ValueError(
            f"spares={spares} would leave {name!r} none of its {len(hosts)} hosts; "
            "list more hosts, or name the spares, as in spares=['gpu9']"
        )
    return {**meshes, name: hosts[:-spares]}, hosts[-spares:]


def _check_host(host: str) -> None:
    if not re.fullmatch(r"[^\s\0-][^\s\0]*", host):
        raise ValueError(f"{host!r} is not a host such as 'gpu1' or 'me@gpu1'")
    if "," in host:
        raise ValueError(f"{host!r} is not one host; list them apart, as in ['gpu1', 'gpu2']")
    name = host.rpartition("@")[2].removeprefix("[").removesuffix("]")
    if ":" in name and not host.startswith("ssh://") and not is_ipv6(name):
        raise ValueError(
            f"{host!r} is not a host: ssh takes no port after a colon; write "
            "'ssh://gpu1:2222' for its port, or give port= for the agent's"
        )


def _quote_path(path: str) -> str:
    """Quote a path, but for a leading `~/`, which only the other machine can expand."""
    return f"~/{shlex.quote(path[2:])}" if f"{path}/".startswith("~/") else shlex.quote(path)
