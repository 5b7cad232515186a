"""The job that needs no other machine."""

from collections.abc import Iterable, Mapping
from typing import Any

from mesh_client.job.base import JobTrait
from mesh_client.job.checks import checked_names, checked_spares
from mesh_client.meshes.context import this_host
from mesh_client.meshes.hosts_and_procs import HostMesh


class LocalJob(JobTrait):
    """A job that gives `this_host()` under each name. Killing it stops no proc.

    Args:
        hosts: The names of the host meshes.
        spares: Has no effect, since the job ends with this machine.

    Example:
        procs = LocalJob(["trainers"]).state().trainers.spawn_procs({"gpus": 2})
    """

    kind = "local"
    _saved_by_default = False

    def __init__(self, hosts: Iterable[str] = ("hosts",), *, spares: int = 0) -> None:
        checked_spares(spares)
        super().__init__(dict.fromkeys(checked_names(hosts), 1))

    def _spec(self) -> dict[str, Any]:
        return {"hosts": list(self._sizes)}

    def _prepare(self) -> None:
        """Make no credentials, since no host agent is started."""

    def _create(self) -> dict[str, Any]:
        return {}

    def _is_running(self) -> bool:
        return True

    def _addresses(self) -> list[str]:
        return ["localhost:0"] * len(self._sizes)

    def _attach(self) -> Mapping[str, HostMesh]:
        return dict.fromkeys(self._sizes, this_host())

    def _kill(self) -> None:
        """Do nothing, since the job holds no machine."""
